"""Reads and writes a projected tile. Its block holds the whole of each axis projected onto.

The interpreter gathers and scatters. A TPU can do neither, so it takes a row at a time.
"""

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


class _Places:
    """Where the cells of a view's tile lie in its operand's block."""

    def __init__(self, worker: evaluator.Evaluator, memory: Memory, view: ir.View) -> None:
        assert view.projection is not None
        self.worker, self.memory, self.view = worker, memory, view
        self.projection, self.ref, tile = view.projection, memory.refs[view.operand], view.tile
        self.held = dict(zip(view.operand.extents, self.ref.shape, strict=True))
        self.every = {
            axis: lax.broadcasted_iota(jnp.int32, [n if a == axis else 1 for a in tile], dim)
            for dim, (axis, n) in enumerate(tile.items())
        }
        self.rows = tile.only(self.projection.axes)
        self.row = tile.only(axis for axis in self.held if axis not in self.rows)

    def of(self, cells: Mapping[Axis, Any]) -> tuple[tuple[Any, ...], Any]:
        """The indices of those cells of the tile, and whether they are inside the array."""
        worker, memory, view, projection = self.worker, self.memory, self.view, self.projection
        run = evaluator.Broadcasting(lambda read: [memory.entries(read.table, read.index)])
        coordinates = (jnp.int32(worker.origin(view, a) + cells.get(a, 0)) for a in projection.axes)
        results = run.call(projection.function, *coordinates)
        found = dict(zip(projection.targets, results, strict=True))
        inside = [evaluator.inside(at, (0, self.held[axis])) for axis, at in found.items()]
        index = tuple(
            jnp.clip(found[a], 0, n - 1)
            if a in found
            else memory.start(worker.origin(view, a), view.operand, a, n) + cells.get(a, 0)
            for a, n in self.held.items()
        )
        return index, evaluator.conjunction(inside)

    def of_row(self, number: Any) -> tuple[Any, Any]:
        """One row's part of the block; and which cells of the tile it is, if it is inside."""
        cells = dict(zip(self.rows, indices.unravel(number, self.rows.shape), strict=True))
        index, inside = self.of(cells)
        window = (
            pl.ds(at, self.row[a]) if a in self.row else jnp.clip(at, 0, n - 1)
            for at, (a, n) in zip(index, self.held.items(), strict=True)
        )
        is_here = [self.every[axis] == at for axis, at in cells.items()]
        return self.ref.at[tuple(window)], evaluator.conjunction([*is_here, inside])


def read(worker: evaluator.Evaluator, memory: Memory, view: ir.View) -> tuple[jax.Array, Any]:
    """The tile, and which of its cells were inside the array."""
    places, tile = _Places(worker, memory, view), view.tile
    if memory.can_gather:
        index, inside = places.of(places.every)
        return jnp.broadcast_to(places.ref[...].at[index].get(mode="clip"), tile.shape), inside

    def take(number: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        window, is_here = places.of_row(number)
        row = window[...].transpose([places.row.axes.index(a) for a in tile if a in places.row])
        row = row.reshape([places.row.get(axis, 1) for axis in tile])
        return jnp.where(is_here, row, state[0]), jnp.where(is_here, 1, state[1])

    start = jnp.zeros(tile.shape, places.ref.dtype), jnp.zeros(tile.shape, jnp.int32)
    value, inside = lax.fori_loop(0, math.prod(places.rows.shape), take, start)
    return value, inside != 0


def write(
    worker: evaluator.Evaluator,
    memory: Memory,
    view: ir.View,
    value: jax.Array,
    counts: Any,
    add: bool,
) -> None:
    """Stores or adds the cells that are inside the array, of those where `counts` holds."""
    places, tile = _Places(worker, memory, view), view.tile
    if memory.can_gather:
        (first, *rest), inside = places.of(places.every)
        first = jnp.where(inside & counts, first, places.ref.shape[0])
        cells = places.ref[...].at[tuple(jnp.broadcast_to(x, tile.shape) for x in (first, *rest))]
        places.ref[...] = (cells.add if add else cells.set)(value, mode="drop")
        return
    dims = [dim for dim, axis in enumerate(tile) if axis in places.rows]
    order = [[axis for axis in tile if axis in places.row].index(axis) for axis in places.row]

    def put(number: Any, _: None) -> None:
        window, is_here = places.of_row(number)
        is_here = jnp.broadcast_to(is_here & counts, tile.shape)
        row, has_row = (
            jnp.where(is_here, x, 0).sum(dims, x.dtype).transpose(order)
            for x in (value, jnp.ones(tile.shape, jnp.int32))
        )
        window[...] = jnp.where(has_row != 0, window[...] + row if add else row, window[...])

    lax.fori_loop(0, math.prod(places.rows.shape), put, None)
