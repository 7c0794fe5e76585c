"""What both kinds of launch share: their global memory, and the call of Mosaic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.ptx import slices

type Memory = dict[Any, Any]  # Arrays, or refs of those that a kernel changes in place.


def memory_of(program: ir.Program, arrays: Sequence[jax.Array]) -> Memory:
    """By operand, from an array for each of the program's `arguments`. Tables are flat."""
    pairs = zip(program.arguments, slices.guarded(arrays), strict=True)
    shaped = {operand: x if operand.axes else x.reshape(-1) for operand, x in pairs}
    return {operand: jax.new_ref(x) if operand.is_output else x for operand, x in shaped.items()}


def results_in(memory: Memory, program: ir.Program) -> list[jax.Array]:
    held = ((memory[out], out.shape) for out in program.outputs)
    return slices.guarded(
        [(jax.freeze(x) if isinstance(x, jax.Ref) else x).reshape(shape) for x, shape in held]
    )


def run(
    body: Callable[..., None],
    given: Memory,
    made: Mapping[Any, jax.ShapeDtypeStruct],
    is_fast: bool,
    **launch: Any,
) -> Memory:
    """Runs `body(refs by key, *scratch)` on memory that is `given` or `made`; gives the latter."""
    keys = (*given, *made)
    kernel = plgpu.kernel(
        lambda *refs: body(dict(zip(keys, refs, strict=False)), *refs[len(keys) :]),
        out_type=list(made.values()),
        compiler_params=plgpu.CompilerParams(
            approx_math=is_fast,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        **launch,
    )
    # Workers keep dead tracers of their loops. The author's body was checked when it was traced.
    with jax.check_tracer_leaks(False):
        return dict(zip(made, kernel(*given.values()), strict=True))
