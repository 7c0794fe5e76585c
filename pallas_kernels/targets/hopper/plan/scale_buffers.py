"""Scales and vectors that are staged beside tiles."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Space
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import MAX_BOX, SWIZZLES, THREADS, TMA_ALIGNMENT
from pallas_kernels.targets.hopper.plan.specialization import WarpSpecialization

_MAX_BY_THREADS = 8 * THREADS  # Elements. A filler has few registers to hold them in.


@dataclasses.dataclass(frozen=True)
class ScaleBuffer:
    """The `extents` of `scale`, or of a vector, that one slot of `stage` needs, unswizzled."""

    stage: ir.Stage | None
    scale: ir.Operand
    extents: Space
    by_threads: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extents.shape or (1,)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.scale.dtype.itemsize


def scale_buffers_of(program: ir.Program, roles: WarpSpecialization) -> Iterator[ScaleBuffer]:
    """Scales that get no buffer are read from global memory, whose latency then shows."""
    views = [(load.view, bool(load.view.ahead)) for load in program.all(ir.Load)]
    views += [(v, not mma.decoded) for mma in program.all(ir.Mma) for v in ir.views_read(mma)]
    for view, is_long in views:
        packing, stage = view.operand.packing, view.stage or view.ahead
        parts = [view.operand] if view.ahead else (*view.scales, packing and packing.zeros)
        for scale in filter(None, parts):
            if (extents := _extents(program, roles, view, scale)) is None:
                continue
            if box := _box(program, view, scale, extents):
                yield ScaleBuffer(stage, scale, box, by_threads=False)
            # A filler waits for what its threads load, which only a long step leaves time for.
            elif is_long and math.prod(extents.shape) <= _MAX_BY_THREADS:
                yield ScaleBuffer(stage, scale, extents, by_threads=True)


def _extents(
    program: ir.Program, roles: WarpSpecialization, view: ir.View, scale: ir.Operand
) -> Space | None:
    """The scales of one stage, if their blocks line up with every stage in the same way."""
    extents = {}
    for axis in (axis for axis in scale.axes or () if axis in view.tile):
        extent = view.tile[axis] * roles.readers_along(axis)
        per = scale.per.get(axis, 1)
        if (extent % per and per % extent) or (per > 1 and program.partition.is_ragged(axis)):
            return None
        extents[axis] = indices.cdiv(extent, per)
    return Space(extents)


def _box(program: ir.Program, view: ir.View, scale: ir.Operand, extents: Space) -> Space | None:
    """The extents of one TMA copy that has them, if there is one."""
    if not scale.axes or (minor := scale.axes[-1]) not in view.tile:
        return None
    box, itemsize = dict(extents), scale.dtype.itemsize
    rows = box[minor], scale.shape[-1], view.offsets.get(minor, 0)
    if program.partition.is_ragged(minor) or any(n * itemsize % TMA_ALIGNMENT for n in rows):
        return None
    while math.prod(box.values()) * itemsize % SWIZZLES[0]:  # Of each slot's address.
        box[minor] *= 2
    return Space(box) if max(box.values()) <= MAX_BOX else None
