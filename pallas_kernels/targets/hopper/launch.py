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
from pallas_kernels.targets.hopper import block as blocks
from pallas_kernels.targets.hopper import mosaic, native
from pallas_kernels.targets.hopper.backlog import Backlog
from pallas_kernels.targets.hopper.block import Block
from pallas_kernels.targets.hopper.consumer import Consumer, Finisher
from pallas_kernels.targets.hopper.layout import Layout
from pallas_kernels.targets.hopper.producer import Producer
from pallas_kernels.targets.hopper.simulated import Simulated
from pallas_kernels.targets.hopper.team import cluster_name

_WORKER, _WARPGROUP = "worker", "warpgroup"


def launch(layout: Layout, arrays: Sequence[jax.Array], interpret: Any = None) -> list[jax.Array]:
    """Runs a program on the arrays of its `arguments`.

    With `plgpu.InterpretGPUParams` for `interpret`, it runs on the CPU under Mosaic's interpreter.
    """
    program, team = layout.program, layout.team
    pairs = zip(program.arguments, arrays, strict=True)
    memory = mosaic.memory_of(
        program, [layout.storage[o].arrange(x) if o.axes else x for o, x in pairs]
    )
    fresh = {
        o: jax.ShapeDtypeStruct(o.shape or (1,), o.dtype)
        for o in program.outputs
        if o not in memory
    }
    workspace = {}
    for exit, merging in layout.merged.items():
        if merging.counts_arrivals:
            memory[exit] = jax.new_ref(jnp.zeros(merging.groups, jnp.int32))
        for number, dtype in enumerate(exit.sums if merging.method else ()):
            if merging.method == "atomic":
                memory[exit, number] = jax.new_ref(jnp.zeros(exit.buffer(merging.slots), dtype))
            else:
                workspace[exit, number] = jax.ShapeDtypeStruct(exit.buffer(merging.slots), dtype)
    drains = program.all(ir.Drain)
    early = _written(d for d in drains if not layout.waits_for_second_pass(d))
    first = _Kernel(
        layout, interpret, program.name, layout.schedule.workers, team.cluster, team.fillers
    )
    made = workspace | {out: type_ for out, type_ in fresh.items() if out in early}
    memory |= first.run(_main, memory, made, blocks.scratch_types(layout))
    if any(map(layout.waits_for_second_pass, drains)):
        workers = layout.schedule.tiles * partitions.count(team.cluster)
        second = _Kernel(layout, interpret, f"{program.name}_merge", workers, (), 0)
        # An output that both passes write must be the same buffer in each.
        both = _written(filter(layout.waits_for_second_pass, drains)) & early
        memory |= {out: jax.new_ref(memory[out]) for out in both if out in fresh}
        made = {out: type_ for out, type_ in fresh.items() if out not in early}
        memory |= second.run(_second_pass, memory, made, blocks.drain_scratch_types(layout))
    return mosaic.results_in(memory, program)


def _written(drains: Iterable[ir.Drain]) -> set[ir.Operand]:
    return {part for drain in drains for out in drain.outs for part in out.operand.parts}


@dataclasses.dataclass(frozen=True)
class _Kernel:
    layout: Layout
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
        layout, interpret = self.layout, self.interpret

        def body(gmem: mosaic.Memory, smem: Any, for_machine: Any) -> None:
            is_ragged = layout.program.group_sizes is not None
            machine = (
                Simulated(for_machine, lax.axis_index(_WARPGROUP), is_ragged)
                if interpret
                else native
            )
            work(Block(layout, machine, gmem, dict(zip(scratch, smem, strict=True))))

        return mosaic.run(
            body,
            given,
            made,
            layout.program.allows_fast_math,
            scratch_types=[
                list(scratch.values()),
                Simulated.scratch_types(layout) if interpret else {},
            ],
            grid=(self.workers,),
            grid_names=(_WORKER,),
            cluster=tuple(digit.count for digit in self.cluster),
            cluster_names=tuple(map(cluster_name, self.cluster)),
            num_threads=layout.team.consumers + self.fillers,
            thread_name=_WARPGROUP,
            kernel_name=self.name,
            interpret=interpret,
        )


