"""What a mask, segment ids or lengths hide wholly, and which tiles they leave alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.logits import B, G, H, M, N
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import cdiv


def below(lengths: jax.Array, size: int) -> jax.Array:
    """`[b, size]`: which places lie within each sequence's length."""
    return jnp.arange(size, dtype=jnp.int32)[None] < lengths[:, None]


def live(mask: jax.Array, axes: Sequence[Axis], along: Axis) -> jax.Array:
    """For each sequence, the range along an axis that is left when its padding is cut off."""
    others = [dim for dim, axis in enumerate(axes) if axis not in (B, along)]
    size = mask.shape[axes.index(along)]
    seen, places = mask.any(others).reshape(-1, size), jnp.arange(size, dtype=jnp.int32)[None]
    # One reduction for both ends: XLA would run two under a concatenation with one thread each.
    margins = jnp.where(seen[:, None], jnp.stack([places, size - 1 - places], 1), size).min(2)
    return jnp.where(jnp.array([[True, False]]), margins, size - margins)


def table(arrays: Mapping[str, Any], mask_axes: Any, extents: Space, sizes: Space) -> jax.Array:
    """The `ranges` of `Logits`, for tiles of `extents`: a block's rows, and then a step."""
    counts = [cdiv(sizes[axis], extents[axis]) for axis in (M, N)]
    some = every = jnp.ones((1, *counts), bool)
    if "mask" in arrays:
        heads = [dim for dim, axis in enumerate(mask_axes) if axis in (H, G)]
        shape = (-1, *(sizes[axis] if axis in mask_axes else 1 for axis in (M, N)))
        some, every = (
            so_far
            & _tiled(
                reduce,
                _tiled(reduce, reduce(arrays["mask"], heads).reshape(shape), 2, extents[N]),
                1,
                extents[M],
            )
            for so_far, reduce in ((some, jnp.any), (every, jnp.all))
        )
    if "q_segments" in arrays:
        ids = arrays["q_segments"][:, :, None], arrays["kv_segments"][:, None]
        (q_low, q_high), (k_low, k_high) = (
            [_tiled(reduce, x, dim, extents[axis]) for reduce in (jnp.min, jnp.max)]
            for x, dim, axis in zip(ids, (1, 2), (M, N), strict=True)
        )
        some &= (q_low <= k_high) & (k_low <= q_high)
        every &= (q_low == k_high) & (k_low == q_high)
    walked: Axis = extents.axes[1]
    some, every = (x if walked == N else x.swapaxes(1, 2) for x in (some, every))
    steps = jnp.arange(count := some.shape[2], dtype=jnp.int32)[None, None]

    def first(x: jax.Array) -> jax.Array:
        return jnp.where(x, steps, count).min(2, keepdims=True)

    last, clear = jnp.where(some, steps + 1, 0).max(2, keepdims=True), first(every)
    return (
        jnp.concatenate([first(some), last, clear, first(~every & (steps > clear))], 2)
        * extents[walked]
    )


def _tiled(reduce: Any, x: jax.Array, dim: int, extent: int) -> jax.Array:
    """Reduces each tile along an axis, unless that is broadcast."""
    if x.shape[dim] == 1:
        return x
    widths = [(0, -size % extent * (own == dim)) for own, size in enumerate(x.shape)]
    x = jnp.pad(x, widths, mode="edge")
    return reduce(x.reshape(*x.shape[:dim], -1, extent, *x.shape[dim + 1 :]), dim + 1)
