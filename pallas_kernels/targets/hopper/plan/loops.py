"""How the steps of each walk overlap, and which rings they use."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from jax.extend import core

from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.plan.rings import Ring, holding, only_multiplies

type ByEquation = Mapping[core.JaxprEqn, Sequence[Ring]]


@dataclasses.dataclass(frozen=True)
class LoopPlan:
    """One `pipelined` loop.

    Attributes:
        rings: Those that its steps fill.
        inner: Those of the loops inside its step.
        ends: If a step only issues wgmma on stages, the products that are the last to read a ring.
            After each, a consumer waits only for those up to the one before, so the tensor cores
            always have work.
        trailing: The rings of the products that such a step leaves running. The next releases them.
        late: The products that are issued in the next step, behind that step's first.
        late_rings: The rings of their right operands.
    """

    rings: tuple[Ring, ...]
    inner: tuple[Ring, ...]
    ends: tuple[core.JaxprEqn, ...]
    trailing: tuple[Ring, ...]
    late: tuple[ir.Mma, ...]
    late_rings: tuple[Ring, ...]

    def __str__(self) -> str:
        if self.ends:
            return "products run on into the next step, which releases their stages"
        if self.late:
            return f"{len(self.late)} late product runs during the next step's arithmetic"
        return "each step waits for its own products"


def loop_plan(loop: ir.Loop, rings: Sequence[Ring]) -> LoopPlan:
    code, own = loop.step.code, holding(rings, loop.staged)
    inner = (op for op in code.operations() if isinstance(op, ir.Loop))
    late = tuple(op for op in code.own_operations() if isinstance(op, ir.Mma) and op.late)
    ends, trailing = [], ()
    if only_multiplies(loop) and all(ring.depth > 1 for ring in own):
        products = [e for e in code.equations if any(map(ir.accumulators_used, ir.operations(e)))]
        ends = [e for e in products if e is products[-1] or any(e is ring.last for ring in own)]
        last = products[products.index(ends[-2]) + 1 :] if len(ends) > 1 else products
        read = (view for e in last for op in ir.operations(e) for view in ir.views_read(op))
        trailing = tuple(ring for view in read for ring in own if ring.holds(view))
    return LoopPlan(
        own,
        tuple(ring for each in inner for ring in holding(rings, each.staged)),
        tuple(ends),
        tuple(dict.fromkeys(trailing)),
        late,
        holding(rings, [mma.rhs for mma in late]),
    )


def handovers(rings: Sequence[Ring], loops: Collection[LoopPlan]) -> tuple[ByEquation, ByEquation]:
    """Where in the body consumers wait for rings, and where they release them.

    A loop does both for its late products' rings, and releases its trailing ones.
    """
    acquired, released = collections.defaultdict(list), collections.defaultdict(list)
    for ring in rings:
        if not any(ring in loop.late_rings for loop in loops):
            acquired[ring.first].append(ring)
            if not any(ring in loop.trailing for loop in loops):
                released[ring.last].append(ring)
    return acquired, released
