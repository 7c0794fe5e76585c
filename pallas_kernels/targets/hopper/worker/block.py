"""A block's memory and barriers, and the protocol of its rings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.plan.pipelined_plan import TICKETS, PipelinedPlan
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.worker.machine import Machine


@dataclasses.dataclass(frozen=True)
class RingBarriers:
    """A ring's barriers. `count` numbers the ring's fills from the launch on.

    A thread must see every phase of a barrier that it waits on. So ping-pong consumers each have
    their own `full` barriers, and each slot belongs to one filler.
    """

    machine: Machine
    depth: int
    full: Any
    empty: Any

    def slot(self, count: Index) -> Index:
        return indices.rem(count, self.depth)

    def filled(self, count: Index, rank: Index) -> Any:
        """The barrier that tells the consumer of that ping-pong rank that a fill has landed."""
        return self.full.at[rank * self.depth + self.slot(count)]

    def await_empty(self, count: Index) -> None:
        empty = self.empty.at[self.slot(count)]
        pl.when(count >= self.depth)(lambda: self.machine.wait(empty))

    def release(self, count: Index, predicate: Any = None) -> None:
        plgpu.barrier_arrive(self.empty.at[self.slot(count)], predicate=predicate)

    def close(self, count: Index, filler: Index, fillers: int) -> None:
        """Waits out a filler's last releases: a block must outlive its cluster's signals to it."""
        used = indices.maximum(indices.minimum(count, self.depth) - filler, 0)

        def wait(number: Index, _: None) -> None:
            self.machine.wait(self.empty.at[number * fillers + filler])

        lax.fori_loop(0, indices.cdiv(used, fillers), wait, None)


@dataclasses.dataclass(frozen=True)
class Block:
    """The refs that a block works with.

    Attributes:
        plan: The plan.
        machine: What runs the steps that Pallas cannot say.
        gmem: Global memory: by operand; by (store plan, number) the workspace of that
            accumulator's partial sums; by store plan the counts of arrivals; and at "tickets", how
            many have been drawn.
        smem: Shared memory, by the keys of `plan.shared`.
    """

    plan: PipelinedPlan
    machine: Machine
    gmem: Mapping[Any, Any]
    smem: Mapping[Any, Any]

    def _barriers(self, key: Any, depth: int) -> RingBarriers:
        return RingBarriers(self.machine, depth, self.smem[key, "full"], self.smem[key, "empty"])

    def barriers(self, ring: Ring) -> RingBarriers:
        return self._barriers(ring, ring.depth)

    @property
    def tickets(self) -> RingBarriers:
        return self._barriers("tickets", TICKETS)

    def draw_ticket(self, count: Index) -> Index:
        """The producer takes the launch's next number, its own draw number `count`."""
        slot = self.tickets.slot(count)
        self.tickets.await_empty(count)
        self.machine.draw(self.gmem["tickets"], self.smem["tickets"], slot)
        plgpu.barrier_arrive(self.tickets.filled(count, 0))
        return self.smem["tickets"][slot]

    def read_ticket(self, count: Index) -> Index:
        """A consumer learns that number."""
        self.machine.wait(self.tickets.filled(count, 0))
        ticket = self.smem["tickets"][self.tickets.slot(count)]
        plgpu.commit_smem()  # One thread releases the slot for the whole warpgroup.
        self.tickets.release(count)
        return ticket

    def meet(self) -> None:
        """Waits for the other consumers that read this one's stages."""
        if self.plan.roles.readers > 1:
            self.meet_at(self.smem["readers"])

    def meet_at(self, barrier: Any) -> None:
        plgpu.barrier_arrive(barrier)
        self.machine.wait(barrier)

    def await_tensor_cores(self, reader: Index) -> None:
        if self.plan.orders_products:
            self.machine.wait(self.smem["tensor cores"].at[reader])

    def pass_tensor_cores(self, reader: Index) -> None:
        if self.plan.orders_products:
            following = indices.rem(reader + 1, self.plan.roles.readers)
            plgpu.barrier_arrive(self.smem["tensor cores"].at[following])
