"""What TMA cannot do to a stage: run-time bounds, read functions, and rounding after them.

Consumers change the stage in place once it has landed, each taking a share of its rows. The
previous step's product is still running meanwhile.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.arch import THREADS, WORD_BYTES
from pallas_kernels.targets.hopper.layout import arithmetic
from pallas_kernels.targets.hopper.loads import access
from pallas_kernels.targets.hopper.plan.stages import Panels
from pallas_kernels.targets.hopper.worker import fragments
from pallas_kernels.targets.hopper.worker.role import Role

_FAR = 2**31 - 1


def fix_up(role: Role, views: Sequence[ir.View], slot: Index, reader: Index) -> None:
    """Does to the stages of `views` what the plan's `fixups` say."""
    work = [
        (dataclasses.replace(view, bounds={a: view.bounds[a] for a in fixup.bounded}), fixup)
        for view in views
        if (fixup := role.plan.fixups.get(view.stage or view.ahead))
    ]
    if not work:
        return
    with role.moved(dict.fromkeys(role.roles.cooperating, 0)):
        is_always = any(fixup.is_always for _, fixup in work)

        @pl.when(is_always or evaluator.conjunction([_is_inside(role, v) for v, _ in work]) ^ True)
        def _() -> None:
            for view, fixup in work:
                _METHODS[fixup.method](role, view, slot, reader)
            plgpu.commit_smem()
            role.block.meet()


def _clear_rows(role: Role, view: ir.View, slot: Index, reader: Index) -> None:
    ((axis, bounds),) = view.bounds.items()
    low, high = (end - role.origin(view, axis) for end in bounds)
    tile = access.shared(role, view, slot)
    role.block.machine.clear(tile, (low, high), reader, role.roles.readers)


def _clear_vector(role: Role, view: ir.View, slot: Index, reader: Index) -> None:
    (axis,), buffer = view.tile, role.plan.scale_buffers[view.ahead, view.operand]
    ends = (end - role.origin(view, axis) for end in view.bounds.get(axis, (0, _FAR)))
    low, high = (indices.select(access.is_placed(role, view), end, 0) for end in ends)
    role.block.machine.clear_vector(role.block.smem[buffer].at[slot], (low, high), reader)


def _round_to_tf32(value: jax.Array) -> jax.Array:
    """Tensor cores drop the low 13 bits of a float32. Rounding first removes that bias."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    # From here up, adding would carry into infinity, or through a NaN into the sign.
    carries = (bits & 0x7FFFFFFF) >= 0x7F7FF000
    return lax.bitcast_convert_type(
        lax.select(carries, bits, (bits + 0x1000) & ~0x1FFF), jnp.float32
    )


def _is_inside(role: Role, view: ir.View) -> Any:
    """Whether the bounds cut nothing off the stage that the array's edge does not."""
    conditions = []
    for axis, (start, stop) in view.bounds.items():
        origin = role.origin(view, axis)
        extent = view.tile.get(axis, 1) * role.roles.readers_along(axis)
        end = indices.minimum(origin + extent, role.partition.sizes[axis])
        conditions += [start <= origin, end <= stop]
    return evaluator.conjunction(conditions)


def _rewrite(role: Role, view: ir.View, slot: Index, reader: Index) -> None:
    panels, readers = role.plan.panels[view.own_stage], role.roles.readers
    rows = math.gcd(panels.rows, THREADS * WORD_BYTES // panels.swizzle)
    layout = _layout(panels, rows)
    limits, placed = role.limits(view), access.is_placed(role, view)
    chunks = panels.rows // rows

    def rewrite(number: Index, _: None) -> None:
        panel, chunk = indices.unravel(number * readers + reader, (panels.count, chunks))
        ref = role.block.smem[view.stage].at[slot, panel, pl.ds(chunk * rows, rows)]
        value = plgpu.load(ref, layout=layout, optimized=False)
        for function in view.reads:
            (value,) = role.arithmetic(layout).call(function, value)
            value = value if jnp.ndim(value) else arithmetic.splat(value, ref.shape, layout)
        value = _round_to_tf32(value) if panels.tf32 == "by_consumers" else value
        relative = []
        for axis, start in zip(panels.axes, (chunk * rows, panel * panels.width), strict=True):
            low, high = limits.get(axis, (0, role.partition.sizes[axis]))
            origin = role.origin(view, axis) + start
            needed = axis in limits or placed is not True
            relative.append(
                (low - origin, indices.select(placed, high, low) - origin) if needed else None
            )
        ref[...] = fragments.zero_outside(value, relative, layout)

    total = panels.count * chunks
    if total % readers:
        lax.fori_loop(0, indices.cdiv(total - reader, readers), rewrite, None)
    else:
        lax.fori_loop(0, total // readers, rewrite, None, unroll=math.gcd(total // readers, 4))


def _layout(panels: Panels, rows: int) -> Any:
    """Deals `rows` of a panel to a warpgroup's threads in address order, a word to each."""
    length = rows * panels.width // THREADS
    if length < 2:
        raise NotImplementedError(
            f"kernel: a stage of {panels.rows} rows of {panels.width} elements is too narrow for "
            f"within() or map(); give it a multiple of {2 * THREADS // panels.width} rows, or "
            "wider ones."
        )
    tiling = plgpu.Tiling(((rows, panels.width), (rows // 4, panels.width), (length,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


_METHODS = {"clear rows": _clear_rows, "clear cells": _clear_vector, "rewrite": _rewrite}
