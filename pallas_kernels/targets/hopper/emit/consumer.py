"""A consumer: runs the body, waiting for stages before their first use and releasing them after."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position
from pallas_kernels.space.schedule import Job
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.block.machine import Held
from pallas_kernels.targets.hopper.block.memory import Block
from pallas_kernels.targets.hopper.block.role import Role
from pallas_kernels.targets.hopper.emit import loops
from pallas_kernels.targets.hopper.epilogue import drains, merges
from pallas_kernels.targets.hopper.epilogue.deferred_stores import DeferredStores
from pallas_kernels.targets.hopper.layout import registers
from pallas_kernels.targets.hopper.layout.registers import Line
from pallas_kernels.targets.hopper.loads import access, packed, smem_fixup
from pallas_kernels.targets.hopper.mma import products
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.plan.stages import WGMMA_ROWS


@dataclasses.dataclass
class _Group:
    """Products that have been issued and not yet waited for, and what to do when they have been."""

    accumulators: Collection[ir.Accumulator]
    stages: Collection[ir.Stage | None]
    then: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class Consumer(Role):
    def __init__(
        self,
        block: Block,
        position: Position,
        job: Job,
        counts: Sequence[Index],
        number: Index,
        deferred: DeferredStores | None = None,
    ) -> None:
        super().__init__(
            block, {**position, **partitions.place(block.plan.roles.digits, number)}, job, counts
        )
        self.number, self.deferred = number, deferred
        self.pingpong_rank, self.reader = (
            (number, 0) if self.roles.pingpong > 1 else (0, number if self.roles.readers > 1 else 0)
        )
        self.held: dict[ir.Accumulator, Held] = {}
        self.running: list[_Group] = []
        self.views: dict[ir.Stage | None, ir.View] = {}  # What each stage holds now,
        self.fills: dict[Ring, Index] = {}  # and which of its ring's fills that is.
        self.released_by_loop: set[Ring] = set()
        self.held_by_loop: set[Ring] = set()  # Those that it also waits for.
        self.steps: Index = 0  # How many steps the innermost loop has taken since the launch.
        self.kept: dict[ir.Stage | None, jax.Array] = {}  # The left operands of late products,
        self.behind_next: Callable[[], None] | None = None  # and what issues them.
        self.loaded: set[ir.Stage | None] = set()  # Stages that threads read themselves.

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        rings = [ring for ring in self.plan.rings if ring not in self.held_by_loop]
        for ring in rings:
            if ring.first is equation:
                self.acquire(ring)
        results = super().equation(equation, args)
        for ring in rings:
            if ring.last is equation and ring not in self.released_by_loop:
                release = functools.partial(self.release, ring, self.fills[ring])
                reading = [g for g in self.running if any(s in g.stages for s in ring.stages)]
                reading[-1].then.append(release) if reading else release()
        return results

    def acquire(self, ring: Ring) -> None:
        barriers, fill = self.block.barriers(ring), self.fills[ring]
        plgpu.barrier_wait(barriers.filled(fill, self.pingpong_rank))
        if ring.gathers:
            self.block.machine.await_rows(self.block.smem[ring, "rows"], fill)
        smem_fixup.fix_up(
            self, list(filter(ring.holds, self.views.values())), barriers.slot(fill), self.reader
        )

    def release(self, ring: Ring, fill: Index, predicate: Any = None) -> None:
        if self.loaded.intersection(ring.stages):
            plgpu.commit_smem()  # Every thread's loads must be done before TMA writes again.
        self.block.barriers(ring).release(fill, predicate)

    def slot(self, view: ir.View) -> Index:
        if view.stage and view.stage.is_put:
            return self._owner if view.stage in self.plan.pooled else self.number
        ring = next(ring for ring in self.plan.rings if ring.holds(view))
        return self.block.barriers(ring).slot(self.fills[ring])

    def wait(self, accumulator: ir.Accumulator | None = None) -> None:
        """Waits for the products into one accumulator, or for all. They finish in order."""
        wanted = (
            n for n, g in enumerate(self.running, 1) if accumulator in (None, *g.accumulators)
        )
        if finished := max(wanted, default=0):
            done, self.running = self.running[:finished], self.running[finished:]
            plgpu.wgmma_wait(len(self.running))
            for action in (action for group in done for action in group.then):
                action()

    def fetch(self, operation: ir.Fetch) -> None:
        self.views[operation.view.stage] = operation.view
        for ring in self.plan.rings_of((operation.view,)):
            self.fills[ring] = self.counts[ring] + self.pingpong_rank
            self.counts[ring] += self.roles.pingpong

    @property
    def _owner(self) -> Index:
        """Who multiplies this step's pooled stages, in a slot that is theirs."""
        return indices.rem(self.steps, self.roles.readers)

    def isowner(self, operation: ir.IsOwner) -> Sequence[Any]:
        if not self.plan.pools(operation.accumulator):
            return [jnp.bool(True)]
        # An owner arrives for a later step only when it is done with its slot, and every consumer
        # waits for such a step before it writes that slot again.
        barrier = self.block.smem[operation.accumulator].at[self._owner]
        plgpu.barrier_arrive(barrier)
        is_mine = self._owner == self.reader
        pl.when(is_mine)(lambda: plgpu.barrier_wait(barrier))
        return [is_mine]

    def put(self, operation: ir.Put) -> None:
        stage = operation.view.own_stage
        tile = access.shared(self, operation.view, self.slot(operation.view))
        panels, is_pooled = tile.panels, stage in self.plan.pooled
        if any(stage in group.stages for group in self.running):
            self.wait()
        if not is_pooled:  # Other warps may still be reading what was put here before.
            plgpu.commit_smem()
        value = operation.value
        if isinstance(value, ir.View):
            source = access.shared(self, value, self.slot(value))
            is_fp8 = source.panels.dtype.itemsize == 1 and source.panels.dtype.kind not in "iu"
            if is_fp8 and panels.dtype == jnp.float16 and source.panels.axes == panels.axes:
                self.block.machine.widen(source, tile)
                plgpu.commit_smem()
                return
            value = self.load(ir.Load(value))[0].astype(jnp.float32).astype(panels.dtype)
        value = registers.tile(value, stage.tile.shape)
        for panel, row in itertools.product(
            range(panels.count), range(0, tile.shape[0], WGMMA_ROWS)
        ):
            piece = value[row : row + WGMMA_ROWS, panel * panels.width : (panel + 1) * panels.width]
            rows = pl.ds(tile.start[0] + row, WGMMA_ROWS)
            self.block.machine.put(tile.ref.at[tile.slot, panel, rows], piece, False)
        plgpu.commit_smem()

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        self.wait()
        return loops.Looper(self, operation).run()

    def started(self, accumulators: Any, stages: Any, *then: Callable[[], None]) -> None:
        """Notes products that are now running."""
        self.running.append(_Group(accumulators, stages, list(then)))

    def touched(self, operations: Any) -> list[ir.Accumulator]:
        """The open accumulators that these operations use."""
        used = {acc for operation in operations for acc in ir.accumulators_used(operation)}
        return [accumulator for accumulator in self.held if accumulator in used]

    def cond(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        index, *args = args
        if any(map(ir.accumulators_used, ir.operations(equation))):
            self.wait()
        accumulators = self.touched(ir.operations(equation))
        avals: list[Any] = [out.aval for out in equation.outvars]
        shapes = [aval.shape for aval in avals]
        sides = [registers.side_of(shape) for shape in shapes]
        outer, running = dict(self.held), self.running

        def branch(jaxpr: Any) -> Any:
            self.held, self.running = dict(outer), []
            if jaxpr.eqns:  # Compilers would otherwise compute it always, and select.
                self.block.machine.settle()
            results = self.call_jaxpr(jaxpr, args)
            self.wait()
            arrays = [registers.pack(*each) for each in zip(results, shapes, sides, strict=True)]
            return arrays, [self.materialised(accumulator) for accumulator in accumulators]

        arrays, held = lax.switch(
            index, [functools.partial(branch, b) for b in equation.params["branches"]]
        )
        self.held, self.running = outer | dict(zip(accumulators, held, strict=True)), running
        return [registers.unpack(*each) for each in zip(arrays, sides, strict=True)]

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return [registers.apply(self.block, equation, args)]

    def coordinates(self, operation: ir.Coordinates) -> Sequence[Any]:
        origin = partitions.origin(operation.axis, self.position)
        return [
            registers.iota(operation.extent, origin) if operation.extent > 1 else jnp.int32(origin)
        ]

    def load(self, operation: ir.Load) -> Sequence[Any]:
        view = operation.view
        if buffer := self.plan.scale_buffers.get((view.ahead, view.operand)):
            return [access.load_vector(self, view, buffer, self.slot(view))]
        if view.stage is None:
            return [access.load_direct(self, view)]
        self.loaded.add(view.stage)
        if view.operand.packing:
            registers.require_fits(view.tile.shape)
            return [packed.load(self, view, self.slot(view))]
        return [access.load_staged(access.shared(self, view, self.slot(view)), view)]

    def write(self, operation: ir.Write) -> None:
        accumulator, value = operation.accumulator, operation.value
        shape = self.plan.frames[accumulator].shape
        self.wait(accumulator)
        if value is None and accumulator.is_held:
            # The first product can ignore the registers.
            self.held[accumulator] = jax.ShapeDtypeStruct(shape, accumulator.dtype)
            return
        if value is None:
            value = jnp.asarray(accumulator.semiring.add._identities(accumulator.dtype))
        elif isinstance(value, Line) or jnp.ndim(value):
            self._require_upright("set", accumulator)
        value = registers.tile(value, shape)
        self.held[accumulator] = self.block.machine.hold(value) if accumulator.is_held else value

    def materialised(self, accumulator: ir.Accumulator) -> jax.Array:
        if isinstance(held := self.held[accumulator], jax.ShapeDtypeStruct):
            return self.block.machine.hold(registers.tile(jnp.zeros((), held.dtype), held.shape))
        return held

    def read(self, operation: ir.Read) -> Sequence[Any]:
        self._require_upright("value", operation.accumulator)
        return [self._sums(operation.accumulator)]

    def _sums(self, accumulator: ir.Accumulator) -> jax.Array:
        if self.running and self.takes_late(accumulator):
            self.block.machine.settle()  # Else ptxas waits ahead of the step's arithmetic.
        self.wait(accumulator)
        held = self.materialised(accumulator)
        return self.block.machine.sums(held) if accumulator.is_held else held

    def takes_late(self, accumulator: ir.Accumulator) -> bool:
        return any(mma.late and mma.accumulator is accumulator for mma in self.program.all(ir.Mma))

    def _require_upright(self, call: str, accumulator: ir.Accumulator) -> None:
        if self.plan.frames[accumulator] != accumulator.tile:
            raise NotImplementedError(
                f"Accumulator.{call}: [{accumulator.tile}] is held transposed, so it can only be "
                "drained; give its first axis a multiple of 64."
            )

    def mma(self, operation: ir.Mma) -> None:
        accumulator, stages = operation.accumulator, [v.stage for v in ir.views_read(operation)]
        product = products.Product(self, operation, self.slot)
        behind, self.behind_next = self.behind_next, None
        if behind:
            self.block.await_tensor_cores(self.reader)
        if operation.late:
            self.kept[operation.rhs.stage] = product.in_registers
        elif accumulator.is_held:
            self.held[accumulator] = product.start(self.held[accumulator])
            self.started([accumulator], stages)
        elif accumulator.promotion:
            self.wait()
            self.held[accumulator] = product.promoted(self.materialised(accumulator))
        else:
            self.loaded.update(stages)
            self.held[accumulator] = product.outer(self.materialised(accumulator))
        if behind:
            behind()
            self.block.pass_tensor_cores(self.reader)

    def drain(self, operation: ir.Drain) -> None:
        writes, store = self.writes(operation), self.plan.store_plan_of(operation)
        if store is None:
            pl.when(writes)(lambda: drains.drain_small(self, operation))
            return
        staged = {
            number: self.load(ir.Load(source))[0]
            for number, source in enumerate(operation.sources)
            if isinstance(source, ir.View) and source.stage
        }
        drain = drains.TileDrain(self, operation, store, self.number, staged)
        sums = [drain.pieces_of(self._sums(acc)) for acc in operation.accumulators]
        if self.deferred:
            assert writes is True  # A drain that some workers skip is never deferred.
            self.deferred = DeferredStores.left_by(drain, sums)
            return
        run = merges.Merge(drain, store.merging).run if store.merging else drain.run
        pl.when(writes)(lambda: run(sums))


class Finisher(Consumer):
    """A warpgroup of a merge's second pass. It runs only the drains, and what they need."""

    def drain(self, operation: ir.Drain) -> None:
        store = self.plan.store_plans[operation.epilogue.code]
        drain = drains.TileDrain(self, operation, store, self.number, {})
        pl.when(self.writes(operation))(merges.Merge(drain, self.plan.merged[store]).second_pass)
