"""Launches a program whose levels have lanes or warps, and its second passes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.emit import mosaic, second_pass
from pallas_kernels.targets.hopper.emit.second_pass import SecondPass
from pallas_kernels.targets.hopper.emit.worker import Worker
from pallas_kernels.targets.hopper.layout.arrays import Arrays
from pallas_kernels.targets.hopper.layout.machine import EXCHANGED, Machine
from pallas_kernels.targets.hopper.layout.primitives import Values
from pallas_kernels.targets.hopper.layout.reductions import Reductions
from pallas_kernels.targets.hopper.plan.specialization import THREADS
from pallas_kernels.targets.hopper.plan.threads import Plan
from pallas_kernels.targets.hopper.ptx.lanes import Lanes
from pallas_kernels.targets.hopper.sim import threads as simulated


@dataclasses.dataclass(frozen=True)
class _Kernel:
    name: str
    work: Callable[[Machine, Mapping[Any, Any], Any], None]
    workers: int
    threads: int
    cluster: int
    buffers: tuple[int, ...]


def launch(plan: Plan, arrays: Sequence[jax.Array], is_simulated: bool) -> list[jax.Array]:
    """Runs a program on the arrays of its `arguments`."""
    program, passes = plan.program, {}
    memory = mosaic.memory_of(program, arrays)
    workspace, early = {}, []
    for drain in program.all(ir.Drain):
        if (key := drain.epilogue.code) not in plan.splits:
            early.append(drain)
            continue
        passes.setdefault((plan.splits[key], drain.outs[0].axes, drain.outs[0].tile), []).append(
            drain
        )
        for acc in drain.accumulators:
            workspace[key, acc] = jax.ShapeDtypeStruct(plan.workspace(drain), acc.dtype)

    def run(kernel: _Kernel, drains: Sequence[ir.Drain], made: dict[Any, Any]) -> None:
        for out in (out.operand for drain in drains for out in drain.outs):
            if out not in memory:
                made[out] = jax.ShapeDtypeStruct(out.shape or (1,), out.dtype)
            elif not isinstance(memory[out], jax.Ref):  # An earlier kernel wrote some of it.
                memory[out] = jax.new_ref(memory[out])
        if is_simulated:
            memory.update(
                simulated.run(
                    kernel.work, kernel.workers, kernel.threads * kernel.cluster, memory, made
                )
            )
        else:
            memory.update(_run(kernel, program.allows_fast_math, memory, made))

    work = functools.partial(_main, plan)
    run(
        _Kernel(program.name, work, plan.workers, plan.threads, plan.cluster, plan.buffers),
        early,
        workspace,
    )
    for drains in passes.values():
        second, name, threads = SecondPass(plan, drains), f"{program.name}_merge", second_pass.BLOCK
        run(
            _Kernel(name, second.run, second.workers, threads, 1, (2, EXCHANGED, threads)),
            drains,
            {},
        )
    return mosaic.results_in(memory, program)


def _main(plan: Plan, machine: Machine, gmem: Mapping[Any, Any], worker: Any) -> None:
    program, schedule = plan.program, plan.schedule
    reductions = Reductions(Arrays(machine), plan.cuts.values(), plan.threads, plan.group)

    def work(tile: Any, has_tile: Any = True) -> None:
        values = Values(program.name, reductions)
        Worker(plan, values, gmem, schedule.position(tile), has_tile).run(program.body, ())

    def job(number: Any, _: None) -> None:
        with reductions.optional():
            work(schedule.job(worker, number).tile)

    if schedule.level.spanning:
        tile = worker * plan.tiles_per_block + indices.div(machine.thread(), plan.group)
        is_exact = schedule.tiles % plan.tiles_per_block == 0
        if is_exact:
            work(tile)
        else:
            work(indices.minimum(tile, schedule.tiles - 1), tile < schedule.tiles)
    elif schedule.workers == schedule.tiles:
        work(worker)
    else:
        lax.fori_loop(0, schedule.jobs(worker), job, None)


def _run(
    kernel: _Kernel, is_fast: bool, given: dict[Any, Any], made: dict[Any, Any]
) -> dict[Any, Any]:
    """Runs a kernel on the global memory `given` and that `made` anew, which it returns."""
    is_cluster = kernel.cluster > 1

    def body(gmem: mosaic.Memory, buffers: Any) -> None:
        machine = Lanes(buffers, kernel.threads, kernel.cluster, is_fast)
        kernel.work(machine, gmem, lax.axis_index("worker"))
        if is_cluster:
            machine.leave()

    return mosaic.run(
        body,
        given,
        made,
        is_fast,
        scratch_types=[plgpu.SMEM(kernel.buffers, jnp.int32)],
        grid=(kernel.workers,),
        grid_names=("worker",),
        cluster=(kernel.cluster,) * is_cluster,
        cluster_names=("member",) * is_cluster,
        num_threads=kernel.threads // THREADS,
        thread_name="warpgroup",
        kernel_name=kernel.name,
    )
