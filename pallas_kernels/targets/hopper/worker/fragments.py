"""Fragments: tiles in wgmma's layout, as the arrays that Mosaic has for it.

Products and drains work on these. They are the very registers of an `Array` in that layout, so the
body takes them over, and hands them back, at no cost.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator
from pallas_kernels.targets.hopper.layout import arithmetic
from pallas_kernels.targets.hopper.worker.machine import TILE


def filled(value: Any, shape: tuple[int, ...]) -> jax.Array:
    """A tile, of a scalar or of itself."""
    return value if jnp.ndim(value) else arithmetic.splat(value, shape, TILE)


def spread(vector: jax.Array, side: int, shape: tuple[int, ...]) -> jax.Array:
    """A tile of a vector that lies along its rows (0) or its columns (1)."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (side,)), TILE)


def joined(pieces: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """A tile, of its pieces in row-major order."""
    bands = itertools.batched(pieces, shape[1] // pieces[0].shape[1])
    return jnp.concatenate([jnp.concatenate(band, axis=1) for band in bands])


def zero_outside(
    value: jax.Array, limits: Sequence[tuple[Index, Index] | None], layout: Any = TILE
) -> jax.Array:
    inside = [
        evaluator.inside(plgpu.broadcasted_iota(jnp.int32, value.shape, side, layout=layout), limit)
        for side, limit in enumerate(limits)
        if limit
    ]
    if not inside:
        return value
    zeros = arithmetic.splat(jnp.zeros((), value.dtype), value.shape, layout)
    return arithmetic.select(evaluator.conjunction(inside), value, zeros)
