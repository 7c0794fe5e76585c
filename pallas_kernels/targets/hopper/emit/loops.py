"""A consumer's run of one loop, and the ways in which its steps overlap.

A step of nothing but products on stages *streams*: it leaves them running, and the next step
releases their stages. A *late* product is issued in the next step, behind that step's first; the
consumers then take turns to issue theirs, so that one's arithmetic meets another's products.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import registers
from pallas_kernels.targets.hopper.layout.registers import Value
from pallas_kernels.targets.hopper.mma import products

if TYPE_CHECKING:
    from pallas_kernels.targets.hopper.emit.consumer import Consumer


class Looper:
    def __init__(self, consumer: Consumer, loop: ir.Loop) -> None:
        self.consumer, self.loop = consumer, loop
        self.own, self.inner = consumer.plan.rings_of(loop.staged), consumer.inner_rings(loop)
        self.runs = [consumer.run_of(loop, rank) for rank in range(consumer.roles.pingpong)]
        self.steps = consumer.run_of(loop, consumer.pingpong_rank)
        before = sum(
            indices.select(consumer.pingpong_rank > rank, other.length, 0)
            for rank, other in enumerate(self.runs[:-1])
        )
        self.bases = {ring: consumer.counts[ring] + before for ring in self.own}
        self.accumulators = consumer.touched(loop.step.code.operations())
        self.shapes = [atom.aval.shape for atom in loop.step.code.outputs]
        self.sides = list(map(registers.side_of, self.shapes, loop.carry))
        self.streams = loop.streams and all(ring.depth > 1 for ring in self.own)
        self.late = loop.late_products
        self.late_rings = consumer.plan.rings_of(tuple(mma.rhs for mma in self.late))

    def run(self) -> Sequence[Value]:
        consumer, length = self.consumer, self.steps.length
        consumer.views.update((v.stage or v.ahead, v) for v in self.loop.staged + self.loop.vectors)
        consumer.released_by_loop.update(self.own if self.streams else ())
        consumer.held_by_loop.update(self.late_rings)
        for mma in self.late:
            shape = consumer.plan.frames[mma.accumulator].shape[0], mma.rhs.tile[mma.axis]
            consumer.kept[mma.rhs.stage] = registers.tile(jnp.zeros((), mma.dtype), shape)
        outer = dict(consumer.held)
        final = lax.fori_loop(0, length, self._step, self._state(self.loop.carry))
        consumer.held = outer
        carry = self._resume(*final)
        if self.streams:
            stages = [v.stage for op in self.loop.step.code.operations() for v in ir.views_read(op)]
            consumer.started(self.accumulators, stages, lambda: self._release(self.own, length))
        if consumer.deferred:
            consumer.deferred.send_from(consumer.block, consumer.number, length)
        if self.late:
            self._acquire_late(length)
            self._issue_late(length)
        for ring in self.own:
            consumer.counts[ring] += sum(other.length for other in self.runs)
        return carry

    def _state(self, carry: Sequence[Value]) -> Any:
        consumer = self.consumer
        return (
            list(map(registers.pack, carry, self.shapes, self.sides)),
            [consumer.materialised(accumulator) for accumulator in self.accumulators],
            [consumer.counts[ring] for ring in self.inner],
            [consumer.kept[mma.rhs.stage] for mma in self.late],
        )

    def _resume(self, arrays: Any, held: Any, counts: Any, kept: Any) -> list[Value]:
        self.consumer.held.update(zip(self.accumulators, held, strict=True))
        self.consumer.counts.update(zip(self.inner, counts, strict=True))
        self.consumer.kept.update(zip((mma.rhs.stage for mma in self.late), kept, strict=True))
        return list(map(registers.unpack, arrays, self.sides))

    def _step(self, number: Index, state: Any) -> Any:
        consumer, carry = self.consumer, self._resume(*state)
        consumer.fills.update((ring, self.bases[ring] + number) for ring in self.own)
        consumer.steps = next(iter(self.bases.values()), 0) + number
        if self.late:
            self._acquire_late(number)
            consumer.behind_next = functools.partial(self._issue_late, number)
        with consumer.moved(self.steps.position(number)):
            carry = consumer.call(self.loop.step, *carry)
        if self.streams:
            # Released one step late: this step's products run on while the next is set up.
            plgpu.wgmma_wait(len(consumer.running))
            self._release(self.own, number)
            consumer.running = []
        if consumer.deferred:
            consumer.deferred.send_at(consumer.block, consumer.number, number)
        consumer.wait()
        return self._state(carry)

    def _release(self, rings: Sequence[Any], number: Index) -> None:
        """Releases the stages of the step before `number`, if there is one."""
        for ring in rings:
            fill = self.bases[ring] + indices.maximum(number - 1, 0)
            self.consumer.release(ring, fill, jnp.asarray(number > 0))

    def _acquire_late(self, number: Index) -> None:
        consumer, previous = self.consumer, indices.maximum(number - 1, 0)
        consumer.fills.update((ring, self.bases[ring] + previous) for ring in self.late_rings)

        @pl.when(number > 0)
        def _() -> None:
            with consumer.moved(self.steps.position(previous)):
                for ring in self.late_rings:
                    consumer.acquire(ring)

    def _issue_late(self, number: Index) -> None:
        consumer = self.consumer
        for mma in self.late:
            kept = dataclasses.replace(mma, lhs=consumer.kept[mma.rhs.stage])
            product = products.Product(consumer, kept, consumer.slot)
            held = consumer.materialised(mma.accumulator)
            consumer.held[mma.accumulator] = product.start(held, when=jnp.asarray(number > 0))
            consumer.started([mma.accumulator], [mma.rhs.stage])
        consumer.running[-1].then.append(lambda: self._release(self.late_rings, number))
