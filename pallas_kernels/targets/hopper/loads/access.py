"""How a consumer reaches a view's cells: in a stage, or straight in global memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.block.machine import TILE, Cells, Shared
from pallas_kernels.targets.hopper.block.role import Role
from pallas_kernels.targets.hopper.layout import arithmetic, registers
from pallas_kernels.targets.hopper.layout.registers import Line, Value
from pallas_kernels.targets.hopper.plan.scale_buffers import ScaleBuffer
from pallas_kernels.targets.hopper.plan.stages import ATOM, WGMMA_ROWS

type Sides = tuple[Axis | None, Axis | None]  # The axes along the registers' rows and columns.


def shared(role: Role, view: ir.View, slot: Index, contracted: Axis | None = None) -> Shared:
    """This consumer's part of a staged view."""
    panels = role.plan.panels[view.own_stage]
    is_private = view.own_stage.is_put and view.stage not in role.plan.pooled
    own = {} if is_private else {d: role.position[d] for d in role.roles.cooperating}
    row, column = (partitions.origin(axis, own) + view.part.get(axis, 0) for axis in panels.axes)
    major, minor = panels.axes
    shape = view.tile[major], view.tile[minor]
    return Shared(
        role.block.smem[view.stage], panels, slot, (row, column), shape, int(contracted != major)
    )


def load_staged(tile: Shared, view: ir.View) -> jax.Array:
    panels, (row, column), (rows, columns) = tile.panels, tile.start, tile.shape
    registers.require_fits(tile.shape)
    if panels.axes != view.tile.axes:
        raise NotImplementedError(
            f"load: {view.operand.name} is staged as {panels.axes}, for a product that needs that; "
            "load it from a window that is not staged."
        )
    first = indices.div(column, panels.width)
    parts = [
        plgpu.load(
            tile.ref.at[tile.slot, first + number, pl.ds(row, rows)], layout=TILE, optimized=False
        )
        for number in range(indices.cdiv(columns, panels.width))
    ]
    return jnp.concatenate(parts, axis=1)[:, :columns]


def load_vector(role: Role, view: ir.View, buffer: ScaleBuffer, slot: Index) -> Line:
    """A vector that was fetched ahead. It is read now for both sides, of which one will be used."""
    ((axis, extent),) = view.tile.items()
    start = partitions.origin(axis, {d: role.position[d] for d in role.roles.cooperating})
    ref = role.block.smem[buffer].at[slot, pl.ds(start, extent)]
    fitting = [side for side, multiple in enumerate((WGMMA_ROWS, ATOM)) if extent % multiple == 0]
    vectors = {side: role.block.machine.vector(ref, side) for side in fitting}

    def make(side: int) -> jax.Array:
        registers.require_fits(along(extent, side))
        return vectors[side]

    return Line(make)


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

    def limit(axis: Axis | None) -> tuple[Index, Index] | None:
        if axis is None or (axis not in limits and placed is True):
            return None
        low, high = limits.get(axis, (0, role.partition.sizes[axis]))
        return low - origin[axis], indices.select(placed, high, low) - origin[axis]

    rows, minor = sides
    alignment = 0
    if minor is not None and minor == stored.axes[-1]:
        steps = (
            stored[minor],
            role.partition.sizes[minor],
            view.offsets.get(minor, 0),
            role.partition.tile[minor],
        )
        elements = 1 if minor in view.bounds else math.gcd(*steps, start.get(minor, 0))
        alignment = math.gcd(16, elements * view.operand.dtype.itemsize)
    row_dim, column_dim = (None if axis is None else stored.axes.index(axis) for axis in sides)
    return Cells(
        role.block.gmem[view.operand],
        tuple(indices.div(at, view.operand.per.get(axis, 1)) for axis, at in origin.items()),
        (row_dim, column_dim),
        extents.only(axis for axis in sides if axis).shape,
        (limit(rows), limit(minor)),
        alignment,
    )


def scalar_cell(role: Role, view: ir.View) -> Any:
    """The ref of a view that is one element, moved inside the array if it is outside."""
    stored = role.plan.storage[view.operand].extents
    index = (
        indices.minimum(indices.maximum(role.origin(view, a), 0), stored[a] - 1) for a in stored
    )
    return role.block.gmem[view.operand].at[tuple(index) or (0,)]


def read(role: Role, view: ir.View, place: Cells) -> jax.Array:
    """Loads cells through the view's read functions."""
    extents = iter(place.shape)
    registers.require_fits([None if dim is None else next(extents) for dim in place.dims])
    value = role.block.machine.load(place)
    if not view.reads:
        return value
    value = through(role, view, value, place.layout)
    limits = [limit for dim, limit in zip(place.dims, place.limits, strict=True) if dim is not None]
    return zero_outside(value, limits, place.layout)


def through(role: Role, view: ir.View, value: jax.Array, layout: Any) -> jax.Array:
    for function in view.reads:
        (result,) = registers.elementwise_in(role.block, layout).call(function, value)
        value = (
            result
            if jnp.shape(result) == value.shape
            else arithmetic.splat(result, value.shape, layout)
        )
    return value


def zero_outside(
    value: jax.Array, limits: Sequence[tuple[Index, Index] | None], layout: Any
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


def load_direct(role: Role, view: ir.View) -> Value:
    """A whole view that has no stage."""
    if len(view.tile) > 2:
        raise NotImplementedError(
            f"load: the tile of {view.operand.name} is [{view.tile}]; the hopper backend loads at "
            "most two axes. Make the others batches, or pick them with at()."
        )
    axes = tuple(axis for axis in view.tile if view.tile[axis] > 1)
    if not axes:
        value = through(role, view, scalar_cell(role, view)[...], None)
        return arithmetic.select(jnp.asarray(is_placed(role, view)), value, jnp.zeros_like(value))
    if len(axes) == 2:
        return read(role, view, cells(role, view, axes, Space(), view.tile))
    position = role.position

    def make(side: int) -> jax.Array:
        with role.moved(position):
            return read(role, view, cells(role, view, along(axes[0], side), Space(), view.tile))

    if len(view.tile) == 1:
        return Line(make)
    return Line.of(make(side := view.tile.axes.index(axes[0])), side)


def along[T](axis: T, side: int) -> tuple[T | None, T | None]:
    return (None, axis) if side else (axis, None)
