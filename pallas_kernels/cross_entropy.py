"""The end of the product that makes a loss's logits. It folds each row as it stores the tile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space.algebra import MAX, SUM, Monoid
from pallas_kernels.tile import Accumulator, Tile, places


@dataclasses.dataclass(frozen=True)
class Logits:
    """What is stored for each logit, and what is folded over each row.

    The folds are the label's logit; the largest of the others, and the sum of their exponentials;
    and with `smooths` the sum of all. Exponentials are taken from an `offset` for each row. What is
    stored in the label's own cell means nothing.

    Attributes:
        cap: The soft cap, if any.
        smooths: Whether labels are smoothed.
        is_direct: Whether it stores the gradient, but for a factor of each row. Otherwise it stores
            the logit less the offset.
        stores: Whether it stores anything. Only gradients need that.
    """

    cap: float | None
    smooths: bool = False
    is_direct: bool = False
    stores: bool = True

    @property
    def monoids(self) -> tuple[Monoid, ...]:
        return SUM, MAX, SUM, *[SUM] * self.smooths

    def capped(self, z: jax.Array) -> jax.Array:
        return z if self.cap is None else self.cap * jnp.tanh(z * (1 / self.cap))

    def slope(self, z: jax.Array) -> Any:
        """Of the cap, at a logit that has been through it."""
        return 1 if self.cap is None else 1 - jnp.square(z * (1 / self.cap))

    def folded(
        self, z: Any, dim: int, first: Any, size: int, offset: Any, label: Any, *bias: Any
    ) -> tuple[list[jax.Array], jax.Array]:
        """Each fold, and what is stored. Along `dim` lie columns from `first` on, of `size`."""
        z, count = self.capped(z + bias[0] if bias else z), z.shape[dim]
        column, label = jnp.expand_dims(lax.iota(jnp.int32, count), 1 - dim), label - first
        inside = column < size - first
        total = [jnp.where(inside, z, 0).sum(dim)] if self.smooths else []

        def apart() -> tuple[jax.Array, jax.Array]:
            is_label = column == jnp.where(label < size - first, label, -1)
            return jnp.where(is_label, z, 0).sum(dim), jnp.where(~is_label & inside, z, -jnp.inf)

        # Comparing every cell takes as long as all the rest, and few tiles have a label.
        has_label = ((label >= 0) & (label < count)).any()
        nothing = jnp.zeros(z.shape[1 - dim], z.dtype)
        target, z = lax.cond(has_label | (first + count > size), apart, lambda: (nothing, z))
        peak, others = z.max(dim), jnp.exp2((z - offset) * math.log2(math.e))
        stored = others * self.slope(z) if self.is_direct else z - offset
        return [target, peak, others.sum(dim), *total], stored

    def stored(self, z: jax.Array, offset: jax.Array, *bias: jax.Array) -> jax.Array:
        """An epilogue for rows that have been folded before. The label's cell is left to patch."""
        z = self.capped(z + bias[0] if bias else z)
        return jnp.exp(z - offset) * self.slope(z) if self.is_direct else z - offset

    def finish(
        self, sums: Accumulator, w: Tile, outs: Sequence[Tile], arguments: Sequence[Tile]
    ) -> Callable[[], None]:
        """Loads the arguments, which then arrive while the product runs."""
        frame, loaded = sums.axes, [x.load(*sums.axes) for x in arguments[:2]]
        (dim,) = (dim for dim, axis in enumerate(frame) if axis in w.axes)

        def end() -> None:
            columns = dim, places.origin(frame[dim]), w.size(frame[dim])
            bias = (x.load(*frame) for x in arguments[2:])
            folds, stored = self.folded(sums.value, *columns, *loaded, *bias)
            if self.stores:
                outs[0].store(stored.astype(outs[0].dtype), *frame)
            for row, monoid, value in zip(outs[self.stores :], self.monoids, folds, strict=True):
                reducer = row.reducer(monoid, frame[1 - dim])
                reducer.add(value)
                reducer.drain_into(row)

        return end
