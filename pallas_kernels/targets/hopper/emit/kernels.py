"""The call of Mosaic for one kernel, with its global and shared memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.layout.arrays import Arrays
from pallas_kernels.targets.hopper.layout.layouts import Threads
from pallas_kernels.targets.hopper.plan.resources import Barriers, Buffer, SharedMemory
from pallas_kernels.targets.hopper.ptx import ptxas
from pallas_kernels.targets.hopper.ptx.lanes import Lanes
from pallas_kernels.targets.hopper.sim import threads as simulated

type Memory = dict[Any, Any]  # Arrays, or refs of those that a kernel changes in place.
type Types = Mapping[Any, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Launcher:
    """With `plgpu.InterpretGPUParams` for `interpret`, kernels are simulated on the CPU."""

    fast_math: bool
    interpret: Any

    def run(
        self,
        body: Callable[[Memory, Memory], None],
        given: Memory,
        made: Types,
        shared: Mapping[Any, Any],
        **launch: Any,
    ) -> Memory:
        """Runs `body(gmem, smem)` on memory that is `given` or `made`, and returns the latter."""
        ptxas.remember_version()
        keys = (*given, *made)

        def with_names(*refs: Any) -> None:
            gmem, smem = refs[: len(keys)], refs[len(keys) :]
            body(dict(zip(keys, gmem, strict=True)), dict(zip(shared, smem, strict=True)))

        kernel = plgpu.kernel(
            with_names,
            out_type=list(made.values()),
            scratch_types=list(map(_allocation, shared.values())),
            compiler_params=plgpu.CompilerParams(
                approx_math=self.fast_math,
                unsafe_no_auto_barriers=True,
                reduction_scratch_bytes=0,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
            interpret=self.interpret,
            **launch,
        )
        # Workers keep dead tracers of their loops. The author's body was checked in tracing.
        with jax.check_tracer_leaks(False):
            return dict(zip(made, kernel(*given.values()), strict=True))

    def run_threads(
        self,
        work: Callable[[Arrays, Memory, Any], None],
        given: Memory,
        made: Types,
        shared: SharedMemory,
        name: str,
        workers: int,
        threads: Threads,
        scratch_words: int = 0,
    ) -> Memory:
        """Runs `work(arrays, gmem, worker)` in blocks whose threads all do the same job."""
        cluster = max(1, threads.count // threads.per_block)

        def on(machine: Any, gmem: Memory, worker: Any) -> None:
            work(Arrays(machine, threads, scratch_words), gmem, worker)

        def body(gmem: Memory, smem: Memory) -> None:
            machine = Lanes(smem, threads.per_block, self.fast_math, cluster)
            on(machine, gmem, lax.axis_index("worker"))
            if cluster > 1:
                machine.leave()

        if self.interpret:
            return simulated.run(on, workers, threads.per_block, cluster, given, made)
        return self.run(
            body,
            given,
            made,
            shared,
            grid=(workers,),
            grid_names=("worker",),
            cluster=(cluster,) * (cluster > 1),
            cluster_names=("member",) * (cluster > 1),
            num_threads=threads.per_block // THREADS,
            thread_name="warpgroup",
            kernel_name=name,
        )


def _allocation(each: Buffer | Barriers) -> Any:
    if isinstance(each, Buffer):
        swizzles = [plgpu.SwizzleTransform(each.swizzle)] if each.swizzle else []  # pyright: ignore[reportAbstractUsage]
        return plgpu.SMEM(each.shape, each.dtype, transforms=tuple(swizzles))
    counts: dict[str, Any] = {"num_barriers": each.count, "num_arrivals": each.arrivals}
    if each.across:
        return plgpu.ClusterBarrier(collective_axes=each.across, **counts)
    return plgpu.Barrier(**counts)
