"""Turns a program into a Mosaic GPU kernel, and a second one if a merge asks for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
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
from pallas_kernels.targets.hopper.block import memory as blocks
from pallas_kernels.targets.hopper.block.memory import Block
from pallas_kernels.targets.hopper.emit import mosaic
from pallas_kernels.targets.hopper.emit.consumer import Consumer, Finisher
from pallas_kernels.targets.hopper.epilogue.deferred_stores import DeferredStores
from pallas_kernels.targets.hopper.loads.producer import Producer
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.specialization import cluster_name
from pallas_kernels.targets.hopper.ptx import machine as native
from pallas_kernels.targets.hopper.sim.warpgroups import Simulated

_WORKER, _WARPGROUP = "worker", "warpgroup"


def launch(plan: KernelPlan, arrays: Sequence[jax.Array], interpret: Any = None) -> list[jax.Array]:
    """Runs a program on the arrays of its `arguments`.

    With `plgpu.InterpretGPUParams` for `interpret`, it runs on the CPU under Mosaic's interpreter.
    """
    program, roles = plan.program, plan.roles
    pairs = zip(program.arguments, arrays, strict=True)
    memory = mosaic.memory_of(
        program, [plan.storage[o].arrange(x) if o.axes else x for o, x in pairs]
    )
    fresh = {
        o: jax.ShapeDtypeStruct(o.shape or (1,), o.dtype)
        for o in program.outputs
        if o not in memory
    }
    workspace = {}
    for store, merging in plan.merged.items():
        if merging.counts_arrivals:
            memory[store] = jax.new_ref(jnp.zeros(merging.groups, jnp.int32))
        for number, dtype in enumerate(store.sums if merging.method else ()):
            if merging.method == "atomic":
                memory[store, number] = jax.new_ref(jnp.zeros(store.buffer(merging.slots), dtype))
            else:
                workspace[store, number] = jax.ShapeDtypeStruct(store.buffer(merging.slots), dtype)
    drains = program.all(ir.Drain)
    early = _written(d for d in drains if not plan.waits_for_second_pass(d))
    first = _Kernel(
        plan, interpret, program.name, plan.schedule.workers, roles.cluster, roles.fillers
    )
    made = workspace | {out: type_ for out, type_ in fresh.items() if out in early}
    memory |= first.run(_main, memory, made, blocks.scratch_types(plan))
    if any(map(plan.waits_for_second_pass, drains)):
        workers = plan.schedule.tiles * partitions.count(roles.cluster)
        second = _Kernel(plan, interpret, f"{program.name}_merge", workers, (), 0)
        # An output that both passes write must be the same buffer in each.
        both = _written(filter(plan.waits_for_second_pass, drains)) & early
        memory |= {out: jax.new_ref(memory[out]) for out in both if out in fresh}
        made = {out: type_ for out, type_ in fresh.items() if out not in early}
        memory |= second.run(_second_pass, memory, made, blocks.drain_scratch_types(plan))
    return mosaic.results_in(memory, program)


def _written(drains: Iterable[ir.Drain]) -> set[ir.Operand]:
    return {part for drain in drains for out in drain.outs for part in out.operand.parts}


@dataclasses.dataclass(frozen=True)
class _Kernel:
    plan: KernelPlan
    interpret: Any
    name: str
    workers: int
    cluster: tuple[partitions.Digit, ...]
    fillers: int

    def run(
        self,
        work: Callable[[Block], None],
        given: dict[Any, Any],
        made: dict[Any, Any],
        scratch: dict[Any, Any],
    ) -> dict[Any, jax.Array]:
        """Does `work` with the global memory `given` and that `made` anew, which it returns."""
        plan, interpret = self.plan, self.interpret

        def body(gmem: mosaic.Memory, smem: Any, for_machine: Any) -> None:
            is_ragged = plan.program.group_sizes is not None
            machine = (
                Simulated(for_machine, lax.axis_index(_WARPGROUP), is_ragged)
                if interpret
                else native
            )
            work(Block(plan, machine, gmem, dict(zip(scratch, smem, strict=True))))

        return mosaic.run(
            body,
            given,
            made,
            plan.program.allows_fast_math,
            scratch_types=[
                list(scratch.values()),
                Simulated.scratch_types(plan) if interpret else {},
            ],
            grid=(self.workers,),
            grid_names=(_WORKER,),
            cluster=tuple(digit.count for digit in self.cluster),
            cluster_names=tuple(map(cluster_name, self.cluster)),
            num_threads=plan.roles.consumers + self.fillers,
            thread_name=_WARPGROUP,
            kernel_name=self.name,
            interpret=interpret,
        )


def _main(block: Block) -> None:
    plan, roles = block.plan, block.plan.roles
    warpgroup = lax.axis_index(_WARPGROUP)
    filler = warpgroup - roles.consumers if roles.fillers > 1 else 0
    no_fills = [jnp.int32(0)] * len(plan.rings)

    def produce(position: Position, job: Job, counts: list[Index]) -> list[Index]:
        producer = Producer(block, position, job, counts, filler)
        producer.run(plan.program.body, ())
        return list(producer.counts.values())

    def consume(position: Position, job: Job, state: Any) -> Any:
        consumer = Consumer(block, position, job, state[0], warpgroup, state[1])
        consumer.run(plan.program.body, ())
        consumer.wait()
        return list(consumer.counts.values()), consumer.deferred

    def as_filler() -> None:
        if roles.registers:
            plgpu.set_max_registers(roles.registers[1], action="decrease")
        for ring in (ring for ring in plan.rings if ring.gathers):
            block.machine.open_rows(block.smem[ring, "rows"], filler, roles.fillers)
        for ring, count in zip(plan.rings, _each_job(block, produce, no_fills), strict=True):
            block.barriers(ring).close(count, filler, roles.fillers)

    def as_consumer() -> None:
        if roles.registers:
            plgpu.set_max_registers(roles.registers[0], action="increase")
        pl.when(plan.orders_products and warpgroup == roles.readers - 1)(
            lambda: block.pass_tensor_cores(warpgroup)
        )
        _, deferred = _each_job(block, consume, (no_fills, DeferredStores.empty(block)))
        if deferred:
            deferred.send_from(block, warpgroup, 0)
        pl.when(plan.orders_products and warpgroup == 0)(lambda: block.await_tensor_cores(0))
        _await_stores()

    if roles.fillers:
        pl.when(warpgroup >= roles.consumers)(as_filler)
    pl.when(warpgroup < roles.consumers)(as_consumer)


def _second_pass(block: Block) -> None:
    plan, cluster = block.plan, block.plan.roles.cluster
    counts = (plan.schedule.tiles, partitions.count(cluster))
    tile, member = indices.unravel(lax.axis_index(_WORKER), counts)
    position = {
        **_alone(plan),
        **partitions.place(cluster, member),
        **plan.schedule.position(tile),
    }
    finisher = Finisher(
        block, position, Job(tile, tile), [0] * len(plan.rings), lax.axis_index(_WARPGROUP)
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


def _alone(plan: KernelPlan) -> Position:
    """The digits that distribute nothing."""
    return {digit: 0 for digit in plan.program.partition.digits if digit.count == 1 and digit.scope}


def _each_job[S](block: Block, work: Callable[[Position, Job, S], S], start: S) -> S:
    """Does `work` on each of this block's jobs, threading a state through."""
    plan = block.plan
    schedule, worker, member = plan.schedule, lax.axis_index(_WORKER), dict(_alone(plan))
    for digit in plan.roles.cluster:
        member |= partitions.place((digit,), lax.axis_index(cluster_name(digit)))

    def step(number: Index, state: S) -> S:
        job = schedule.job(worker, number)
        return work({**member, **schedule.position(job.tile)}, job, state)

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

    if plan.program.partition.groups is None:
        return lax.fori_loop(0, schedule.jobs(worker), step, start)
    first = seek(worker, Group(*map(jnp.int32, (-1, 0, 0, 0, 0))))
    return lax.while_loop(lambda c: c[0] < c[1].end_tile, ragged_step, (worker, first, start))[2]
