"""The plan for levels without lanes or warps: fillers copy tiles into stages for consumers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.device import Device
from pallas_kernels.space.level import Scope
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper import arch
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.tiles import TileLayouts
from pallas_kernels.targets.hopper.plan import (
    deferred_stores,
    fixups,
    loops,
    resources,
    rings,
    scale_buffers,
    stages,
    store_plan,
)
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.resources import Barriers, Buffer
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.plan.specialization import cluster_name, specialization_of
from pallas_kernels.targets.hopper.plan.stages import Storage
from pallas_kernels.targets.hopper.plan.store_plan import StorePlan

_SCRATCH_WORDS = (4096, 2048, 1024, 512, 256)  # For one consumer's conversions, the best first.
TICKETS = 2  # How many tiles a producer may draw before its consumers start on them.


class PipelinedPlan(KernelPlan):
    """Adds to `KernelPlan` all that concerns stages, wgmma and TMA.

    Attributes:
        roles: Which warpgroups fill stages and which consume them, with how many registers.
        frames: The axes of each product's accumulator, as its rows and columns.
        panels: How each stage lies in shared memory.
        pooled: The stages of `add_product` to which every consumer writes its rows, so that one
            of them can multiply for all; and the accumulator of each.
        rings: The stages that are filled and released together.
        scale_buffers: The scales and vectors that are staged beside them.
        fixups: What consumers do to a stage, or a vector's, after it lands.
        loops: How each loop overlaps its steps, by its step.
        acquired_before: The rings that a consumer waits for just before each equation.
        released_after: Those that it is done with after each.
        orders_products: Whether consumers use the tensor cores in a fixed order, one at a time.
        overlaps: Whether arithmetic on one product's sums is kept ahead of the wait for the next,
            which ptxas would hoist. That pays only for deep products, and not beside a pooled one.
        draws: Whether a block draws its next tile from the queue when it is free. Otherwise the
            tiles are dealt out in turn.
        store_plans: How each drain of a tile leaves in pieces, by its epilogue.
        merged: Those whose partial sums are merged first, and how.
        piece_slots: How many pieces each consumer's scratch holds.
        deferral: The pieces that wait in registers until the next tile, if any do.
    """

    def __init__(self, program: ir.Program, device: Device) -> None:
        self.program, self.device = program, device
        views = _staged(program)
        storage = {
            operand: stages.storage_of(program, operand, list(views.values()))
            for operand in program.operands
            if operand.axes is not None
        }
        schedule = Schedule(program.partition, device.sms, _grain(program, storage, views.values()))
        by_threads = any(not storage[view.operand].is_aligned for view in views.values())
        self.roles = specialization_of(program, device, staged=bool(views), by_threads=by_threads)
        reducers = {acc for fold in program.all(ir.Fold) for acc in fold.accumulators}
        products = (
            acc for acc in program.accumulators if acc not in reducers and len(acc.tile) == 2
        )
        self.frames = {acc: stages.frame_of(program, acc) for acc in products}
        self._check_products()
        self._plan_stages(views, storage)
        self._plan_stores(schedule, storage)
        has_late = any(mma.late for mma in program.all(ir.Mma))
        self.orders_products = has_late and self.roles.readers > 1
        depths = (x.rhs.tile[x.axis] for x in program.all(ir.Mma) if isinstance(x.lhs, ir.View))
        self.overlaps = min(depths, default=0) >= 128 and not self.pooled
        is_persistent = schedule.workers < schedule.tiles
        has_one_producer = self.roles.fillers == 1 and not self.roles.cluster
        self.draws = program.queue is not None and is_persistent and has_one_producer
        choices = self._ring_choices(is_persistent)
        # The body is surveyed now that layouts are known, and its conversions then get their room.
        super().__init__(device, schedule, storage, self._layouts())
        self._fit_shared_memory(choices)
        self.require_room()
        self.fixups = {
            view.stage or view.ahead: fixup
            for view in _fetched(program)
            if any(ring.holds(view) for ring in self.rings)
            and (fixup := fixups.fixup_of(program, view, view.stage and self.panels[view.stage]))
        }
        self.loops = {x.step.code: loops.loop_plan(x, self.rings) for x in program.all(ir.Loop)}
        self.acquired_before, self.released_after = loops.handovers(self.rings, self.loops.values())
        self.deferral = deferred_stores.deferral_of(program, schedule, self.roles, self.store_plans)

    def _plan_stages(
        self, views: Mapping[ir.Stage, ir.View], storage: Mapping[ir.Operand, Storage]
    ) -> None:
        program = self.program
        self.panels = {
            stage: stages.panels_of(program, self.roles, view, storage[view.operand])
            for stage, view in views.items()
        }
        self.pooled = {
            mma.lhs.stage if mma.lhs.stage.is_put else mma.rhs.stage: mma.accumulator
            for mma in program.all(ir.Mma)
            if self.pools(mma.accumulator)
        }
        for view in (put.view for put in program.all(ir.Put)):
            sharers = self.roles.readers if view.stage in self.pooled else 1
            self.panels[view.own_stage] = stages.put_panels(program, view, sharers)

    def _plan_stores(self, schedule: Schedule, storage: Mapping[ir.Operand, Storage]) -> None:
        program, frames = self.program, self.frames
        self.store_plans = {
            drain.epilogue.code: store_plan.store_plan_of(program, schedule, drain, frames, storage)
            for drain in program.all(ir.Drain)
            if store_plan.leaves_in_pieces(drain, frames)
        }
        self.merged = {store: store.merging for store in self.store_plans.values() if store.merging}

    def _ring_choices(self, is_persistent: bool) -> list[tuple[Ring, ...]]:
        """The best first: with room, a tile's resident stages are fetched during the last one."""
        program, roles = self.program, self.roles
        wanted = {(s.stage, s.scale): s for s in scale_buffers.scale_buffers_of(program, roles)}
        choices = [
            tuple(rings.rings_of(program, roles, self.panels, wanted.values(), residents))
            for residents in ((2, 1) if is_persistent else (1,))
        ]
        self.scale_buffers = {(s.stage, s.scale): s for r in choices[0] for s in r.scale_buffers}
        return choices

    def _layouts(self) -> TileLayouts:
        axes: dict[Any, Any] = {stage: panels.axes for stage, panels in self.panels.items()}
        for stage in (stage for stage, _ in self.scale_buffers if stage and stage not in axes):
            if layouts.sides(*stage.tile.shape):  # Any other vector is read from global memory.
                axes[stage] = stage.tile.axes
        pieces = {key: store.frame for key, store in self.store_plans.items()}
        return TileLayouts(self.program, stages=axes, frames=self.frames, pieces=pieces)

    def pools(self, accumulator: ir.Accumulator) -> bool:
        return accumulator.pooled and self.roles.readers > 1

    def prefetches(self, view: ir.View) -> bool:
        """Whether a drain's argument is brought into L2 ahead of it. Ping-pong hides the wait."""
        is_plain = view.stage is None and view.projection is None and len(view.tile) == 2
        has_rows = is_plain and self.storage[view.operand].extents.axes[-1] in view.tile
        return has_rows and self.roles.pingpong == 1

    def rings_of(self, views: Iterable[ir.View]) -> tuple[Ring, ...]:
        return rings.holding(self.rings, views)

    def store_plan_of(self, drain: ir.Drain) -> StorePlan | None:
        return self.store_plans.get(drain.epilogue.code)

    def waits_for_second_pass(self, drain: ir.Drain) -> bool:
        store = self.store_plan_of(drain)
        return store in self.merged and self.merged[store].method == "second_pass"

    @property
    def workspace_bytes(self) -> int:
        pieces = (store.buffer_bytes(merging.slots) for store, merging in self.merged.items())
        return super().workspace_bytes + sum(pieces)

    def _check_products(self) -> None:
        name, warpgroups = self.program.name, self.roles.consumers + self.roles.fillers
        for mma in self.program.all(ir.Mma):
            acc, depth, dtype = mma.accumulator, mma.rhs.tile[mma.axis], mma.dtype
            if depth % (multiple := arch.WGMMA_DEPTH // dtype.itemsize):
                raise ValueError(
                    f"{name}: a product contracts {depth} elements of {mma.axis}; for "
                    f"{dtype} give it a leaf extent that is a multiple of {multiple}."
                )
            columns = self.frames[acc].shape[1]
            if columns > (widest := resources.widest_wgmma(self.device, warpgroups)):
                raise ValueError(
                    f"{name}: an accumulator is [{acc.tile}], and a block of {warpgroups} "
                    f"warpgroups has the registers for {widest} columns; use fewer of either."
                )
            if acc.instruction == "wgmma" and dtype.kind in "iu" and columns > 24 and columns % 16:
                raise ValueError(
                    f"{name}: an accumulator is [{acc.tile}], and wgmma on integers "
                    f"takes 8, 24 or a multiple of 16 columns, not {columns}; change the leaf."
                )
            upright = self.frames[acc].axes == acc.tile.axes and acc.instruction == "wgmma"
            if not isinstance(mma.lhs, ir.View) and not upright:
                raise NotImplementedError(
                    f"{name}: a left operand in registers needs wgmma and a "
                    f"multiple of 64 rows; got {acc.instruction} into [{acc.tile}]."
                )

    def _fit_shared_memory(self, choices: Iterable[tuple[Ring, ...]]) -> None:
        """Takes the first rings and conversion scratch that fit, and gives drains what is left."""
        stores = self.store_plans.values()
        wanted = max((len(store.corners) for store in stores), default=1)  # Then no drain waits.
        least = max((len(store.corners) for store in stores if store.via == "whole"), default=1)
        wanted = min(wanted, 2) if {store.via for store in stores} == {"pieces"} else wanted
        slot = max(resources.shared_bytes(self.piece_buffers(1)), 1)
        for choice, words in itertools.product(choices, _SCRATCH_WORDS):
            self.rings, self.scratch_words = choice, min(words, self.survey.words)
            fixed = self._buffers() | self.thread_buffers(self.roles.consumers, self.scratch_words)
            room = resources.stages_that_fit(self.device, slot, resources.shared_bytes(fixed))
            self.piece_slots = max(least, min(wanted, room))
            self.shared = self.piece_buffers(self.piece_slots) | fixed
            if self.shared_bytes <= self.device.shared_bytes:
                return

    def piece_buffers(self, slots: int) -> dict[Any, Buffer | Barriers]:
        routes = (route for store in self.store_plans.values() for route in store.routes)
        return {
            piece: Buffer(
                "drains",
                (self.roles.consumers, slots, piece.rows, piece.width),
                piece.dtype,
                piece.swizzle,
            )
            for piece in filter(None, (route.piece for route in routes))
        }

    def _buffers(self) -> dict[Any, Buffer | Barriers]:
        roles, shared = self.roles, {}

        def stage_buffer(stage: ir.Stage, slots: int) -> Buffer:
            panels = self.panels[stage]
            return Buffer("stages", (slots, *panels.shape), panels.dtype, panels.swizzle)

        for ring in self.rings:
            shared |= {stage: stage_buffer(stage, ring.depth) for stage in ring.stages}
            for each in ring.scale_buffers:
                shared[each] = Buffer("scales", (ring.depth, *each.shape), each.scale.dtype)
            if ring.lands_later:  # A barrier for each slot: inline code cannot reach Pallas's own.
                shared[ring, "rows"] = Buffer("barriers", (ring.depth, 2))
            shared[ring, "full"] = Barriers(ring.depth * roles.pingpong, ring.arrivals)
            # A multicast copy lands in every block, so all of them must have let go of its slot.
            shared[ring, "empty"] = Barriers(ring.depth, roles.readers, ring.multicast)
        for store, merging in self.merged.items():
            for number, dtype in enumerate(store.sums if merging.warpgroups else ()):
                shared[store, number] = Buffer("merges", store.buffer(merging.local_slots), dtype)
            cluster = (cluster_name(d) for d in merging.blocks if d.scope is Scope.CLUSTER)
            across = tuple(cluster) if merging.method == "cluster" else ()
            shared[store, "block"] = Barriers(roles.consumers, partitions.count(merging.warpgroups))
            shared[store, "cluster"] = Barriers(roles.consumers, 1, across)
        shared |= {s: stage_buffer(s, roles.consumers) for s in self.panels if s.is_put}
        shared |= dict.fromkeys(self.pooled.values(), Barriers(roles.readers, roles.readers))
        for hand in self.program.all(ir.Hand) if roles.readers > 1 else ():
            forms = self.survey.carried[hand.key]
            for number, (x, form) in enumerate(zip(hand.values, forms, strict=True)):
                cells = math.prod(layouts.held(form.layout)) * arch.THREADS
                shared[hand.key, number] = Buffer("handed arrays", (cells,), x.aval.dtype)
        if any(drain.in_turns for drain in self.program.all(ir.Drain)):
            shared["writers"] = Barriers(arrivals=roles.consumers)
        if self.orders_products:
            shared["tensor cores"] = Barriers(roles.readers)
        if self.draws:  # The producer's tickets, on their way to the consumers.
            shared["tickets"] = Buffer("barriers", (TICKETS,))
            shared["tickets", "full"] = Barriers(TICKETS)
            shared["tickets", "empty"] = Barriers(TICKETS, roles.consumers)
        return shared | {"readers": Barriers(arrivals=roles.readers)}

    def decisions(self) -> Iterator[str]:
        yield f"warpgroups: {self.roles}"
        if self.draws:
            yield "each block draws its next tile from the queue"
        names = {view.stage or view.ahead: view.operand.name for view in _fetched(self.program)}
        for ring in self.rings:
            each = (f"{names[stage]} {self.panels[stage]}" for stage in ring.stages)
            yield f"ring of {ring.depth}: {'; '.join(each)}"
        yield from (f"{names[stage]}: {fixup}" for stage, fixup in self.fixups.items())
        for loop in self.program.all(ir.Loop):
            yield f"walk {loop.walk}: {self.loops[loop.step.code]}"
        if self.overlaps and len(self.frames) > 2:
            yield "arithmetic on one product's sums runs during the next product"
        if self.orders_products:
            yield "consumers use the tensor cores one after another"
        for drain in self.program.all(ir.Drain):
            if store := self.store_plan_of(drain):
                yield f"{', '.join(out.operand.name for out in drain.outs)}: {store}"
        if self.deferral:
            yield str(self.deferral)
        yield from super().decisions()


def _fetched(program: ir.Program) -> list[ir.View]:
    walked = (view for loop in program.all(ir.Loop) for view in loop.staged + loop.vectors)
    return [*(fetch.view for fetch in program.all(ir.Fetch)), *walked]


def _staged(program: ir.Program) -> dict[ir.Stage, ir.View]:
    """The views that are fetched into stages. One that is never read is not."""
    read = {view.stage for _, view in program.reads}
    return {view.stage: view for view in _fetched(program) if view.stage and view.stage in read}


def _grain(
    program: ir.Program, storage: Mapping[ir.Operand, Storage], staged: Iterable[ir.View]
) -> int:
    """TMA starts only at aligned addresses, which binds a ragged axis that is contiguous."""
    partition, grains = program.partition, [1]
    for operand in (*(view.operand for view in staged), *program.outputs):
        if operand.axes and partition.is_ragged(storage[operand].extents.axes[-1]):
            grains.append(arch.TMA_ALIGNMENT // operand.dtype.itemsize)
        if any(map(partition.is_ragged, (axis for axis, per in operand.per.items() if per > 1))):
            raise NotImplementedError(
                f"{program.name}: {operand.name} is packed along the ragged axis; "
                "quantise it along another."
            )
    return max(grains)
