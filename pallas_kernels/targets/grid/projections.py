"""Reads a projected tile. Its block holds the whole of each axis that is projected onto."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.grid.memory import Memory


def read(worker: evaluator.Evaluator, memory: Memory, view: ir.View) -> tuple[jax.Array, Any]:
    """The tile, and which of its cells were inside the array."""
    projection, tile = view.projection, view.tile
    assert projection is not None
    ref, stored = memory.refs[view.operand], view.operand.extents
    held = dict(zip(stored, ref.shape, strict=True))
    starts = {
        a: memory.start(worker.origin(view, a), view.operand, a, n)
        for a, n in held.items()
        if a not in projection.targets
    }

    def projected(places: Mapping[Axis, Any]) -> dict[Axis, Any]:
        coordinates = (
            jnp.int32(worker.origin(view, a) + places.get(a, 0)) for a in projection.axes
        )
        found = evaluator.Broadcasting().call(projection.function, *coordinates)
        return dict(zip(projection.targets, found, strict=True))

    every = {
        axis: lax.broadcasted_iota(jnp.int32, tile.shape, dim) for dim, axis in enumerate(tile)
    }
    found = projected(every)
    inside = evaluator.conjunction(
        [evaluator.inside(at, (0, stored[a])) for a, at in found.items()]
    )
    if memory.can_gather:
        index = found | {axis: start + every.get(axis, 0) for axis, start in starts.items()}
        return jnp.broadcast_to(
            ref[...].at[tuple(map(index.get, stored))].get(mode="clip"), tile.shape
        ), inside
    walked = tile.only(projection.axes)
    kept = tile.only(axis for axis in stored if axis not in walked)

    def take(number: Any, value: jax.Array) -> jax.Array:
        places = dict(zip(walked, indices.unravel(number, walked.shape), strict=True))
        index = projected(places) | {a: start + places.get(a, 0) for a, start in starts.items()}
        cells = (
            pl.ds(index[a], kept[a]) if a in kept else jnp.clip(index[a], 0, held[a] - 1)
            for a in stored
        )
        part = ref[tuple(cells)].transpose([kept.axes.index(a) for a in tile if a in kept])
        is_here = evaluator.conjunction([every[axis] == at for axis, at in places.items()])
        return jnp.where(is_here, part.reshape([kept.get(axis, 1) for axis in tile]), value)

    return lax.fori_loop(0, math.prod(walked.shape), take, jnp.zeros(tile.shape, ref.dtype)), inside
