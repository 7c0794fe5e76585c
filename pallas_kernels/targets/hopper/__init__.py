"""The Hopper target. This is its front door: nothing outside imports the modules behind it."""

from pallas_kernels.space.device import Device
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import (
    COPY_ALIGNMENT,
    SECTOR_BYTES,
    THREADS,
    TMA_ALIGNMENT,
    WGMMA_DEPTH,
    WORD_BYTES,
)
from pallas_kernels.targets.hopper.emit.launch import launch
from pallas_kernels.targets.hopper.offline import KernelReport, compile_for_sm90, lower_for_sm90
from pallas_kernels.targets.hopper.plan.deferred_stores import deferrable_pieces
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.pipelined_plan import PipelinedPlan
from pallas_kernels.targets.hopper.plan.resources import (
    MAX_WORKSPACE_BYTES,
    SharedMemoryError,
    promoted_columns,
    register_budget,
    registers_for,
    stages_that_fit,
    widest_wgmma,
    words_in_flight,
)
from pallas_kernels.targets.hopper.plan.stages import swizzle_for
from pallas_kernels.targets.hopper.plan.store_plan import piece_widths
from pallas_kernels.targets.hopper.plan.thread_plan import ThreadPlan
from pallas_kernels.targets.hopper.timing import microseconds


def plan_kernel(program: ir.Program, device: Device) -> KernelPlan:
    """Makes every decision about a kernel, and refuses what the device cannot run."""
    return (ThreadPlan if program.partition.is_by_threads else PipelinedPlan)(program, device)


__all__ = [
    "COPY_ALIGNMENT",
    "MAX_WORKSPACE_BYTES",
    "SECTOR_BYTES",
    "THREADS",
    "TMA_ALIGNMENT",
    "WGMMA_DEPTH",
    "WORD_BYTES",
    "KernelPlan",
    "KernelReport",
    "SharedMemoryError",
    "compile_for_sm90",
    "deferrable_pieces",
    "launch",
    "lower_for_sm90",
    "microseconds",
    "piece_widths",
    "plan_kernel",
    "promoted_columns",
    "register_budget",
    "registers_for",
    "stages_that_fit",
    "swizzle_for",
    "widest_wgmma",
    "words_in_flight",
]
