"""What the producer and the consumers share: scalars, and the steps and ring counts of a loop."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position, Steps
from pallas_kernels.space.schedule import Job
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.block.memory import Block
from pallas_kernels.targets.hopper.plan.rings import Ring


@dataclasses.dataclass(frozen=True)
class Run:
    """The `length` steps of a loop that one job takes, from step `first`."""

    steps: Steps
    first: Index
    length: Index

    def position(self, number: Index) -> Position:
        return self.steps.position(self.first + number)


class Role(evaluator.Evaluator):
    """One warpgroup's part in one job. Every role counts each ring's fills in the same way."""

    def __init__(self, block: Block, position: Position, job: Job, counts: Sequence[Index]) -> None:
        super().__init__(block.plan.program, position, job.group)
        self.block, self.plan, self.roles, self.job = block, block.plan, block.plan.roles, job
        self.counts = dict(zip(self.plan.rings, counts, strict=True))

    def lookup(self, operation: ir.Lookup) -> Sequence[Any]:
        table = operation.table
        return [self.block.gmem[table][indices.ravel(operation.index, table.shape)]]

    def is_group(self, bounds: tuple[Index, Index]) -> bool:
        """Whether these are the current group's own bounds."""
        return self.group is not None and all(map(operator.is_, bounds, self.group))

    def run_of(self, loop: ir.Loop, rank: int) -> Run:
        """The steps of the consumer whose rank is `rank`."""
        position = {**self.position, **partitions.place(self.roles.alternating, rank)}
        steps = self.partition.walks[loop.walk].steps(position, loop.bounds)
        if self.job.steps is None:
            return Run(steps, 0, steps.length)
        first, last = (indices.minimum(end, steps.length) for end in self.job.steps)
        return Run(steps, first, last - first)

    def inner_rings(self, loop: ir.Loop) -> list[Ring]:
        """The rings of the loops in a loop's step."""
        inner = (op for op in loop.step.code.operations() if isinstance(op, ir.Loop))
        return [ring for op in inner for ring in self.plan.rings_of(op.staged)]


def box(ref: Any, origin: Mapping[Axis, Index], extents: Mapping[Axis, int]) -> Any:
    """The window of a TMA copy, which may overhang the array."""
    # Pallas refuses a window that it can see to overhang, so every start is made a run-time value.
    starts = {axis: lax.add(jnp.int32(start), jnp.int32(0)) for axis, start in origin.items()}
    return ref.at[
        tuple(pl.ds(at, extents[axis]) if axis in extents else at for axis, at in starts.items())
    ]