def _main(block: Block) -> None:
    layout, team = block.layout, block.layout.team
    warpgroup = lax.axis_index(_WARPGROUP)
    filler = warpgroup - team.consumers if team.fillers > 1 else 0
    no_fills = [jnp.int32(0)] * len(layout.rings)

    def produce(position: Position, job: Job, counts: list[Index]) -> list[Index]:
        producer = Producer(block, position, job, counts, filler)
        producer.run(layout.program.body, ())
        return list(producer.counts.values())

    def consume(position: Position, job: Job, state: Any) -> Any:
        consumer = Consumer(block, position, job, state[0], warpgroup, state[1])
        consumer.run(layout.program.body, ())
        consumer.wait()
        return list(consumer.counts.values()), consumer.backlog

    def as_filler() -> None:
        if team.registers:
            plgpu.set_max_registers(team.registers[1], action="decrease")
        for ring in (ring for ring in layout.rings if ring.gathers):
            block.machine.open_rows(block.smem[ring, "rows"], filler, team.fillers)
        for ring, count in zip(layout.rings, _each_job(block, produce, no_fills), strict=True):
            block.barriers(ring).close(count, filler, team.fillers)

    def as_consumer() -> None:
        if team.registers:
            plgpu.set_max_registers(team.registers[0], action="increase")
        pl.when(layout.takes_turns and warpgroup == team.readers - 1)(
            lambda: block.pass_turn(warpgroup)
        )
        _, backlog = _each_job(block, consume, (no_fills, Backlog.empty(block)))
        if backlog:
            backlog.send_from(block, warpgroup, 0)
        pl.when(layout.takes_turns and warpgroup == 0)(lambda: block.take_turn(0))
        _await_stores()

    if team.fillers:
        pl.when(warpgroup >= team.consumers)(as_filler)
    pl.when(warpgroup < team.consumers)(as_consumer)


def _second_pass(block: Block) -> None:
    layout, cluster = block.layout, block.layout.team.cluster
    counts = (layout.schedule.tiles, partitions.count(cluster))
    tile, member = indices.unravel(lax.axis_index(_WORKER), counts)
    position = {
        **_alone(layout),
        **partitions.place(cluster, member),
        **layout.schedule.position(tile),
    }
    finisher = Finisher(
        block, position, Job(tile, tile), [0] * len(layout.rings), lax.axis_index(_WARPGROUP)
    )
    finisher.run(
        layout.program.body.needed_for(
            lambda op: isinstance(op, ir.Drain) and layout.waits_for_second_pass(op)
        ),
        (),
    )
    _await_stores()


def _await_stores() -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Shared memory must outlive its readers.


def _alone(layout: Layout) -> Position:
    """The digits that distribute nothing."""
    return {
        digit: 0 for digit in layout.program.partition.digits if digit.count == 1 and digit.scope
    }


def _each_job[S](block: Block, work: Callable[[Position, Job, S], S], start: S) -> S:
    """Does `work` on each of this block's jobs, threading a state through."""
    layout = block.layout
    schedule, worker, member = layout.schedule, lax.axis_index(_WORKER), dict(_alone(layout))
    for digit in layout.team.cluster:
        member |= partitions.place((digit,), lax.axis_index(cluster_name(digit)))

    def step(number: Index, state: S) -> S:
        job = schedule.job(worker, number)
        return work({**member, **schedule.position(job.tile)}, job, state)

    def seek(tile: Index, group: Group) -> Group:
        """The group that has a tile, or else the last. Tiles only go up, so no table is needed."""
        sizes, last = block.gmem[layout.program.group_sizes], schedule.group_digit.count - 1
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

    if layout.program.partition.groups is None:
        return lax.fori_loop(0, schedule.jobs(worker), step, start)
    first = seek(worker, Group(*map(jnp.int32, (-1, 0, 0, 0, 0))))
    return lax.while_loop(lambda c: c[0] < c[1].end_tile, ragged_step, (worker, first, start))[2]
