"""Turns a program into a Mosaic GPU kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position
from pallas_kernels.space.schedule import Job
from pallas_kernels.targets.hopper import native
from pallas_kernels.targets.hopper.block import Block, scratch_types
from pallas_kernels.targets.hopper.consumer import Consumer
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
    fresh = [out for out in program.outputs if not out.is_initialised]
    operands = {}
    for operand, array in zip(program.arguments, arrays, strict=True):
        array = layout.storage[operand].arrange(array) if operand.axes else array.reshape(-1)
        operands[operand] = jax.new_ref(array) if operand.is_output else array

    def body(*refs: Any) -> None:
        gmem = dict(zip((*operands, *fresh), refs, strict=False))
        *scratch, for_machine = refs[len(gmem) :]
        machine = Simulated(for_machine, lax.axis_index(_WARPGROUP)) if interpret else native
        _run(Block.of(layout, machine, gmem, scratch))

    kernel = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(out.shape or (1,), out.dtype) for out in fresh],
        scratch_types=[
            *scratch_types(layout),
            Simulated.scratch_types(layout) if interpret else {},
        ],
        grid=(layout.schedule.workers,),
        grid_names=(_WORKER,),
        cluster=tuple(digit.count for digit in team.cluster),
        cluster_names=tuple(map(cluster_name, team.cluster)),
        num_threads=team.consumers + team.fillers,
        thread_name=_WARPGROUP,
        kernel_name=program.name,
        interpret=interpret,
        compiler_params=plgpu.CompilerParams(
            approx_math=all(
                out.dtype.itemsize < 4 for out in program.outputs if len(out.shape) > 1
            ),
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    results = dict(zip(fresh, kernel(*operands.values()), strict=True))
    results |= {out: jax.freeze(operands[out]) for out in program.outputs if out.is_initialised}
    return [results[out].reshape(out.shape) for out in program.outputs]


def _run(block: Block) -> None:
    layout, team = block.layout, block.layout.team
    warpgroup = lax.axis_index(_WARPGROUP)

    def produce(position: Position, job: Job, counts: list[Index]) -> list[Index]:
        producer = Producer(block, position, job, counts)
        producer.filler = warpgroup - team.consumers if team.fillers > 1 else 0
        producer.run(layout.program.body, ())
        return list(producer.counts.values())

    def consume(position: Position, job: Job, counts: list[Index]) -> list[Index]:
        consumer = Consumer(block, position, job, counts, warpgroup)
        consumer.run(layout.program.body, ())
        consumer.wait()
        return list(consumer.counts.values())

    def filler() -> None:
        if team.registers:
            plgpu.set_max_registers(team.registers[1], action="decrease")
        for ring, count in zip(layout.rings, _each_job(layout, produce), strict=True):
            block.barriers[ring].close(count)

    def consumer() -> None:
        if team.registers:
            plgpu.set_max_registers(team.registers[0], action="increase")
        _each_job(layout, consume)
        if layout.pieces:  # Shared memory must outlive the copies that read it.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if team.fillers:
        pl.when(warpgroup >= team.consumers)(filler)
    pl.when(warpgroup < team.consumers)(consumer)


def _each_job(
    layout: Layout, work: Callable[[Position, Job, list[Index]], list[Index]]
) -> list[Index]:
    """Does `work` on each of this block's jobs, threading the rings' counts through."""
    schedule, worker = layout.schedule, lax.axis_index(_WORKER)
    member: dict[partitions.Digit, Index] = {
        digit: 0 for digit in layout.program.partition.digits if digit.count == 1 and digit.scope
    }
    for digit in layout.team.cluster:
        member |= partitions.place((digit,), lax.axis_index(cluster_name(digit)))

    def step(number: Index, counts: list[Index]) -> list[Index]:
        job = schedule.job(worker, number)
        return work({**member, **schedule.position(job.tile)}, job, counts)

    return lax.fori_loop(0, schedule.jobs(worker), step, [jnp.int32(0)] * len(layout.rings))
