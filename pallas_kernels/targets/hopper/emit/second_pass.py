"""The kernel that merges what blocks left in the workspace, and finishes their drains.

It has levels of its own: a block takes a few neighbouring cells, and its threads share the ranks.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Space
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.targets import elementwise, ir
from pallas_kernels.targets.hopper.emit.worker import RANK, Worker
from pallas_kernels.targets.hopper.layout.arrays import Arrays, AxisLayout, Cut
from pallas_kernels.targets.hopper.layout.machine import Machine
from pallas_kernels.targets.hopper.layout.primitives import Values
from pallas_kernels.targets.hopper.layout.reductions import Reductions
from pallas_kernels.targets.hopper.plan.specialization import THREADS
from pallas_kernels.targets.hopper.plan.threads import Plan

BLOCK = 2 * THREADS


class SecondPass:
    """For the `drains` of one split whose outputs have the same tile."""

    def __init__(self, plan: Plan, drains: Sequence[ir.Drain]) -> None:
        self.plan, self.keys = plan, {drain.epilogue.code for drain in drains}
        partition, out = plan.program.partition, drains[0].outs[0]
        self.ranks = plan.workspace(drains[0])[0]
        whole = [axis for axis, extent in out.tile.items() if extent == partition.tile[axis]]
        width = math.gcd(out.tile[whole[-1]], LANES_PER_WARP) if whole else 1
        steps = dict.fromkeys(whole, 1) | dict.fromkeys(whole[-1:], width)
        self.digits = (
            *(digit for digit in partition.launch_digits if digit.axis in out.axes),
            *(Digit(a, -1, Scope.LANES, out.tile[a] // step, step) for a, step in steps.items()),
        )
        cells = Cut(1, width, 1, LANES_PER_WARP)
        self.spreads = dict.fromkeys(whole) | dict.fromkeys(whole[-1:], AxisLayout((0,), (cells,)))
        lanes = LANES_PER_WARP // width
        self.cuts = (
            Cut(width, lanes, 1, LANES_PER_WARP),
            Cut(LANES_PER_WARP, BLOCK // LANES_PER_WARP, lanes, BLOCK),
        )
        self.along_ranks = AxisLayout(tuple(range(0, self.ranks, BLOCK // width)), self.cuts)

    @property
    def workers(self) -> int:
        return partitions.count(self.digits)

    def run(self, machine: Machine, gmem: Mapping[Any, Any], worker: Any) -> None:
        program = self.plan.program
        values = Values(program.name, Reductions(Arrays(machine), self.cuts, BLOCK, BLOCK))
        position = dict.fromkeys(program.partition.launch_digits, 0)
        position |= partitions.place(self.digits, worker)
        code = program.body.needed_for(
            lambda op: isinstance(op, ir.Drain) and op.epilogue.code in self.keys
        )
        _Finisher(self, values, gmem, position).run(code, ())


class _Finisher(Worker):
    def __init__(
        self, second: SecondPass, values: Values, gmem: Mapping[Any, Any], position: Any
    ) -> None:
        super().__init__(second.plan, values, gmem, position, True)
        self.second, self.spreads = second, {**self.spreads, **second.spreads}

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name not in (*elementwise.PRIMITIVES, "broadcast_in_dim", "reshape", "squeeze"):
            raise NotImplementedError(
                f"{self.program.name}: an argument of a drain that blocks merge is made by "
                f"{name!r}; on lanes and warps it must be elementwise, so compute it beforehand."
            )
        return super().primitive(equation, args)

    def drain(self, operation: ir.Drain) -> None:
        arrays, second, totals = self.arrays, self.second, {}
        frame = Space({RANK: second.ranks, **operation.outs[0].tile})
        for group, code in self.program.merges(operation.accumulators).items():
            parts = []
            for acc in group:
                region = self.workspace(operation, acc, 0)
                region = dataclasses.replace(
                    region,
                    spreads={RANK: second.along_ranks, **region.spreads},
                    limits={RANK: (0, second.ranks), **region.limits},
                )
                nothing = jnp.asarray(acc.semiring.add._identities(acc.dtype))
                parts.append(self.selected(region.inside(arrays), region.load(arrays), nothing))
            combine = self.values.combining(code)
            own = self.reductions.own(combine, parts, parts[0].spreads, [0])
            merged = self.reductions.across(combine, own, second.cuts)
            for acc, total in zip(group, merged, strict=True):
                totals[acc] = self.arranged(total, frame.only(frame.axes[1:]), acc.tile)
        self.finish(operation, totals)
