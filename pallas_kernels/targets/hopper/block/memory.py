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
from pallas_kernels.targets.hopper.block.machine import Machine
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.plan.specialization import cluster_name
from pallas_kernels.targets.hopper.plan.store_plan import Merging, StorePlan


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

    def filled(self, count: Index, rank: Index) -> Any:
        """The barrier that completes when fill `count` has landed."""
        return self.full.at[rank * self.ring.depth + self.slot(count)]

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
        plan: The plan.
        machine: What runs the steps that Pallas cannot say.
        gmem: Global memory: by operand; by (store, number) the workspace of that accumulator's
            partial sums; by store the counts of arrivals.
        smem: Shared memory, by the keys of `scratch_types`.
    """

    plan: KernelPlan
    machine: Machine
    gmem: Mapping[Any, Any]
    smem: Mapping[Any, Any]

    def barriers(self, ring: Ring) -> Barriers:
        return Barriers(ring, *self.smem[ring])

    def meet(self) -> None:
        """Waits for the other consumers that read this one's stages."""
        if self.plan.roles.readers > 1:
            meet(self.smem["readers"])

    def await_tensor_cores(self, reader: Index) -> None:
        if self.plan.orders_products:
            plgpu.barrier_wait(self.smem["tensor cores"].at[reader])

    def pass_tensor_cores(self, reader: Index) -> None:
        if self.plan.orders_products:
            following = indices.rem(reader + 1, self.plan.roles.readers)
            plgpu.barrier_arrive(self.smem["tensor cores"].at[following])


def meet(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def scratch_types(plan: KernelPlan) -> dict[Any, Any]:
    """Everything in shared memory, by the stage, ring, piece or store that it serves."""
    roles = plan.roles
    types: dict[Any, Any] = drain_scratch_types(plan)
    for ring in plan.rings:
        for stage in ring.stages:
            types[stage] = _swizzled((ring.depth, *plan.panels[stage].shape), plan.panels[stage])
        for buffer in ring.scale_buffers:
            types[buffer] = plgpu.SMEM((ring.depth, *buffer.shape), buffer.scale.dtype)
        if ring.gathers:  # A barrier for each slot: inline code cannot reach those of Pallas.
            types[ring, "rows"] = plgpu.SMEM((ring.depth, 2), jnp.int32)
        full = plgpu.Barrier(num_barriers=ring.depth * roles.pingpong, num_arrivals=ring.arrivals)
        # A multicast copy lands in every block, so all of them must have let go of its slot.
        types[ring] = full, _barrier(ring.multicast, ring.depth, roles.readers)
    types |= {
        store: _merge_types(store, merging, roles.consumers)
        for store, merging in plan.merged.items()
    }
    for stage in (stage for stage in plan.panels if stage.is_put):
        types[stage] = _swizzled((roles.consumers, *plan.panels[stage].shape), plan.panels[stage])
    for accumulator in plan.pooled.values():
        types[accumulator] = plgpu.Barrier(num_barriers=roles.readers, num_arrivals=roles.readers)
    if any(drain.in_turns for drain in plan.program.all(ir.Drain)):
        types["writers"] = plgpu.Barrier(num_arrivals=roles.consumers)
    if plan.orders_products:
        types["tensor cores"] = plgpu.Barrier(num_barriers=roles.readers)
    return types | {"readers": plgpu.Barrier(num_arrivals=roles.readers)}


def drain_scratch_types(plan: KernelPlan) -> dict[Any, Any]:
    shape = (plan.roles.consumers, plan.piece_slots)
    return {piece: _swizzled((*shape, piece.rows, piece.width), piece) for piece in plan.pieces}


def _merge_types(store: StorePlan, merging: Merging, consumers: int) -> tuple[Any, ...]:
    """Buffers for the warpgroups' partial sums, their barriers, and the cluster's."""
    shape = store.buffer(merging.local_slots)
    buffers = [plgpu.SMEM(shape, dtype) for dtype in store.sums if merging.warpgroups]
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
