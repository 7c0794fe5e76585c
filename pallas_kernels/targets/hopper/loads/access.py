"""Where a view's cells lie, in a stage and in global memory, and how a consumer reads a stage."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.arrays import Array
from pallas_kernels.targets.hopper.worker.machine import TILE, Cells, Shared
from pallas_kernels.targets.hopper.worker.role import Role

type Sides = tuple[Axis, Axis]  # The axes along the registers' rows and columns.


def shared(role: Role, view: ir.View, slot: Index, contracted: Axis | None = None) -> Shared:
    """This consumer's part of a staged view."""
    panels = role.plan.panels[view.own_stage]
    is_private = view.own_stage.is_put and view.stage not in role.plan.pooled
    starts = {axis: 0 if is_private else role.start_in_stage(axis) for axis in panels.axes}
    row, column = (start + view.part.get(axis, 0) for axis, start in starts.items())
    major, minor = panels.axes
    shape = view.tile[major], view.tile[minor]
    return Shared(
        role.block.smem[view.stage], panels, slot, (row, column), shape, int(contracted != major)
    )


def load_staged(role: Role, view: ir.View, slot: Index) -> jax.Array:
    """A staged view, as the rows and columns of its panels."""
    tile = shared(role, view, slot)
    panels, (row, column), (rows, columns) = tile.panels, tile.start, tile.shape
    first = indices.div(column, panels.width)
    parts = [
        plgpu.load(
            tile.ref.at[tile.slot, first + number, pl.ds(row, rows)], layout=TILE, optimized=False
        )
        for number in range(indices.cdiv(columns, panels.width))
    ]
    return jnp.concatenate(parts, axis=1)[:, :columns]


def load_vector(role: Role, view: ir.View, slot: Index) -> list[Array]:
    """A vector that was fetched ahead, along each side of a tile that it could lie along."""
    ((axis, extent),), buffer = view.tile.items(), role.plan.scale_buffers[view.ahead, view.operand]
    ref = role.block.smem[buffer].at[slot, pl.ds(role.start_in_stage(axis), extent)]
    return [
        role.array_of(role.block.machine.vector(ref, side), side) for side in layouts.sides(extent)
    ]


def is_placed(role: Role, view: ir.View) -> Any:
    """Whether the single indices of a view are inside their limits."""
    limits = role.limits(view).items()
    return evaluator.conjunction(
        [
            evaluator.inside(role.origin(view, axis), limit)
            for axis, limit in limits
            if axis not in view.tile
        ]
    )


def cells(role: Role, view: ir.View, sides: Sides, start: Space, extents: Space) -> Cells:
    """The part of a view that begins at `start` in it and has `extents`, in global memory."""
    stored = role.plan.storage[view.operand].extents
    origin = {axis: role.origin(view, axis) + start.get(axis, 0) for axis in stored}
    limits, placed = role.limits(view), is_placed(role, view)

    def limit(axis: Axis) -> tuple[Index, Index] | None:
        if axis not in limits and placed is True:
            return None
        low, high = limits.get(axis, (0, role.partition.sizes[axis]))
        return low - origin[axis], indices.select(placed, high, low) - origin[axis]

    rows, minor = sides
    alignment = 0
    if minor == stored.axes[-1]:
        steps = (
            stored[minor],
            role.partition.sizes[minor],
            view.offsets.get(minor, 0),
            role.partition.tile[minor],
        )
        elements = 1 if minor in view.bounds else math.gcd(*steps, start.get(minor, 0))
        alignment = math.gcd(16, elements * view.operand.dtype.itemsize)
    return Cells(
        role.block.gmem[view.operand],
        tuple(indices.div(at, view.operand.per.get(axis, 1)) for axis, at in origin.items()),
        (stored.axes.index(rows), stored.axes.index(minor)),
        extents.only(sides).shape,
        (limit(rows), limit(minor)),
        alignment,
    )
