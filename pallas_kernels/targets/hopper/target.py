"""The Hopper target's two ways to run a program: by warpgroups on stages, or by single threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.space.device import Device
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.emit import launch as by_warpgroups
from pallas_kernels.targets.hopper.emit import thread_launch as by_threads
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.threads import Plan


def plan(program: ir.Program, device: Device) -> KernelPlan | Plan:
    """Refuses what the device cannot run."""
    return (Plan if program.partition.is_by_threads else KernelPlan)(program, device)


def launch(
    planned: KernelPlan | Plan, arrays: Sequence[jax.Array], interpret: Any = None
) -> list[jax.Array]:
    """With `plgpu.InterpretGPUParams` for `interpret`, the GPU is simulated on the CPU."""
    if isinstance(planned, Plan):
        return by_threads.launch(planned, arrays, is_simulated=interpret is not None)
    return by_warpgroups.launch(planned, arrays, interpret)
