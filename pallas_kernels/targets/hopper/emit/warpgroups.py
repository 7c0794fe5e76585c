"""The kernel for levels without lanes or warps: its warpgroups are fillers and consumers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.groups import Group
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position
from pallas_kernels.space.schedule import Job
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.emit.consumer import Consumer, Finisher
from pallas_kernels.targets.hopper.emit.kernels import Launcher, Memory, Types
from pallas_kernels.targets.hopper.epilogue.deferred_stores import DeferredStores
from pallas_kernels.targets.hopper.layout.arrays import Arrays
from pallas_kernels.targets.hopper.loads.producer import Producer
from pallas_kernels.targets.hopper.plan.pipelined_plan import PipelinedPlan
from pallas_kernels.targets.hopper.plan.specialization import cluster_name
from pallas_kernels.targets.hopper.ptx import machine as native
from pallas_kernels.targets.hopper.ptx.lanes import Lanes
from pallas_kernels.targets.hopper.sim.threads import SimulatedWarpgroup
from pallas_kernels.targets.hopper.sim.warpgroups import Simulated
from pallas_kernels.targets.hopper.worker.block import Block

_WORKER, _WARPGROUP = "worker", "warpgroup"


def run(plan: PipelinedPlan, launcher: Launcher, given: Memory, made: Types) -> Memory:
    roles = plan.roles
    return launcher.run(
        functools.partial(_start, _main, plan, launcher),
        given,
        made,
        {**plan.shared, **(Simulated.buffers(plan) if launcher.interpret else {})},
        grid=(plan.schedule.workers,),
        grid_names=(_WORKER,),
        cluster=tuple(digit.count for digit in roles.cluster),
        cluster_names=tuple(map(cluster_name, roles.cluster)),
        num_threads=roles.consumers + roles.fillers,
        thread_name=_WARPGROUP,
        kernel_name=plan.program.name,
    )


def merge(plan: PipelinedPlan, launcher: Launcher, given: Memory, made: Types) -> Memory:
    """The second pass of drains that leave in pieces. It has the consumers, and no stages."""
    shared = plan.piece_buffers(plan.piece_slots)
    shared |= plan.thread_buffers(plan.roles.consumers, plan.scratch_words)
    return launcher.run(
        functools.partial(_start, _second_pass, plan, launcher),
        given,
        made,
        shared | (Simulated.buffers(plan) if launcher.interpret else {}),
        grid=(plan.schedule.tiles * partitions.count(plan.roles.cluster),),
        grid_names=(_WORKER,),
        num_threads=plan.roles.consumers,
        thread_name=_WARPGROUP,
        kernel_name=f"{plan.program.name}_merge",
    )


def _start(
    work: Callable[[Block, Arrays], None],
    plan: PipelinedPlan,
    launcher: Launcher,
    gmem: Memory,
    smem: Memory,
) -> None:
    warpgroup = lax.axis_index(_WARPGROUP)
    if launcher.interpret:
        machine = Simulated(smem, warpgroup, is_ragged=plan.program.group_sizes is not None)
        block, threads = Block(plan, machine, gmem, smem), SimulatedWarpgroup(THREADS, THREADS)
    else:
        block = Block(plan, native, gmem, smem)
        threads = Lanes(smem, THREADS, plan.fast_math, warpgroup=warpgroup)
    work(block, Arrays(threads, plan.tiles.threads, plan.scratch_words))


def _main(block: Block, arrays: Arrays) -> None:
    plan, roles = block.plan, block.plan.roles
    warpgroup = lax.axis_index(_WARPGROUP)
    filler = warpgroup - roles.consumers if roles.fillers > 1 else 0
    no_fills = [jnp.int32(0)] * len(plan.rings)

    def produce(position: Position, job: Job, counts: list[Index]) -> list[Index]:
        producer = Producer(block, arrays, position, job, counts)
        producer.filler = filler
        producer.run(plan.program.body, ())
        return list(producer.counts.values())

    def consume(position: Position, job: Job, state: Any) -> Any:
        consumer = Consumer(block, arrays, position, job, state[0], warpgroup, state[1])
        with arrays.repeatable():
            consumer.run(plan.program.body, ())
        consumer.wait()
        return list(consumer.counts.values()), consumer.deferred

    def as_filler() -> None:
        if roles.registers:
            plgpu.set_max_registers(roles.registers[1], action="decrease")
        for ring in (ring for ring in plan.rings if ring.lands_later):
            block.machine.open_rows(block.smem[ring, "rows"], filler, roles.fillers)
        counts = _each_job(block, produce, no_fills, block.draw_ticket)
        for ring, count in zip(plan.rings, counts, strict=True):
            block.barriers(ring).close(count, filler, roles.fillers)

    def as_consumer() -> None:
        if roles.registers:
            plgpu.set_max_registers(roles.registers[0], action="increase")
        pl.when(plan.orders_products and warpgroup == roles.readers - 1)(
            lambda: block.pass_tensor_cores(warpgroup)
        )
        start = no_fills, DeferredStores.empty(block)
        _, deferred = _each_job(block, consume, start, block.read_ticket)
        if deferred:
            deferred.send_from(block, warpgroup, 0)
        pl.when(plan.orders_products and warpgroup == 0)(lambda: block.await_tensor_cores(0))
        _await_stores()

    if roles.fillers:
        pl.when(warpgroup >= roles.consumers)(as_filler)
    pl.when(warpgroup < roles.consumers)(as_consumer)


def _second_pass(block: Block, arrays: Arrays) -> None:
    plan, cluster = block.plan, block.plan.roles.cluster
    counts = (plan.schedule.tiles, partitions.count(cluster))
    tile, member = indices.unravel(lax.axis_index(_WORKER), counts)
    position = {
        **_alone(plan),
        **partitions.place(cluster, member),
        **plan.schedule.position(tile),
    }
    finisher = Finisher(
        block, arrays, position, Job(tile, tile), [0] * len(plan.rings), lax.axis_index(_WARPGROUP)
    )
    finisher.run(
        plan.program.body.needed_for(
            lambda op: isinstance(op, ir.Drain) and plan.waits_for_second_pass(op)
        ),
        (),
    )
    _await_stores()


def _await_stores() -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Shared memory must outlive its readers.


def _alone(plan: PipelinedPlan) -> Position:
    """The digits that distribute nothing."""
    return {digit: 0 for digit in plan.program.partition.digits if digit.count == 1 and digit.scope}


def _each_job[S](
    block: Block, work: Callable[[Position, Job, S], S], start: S, ticket: Callable[[Index], Index]
) -> S:
    """Does `work` on each of this block's jobs, threading a state through.

    Where blocks draw their tiles, `ticket(n)` tells which one follows job n.
    """
    plan = block.plan
    schedule, worker, member = plan.schedule, lax.axis_index(_WORKER), dict(_alone(plan))
    for digit in plan.roles.cluster:
        member |= partitions.place((digit,), lax.axis_index(cluster_name(digit)))

    def do(job: Job, state: S) -> S:
        if queue := plan.program.queue:
            tile = indices.maximum(block.gmem[queue][job.tile], 0)
            job = Job(worker, indices.minimum(tile, schedule.tiles - 1))
        return work({**member, **schedule.position(job.tile)}, job, state)

    def drawn_step(carry: tuple[Index, Index, S]) -> tuple[Index, Index, S]:
        place, number, state = carry
        state = do(Job(worker, place), state)
        return schedule.workers + ticket(number), number + 1, state

    def seek(tile: Index, group: Group) -> Group:
        """The group that has a tile, or else the last. Tiles only go up, so no table is needed."""
        sizes, last = block.gmem[plan.program.group_sizes], schedule.group_digit.count - 1
        return lax.while_loop(
            lambda group: (tile >= group.end_tile) & (group.number < schedule.last_group),
            lambda group: schedule.after(group, sizes[indices.minimum(group.number + 1, last)]),
            group,
        )

    def ragged_step(carry: tuple[Index, Group, S]) -> tuple[Index, Group, S]:
        tile, group, state = carry
        job = Job(worker, tile, group=(group.start, group.stop))
        state = work({**member, **schedule.position_in(group, tile)}, job, state)
        return tile + schedule.workers, seek(tile + schedule.workers, group), state

    if plan.draws:
        first = worker, jnp.int32(0), start
        return lax.while_loop(lambda carry: carry[0] < schedule.tiles, drawn_step, first)[2]
    if plan.program.partition.groups is None:
        jobs = schedule.jobs(worker)
        return lax.fori_loop(0, jobs, lambda n, state: do(schedule.job(worker, n), state), start)
    first = seek(worker, Group(*map(jnp.int32, (-1, 0, 0, 0, 0))))
    return lax.while_loop(lambda c: c[0] < c[1].end_tile, ragged_step, (worker, first, start))[2]
