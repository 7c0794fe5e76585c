"""The kernel that merges the partial results that workers left in a workspace, by any monoid.

It has levels of its own: a block takes a few neighbouring cells, and its threads share the parts.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Space
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.targets import elementwise, ir
from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.emit.kernels import Launcher, Memory, Types
from pallas_kernels.targets.hopper.layout import layouts, reductions
from pallas_kernels.targets.hopper.layout.arrays import Arrays
from pallas_kernels.targets.hopper.layout.body import identity
from pallas_kernels.targets.hopper.layout.layouts import AxisLayout, Cut, Threads
from pallas_kernels.targets.hopper.layout.machine import EXCHANGED
from pallas_kernels.targets.hopper.layout.tiles import TileLayouts
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.resources import Buffer
from pallas_kernels.targets.hopper.worker.worker import RANK, Worker

_BLOCK = 2 * THREADS


class SecondPass:
    """For the `drains` of one split whose outputs have the same tile."""

    def __init__(self, plan: KernelPlan, drains: Sequence[ir.Drain]) -> None:
        self.plan, self.keys = plan, {drain.epilogue.code for drain in drains}
        partition, out = plan.program.partition, drains[0].outs[0]
        whole = [axis for axis, extent in out.tile.items() if extent == partition.tile[axis]]
        width = math.gcd(out.tile[whole[-1]], LANES_PER_WARP) if whole else 1
        steps = dict.fromkeys(whole, 1) | dict.fromkeys(whole[-1:], width)
        self.placing = [d for d in partition.digits if d.scope and d not in partition.layout]
        self.digits = (
            *(digit for digit in self.placing if digit.axis in out.axes),
            *(Digit(a, -1, Scope.LANES, out.tile[a] // step, step) for a, step in steps.items()),
        )
        cells, lanes = Cut(1, width, 1, LANES_PER_WARP), LANES_PER_WARP // width
        cuts = (
            Cut(width, lanes, 1, LANES_PER_WARP),
            Cut(LANES_PER_WARP, _BLOCK // LANES_PER_WARP, lanes, _BLOCK),
        )
        self.ranks = AxisLayout(plan.workspace(drains[0])[0], tuple(c for c in cuts if c.count > 1))
        axes = {axis: layouts.along(extent) for axis, extent in partition.tile.items()}
        axes |= dict.fromkeys(whole) | dict.fromkeys(whole[-1:], layouts.along(width, [cells]))
        self.tiles = TileLayouts(plan.program, Threads(_BLOCK, _BLOCK, (cells, *cuts), ()), axes)

    def run(self, launcher: Launcher, given: Memory, made: Types) -> Memory:
        program = self.plan.program
        code = program.body.needed_for(
            lambda op: isinstance(op, ir.Drain) and op.epilogue.code in self.keys
        )

        groups = program.partition.groups
        every_group = groups and (0, program.partition.sizes[groups.axis])

        def work(arrays: Arrays, gmem: Memory, worker: Any) -> None:
            position = {**dict.fromkeys(self.placing, 0), **partitions.place(self.digits, worker)}
            finisher = _Finisher(self.plan, arrays, gmem, position, every_group)
            finisher.tiles, finisher.ranks = self.tiles, self.ranks
            finisher.run(code, ())

        shared = {"exchange": Buffer("reductions", (1, 2, EXCHANGED, _BLOCK))}
        name, workers = f"{program.name}_merge", partitions.count(self.digits)
        return launcher.run_threads(work, given, made, shared, name, workers, self.tiles.threads)


class _Finisher(Worker[KernelPlan]):
    ranks: AxisLayout

    def staged(self, view: ir.View) -> None:
        return None

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name not in (*elementwise.PRIMITIVES, *elementwise.CALLS, ir.tile_p.name, *_SHAPING):
            raise NotImplementedError(
                f"{self.program.name}: an argument of a drain that a second pass merges is made by "
                f"{name!r}; it must be elementwise, so compute it before the kernel."
            )
        return super().equation(equation, args)

    def drain(self, operation: ir.Drain) -> None:
        arrays, tile, totals = self.arrays, operation.outs[0].tile, {}
        for group, code in self.program.merges(operation.accumulators).items():
            parts = []
            for acc in group:
                region = self.workspace(operation, acc, 0, self.tiles.of(tile))
                region = dataclasses.replace(region, axes={RANK: self.ranks, **region.axes})
                part, inside = region.load(arrays), region.inside(arrays)
                parts.append(part if inside is True else arrays.select(inside, part, identity(acc)))
            combine = self.lowering.combining(code)
            own = reductions.in_thread(arrays, combine, parts, [0])
            merged = reductions.across(arrays, combine, own, self.ranks.cuts)
            for acc, total in zip(group, merged, strict=True):
                totals[acc] = self.arranged(total, Space(tile), acc.tile)
        self.finish(operation, totals)


_SHAPING = "broadcast_in_dim", "reshape", "squeeze"
