"""A program's plan for the chip: its team, rings, drains and memory.

All that can be refused about a kernel's resources is refused here, before anything is emitted.
"""

from __future__ import annotations

from collections.abc import Iterable

from pallas_kernels.space import indices
from pallas_kernels.space.device import Device
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.plan import (
    deferred_stores,
    rings,
    scale_buffers,
    stages,
    store_plan,
)
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.plan.specialization import specialization_of, widest_wgmma
from pallas_kernels.targets.hopper.plan.store_plan import StorePlan

MAX_WORKSPACE_BYTES = 64 * 2**20
_ALIGNMENT = 1024  # Of each allocation in shared memory.
_BARRIER_BYTES = 8


class SharedMemoryError(ValueError):
    """A block needs more shared memory than the device has."""


class KernelPlan:
    def __init__(self, program: ir.Program, device: Device) -> None:
        self.program, self.device = program, device
        read = {view.stage for op in program.body.operations() for view in ir.views_read(op)}
        fetched = [fetch.view for fetch in program.all(ir.Fetch)]
        fetched += [view for loop in program.all(ir.Loop) for view in loop.staged]
        views = {view.stage: view for view in fetched if view.stage and view.stage in read}
        self.storage = {
            operand: stages.storage_of(program, operand, list(views.values()))
            for operand in program.operands
            if operand.axes is not None
        }
        self.schedule = Schedule(program.partition, device.sms, self._grain(views.values()))
        by_threads = any(not self.storage[view.operand].is_aligned for view in views.values())
        self.roles = specialization_of(program, device, staged=bool(views), by_threads=by_threads)
        self.frames = {acc: stages.frame_of(program, acc) for acc in program.accumulators}
        self._check_products()
        for view in (view for op in program.body.operations() for view in ir.views_read(op)):
            if view.projection and not view.stage:
                raise NotImplementedError(
                    f"{program.name}: {view.operand.name} is projected but not staged; pass a tile "
                    "of two axes through jtile.pipelined, or use levels with lanes."
                )
        self.panels = {
            stage: stages.panels_of(program, self.roles, view, self.storage[view.operand])
            for stage, view in views.items()
        }
        # For each stage that the consumers put together, the accumulator of its product.
        self.pooled = {
            mma.lhs.stage if mma.lhs.stage.is_put else mma.rhs.stage: mma.accumulator
            for mma in program.all(ir.Mma)
            if self.pools(mma.accumulator)
        }
        for view in (put.view for put in program.all(ir.Put)):
            sharers = self.roles.readers if view.stage in self.pooled else 1
            self.panels[view.own_stage] = stages.put_panels(program, view, sharers)
        has_late = any(mma.late for mma in program.all(ir.Mma))
        self.orders_products = has_late and self.roles.readers > 1
        self.store_plans = {
            drain.epilogue.code: store_plan.store_plan_of(
                program, self.schedule, drain, self.frames, self.storage
            )
            for drain in program.all(ir.Drain)
            if len(drain.outs[0].tile) == 2
        }
        self.merged = {store: store.merging for store in self.store_plans.values() if store.merging}
        self.pieces = tuple(
            dict.fromkeys(r.piece for e in self.store_plans.values() for r in e.routes if r.piece)
        )
        wanted = {
            (s.stage, s.scale): s for s in scale_buffers.scale_buffers_of(program, self.roles)
        }.values()
        # If there is room, the next tile's resident stages are fetched during this one.
        for residents in (1 + (self.schedule.workers < self.schedule.tiles), 1):
            self.rings = tuple(rings.rings_of(program, self.roles, self.panels, wanted, residents))
            self.piece_slots, self.shared_bytes = self._fit_shared_memory()
            if self.shared_bytes <= device.shared_bytes:
                break
        else:
            raise SharedMemoryError(
                f"{program.name}: a block needs {self.shared_bytes} bytes of shared memory, "
                f"and the {device.kind} has {device.shared_bytes}; "
                "use fewer stages or smaller tiles."
            )
        self.scale_buffers = {
            (s.stage, s.scale): s for ring in self.rings for s in ring.scale_buffers
        }
        self.deferral = deferred_stores.deferral_of(
            program, self.schedule, self.roles, self.store_plans
        )
        self.workspace_bytes = sum(
            e.buffer_bytes(merging.slots) for e, merging in self.merged.items()
        )
        if self.workspace_bytes > MAX_WORKSPACE_BYTES:
            raise ValueError(
                f"{program.name}: merging needs a workspace of {self.workspace_bytes} bytes, "
                f"and the most is {MAX_WORKSPACE_BYTES}; split less, or share steps with shared_by."
            )

    def _grain(self, staged: Iterable[ir.View]) -> int:
        """TMA starts only at aligned addresses, which binds a ragged axis that is contiguous."""
        operands = [*(view.operand for view in staged), *self.program.outputs]
        partition, grains = self.program.partition, [1]
        for operand in (operand for operand in operands if operand.axes):
            if partition.is_ragged(self.storage[operand].extents.axes[-1]):
                grains.append(stages.TMA_ALIGNMENT // operand.dtype.itemsize)
            if any(map(partition.is_ragged, (a for a, per in operand.per.items() if per > 1))):
                raise NotImplementedError(
                    f"{self.program.name}: {operand.name} is packed along the ragged axis; "
                    "quantise it along another."
                )
        return max(grains)

    def pools(self, accumulator: ir.Accumulator) -> bool:
        return accumulator.pooled and self.roles.readers > 1

    def rings_of(self, views: tuple[ir.View, ...]) -> list[Ring]:
        stages = {view.stage for view in views}
        return [ring for ring in self.rings if ring.stages[0] in stages]

    def store_plan_of(self, drain: ir.Drain) -> StorePlan | None:
        return self.store_plans.get(drain.epilogue.code)

    def waits_for_second_pass(self, drain: ir.Drain) -> bool:
        store = self.store_plan_of(drain)
        return store in self.merged and self.merged[store].method == "second_pass"

    @property
    def copies(self) -> list[str]:
        """The copies that are made of operands that TMA or wgmma cannot read in place."""
        return [stored.copy for stored in self.storage.values() if stored.copy]

    def _check_products(self) -> None:
        for mma in self.program.all(ir.Mma):
            depth, dtype = mma.rhs.tile[mma.axis], mma.dtype
            multiple = stages.WGMMA_DEPTH // dtype.itemsize
            if depth % multiple:
                raise ValueError(
                    f"{self.program.name}: a product contracts {depth} elements of {mma.axis}; for "
                    f"{dtype} give it a leaf extent that is a multiple of {multiple}."
                )
            acc = mma.accumulator
            warpgroups = self.roles.consumers + self.roles.fillers
            if self.frames[acc].shape[1] > (widest := widest_wgmma(self.device, warpgroups)):
                raise ValueError(
                    f"{self.program.name}: an accumulator is [{acc.tile}], and a block of "
                    f"{warpgroups} warpgroups has the registers for {widest} columns; "
                    "use fewer of either."
                )
            columns = self.frames[acc].shape[1]
            if acc.instruction == "wgmma" and dtype.kind in "iu" and columns > 24 and columns % 16:
                raise ValueError(
                    f"{self.program.name}: an accumulator is [{acc.tile}], and wgmma on integers "
                    f"takes 8, 24 or a multiple of 16 columns, not {columns}; change the leaf."
                )
            upright = self.frames[acc].axes == acc.tile.axes and acc.instruction == "wgmma"
            if not isinstance(mma.lhs, ir.View) and not upright:
                raise NotImplementedError(
                    f"{self.program.name}: a left operand in registers needs wgmma and a "
                    f"multiple of 64 rows; got {acc.instruction} into [{acc.tile}]."
                )

    def _fit_shared_memory(self) -> tuple[int, int]:
        """The slots of drain scratch, and the bytes in all. With a tile's worth, no drain waits."""
        roles, limit = self.roles, self.device.shared_bytes
        buffers = [self.panels[s].bytes * ring.depth for ring in self.rings for s in ring.stages]
        buffers += [s.bytes * ring.depth for ring in self.rings for s in ring.scale_buffers]
        buffers += [p.bytes * roles.consumers for stage, p in self.panels.items() if stage.is_put]
        buffers += [ring.depth * _BARRIER_BYTES for ring in self.rings if ring.gathers]
        buffers += [
            store.buffer_bytes(merging.local_slots) for store, merging in self.merged.items()
        ]
        barriers = (
            1
            + any(drain.in_turns for drain in self.program.all(ir.Drain))
            + roles.readers * (self.orders_products + len(self.pooled))
            + 2 * roles.consumers * len(self.merged)
        )
        barriers += sum(ring.depth * (roles.pingpong + 1) for ring in self.rings)
        fixed = sum(indices.round_up(n, _ALIGNMENT) for n in buffers) + barriers * _BARRIER_BYTES
        slot = roles.consumers * sum(piece.rows * piece.swizzle for piece in self.pieces)
        wanted = max((len(e.corners) for e in self.store_plans.values()), default=1)
        least = max(
            (len(e.corners) for e in self.store_plans.values() if e.via == "whole"), default=1
        )
        wanted = (
            min(wanted, 2) if {e.via for e in self.store_plans.values()} == {"pieces"} else wanted
        )
        slots = max(least, min(wanted, (limit - fixed) // max(slot, 1)))
        return slots, fixed + slots * slot
