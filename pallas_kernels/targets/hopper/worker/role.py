"""What the producer and the consumers share: scalars, and the steps and ring counts of a loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position, Steps
from pallas_kernels.space.schedule import Job
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.arithmetic import Arithmetic
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays
from pallas_kernels.targets.hopper.plan.pipelined_plan import PipelinedPlan
from pallas_kernels.targets.hopper.worker.block import Block
from pallas_kernels.targets.hopper.worker.machine import TILE
from pallas_kernels.targets.hopper.worker.worker import Worker


@dataclasses.dataclass(frozen=True)
class Run:
    """The `length` steps of a loop that one job takes, from step `first`."""

    steps: Steps
    first: Index
    length: Index

    def position(self, number: Index) -> Position:
        return self.steps.position(self.first + number)


class Role(Worker[PipelinedPlan]):
    """One warpgroup's part in one job. Every role counts each ring's fills in the same way."""

    def __init__(
        self, block: Block, arrays: Arrays, position: Position, job: Job, counts: Sequence[Index]
    ) -> None:
        super().__init__(block.plan, arrays, block.gmem, position, job.group)
        self.block, self.roles, self.job = block, block.plan.roles, job
        self.counts = dict(zip(self.plan.rings, counts, strict=True))

    def array_of(self, fragments: jax.Array, side: int | None = None) -> Array:
        """A tile's fragments as an array of the body; or those of a vector along that side."""
        cuts = layouts.WGMMA_CUTS if side is None else [layouts.WGMMA_CUTS[side]]
        layout = tuple(map(layouts.along, fragments.shape, cuts))
        return Array(self.block.machine.registers(fragments, side), layout)

    def fragments_of(self, value: Any, shape: tuple[int, ...]) -> jax.Array:
        """The inverse, for a tile."""
        return self.block.machine.fragments(self.arrays.filled(value, layouts.wgmma(shape)), shape)

    def arithmetic(self, layout: Any = TILE) -> Arithmetic:
        """What runs elementwise code on arrays in one of Mosaic's layouts."""
        return Arithmetic(self.block.machine.function, self.plan.fast_math, layout)

    def start_in_stage(self, axis: Axis) -> Index:
        """Where this consumer's part begins, in a stage that it shares with others."""
        return partitions.origin(axis, {d: self.position[d] for d in self.roles.cooperating})

    def run_of(self, loop: ir.Loop, rank: int) -> Run:
        """The steps of the consumer of that ping-pong rank."""
        position = {**self.position, **partitions.place(self.roles.alternating, rank)}
        steps = self.steps_of(loop, position)
        if self.job.steps is None:
            return Run(steps, 0, steps.length)
        first, last = (indices.minimum(end, steps.length) for end in self.job.steps)
        return Run(steps, first, last - first)


def box(ref: Any, origin: Mapping[Axis, Index], extents: Mapping[Axis, int]) -> Any:
    """The window of a TMA copy, which may overhang the array."""
    # Pallas refuses a window that it can see to overhang, so every start is made a run-time value.
    starts = {axis: lax.add(jnp.int32(start), jnp.int32(0)) for axis, start in origin.items()}
    return ref.at[
        tuple(pl.ds(at, extents[axis]) if axis in extents else at for axis, at in starts.items())
    ]
