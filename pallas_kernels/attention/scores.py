"""What attention can do to its logits before it masks them."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.options import WHOLE, Places, Reading, Score, option


@option
class Times(Score):
    """A scale that need not be positive."""

    scale: Any

    @property
    def factor(self) -> float:
        return 1.0

    def __call__(self, x: jax.Array, factor: Any, i: jax.Array, j: jax.Array) -> jax.Array:
        return x * (factor * self.scale)

    def slopes(self, x: Any, factor: Any, y: Any, i: Any, j: Any) -> tuple[Any, list[Reading]]:
        return self.scale, []


@option
class Cap(Score):
    cap: float

    @property
    def factor(self) -> float:
        return self.cap

    def __call__(self, x: jax.Array, factor: Any, i: jax.Array, j: jax.Array) -> jax.Array:
        return jnp.tanh(x * (factor * (1 / self.cap)))

    def slopes(self, x: Any, factor: Any, y: Any, i: Any, j: Any) -> tuple[Any, list[Reading]]:
        return 1 - y * y, []


@option
class Bias(Score):
    values: Any

    def __call__(self, x: jax.Array, factor: Any, i: jax.Array, j: jax.Array) -> jax.Array:
        return x * factor + self.values().astype(x.dtype)

    def slopes(self, x: Any, factor: Any, y: Any, i: Any, j: Any) -> tuple[Any, list[Reading]]:
        return 1.0, [Reading("bias", None, 1.0)]


@option
class Function(Score):
    """A user's `mod(tables, score, b, h, i, j)`. `names` are those of the tables."""

    mod: Any
    tables: tuple[Any, ...]
    names: tuple[str, ...]
    batch: Any
    head: Any
    places: Places = WHOLE

    def __call__(self, x: jax.Array, factor: Any, i: jax.Array, j: jax.Array) -> jax.Array:
        y = self.mod(self.tables, x * factor, self.batch, self.head, *self.places(i, j))
        return jnp.broadcast_to(y, x.shape).astype(x.dtype)

    def slopes(self, x: Any, factor: Any, y: Any, i: Any, j: Any) -> tuple[Any, list[Reading]]:
        def place(number: int, i: Any, j: Any) -> list[Any]:
            return self.mod.place(self.tables, *head, number, *self.places(i, j))

        head = self.batch, self.head
        slope, *each = self.mod.slopes(self.tables, x * factor, *head, *self.places(i, j))
        return slope, [
            Reading(self.names[table], functools.partial(place, number), own)
            for number, (table, own) in enumerate(zip(self.mod.readings, each, strict=True))
        ]
