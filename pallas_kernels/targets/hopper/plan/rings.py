"""Which stages share a ring, and when in the body consumers hold it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

from jax.extend import core

from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.plan.scale_buffers import ScaleBuffer
from pallas_kernels.targets.hopper.plan.specialization import WarpSpecialization
from pallas_kernels.targets.hopper.plan.stages import Panels

_MAX_BARRIERS = 32  # In one group: a thread tracks their phases in one register.


@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    """Stages that are filled and released together, in `depth` slots that run on across tiles.

    Consumers wait for a slot just before equation `first`, and are done with it after `last`.
    A slot is full after `arrivals` signals: one for each TMA copy, one for all that threads fill.
    """

    stages: tuple[ir.Stage, ...]
    depth: int
    first: core.JaxprEqn
    last: core.JaxprEqn
    arrivals: int
    multicast: tuple[str, ...]
    scale_buffers: tuple[ScaleBuffer, ...]
    lands_later: bool  # Whether a slot has rows by `cp.async`, which land after it is marked full.

    def holds(self, view: ir.View) -> bool:
        return view.stage in self.stages or any(s.stage is view.ahead for s in self.scale_buffers)


def holding(rings: Iterable[Ring], views: Iterable[ir.View]) -> tuple[Ring, ...]:
    """The rings in which these views are staged."""
    stages = {view.stage for view in views}
    return tuple(ring for ring in rings if ring.stages[0] in stages)


def rings_of(
    program: ir.Program,
    roles: WarpSpecialization,
    panels: Mapping[ir.Stage, Panels],
    scale_buffers: Collection[ScaleBuffer],
    residents: int,
) -> Iterator[Ring]:
    """`residents` is how many tiles' resident stages are in flight."""
    scopes: list[tuple[ir.Code, tuple[ir.View, ...], int, bool]] = [
        (program.body, (fetch.view,), roles.pingpong * residents, False)
        for fetch in program.all(ir.Fetch)
    ]
    for loop in program.all(ir.Loop):
        depth = program.partition.walks[loop.walk].level.stages
        if depth * roles.pingpong > _MAX_BARRIERS:
            raise ValueError(
                f"{program.name}: the levels ask for {depth} stages, and at most "
                f"{_MAX_BARRIERS // roles.pingpong} are possible; lower `stages`."
            )
        scopes.append((loop.step.code, loop.staged, depth, only_multiplies(loop)))
    for code, views, depth, streams in scopes:
        uses = _uses(code, [view.own_stage for view in views if view.stage in panels], streams)
        vectors = _uses(code, [s.stage for s in scale_buffers if s.stage and s.stage not in panels])
        vectors = {stage: used for stage, used in vectors.items() if used}
        # Stages share barriers if only products lie between their first uses, and their last.
        keys = {(used[0][0], used[-1][0]) for used in uses.values()}
        for key in sorted(keys, key=lambda key: (key[0], -key[1])):
            stages = tuple(s for s, used in uses.items() if (used[0][0], used[-1][0]) == key)
            # A step's vectors join its first ring.
            joining, vectors = vectors if code is not program.body else {}, {}
            numbers = [
                n for used in (*map(uses.get, stages), *joining.values()) for _, n in used or ()
            ]
            own = [panels[stage] for stage in stages]
            beside = tuple(
                buffer for buffer in scale_buffers if buffer.stage in (*stages, *joining)
            )
            copies = sum(p.copies for p in own) + sum(not buffer.by_threads for buffer in beside)
            later = any(p.lands_later for p in own)
            yield Ring(
                stages,
                depth,
                first=code.equations[min(numbers)],
                last=code.equations[max(numbers)],
                arrivals=copies + (later or any(each.by_threads for each in (*own, *beside))),
                lands_later=later,
                scale_buffers=beside,
                multicast=tuple(sorted({name for p in own for name in p.multicast})),
            )


def _uses(
    code: ir.Code, stages: list[ir.Stage], streams: bool = False
) -> dict[ir.Stage, list[tuple[int, int]]]:
    """For each use of each stage: which run of products it is in, and its equation's number.

    In a step that `streams`, a product that shares no stage with the last one starts a new run,
    so that the stages of each are refilled while the other multiplies.
    """
    uses: dict[ir.Stage, list[tuple[int, int]]] = {stage: [] for stage in stages}
    run, last = 0, set()
    for number, equation in enumerate(code.equations):
        operations = list(ir.operations(equation))
        run += any(not isinstance(op, ir.Mma) or op.late for op in operations)
        views = (view for operation in operations for view in ir.views_read(operation))
        if read := {view.stage or view.ahead for view in views}:
            run, last = run + (streams and read.isdisjoint(last)), read
        for stage in uses.keys() & read:
            uses[stage].append((run, number))
    return uses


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
