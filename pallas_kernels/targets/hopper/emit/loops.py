"""A consumer's run of one loop, whose steps overlap as its `LoopPlan` says."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.emit.stages import StageReader
from pallas_kernels.targets.hopper.mma import products
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.worker import fragments


class Looper:
    def __init__(self, consumer: StageReader, loop: ir.Loop) -> None:
        self.consumer, self.loop, self.plan = consumer, loop, consumer.plan.loops[loop.step.code]
        self.runs = [consumer.run_of(loop, rank) for rank in range(consumer.roles.pingpong)]
        self.steps = consumer.run_of(loop, consumer.pingpong_rank)
        before = sum(
            indices.select(consumer.pingpong_rank > rank, other.length, 0)
            for rank, other in enumerate(self.runs[:-1])
        )
        self.bases = {ring: consumer.counts[ring] + before for ring in self.plan.rings}
        self.accumulators = consumer.touched(loop.step.code.operations())

    def run(self) -> Sequence[Any]:
        consumer, plan, length = self.consumer, self.plan, self.steps.length
        consumer.views.update((v.stage or v.ahead, v) for v in self.loop.staged + self.loop.vectors)
        for mma in plan.late:
            shape = consumer.plan.frames[mma.accumulator].shape[0], mma.rhs.tile[mma.axis]
            consumer.kept[mma.rhs.stage] = fragments.filled(jnp.zeros((), mma.dtype), shape)
        outer = dict(consumer.held)
        final = lax.fori_loop(0, length, self._step, self._state(self.loop.carry))
        consumer.held = outer
        carry = self._resume(*final)
        if plan.ends:
            self._still_running(length)
        if consumer.deferred:
            consumer.deferred.send_from(consumer.block, consumer.number, length)
        if plan.late:
            self._acquire_late(length)
            self._issue_late(length)
        for ring in plan.rings:
            consumer.counts[ring] += sum(other.length for other in self.runs)
        return carry

    def _state(self, carry: Sequence[Any]) -> Any:
        consumer = self.consumer
        return (
            *consumer.state(self.loop.step.code, carry, self.accumulators),
            [consumer.counts[ring] for ring in self.plan.inner],
            [consumer.kept[mma.rhs.stage] for mma in self.plan.late],
        )

    def _resume(self, carry: Any, held: Any, counts: Any, kept: Any) -> list[Any]:
        self.consumer.held.update(zip(self.accumulators, held, strict=True))
        self.consumer.counts.update(zip(self.plan.inner, counts, strict=True))
        self.consumer.kept.update(zip((mma.rhs.stage for mma in self.plan.late), kept, strict=True))
        return carry

    def _step(self, number: Index, state: Any) -> Any:
        consumer, plan, carry = self.consumer, self.plan, self._resume(*state)
        consumer.fills.update((ring, self.bases[ring] + number) for ring in plan.rings)
        consumer.steps = next(iter(self.bases.values()), 0) + number
        if plan.late:
            self._acquire_late(number)
            consumer.issue_late = functools.partial(self._issue_late, number)
        if plan.ends:
            self._still_running(number)
        with consumer.moved(self.steps.position(number)), consumer.arrays.repeatable():
            carry = consumer.call(self.loop.step, *carry)
        if plan.ends:  # This step's last products run on while the next is set up.
            consumer.running = []
        if consumer.deferred:
            consumer.deferred.send_at(consumer.block, consumer.number, number)
        consumer.wait()
        return self._state(carry)

    def _still_running(self, number: Index) -> None:
        """Notes the products that the step before `number` left running."""
        stages = [v.stage for op in self.loop.step.code.operations() for v in ir.views_read(op)]
        release = functools.partial(self._release, self.plan.trailing, number)
        self.consumer.started(self.accumulators, stages, release)
        self.consumer.running[-1].outlives_step = True
        self.consumer.older = 1

    def _release(self, rings: Sequence[Ring], number: Index) -> None:
        """Releases the stages of the step before `number`, if there is one."""
        for ring in rings:
            fill = self.bases[ring] + indices.maximum(number - 1, 0)
            self.consumer.release(ring, fill, jnp.asarray(number > 0))

    def _acquire_late(self, number: Index) -> None:
        consumer, previous = self.consumer, indices.maximum(number - 1, 0)
        consumer.fills.update((ring, self.bases[ring] + previous) for ring in self.plan.late_rings)

        @pl.when(number > 0)
        def _() -> None:
            with consumer.moved(self.steps.position(previous)):
                for ring in self.plan.late_rings:
                    consumer.acquire(ring)

    def _issue_late(self, number: Index) -> None:
        consumer = self.consumer
        for mma in self.plan.late:
            kept = dataclasses.replace(mma, lhs=consumer.kept[mma.rhs.stage])
            product = products.Product(consumer, kept, consumer.slot)
            held = consumer.carried(mma.accumulator)
            consumer.held[mma.accumulator] = product.start(held, when=jnp.asarray(number > 0))
            consumer.started([mma.accumulator], [mma.rhs.stage])
        consumer.running[-1].then.append(lambda: self._release(self.plan.late_rings, number))
