"""How the steps of each walk overlap, and which rings they use."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from jax.extend import core

from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.plan.rings import Ring, holding

type ByEquation = Mapping[core.JaxprEqn, Sequence[Ring]]


@dataclasses.dataclass(frozen=True)
class LoopPlan:
    """One `pipelined` loop.

    Attributes:
        rings: Those that its steps fill.
        inner: Those of the loops inside its step.
        streams: Whether a step only issues wgmma on stages. It then leaves them running, and the
            next step releases their stages.
        late: The products that are issued in the next step, behind that step's first.
        late_rings: The rings of their right operands.
    """

    rings: tuple[Ring, ...]
    inner: tuple[Ring, ...]
    streams: bool
    late: tuple[ir.Mma, ...]
    late_rings: tuple[Ring, ...]

    def __str__(self) -> str:
        if self.streams:
            return "products run on into the next step, which releases their stages"
        if self.late:
            return f"{len(self.late)} late product runs during the next step's arithmetic"
        return "each step waits for its own products"


def loop_plan(loop: ir.Loop, rings: Sequence[Ring]) -> LoopPlan:
    code, own = loop.step.code, holding(rings, loop.staged)
    inner = (op for op in code.operations() if isinstance(op, ir.Loop))
    late = tuple(op for op in code.own_operations() if isinstance(op, ir.Mma) and op.late)
    return LoopPlan(
        own,
        tuple(ring for each in inner for ring in holding(rings, each.staged)),
        only_multiplies(loop) and all(ring.depth > 1 for ring in own),
        late,
        holding(rings, [mma.rhs for mma in late]),
    )


def handovers(rings: Sequence[Ring], loops: Collection[LoopPlan]) -> tuple[ByEquation, ByEquation]:
    """Where in the body consumers wait for rings, and where they release them.

    A loop does both for its late products' rings, and releases its own if it streams.
    """
    acquired, released = collections.defaultdict(list), collections.defaultdict(list)
    for ring in rings:
        if not any(ring in loop.late_rings for loop in loops):
            acquired[ring.first].append(ring)
            if not any(loop.streams and ring in loop.rings for loop in loops):
                released[ring.last].append(ring)
    return acquired, released


def only_multiplies(loop: ir.Loop) -> bool:
    """Whether all that a step does with accumulators is to issue wgmma on stages."""
    code = loop.step.code
    used = [operation for operation in code.operations() if ir.accumulators_used(operation)]
    direct = sum(bool(ir.accumulators_used(operation)) for operation in code.own_operations())
    return (
        0 < direct == len(used)
        and not any(isinstance(op, ir.Loop | ir.Put) for op in code.operations())
        and all(
            isinstance(op, ir.Mma)
            and op.accumulator.is_in_place
            and isinstance(op.lhs, ir.View)
            and not op.decoded
            for op in used
        )
    )
