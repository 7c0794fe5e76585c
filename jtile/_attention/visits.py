"""What XLA works out ahead of a kernel: which tiles its blocks visit, and which blocks go first.

Options here are bound to plain arrays, and tables are over `[b, h]`, where either may have size 1.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.axes import B, G, H, M, N
from pallas_kernels.attention.masks import EMPTY, FULL, PARTIAL, SIDE
from pallas_kernels.attention.options import Options, Range
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import cdiv

_LONG = 16  # A walk is long if it is over this fraction of what one SM has to do.


def live(seen: jax.Array) -> Range:
    """For each row of `[b, size]`, the range that is left when the False ends are cut off."""
    places, size = jnp.arange(seen.shape[1], dtype=jnp.int32)[None], seen.shape[1]
    # One reduction for both ends: XLA would run two with one thread each.
    margins = jnp.where(seen[:, None], jnp.stack([places, size - 1 - places], 1), size).min(2)
    return margins[:, 0], size - margins[:, 1]


def _spans(size: int, extent: int) -> Range:
    starts = jnp.arange(0, size, extent, dtype=jnp.int32)[None, None, :, None]
    return starts, starts + extent


def kinds(options: Options, sizes: Space) -> jax.Array | None:
    """`[b, h, query tiles, key tiles]`, if any mask has kinds. Tiles out of reach are empty."""
    found = [each for mask in options.masks if (each := mask.kinds()) is not None]
    return _in_reach(options, sizes, functools.reduce(jnp.minimum, found)) if found else None


def every_kind(options: Options, sizes: Space) -> jax.Array:
    """The same for all masks, those that a formula decides among them."""
    rows, columns = _spans(sizes[M], SIDE), tuple(x.mT for x in _spans(sizes[N], SIDE))
    each = [mask.kinds() for mask in options.masks]
    each += [jnp.where(mask.hides_none(rows, columns), FULL, PARTIAL) for mask in options.masks]
    return _in_reach(
        options, sizes, functools.reduce(jnp.minimum, (x for x in each if x is not None))
    )


def _in_reach(options: Options, sizes: Space, kinds: jax.Array) -> jax.Array:
    rows, (first, last) = _spans(sizes[M], SIDE), (x.mT for x in _spans(sizes[N], SIDE))
    start, stop = options.reach(N, rows, sizes[N])
    return jnp.where((last > start) & (first < stop) & (rows[0] >= 0), kinds, EMPTY)


def listed(kinds: jax.Array, walked: Axis, size: int, step: int) -> tuple[jax.Array, jax.Array]:
    """The `steps` and `numbers` of `Tiles`, for a walk along an axis of that `size`."""
    is_visited = (kinds if walked == N else kinds.mT) != EMPTY
    numbers = jnp.arange(count := is_visited.shape[3], dtype=jnp.int32)
    each = cdiv(jnp.minimum(size - numbers * SIDE, SIDE), step)
    steps = jnp.where(is_visited, each, 0).sum(3, jnp.int32)
    return steps, lax.sort(jnp.where(is_visited, numbers, count), is_stable=False)


def lengths(options: Options, rows: Axis, sizes: Space, extent: int) -> jax.Array:
    """`[b, h, rows]`: how far each block of that `extent` walks, under masks without kinds."""
    spans, walked = _spans(sizes[rows], extent), N if rows == M else M
    start, stop = options.reach(walked, spans, sizes[walked])
    return jnp.broadcast_arrays(jnp.maximum(stop - start, 0), spans[0])[0][..., 0]


def queue(lengths: jax.Array, blocks: Space, sms: int) -> jax.Array:
    """An order for `blocks` over B, H, the rows and G, whose walks have `lengths`, `[b, h, rows]`.

    They go a head at a time, which keeps its keys in L2, and each head's longest walks go first.
    But a walk so long that it would finish after all the others goes before every head.
    """
    heads, count, sharing = blocks[B] * blocks[H], lengths.shape[2], blocks[G]
    if lengths.shape[1] > 1:
        lengths = lengths.reshape(len(lengths), blocks[H], -1, count).max(2)
    order = jnp.argsort(lengths, descending=True).astype(jnp.int32)
    share = lengths.mean(dtype=jnp.float32) * (heads * count * sharing / sms)
    long = (lengths * _LONG > share).sum(2, jnp.int32).max()
    long = jnp.where(2 * long > count, 0, long)  # If most are long, none stands out.
    place, g = jnp.divmod(jnp.arange(heads * count * sharing, dtype=jnp.int32), sharing)
    early_rank, early_head = jnp.divmod(place, heads)
    late_head, late_rank = jnp.divmod(place - long * heads, count - long)
    is_early = place < long * heads
    head = jnp.where(is_early, early_head, late_head)
    rank = jnp.where(is_early, early_rank, long + late_rank)  # Among its head's rows, by length.
    row = order.at[head // blocks[H], head % blocks[H], rank].get(mode="clip")
    return (head * count + row) * sharing + g
