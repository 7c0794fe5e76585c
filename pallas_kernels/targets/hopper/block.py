"""A block's memory and barriers, and the protocol of its rings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.exits import Exit, Merging
from pallas_kernels.targets.hopper.layout import Layout
from pallas_kernels.targets.hopper.machine import Machine
from pallas_kernels.targets.hopper.rings import Ring
from pallas_kernels.targets.hopper.team import cluster_name


@dataclasses.dataclass(frozen=True)
class Barriers:
    """A ring's barriers. `count` numbers the ring's fills from the launch on.

    A thread must see every phase of a barrier that it waits on. So consumers that take turns each
    have their own `full` barriers, and each slot belongs to one filler.
    """

    ring: Ring
    full: Any
    empty: Any

    def slot(self, count: Index) -> Index:
        return indices.rem(count, self.ring.depth)

    def filled(self, count: Index, turn: Index) -> Any:
        """The barrier that completes when fill `count` has landed."""
        return self.full.at[turn * self.ring.depth + self.slot(count)]

    def await_empty(self, count: Index) -> None:
        empty = self.empty.at[self.slot(count)]
        pl.when(count >= self.ring.depth)(lambda: plgpu.barrier_wait(empty))

    def release(self, count: Index, predicate: Any = None) -> None:
        plgpu.barrier_arrive(self.empty.at[self.slot(count)], predicate=predicate)

    def close(self, count: Index, filler: Index, fillers: int) -> None:
        """Waits out a filler's last releases: a block must outlive its cluster's signals to it."""
        used = indices.maximum(indices.minimum(count, self.ring.depth) - filler, 0)

        def wait(number: Index, _: None) -> None:
            plgpu.barrier_wait(self.empty.at[number * fillers + filler])

        lax.fori_loop(0, indices.cdiv(used, fillers), wait, None)


@dataclasses.dataclass(frozen=True)
class Block:
    """The refs that a block works with.

    Attributes:
        layout: The plan.
        machine: What runs the steps that Pallas cannot say.
        gmem: Global memory: by operand; by (exit, number) the workspace of that accumulator's
            partial sums; by exit the counts of arrivals.
        smem: Shared memory, by the keys of `scratch_types`.
    """

    layout: Layout
    machine: Machine
    gmem: Mapping[Any, Any]
    smem: Mapping[Any, Any]

    def barriers(self, ring: Ring) -> Barriers:
        return Barriers(ring, *self.smem[ring])

    def meet(self) -> None:
        """Waits for the other consumers that read this one's stages."""
        if self.layout.team.readers > 1:
            meet(self.smem["readers"])

    def take_turn(self, reader: Index) -> None:
        if self.layout.takes_turns:
            plgpu.barrier_wait(self.smem["turns"].at[reader])

    def pass_turn(self, reader: Index) -> None:
        if self.layout.takes_turns:
            following = indices.rem(reader + 1, self.layout.team.readers)
            plgpu.barrier_arrive(self.smem["turns"].at[following])


def meet(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def scratch_types(layout: Layout) -> dict[Any, Any]:
    """Everything in shared memory, by the stage, ring, piece or exit that it serves."""
    team = layout.team
    types: dict[Any, Any] = drain_scratch_types(layout)
    for ring in layout.rings:
        for stage in ring.stages:
            types[stage] = _swizzled(
                (ring.depth, *layout.panels[stage].shape), layout.panels[stage]
            )
        for strip in ring.strips:
            types[strip] = plgpu.SMEM((ring.depth, *strip.shape), strip.scale.dtype)
        if ring.gathers:  # A barrier for each slot: inline code cannot reach those of Pallas.
            types[ring, "rows"] = plgpu.SMEM((ring.depth, 2), jnp.int32)
        full = plgpu.Barrier(num_barriers=ring.depth * team.turns, num_arrivals=ring.arrivals)
        # A multicast copy lands in every block, so all of them must have let go of its slot.
        types[ring] = full, _barrier(ring.multicast, ring.depth, team.readers)
    types |= {
        exit: _merge_types(exit, merging, team.consumers) for exit, merging in layout.merged.items()
    }
    for stage in (stage for stage in layout.panels if stage.is_put):
        types[stage] = _swizzled(
            (team.consumers, *layout.panels[stage].shape), layout.panels[stage]
        )
    for accumulator in layout.pooled.values():
        types[accumulator] = plgpu.Barrier(num_barriers=team.readers, num_arrivals=team.readers)
    if any(drain.in_turns for drain in layout.program.all(ir.Drain)):
        types["writers"] = plgpu.Barrier(num_arrivals=team.consumers)
    if layout.takes_turns:
        types["turns"] = plgpu.Barrier(num_barriers=team.readers)
    return types | {"readers": plgpu.Barrier(num_arrivals=team.readers)}


def drain_scratch_types(layout: Layout) -> dict[Any, Any]:
    shape = (layout.team.consumers, layout.piece_slots)
    return {piece: _swizzled((*shape, piece.rows, piece.width), piece) for piece in layout.pieces}


def _merge_types(exit: Exit, merging: Merging, consumers: int) -> tuple[Any, ...]:
    """Buffers for the warpgroups' partial sums, their barriers, and the cluster's."""
    shape = exit.buffer(merging.local_slots)
    buffers = [plgpu.SMEM(shape, dtype) for dtype in exit.sums if merging.warpgroups]
    cluster = [cluster_name(digit) for digit in merging.blocks if digit.scope is Scope.CLUSTER]
    across = tuple(cluster) if merging.method == "cluster" else ()
    arrivals = partitions.count(merging.warpgroups)
    return buffers, _barrier((), consumers, arrivals), _barrier(across, consumers, 1)


def _swizzled(shape: tuple[int, ...], of: Any) -> Any:
    swizzle = plgpu.SwizzleTransform(of.swizzle)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM(shape, of.dtype, transforms=(swizzle,))


def _barrier(across: Sequence[str], count: int, arrivals: int) -> Any:
    if not across:
        return plgpu.Barrier(num_barriers=count, num_arrivals=arrivals)
    return plgpu.ClusterBarrier(
        collective_axes=tuple(across), num_barriers=count, num_arrivals=arrivals
    )
