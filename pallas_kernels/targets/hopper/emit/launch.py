"""Launches a plan: its kernel, and any second passes that merge partial results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.emit import threads, warpgroups
from pallas_kernels.targets.hopper.emit.kernels import Launcher, Memory, Types
from pallas_kernels.targets.hopper.emit.second_pass import SecondPass
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan
from pallas_kernels.targets.hopper.plan.pipelined_plan import PipelinedPlan
from pallas_kernels.targets.hopper.plan.thread_plan import ThreadPlan
from pallas_kernels.targets.hopper.ptx import slices


def launch(plan: KernelPlan, arrays: Sequence[jax.Array], interpret: Any = None) -> list[jax.Array]:
    """Runs a program on the arrays of its `arguments`.

    With `plgpu.InterpretGPUParams` for `interpret`, the GPU is simulated on the CPU.
    """
    program, launcher = plan.program, Launcher(plan.fast_math, interpret)
    pairs = zip(program.arguments, arrays, strict=True)
    arranged = slices.guarded([plan.storage[o].arrange(x) if o.axes else x for o, x in pairs])
    memory: Memory = {
        operand: x if operand.axes else x.reshape(-1)
        for operand, x in zip(program.arguments, arranged, strict=True)
    }
    zeros, slots = _for_merges(plan) if isinstance(plan, PipelinedPlan) else ({}, {})
    memory |= slices.changeable({o: x for o, x in memory.items() if o.is_output} | zeros)

    def run(kernel: Callable[..., Memory], drains: Sequence[ir.Drain], workspace: Types) -> None:
        made = dict(workspace)
        written = {part for drain in drains for out in drain.outs for part in out.operand.parts}
        for out in (out for out in program.outputs if out in written):
            if out not in memory:
                made[out] = jax.ShapeDtypeStruct(out.shape or (1,), out.dtype)
            elif not isinstance(memory[out], jax.Ref):  # An earlier kernel wrote some of it.
                memory[out] = jax.new_ref(memory[out])
        memory.update(kernel(launcher, memory, made))

    workspace, passes, early = {}, {}, []
    for drain in program.all(ir.Drain):
        if split := plan.splits.get(key := drain.epilogue.code):
            passes.setdefault((split, drain.outs[0].axes, drain.outs[0].tile), []).append(drain)
            for acc in drain.accumulators:
                workspace[key, acc] = jax.ShapeDtypeStruct(plan.workspace(drain), acc.dtype)
        else:
            early.append(drain)
    if isinstance(plan, ThreadPlan):
        run(functools.partial(threads.run, plan), early, workspace)
    elif isinstance(plan, PipelinedPlan):
        late = list(filter(plan.waits_for_second_pass, early))
        early = [drain for drain in early if drain not in late]
        run(functools.partial(warpgroups.run, plan), early, slots | workspace)
        if late:
            run(functools.partial(warpgroups.merge, plan), late, {})
    for drains in passes.values():
        run(SecondPass(plan, drains).run, drains, {})
    held = ((memory[out], out.shape) for out in program.outputs)
    return slices.guarded(
        [(jax.freeze(x) if isinstance(x, jax.Ref) else x).reshape(shape) for x, shape in held]
    )


def _for_merges(plan: PipelinedPlan) -> tuple[Memory, dict[Any, jax.ShapeDtypeStruct]]:
    """What merges and a queue need zeroed, and the rest of their workspace."""
    zeros: Memory = {"tickets": jnp.zeros(1, jnp.int32)} if plan.draws else {}
    slots = {}
    for store, merging in plan.merged.items():
        if merging.counts_arrivals:
            zeros[store] = jnp.zeros(merging.groups, jnp.int32)
        for number, dtype in enumerate(store.sums if merging.method else ()):
            if merging.method == "atomic":
                zeros[store, number] = jnp.zeros(store.buffer(merging.slots), dtype)
            else:
                slots[store, number] = jax.ShapeDtypeStruct(store.buffer(merging.slots), dtype)
    return zeros, slots
