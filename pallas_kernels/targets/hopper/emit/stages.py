"""A consumer's hold on stages: it waits for each before its first use, and releases it after.

Products are asynchronous, so a stage's last use ends only when its product has been waited for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position
from pallas_kernels.space.schedule import Job
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.epilogue.deferred_stores import DeferredStores
from pallas_kernels.targets.hopper.layout.arrays import Arrays, made
from pallas_kernels.targets.hopper.loads import smem_fixup
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.worker.block import Block
from pallas_kernels.targets.hopper.worker.role import Role


@dataclasses.dataclass
class _Group:
    """Products that have been issued and not yet waited for, and what to do when they have been."""

    accumulators: Collection[ir.Accumulator]
    stages: Collection[ir.Stage | None]
    then: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    outlives_step: bool = False
    is_overlapped: bool = False  # Whether an older one's sums were read while it ran.


class StageReader(Role):
    """The consumer of that `number` in its block.

    Attributes:
        pingpong_rank: Its place among consumers that each have stages of their own.
        reader: Its place among consumers that share stages.
        deferred: The pieces of the last tile that it has yet to send.
        running: Its products that have not been waited for, the oldest first.
        older: In a loop that streams, how many of those it waits for at the next of its `ends`.
        views: What each stage holds now.
        fills: Which of each ring's fills that is.
        steps: How many steps the innermost loop has taken since the launch.
        kept: The left operands of late products.
        issue_late: A function that issues those. The step's first product calls it.
        loaded: The stages that its threads read themselves.
    """

    def __init__(
        self,
        block: Block,
        arrays: Arrays,
        position: Position,
        job: Job,
        counts: Sequence[Index],
        number: Index,
        deferred: DeferredStores | None = None,
    ) -> None:
        roles = block.plan.roles
        super().__init__(
            block, arrays, {**position, **partitions.place(roles.digits, number)}, job, counts
        )
        self.number, self.deferred = number, deferred
        self.pingpong_rank = number if roles.pingpong > 1 else 0
        self.reader = number if roles.readers > 1 else 0
        self.running: list[_Group] = []
        self.older = 0
        self.views: dict[ir.Stage | None, ir.View] = {}
        self.fills: dict[Ring, Index] = {}
        self.steps: Index = 0
        self.kept: dict[ir.Stage | None, Any] = {}
        self.issue_late: Callable[[], None] | None = None
        self.loaded: set[ir.Stage | None] = set()

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        for ring in self.plan.acquired_before.get(equation, ()):
            self.acquire(ring)
        results = super().equation(equation, args)
        for ring in self.plan.released_after.get(equation, ()):
            release = functools.partial(self.release, ring, self.fills[ring])
            reading = [g for g in self.running if any(s in g.stages for s in ring.stages)]
            reading[-1].then.append(release) if reading else release()
        if any(equation is end for loop in self.plan.loops.values() for end in loop.ends):
            self._finish(self.older)
            self.older = len(self.running)
        return results

    def acquire(self, ring: Ring) -> None:
        barriers, fill = self.block.barriers(ring), self.fills[ring]
        self.block.machine.wait(barriers.filled(fill, self.pingpong_rank))
        if ring.lands_later:
            self.block.machine.await_rows(self.block.smem[ring, "rows"], fill)
        views = list(filter(ring.holds, self.views.values()))
        smem_fixup.fix_up(self, views, barriers.slot(fill), self.reader)

    def release(self, ring: Ring, fill: Index, predicate: Any = None) -> None:
        if self.loaded.intersection(ring.stages):
            plgpu.commit_smem()  # Every thread's loads must be done before TMA writes again.
        self.block.barriers(ring).release(fill, predicate)

    def slot(self, view: ir.View) -> Index:
        if view.stage and view.stage.is_put:
            return self._owner if view.stage in self.plan.pooled else self.number
        ring = next(ring for ring in self.plan.rings if ring.holds(view))
        return self.block.barriers(ring).slot(self.fills[ring])

    def started(self, accumulators: Any, stages: Any, *then: Callable[[], None]) -> None:
        """Notes products that are now running."""
        self.running.append(_Group(accumulators, stages, list(then)))

    def wait(self, accumulator: ir.Accumulator | None = None) -> None:
        """Waits for the products into one accumulator, or for all. They finish in order."""
        wanted = (
            n for n, g in enumerate(self.running, 1) if accumulator in (None, *g.accumulators)
        )
        self._finish(max(wanted, default=0))

    def _finish(self, count: int) -> None:
        """Waits for so many of the oldest products."""
        if count:
            done, self.running = self.running[:count], self.running[count:]
            plgpu.wgmma_wait(len(self.running))
            for action in (action for group in done for action in group.then):
                action()

    @contextlib.contextmanager
    def nested(self, held: Mapping[ir.Accumulator, Any]) -> Iterator[None]:
        running, self.running = self.running, []
        with super().nested(held):
            yield
        self.running = running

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
        if operation.accumulator is None:
            return [jnp.asarray(self.reader == 0)]
        if not self.plan.pools(operation.accumulator):
            return [jnp.bool(True)]
        # An owner arrives for a later step only when it is done with its slot, and every consumer
        # waits for such a step before it writes that slot again.
        barrier = self.block.smem[operation.accumulator].at[self._owner]
        plgpu.barrier_arrive(barrier)
        is_mine = self._owner == self.reader
        pl.when(is_mine)(lambda: self.block.machine.wait(barrier))
        return [is_mine]

    def hand(self, operation: ir.Hand) -> Sequence[Any]:
        """Each thread gets the registers of the thread that has its number in the first reader."""
        machine, forms = self.block.machine, self.plan.survey.carried[operation.key]
        values = self.conformed(operation.values, forms)
        if self.roles.readers == 1:
            return values
        refs = [self.block.smem[operation.key, number] for number in range(len(values))]

        def send() -> None:
            for ref, x, form in zip(refs, values, forms, strict=True):
                machine.send(ref, self.arrays.filled(x, form.layout))
            plgpu.commit_smem()

        self.block.meet()  # All have read what was handed over before.
        pl.when(self.reader == 0)(send)
        self.block.meet()
        values = [made(machine.receive(r), x.layout) for r, x in zip(refs, forms, strict=True)]
        plgpu.commit_smem()
        return values
