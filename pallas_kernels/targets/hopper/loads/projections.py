"""Where the rows of a projected stage come from. Each of a filler's threads finds one or two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.space.axes import Axis
from pallas_kernels.space.device import LANES_PER_WARP, WARPS_PER_WARPGROUP
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.arch import THREADS, TMA_ALIGNMENT
from pallas_kernels.targets.hopper.layout import regions
from pallas_kernels.targets.hopper.layout.layouts import AxisLayout, Cut
from pallas_kernels.targets.hopper.worker.machine import Rows
from pallas_kernels.targets.hopper.worker.role import Role

_MAX_WORDS = 2**31
# Neighbouring rows go to different warps, so that a short stage keeps all four busy.
_CUTS = (
    Cut(unit=LANES_PER_WARP, count=WARPS_PER_WARPGROUP, stride=1, period=THREADS),
    Cut(unit=1, count=LANES_PER_WARP, stride=WARPS_PER_WARPGROUP, period=LANES_PER_WARP),
)


class _Projector(evaluator.Interpreter):
    """Runs a projection for a stage's rows. Its tables give `known` entries, while those last."""

    def __init__(self, role: Role, view: ir.View, known: Sequence[Any] = ()) -> None:
        assert view.projection is not None
        self.role, self.entries, self._lookups = role, list(known), 0
        panels, projection = role.plan.panels[view.own_stage], view.projection
        self.layout = (AxisLayout(panels.rows, _CUTS),)
        self.index: dict[Axis, Any] = {a: jnp.int32(role.origin(view, a)) for a in view.axes}
        self.index[panels.axes[0]] = role.arrays.indices(self.index[panels.axes[0]], self.layout, 0)
        found = self.call(projection.function, *map(self.index.get, projection.axes))
        self.index |= dict(zip(projection.targets, found, strict=True))

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive is not ir.tile_p:
            return self.role.primitive(equation, args)
        if self._lookups == len(self.entries):
            self.entries += self.role.lookup(ir.operation_of(equation, args))
        self._lookups += 1
        return [self.entries[self._lookups - 1]]


def entries(role: Role, view: ir.View) -> list[Any]:
    """Starts the loads of all that `rows` reads from tables."""
    reads_tables = view.projection and any(view.projection.function.code.operations())
    return _Projector(role, view).entries if reads_tables else []


def rows(role: Role, view: ir.View, known: Sequence[Any]) -> Rows:
    """`known` are the view's `entries`, if they were loaded ahead."""
    assert view.projection is not None
    panels, stored = role.plan.panels[view.own_stage], role.plan.storage[view.operand].extents
    minor, arrays = panels.axes[1], role.arrays
    words = stored[minor] * panels.dtype.itemsize // TMA_ALIGNMENT
    if math.prod(stored.shape[:-1]) * words >= _MAX_WORDS:
        raise NotImplementedError(
            f"{role.program.name}: {view.operand.name} is projected, and the most that can be is "
            f"{_MAX_WORDS * TMA_ALIGNMENT} bytes; split it."
        )
    projector = _Projector(role, view, known)
    limits = {axis: ends for axis, ends in role.limits(view).items() if axis != minor}
    limits |= {axis: (0, stored[axis]) for axis in view.projection.targets}
    index, start = projector.index, jnp.int32(0)
    inside = [arrays.map(regions.between, index[a], *map(jnp.int32, x)) for a, x in limits.items()]
    for axis in stored.axes[:-1]:
        start = arrays.map(lambda x, y, n=stored[axis]: x * n + y, start, index[axis])
    start = arrays.map(lambda row: row * words, start)
    starts = arrays.select(regions.all_of(arrays, inside), start, jnp.int32(-1))
    return Rows(role.gmem[view.operand], arrays.filled(starts, projector.layout), index[minor])
