"""Picks the largest values of a row without sorting it.

Values are compared as `keys`: integers in the same order. A long row is first cut into groups.
Its k largest values lie in the k groups with the largest maxima, so only those are read again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.space.algebra import MAX, Monoid
from pallas_kernels.tile import Kernel, Levels, Table, Tile

ROW, COLUMN, PLACE = tile.axes("row column place")
MEMBER, WHOLE = tile.axes("member whole_row")  # A place in a group; and in a row that has groups.
LOWEST = -(2**31)
_SUMS = Monoid("sums", lambda xs, ys: tuple(map(jnp.add, xs, ys)), (0, 0, 0))


def _flipped(bits: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.floating):
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return bits ^ LOWEST if dtype == jnp.uint32 else bits


def _wide(dtype: jnp.dtype) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def keys_of(x: jax.Array) -> jax.Array:
    """int32 that sort as the values do. A NaN lies past the infinity of its sign."""
    return _flipped(lax.bitcast_convert_type(x.astype(_wide(x.dtype)), jnp.int32), x.dtype)


def values_of(keys: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The inverse, in 32 bits."""
    return lax.bitcast_convert_type(_flipped(keys, dtype), _wide(dtype))


def leading(keys: jax.Array, weights: jax.Array, goal: Any, dtype: jnp.dtype) -> jax.Array:
    """Which of a vector's keys are the largest, up to the one whose weight brings theirs to `goal`.

    Of equal keys the first comes first. The search is for the highest `bound` at and above which
    the weights reach the goal. Each round fixes two of its bits, and a sum that meets the goal
    exactly ends the search early. The first round's pivots wrap round from the lowest int32.
    """
    # Keys that were made from 16 bits differ only in their upper ones.
    unused = {jnp.dtype(jnp.bfloat16): 16, jnp.dtype(jnp.float16): 12}.get(dtype, 0)
    keys >>= unused

    def narrowed(state: Any) -> Any:
        bound, reached, shift = state
        pivots = [bound + (jnp.int32(n) << shift) for n in (1, 2, 3)]
        sums = tile.fold(tuple(jnp.where(keys >= x, weights, 0) for x in pivots), _SUMS, 0)
        for pivot, (total,) in zip(pivots, sums, strict=True):
            bound, reached = jnp.where(total >= goal, pivot, bound), reached | (total == goal)
        return bound, reached, shift - 2

    start = jnp.int32(LOWEST >> unused), jnp.bool(False), jnp.int32(30 - unused)
    bound, *_ = lax.while_loop(lambda state: (state[2] >= 0) & ~state[1], narrowed, start)
    above, ties = jnp.where(keys > bound, weights, 0).sum(), jnp.where(keys == bound, weights, 0)
    return (keys > bound) | ((keys == bound) & (above + (ties.cumsum() - ties) < goal))


def maxima(levels: Levels, size: int) -> Kernel:
    """The largest key of each group of `size` columns."""

    @tile.kernel(levels, {MEMBER: size}, x=(ROW, WHOLE), out=(ROW, COLUMN))
    def group_maxima(x: Tile, out: Tile) -> None:
        frame = COLUMN, MEMBER
        x = x.project(frame, lambda group, member: {WHOLE: group * size + member})
        out.store(tile.fold(keys_of(x.load(*frame)), MAX, 1, where=x.mask(*frame)), *frame)

    return group_maxima


def best_groups(levels: Levels, dtype: jnp.dtype) -> Kernel:
    """The numbers of the groups with the largest maxima, rising. Each block finds a few."""

    @tile.kernel(levels, maxima=(ROW, COLUMN), out=(ROW, PLACE))
    def best_groups(maxima: Tile, out: Tile) -> None:
        counts = jnp.broadcast_to(maxima.mask(), maxima.shape).astype(jnp.int32)
        is_best = leading(maxima.load(), counts, out.size(PLACE), dtype)
        seen, (places, _) = jnp.where(is_best, counts, 0).cumsum(), tile.coordinates(PLACE, COLUMN)
        # The nth best group has as many before it as have seen at most n of the best.
        out.store((seen <= places).astype(jnp.int32).sum(axis=1))

    return best_groups


def candidates(x: Tile, groups: Table | None, size: int) -> tuple[Tile, Callable[[Any], Any]]:
    """A row, or its `groups` end to end; and a function from a place in that to its column."""
    if groups is None:
        return x, lambda place: place
    row, _ = tile.span(ROW)

    def column(place: jax.Array) -> jax.Array:
        found = groups[row, lax.div(place, size)] * size + lax.rem(place, size)
        return jnp.where(place < x.size(COLUMN), found, -1)

    return x.project(COLUMN, lambda place: {WHOLE: column(place)}), column


def row_operands(count: int, size: int) -> tuple[dict[Any, int], dict[str, Any]]:
    """The stated sizes and the first operands of a kernel that takes `count` groups, or a row."""
    if not count:
        return {}, {"x": (ROW, COLUMN)}
    return {COLUMN: count * size}, {"x": (ROW, WHOLE), "groups": tile.TABLE}
