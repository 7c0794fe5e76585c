"""The masks of attention, and the kernel that finds which tiles a mask's function hides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.attention.axes import B, H, M, N
from pallas_kernels.attention.options import FAR, WHOLE, Mask, Places, Range, option
from pallas_kernels.tile import Axis, Kernel, Levels, Table, Tile

SIDE = 128  # Of the tiles that have a kind.
EMPTY, PARTIAL, FULL = range(3)
ROW, COLUMN = tile.axes("row column")


@option
class Window(Mask):
    """A query sees the keys from `left` before it to `right` after it. None is no limit."""

    left: Any
    right: Any

    def sees(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.hides_none((i, i + 1), (j, j + 1))

    def hides_none(self, queries: Range, keys: Range) -> Any:
        after = True if self.left is None else keys[0] >= queries[1] - 1 - self.left
        return after & (True if self.right is None else keys[1] - 1 <= queries[0] + self.right)

    def reach(self, axis: Axis, rows: Range) -> Range:
        before, after = (self.left, self.right)[:: 1 if axis == N else -1]
        return 0 if before is None else rows[0] - before, FAR if after is None else rows[1] + after


@option
class Extent(Mask):
    """Only the queries, or the keys, from `start` up to `stop` take part."""

    axis: Axis
    start: Any
    stop: Any

    def sees(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.hides_none((i, i + 1), (j, j + 1))

    def hides_none(self, queries: Range, keys: Range) -> Any:
        start, stop = queries if self.axis == M else keys
        return (stop <= self.stop) & (True if self.start is None else start >= self.start)

    def reach(self, axis: Axis, rows: Range) -> Range:
        start = 0 if self.start is None else self.start
        if axis == self.axis:
            return start, self.stop
        return 0, jnp.where((rows[0] < self.stop) & (rows[1] > start), FAR, 0)

    def padding(self, axis: Axis) -> Range | None:
        return (0 if self.start is None else self.start, self.stop) if axis == self.axis else None


@option
class Dense(Mask):
    values: Any

    def sees(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.values() != 0

    def kinds(self) -> jax.Array:
        some, every = (_tiled(reduce, self.values()) for reduce in (jnp.any, jnp.all))
        return _kind(some, every)


@option
class Segments(Mask):
    """A query sees the keys that have its own number."""

    queries: Any
    keys: Any

    def sees(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.queries() == self.keys()

    def kinds(self) -> jax.Array:
        (q_low, q_high), (k_low, k_high) = (
            (_tiled(jnp.min, ids), _tiled(jnp.max, ids)) for ids in (self.queries(), self.keys())
        )
        return _kind((q_low <= k_high) & (k_low <= q_high), (q_low == k_high) & (k_low == q_high))


@option
class Function(Mask):
    """A user's `mod(tables, b, h, i, j)`, with the kinds that `classify` found for it."""

    mod: Callable[..., jax.Array]
    tables: tuple[Any, ...]
    batch: Any
    head: Any
    found: Any
    places: Places = WHOLE

    def sees(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.mod(self.tables, self.batch, self.head, *self.places(i, j))

    def kinds(self) -> jax.Array:
        return self.found()


def _kind(some: jax.Array, every: jax.Array) -> jax.Array:
    return some.astype(jnp.int32) + every.astype(jnp.int32)


def _tiled(reduce: Any, x: jax.Array) -> jax.Array:
    """Reduces each tile of the last two axes. One that is broadcast stays so."""
    for dim in (dim for dim in (3, 2) if x.shape[dim] > 1):
        x = jnp.pad(x, [(0, -n % SIDE * (own == dim)) for own, n in enumerate(x.shape)], "edge")
        x = reduce(x.reshape(*x.shape[:dim], -1, SIDE, *x.shape[dim + 1 :]), dim + 1)
    return x


def kind_of(sees: Callable[..., Any], row: Any, column: Any, cells: Any, sizes: Range) -> jax.Array:
    """The kind of a tile, whose `cells` lie along the last two axes and stop at the edges."""
    corner = zip((row, column), cells, sizes, strict=True)
    i, j = (jnp.minimum(number * SIDE + at, size - 1) for number, at, size in corner)
    seen = jnp.broadcast_arrays(sees(i, j), i, j)[0]
    count = seen.sum((-2, -1), jnp.int32)
    return _kind(count > 0, count == SIDE * SIDE)


def classify(
    levels: Levels, mod: Callable[..., Any], tables: Sequence[str], sizes: Range
) -> Kernel:
    """The kind of each tile of a mask's function, for so many queries and keys."""
    inputs = dict.fromkeys(("batches", "heads", *tables), tile.TABLE)

    @tile.kernel(levels, {M: SIDE, N: SIDE}, **inputs, kinds=(B, H, ROW, COLUMN))
    def block_mask(batches: Table, heads: Table, kinds: Tile, **given: Table) -> None:
        b, h, row, column = (tile.span(axis)[0] for axis in (B, H, ROW, COLUMN))

        def sees(i: jax.Array, j: jax.Array) -> jax.Array:
            return mod([given[name] for name in tables], batches[b], heads[h], i, j)

        kinds.store(kind_of(sees, row, column, tile.coordinates(M, N), sizes))

    return block_mask
