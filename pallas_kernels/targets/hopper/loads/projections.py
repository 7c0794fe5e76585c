"""Where the rows of a projected stage come from. Each of a filler's threads finds one or two."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.arch import THREADS, TMA_ALIGNMENT
from pallas_kernels.targets.hopper.layout import arithmetic
from pallas_kernels.targets.hopper.worker.machine import Rows
from pallas_kernels.targets.hopper.worker.role import Role

_MAX_WORDS = 2**31


def rows(role: Role, view: ir.View) -> Rows:
    projection, panels = view.projection, role.plan.panels[view.own_stage]
    assert projection is not None
    (major, minor), stored = panels.axes, role.plan.storage[view.operand].extents
    words = stored[minor] * panels.dtype.itemsize // TMA_ALIGNMENT
    if math.prod(stored.shape[:-1]) * words >= _MAX_WORDS:
        raise NotImplementedError(
            f"{role.program.name}: {view.operand.name} is projected, and the most that can be is "
            f"{_MAX_WORDS * TMA_ALIGNMENT} bytes; split it."
        )
    count = indices.round_up(panels.rows, THREADS)
    layout = plgpu.Layout.WG_STRIDED((count,), 1)
    index: dict[Any, Any] = {axis: jnp.int32(role.origin(view, axis)) for axis in view.axes}
    index[major] += role.block.machine.row_numbers(count)
    inside = [
        evaluator.inside(index[a], ends) for a, ends in role.limits(view).items() if a != minor
    ]
    found = role.arithmetic(layout).call(projection.function, *map(index.get, projection.axes))
    index |= dict(zip(projection.targets, found, strict=True))
    inside += [evaluator.inside(index[axis], (0, stored[axis])) for axis in projection.targets]
    nowhere = arithmetic.splat(jnp.int32(-1), (count,), layout)
    row = indices.ravel([index[axis] for axis in stored.axes[:-1]], stored.shape[:-1])
    starts = jnp.where(evaluator.conjunction(inside), row * words, nowhere)
    return Rows(role.block.gmem[view.operand], plgpu.layout_cast(starts, layout), index[minor])
