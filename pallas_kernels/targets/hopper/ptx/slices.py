"""Keeps XLA from handing a kernel a slice that it cannot use in place.

To save a copy, XLA may fuse a kernel with the slices that it reads or writes, and pass it pointers
into the larger arrays. That is what makes a `scan` over stacked weights fast. But XLA does not
check three things:

- Mosaic refuses a pointer that is not a multiple of 256 bytes.
- A kernel cannot read the array that it is writing into.
- An output with initial values must be the very buffer that holds them.

Offsets are known only inside XLA's compiler, so a pass runs there and takes just those fusions
apart. Where that pass may not run, as in an exported program, barriers forbid all such fusions.

In jax 0.11, a fusion also makes one buffer of equal operands, even if the kernel writes to them.
By the time of the pass, the copy that would part them is gone, so `changeable` parts them first.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, xla
from jax.interpreters import mlir
from jaxlib import _hlo  # pyright: ignore[reportAttributeAccessIssue]

_ALIGNMENT_BITS = 256 * 8
_KERNEL = "mosaic_gpu"
_FUSION = "dynamic-slice-fusion"  # How XLA names the computations of such fusions.
_OPCODE: Any = _hlo.HloOpcode


def guarded(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The same arrays. Lowering them for CUDA installs the pass, or else adds the barriers."""
    return _guard_p.bind(*arrays, apart=False)


def changeable[K](arrays: Mapping[K, jax.Array]) -> dict[K, Any]:
    """A ref for each array, which XLA takes for no other operand of a kernel."""
    parted = _guard_p.bind(*arrays.values(), apart=True) if arrays else ()
    return dict(zip(arrays, map(jax.new_ref, parted), strict=True))


def _lower_for_cuda(context: mlir.LoweringRuleContext, *values: Any, apart: bool) -> Any:
    def barred(*arrays: jax.Array) -> list[jax.Array]:
        # To find a slice, XLA looks through a barrier on a tuple. But it merges equal single ones.
        each = list(map(lax.optimization_barrier, arrays))
        return lax.optimization_barrier(each) if apart else each

    is_exported = context.module_context.lowering_parameters.for_export
    if not apart and not is_exported and _install_pass():
        return values
    return mlir.lower_fun(barred)(context, *values)


_guard_p = core.Primitive("jtile_guard")
_guard_p.multiple_results = True
_guard_p.def_abstract_eval(lambda *types, apart: types)
_guard_p.def_impl(lambda *arrays, apart: arrays)
mlir.register_lowering(_guard_p, lambda _, *values, apart: values)
mlir.register_lowering(_guard_p, _lower_for_cuda, platform="cuda")


@functools.cache
def _install_pass() -> bool:
    """Adds the pass to this process's CUDA compiler, and says whether it has one."""
    try:
        xla.register_hlo_module_transformation(
            _unfuse, name="jtile_slices", stage=xla.PipelineStage.POST_SCHEDULER, platforms="cuda"
        )
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _unfuse(serialized: bytes) -> bytes | None:
    """Makes each unsafe fusion a plain call, whose slices XLA then copies. None if all are safe."""
    if _FUSION.encode() not in serialized or _KERNEL.encode() not in serialized:
        return None
    module = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    unsafe = [
        re.escape(computation.name)
        for computation in module.computations()
        if computation.name.startswith(_FUSION) and not _is_safe(computation.instructions())
    ]
    if not unsafe:
        return None
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    # `fusion(%x), kind=kCustom, calls=%f` becomes `call(%x), to_apply=%f`.
    fusion = rf" fusion(\(.*\)), kind=kCustom, calls=(%(?:{'|'.join(unsafe)}))(,.*)"
    text = re.sub(fusion, r" call\1, to_apply=\2\3", module.to_string(options))
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def _is_safe(instructions: Sequence[Any]) -> bool:
    """Whether a fusion can stay. One that holds no Mosaic kernel is XLA's own business."""
    calls = [each for each in instructions if each.opcode == _OPCODE.kCustomCall]
    if not calls or f'custom_call_target="{_KERNEL}' not in (text := calls[0].to_string()):
        return True
    updates = [each for each in instructions if each.opcode == _OPCODE.kDynamicUpdateSlice]
    if any(len(update.operands()[0].users()) > 1 for update in updates):
        return False  # The array that is written into is also read.
    # An output with initial values must not go into a slice. Such outputs are listed in
    # `output_to_operand_aliasing`, where `{1}: (2, {})` starts result 1 from operand 2.
    for result in re.findall(r"\{(\d*)\}: \(\d+, \{\}\)", text.split("api_version")[0]):
        if any(_result_number(update.operands()[1]) == result for update in updates):
            return False
    return all(offset % _ALIGNMENT_BITS == 0 for each in instructions for offset in _offsets(each))


def _result_number(instruction: Any) -> str:
    """Which of the kernel's results an instruction holds; empty if the kernel has only one."""
    while instruction.opcode == _OPCODE.kBitcast:
        instruction = instruction.operands()[0]
    is_part = instruction.opcode == _OPCODE.kGetTupleElement
    return re.findall(r"index=(\d+)", instruction.to_string())[0] if is_part else ""


def _offsets(instruction: Any) -> list[int]:
    """Distances in bits. If all of them are aligned, so is every place where a slice may start."""
    if instruction.opcode == _OPCODE.kSlice:
        starts = re.findall(r"\[(\d+):\d+[:\]]", instruction.to_string().split("slice={")[1])
        strides, _ = _strides(instruction.operands()[0])
        return [sum(int(start) * stride for start, stride in zip(starts, strides, strict=False))]
    if instruction.opcode not in (_OPCODE.kDynamicSlice, _OPCODE.kDynamicUpdateSlice):
        return []
    # The config gives a first offset in bytes and a stride for each step of a loop, as in
    # `{"loop_index":"0","byte_offset":"0","byte_stride":"8192"}`.
    _, known, config = instruction.to_string().partition('"dynamic_slice_config"')
    if not known:
        return [1]
    numbers = re.findall(r'"(-?\d+)"', re.sub(r'"loop_index":"\d+"', "", config))
    # XLA moves a slice that overruns so that it ends with the array, whose size so counts too.
    return [*(8 * int(number) for number in numbers), _strides(instruction.operands()[0])[1]]


def _strides(instruction: Any) -> tuple[list[int], int]:
    """The bits from one index to the next along each axis of a result, and the bits in all."""
    dtype, *lists = re.findall(r" = (\w+)\[([\d,]*)\]\{?([\d,]*)", instruction.to_string())[0]
    sizes, minor_first = ([int(n) for n in each.split(",") if n] for each in lists)
    bits = int(re.findall(r"\d+", dtype + " 8")[0])  # Only `pred` has no width in its name.
    strides = [
        bits * math.prod(sizes[inner] for inner in minor_first[: minor_first.index(axis)])
        for axis in range(len(sizes))
    ]
    return strides, bits * math.prod(sizes)
