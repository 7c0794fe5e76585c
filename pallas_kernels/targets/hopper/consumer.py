"""A consumer: runs the body, waiting for stages before their first use and releasing them after."""

from __future__ import annotations

import dataclasses
import functools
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
from pallas_kernels.targets.hopper import (
    access,
    drains,
    merges,
    packed,
    products,
    registers,
    touch_ups,
)
from pallas_kernels.targets.hopper.block import Block
from pallas_kernels.targets.hopper.machine import Held
from pallas_kernels.targets.hopper.registers import Line, Value
from pallas_kernels.targets.hopper.rings import Ring
from pallas_kernels.targets.hopper.role import Role


@dataclasses.dataclass
class _Group:
    """Products that have been issued and not yet waited for, and what to do when they have been."""

    accumulators: Collection[ir.Accumulator]
    stages: Collection[ir.Stage | None]
    then: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class Consumer(Role):
    def __init__(
        self, block: Block, position: Position, job: Job, counts: Sequence[Index], number: Index
    ) -> None:
        super().__init__(
            block, {**position, **partitions.place(block.layout.team.digits, number)}, job, counts
        )
        self.number = number
        self.turn, self.reader = (
            (number, 0) if self.team.turns > 1 else (0, number if self.team.readers > 1 else 0)
        )
        self.held: dict[ir.Accumulator, Held] = {}
        self.running: list[_Group] = []
        self.views: dict[ir.Stage | None, ir.View] = {}  # What each stage holds now,
        self.fills: dict[Ring, Index] = {}  # and which of its ring's fills that is.
        self.late: set[Ring] = set()  # Rings that their loop releases.
        self.loaded: set[ir.Stage | None] = set()  # Stages that threads read themselves.

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        for ring in self.layout.rings:
            if ring.first is equation:
                self._acquire(ring)
        results = super().equation(equation, args)
        for ring in self.layout.rings:
            if ring.last is equation and ring not in self.late:
                release = functools.partial(self._release, ring, self.fills[ring])
                reading = [g for g in self.running if any(s in g.stages for s in ring.stages)]
                reading[-1].then.append(release) if reading else release()
        return results

    def _acquire(self, ring: Ring) -> None:
        barriers, fill = self.block.barriers(ring), self.fills[ring]
        plgpu.barrier_wait(barriers.filled(fill, self.turn))
        touch_ups.touch_up(
            self, [self.views[s] for s in ring.stages], barriers.slot(fill), self.reader
        )

    def _release(self, ring: Ring, fill: Index, predicate: Any = None) -> None:
        if self.loaded.intersection(ring.stages):
            plgpu.commit_smem()  # Every thread's loads must be done before TMA writes again.
        self.block.barriers(ring).release(fill, predicate)

    def _slot(self, view: ir.View) -> Index:
        ring = next(ring for ring in self.layout.rings if view.stage in ring.stages)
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
        for ring in self.layout.rings_of((operation.view,)):
            self.fills[ring] = self.counts[ring] + self.turn
            self.counts[ring] += self.team.turns

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        self.wait()
        own, inner = self.layout.rings_of(operation.staged), self.inner_rings(operation)
        runs = [self.run_of(operation, turn) for turn in range(self.team.turns)]
        run = self.run_of(operation, self.turn)
        before = sum(
            indices.select(self.turn > t, other.length, 0) for t, other in enumerate(runs[:-1])
        )
        bases = {ring: self.counts[ring] + before for ring in own}
        self.views.update((view.stage, view) for view in operation.staged)
        accumulators = self._touched(operation.step.code.operations())
        shapes = [atom.aval.shape for atom in operation.step.code.outputs]
        sides = [registers.side_of(*pair) for pair in zip(shapes, operation.carry, strict=True)]
        streams = _streams(operation) and all(ring.depth > 1 for ring in own)
        self.late.update(own if streams else ())

        def release_previous(number: Index) -> None:
            for ring in own:
                self._release(
                    ring, bases[ring] + indices.maximum(number - 1, 0), jnp.asarray(number > 0)
                )

        def state(carry: Sequence[Value]) -> Any:
            arrays = [registers.pack(*each) for each in zip(carry, shapes, sides, strict=True)]
            return arrays, [self._held(a) for a in accumulators], [self.counts[r] for r in inner]

        def resume(arrays: Any, held: Any, counts: Any) -> list[Value]:
            self.held.update(zip(accumulators, held, strict=True))
            self.counts.update(zip(inner, counts, strict=True))
            return [registers.unpack(*each) for each in zip(arrays, sides, strict=True)]

        def step(number: Index, carried: Any) -> Any:
            self.fills.update((ring, bases[ring] + number) for ring in own)
            with self.moved(run.position(number)):
                carry = self.call(operation.step, *resume(*carried))
            if streams:
                # Released one step late: this step's products run on while the next is set up.
                plgpu.wgmma_wait(len(self.running))
                release_previous(number)
                self.running = []
            self.wait()
            return state(carry)

        outer = dict(self.held)
        final = lax.fori_loop(0, run.length, step, state(operation.carry))
        self.held = outer
        if streams:
            self.running = [
                _Group(accumulators, _stages(operation), [lambda: release_previous(run.length)])
            ]
        for ring in own:
            self.counts[ring] += sum(other.length for other in runs)
        return resume(*final)

    def _touched(self, operations: Any) -> list[ir.Accumulator]:
        """The open accumulators that these operations use."""
        used = {acc for operation in operations for acc in ir.accumulators_used(operation)}
        return [accumulator for accumulator in self.held if accumulator in used]

    def cond(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        index, *args = args
        if any(map(ir.accumulators_used, ir.operations(equation))):
            self.wait()
        accumulators = self._touched(ir.operations(equation))
        avals: list[Any] = [out.aval for out in equation.outvars]
        shapes = [aval.shape for aval in avals]
        sides = [registers.side_of(shape) for shape in shapes]
        outer, running = dict(self.held), self.running

        def branch(jaxpr: Any) -> Any:
            self.held, self.running = dict(outer), []
            results = self.call_jaxpr(jaxpr, args)
            self.wait()
            arrays = [registers.pack(*each) for each in zip(results, shapes, sides, strict=True)]
            return arrays, [self._held(accumulator) for accumulator in accumulators]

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
        if view.stage is None:
            return [access.load_direct(self, view)]
        self.loaded.add(view.stage)
        if view.operand.packing:
            registers.require_fits(view.tile.shape)
            return [packed.load(self, view, self._slot(view))]
        return [access.load_staged(access.shared(self, view, self._slot(view)), view)]

    def write(self, operation: ir.Write) -> None:
        accumulator, value = operation.accumulator, operation.value
        shape = self.layout.frames[accumulator].shape
        self.wait(accumulator)
        if value is None and _is_held(accumulator):  # The first product can ignore the registers.
            self.held[accumulator] = jax.ShapeDtypeStruct(shape, accumulator.dtype)
            return
        if value is None:
            value = jnp.asarray(accumulator.semiring.add.identity(accumulator.dtype))
        elif isinstance(value, Line) or jnp.ndim(value):
            self._require_upright("set", accumulator)
        value = registers.tile(value, shape)
        self.held[accumulator] = self.block.machine.hold(value) if _is_held(accumulator) else value

    def _held(self, accumulator: ir.Accumulator) -> jax.Array:
        if isinstance(held := self.held[accumulator], jax.ShapeDtypeStruct):
            return self.block.machine.hold(registers.tile(jnp.zeros((), held.dtype), held.shape))
        return held

    def read(self, operation: ir.Read) -> Sequence[Any]:
        self._require_upright("value", operation.accumulator)
        return [self._sums(operation.accumulator)]

    def _sums(self, accumulator: ir.Accumulator) -> jax.Array:
        self.wait(accumulator)
        held = self._held(accumulator)
        return self.block.machine.sums(held) if _is_held(accumulator) else held

    def _require_upright(self, call: str, accumulator: ir.Accumulator) -> None:
        if self.layout.frames[accumulator] != accumulator.tile:
            raise NotImplementedError(
                f"Accumulator.{call}: [{accumulator.tile}] is held transposed, so it can only be "
                "drained; give its first axis a multiple of 64."
            )

    def mma(self, operation: ir.Mma) -> None:
        accumulator, stages = operation.accumulator, [v.stage for v in ir.views_read(operation)]
        product = products.Product(self, operation, self._slot)
        if _is_held(accumulator):
            self.held[accumulator] = product.start(self.held[accumulator])
            self.running.append(_Group([accumulator], stages))
        elif accumulator.promotion:
            self.wait()
            self.held[accumulator] = product.promoted(self._held(accumulator))
        else:
            self.loaded.update(stages)
            self.held[accumulator] = product.outer(self._held(accumulator))

    def drain(self, operation: ir.Drain) -> None:
        writes, exit = self.writes(operation), self.layout.exit_of(operation)
        if exit is None:
            pl.when(writes)(lambda: drains.drain_small(self, operation))
            return
        staged = {
            number: self.load(ir.Load(source))[0]
            for number, source in enumerate(operation.sources)
            if isinstance(source, ir.View) and source.stage
        }
        drain = drains.TileDrain(self, operation, exit, self.number, staged)
        sums = [drain.pieces_of(self._sums(acc)) for acc in operation.accumulators]
        run = merges.Merge(drain, exit.merging).run if exit.merging else drain.run
        pl.when(writes)(lambda: run(sums))


class Finisher(Consumer):
    """A warpgroup of a merge's second pass. It runs only the drains, and what they need."""

    def drain(self, operation: ir.Drain) -> None:
        exit = self.layout.exits[operation.epilogue.code]
        drain = drains.TileDrain(self, operation, exit, self.number, {})
        pl.when(self.writes(operation))(merges.Merge(drain, self.layout.merged[exit]).second_pass)


def _is_held(accumulator: ir.Accumulator) -> bool:
    """Whether the tensor cores add straight into it."""
    return accumulator.instruction == "wgmma" and not accumulator.promotion


def _streams(loop: ir.Loop) -> bool:
    """Whether a step only issues wgmma on stages, so that it need not wait for its own products."""
    code = loop.step.code
    used = [operation for operation in code.operations() if ir.accumulators_used(operation)]
    direct = sum(
        any(map(ir.accumulators_used, ir.operations(e)))
        for e in code.equations
        if e.primitive is ir.tile_p
    )
    return (
        0 < direct == len(used)
        and not any(isinstance(operation, ir.Loop) for operation in code.operations())
        and all(
            isinstance(op, ir.Mma)
            and _is_held(op.accumulator)
            and isinstance(op.lhs, ir.View)
            and not op.decoded
            for op in used
        )
    )


def _stages(loop: ir.Loop) -> set[ir.Stage | None]:
    return {
        view.stage for operation in loop.step.code.operations() for view in ir.views_read(operation)
    }
