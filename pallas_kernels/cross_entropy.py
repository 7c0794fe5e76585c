"""The end of the product that makes a loss's logits. It folds each row as it stores the tile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.space.algebra import MAX, SUM, Monoid
from pallas_kernels.tile import Accumulator, Tile


@dataclasses.dataclass(frozen=True)
class Logits:
    """What is stored for each logit, and what is folded over each row.

    The folds are the largest logit, the label's, with `smooths` the sum of all, and the sum of the
    exponentials but for the label's. Exponentials are taken from an `offset` for each row.

    Attributes:
        cap: The soft cap, if any.
        smooths: Whether labels are smoothed.
        is_direct: Whether it stores the gradient, but for a factor of each row and the label's
            own cell. Otherwise it stores the logit less the offset.
    """

    cap: float | None
    smooths: bool = False
    is_direct: bool = False

    @property
    def monoids(self) -> tuple[Monoid, ...]:
        return MAX, SUM, *[SUM] * self.smooths, SUM

    def capped(self, z: jax.Array) -> jax.Array:
        return z if self.cap is None else self.cap * jnp.tanh(z * (1 / self.cap))

    def slope(self, z: jax.Array) -> Any:
        """Of the cap, at a logit that has been through it."""
        return 1 if self.cap is None else 1 - jnp.square(z * (1 / self.cap))

    def cells(
        self, z: Any, column: Any, inside: Any, offset: Any, label: Any, *bias: Any
    ) -> Iterator[jax.Array]:
        """What each fold takes, and then what is stored. Only columns that are `inside` count.

        Each is folded before the next is made: logits and exponentials together would spill.
        """
        z = self.capped(z + bias[0] if bias else z)
        yield (seen := z if inside is True else jnp.where(inside, z, -jnp.inf))
        yield jnp.where(column == label, seen, 0)
        if self.smooths:
            yield jnp.where(inside, z, 0)
        others = jnp.where(column == label, 0, jnp.exp2((seen - offset) * math.log2(math.e)))
        yield others
        yield others * self.slope(z) if self.is_direct else z - offset

    def stored(self, z: jax.Array, offset: jax.Array, *bias: jax.Array) -> jax.Array:
        """An epilogue for rows that have been folded before. The label's cell is left to patch."""
        z = self.capped(z + bias[0] if bias else z)
        return jnp.exp(z - offset) * self.slope(z) if self.is_direct else z - offset

    def finish(
        self, sums: Accumulator, w: Tile, outs: Sequence[Tile], arguments: Sequence[Tile]
    ) -> None:
        (out, *rows), frame = outs, sums.axes
        (dim,) = (dim for dim, axis in enumerate(frame) if axis in w.axes)
        column, size = tile.coordinates(*frame)[dim], w.size(frame[dim])
        offset, label, *bias = (x.load(*frame) for x in arguments)
        inside, label = size % column.size == 0 or column < size, jnp.where(label < size, label, -1)
        values = self.cells(sums.value, column, inside, offset, label, *bias)
        reducers = [
            row.reducer(m, frame[1 - dim]) for row, m in zip(rows, self.monoids, strict=True)
        ]
        for reducer, monoid in zip(reducers, self.monoids, strict=True):
            reducer.add(tile.fold(next(values), monoid, dim).squeeze(dim))
        out.store(next(values).astype(out.dtype), *frame)
        for reducer, row in zip(reducers, rows, strict=True):
            reducer.drain_into(row)
