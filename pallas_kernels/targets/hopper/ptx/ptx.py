"""Inline PTX over one thread's registers. The only module that builds MLIR operations itself."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import gpu, llvm

type Register = Any  # An MLIR value.

SCALAR = plgpu.Layout.WG_SPLAT(())
HALVES = {np.dtype(jnp.bfloat16): "bf16", np.dtype(jnp.float16): "f16"}


@dataclasses.dataclass(frozen=True)
class Int:
    """One thread's integer, with Python's operators. Right shifts and divisions are unsigned."""

    value: Register

    def _apply(self, operation: Callable[..., Register], other: Int | int) -> Int:
        return Int(operation(self.value, self._like(other)))

    def _like(self, other: Int | int) -> Register:
        return other.value if isinstance(other, Int) else arith.constant(self.value.type, other)

    def __add__(self, other: Int | int) -> Int:
        return self._apply(arith.addi, other)

    def __sub__(self, other: Int | int) -> Int:
        return self._apply(arith.subi, other)

    def __mul__(self, other: Int | int) -> Int:
        return self._apply(arith.muli, other)

    def __floordiv__(self, other: Int | int) -> Int:
        return self._apply(arith.divui, other)

    def __mod__(self, other: Int | int) -> Int:
        return self._apply(arith.remui, other)

    def __and__(self, other: Int | int) -> Int:
        return self._apply(arith.andi, other)

    def __xor__(self, other: Int | int) -> Int:
        return self._apply(arith.xori, other)

    def __invert__(self) -> Int:
        return self ^ -1

    def __rshift__(self, other: Int | int) -> Int:
        return self._apply(arith.shrui, other)

    def __lt__(self, other: Int | int) -> Int:
        return Int(arith.cmpi(arith.CmpIPredicate.slt, self.value, self._like(other)))

    def __ge__(self, other: Int | int) -> Int:
        return Int(arith.cmpi(arith.CmpIPredicate.sge, self.value, self._like(other)))

    def clamp(self, low: int, high: int) -> Int:
        return self._apply(arith.maxsi, low)._apply(arith.minsi, high)

    def narrow(self) -> Int:
        return Int(arith.trunci(integer(32), self.value))

    def wide(self) -> Int:
        return Int(arith.extsi(integer(64), self.value))


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def float32() -> Any:
    return ir.F32Type.get()


def constant(value: int, bits: int = 32) -> Int:
    return Int(arith.constant(integer(bits), value))


def thread() -> Int:
    """This thread's number in its warpgroup."""
    return Int(mgpu.thread_idx()) % 128


def address(ref: Register, bits: int) -> Int:
    return Int(llvm.ptrtoint(integer(bits), utils.memref_ptr(ref)))


def set_bits(offset: int, bits: int, pointer: Register) -> None:
    """Sets bits of the byte at `offset` from a pointer."""
    byte = utils.getelementptr(pointer, [offset], integer(8))
    llvm.store(arith.ori(llvm.load(integer(8), byte), constant(bits, 8).value), byte)


def asm(
    text: str,
    operands: Sequence[tuple[str, Register]] = (),
    results: Sequence[tuple[str, Any]] = (),
    volatile: bool = True,
) -> list[Register]:
    """Emits `text`, in which `$0`... are the results and then the operands.

    Each comes with its constraint. Volatile statements keep their order among each other.
    """
    types = [type_ for _, type_ in results]
    constraints = ",".join([f"={code}" for code, _ in results] + [code for code, _ in operands])
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else None
    result_type = packed or (types[0] if types else ir.Type.parse("!llvm.void"))
    values = [value for _, value in operands]
    result = llvm.inline_asm(result_type, values, text, constraints, has_side_effects=volatile)
    if packed is None:
        return [result] if types else []
    return [llvm.extractvalue(type_, result, [i]) for i, type_ in enumerate(types)]


def listed(first: int, count: int) -> str:
    """Some of a statement's results and operands, as a vector."""
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def updating(
    text: str, registers: Sequence[Register], operands: Sequence[tuple[str, Register]] = ()
) -> list[Register]:
    """Emits `text`, which changes the 32-bit `registers` in place; `operands` follow from `$2n`."""
    code = "f" if isinstance(registers[0].type, ir.F32Type) else "r"
    tied = [(str(number), register) for number, register in enumerate(registers)]
    return asm(text, [*tied, *operands], [(code, register.type) for register in registers])


def elements(array: mgpu.FragmentedArray) -> list[Register]:
    """A thread's scalars, in the order of `cells`."""
    return [element for register in array.registers.flat for element in _split(register)]


def _split(register: Register) -> list[Register]:
    if not isinstance(register.type, ir.VectorType):
        return [register]
    count = register.type.shape[0]
    return [vector.extract(register, [], ir.DenseI64ArrayAttr.get([i])) for i in range(count)]


def _join(scalars: Sequence[Register]) -> Register:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def assemble(scalars: Sequence[Register], like: plgpu.ShapeDtypeStruct) -> mgpu.FragmentedArray:
    """The inverse of `elements`."""
    layout = like.layout.to_mgpu()
    if not like.shape:
        return mgpu.FragmentedArray.splat(scalars[0], (), is_signed=utils.is_signed(like.dtype))
    shape = layout.registers_shape(like.shape)
    length = len(scalars) // math.prod(shape)
    registers = np.empty(math.prod(shape), object)
    for number in range(len(registers)):
        registers[number] = _join(scalars[number * length : (number + 1) * length])
    return mgpu.FragmentedArray(
        _registers=registers.reshape(shape), _layout=layout, _is_signed=utils.is_signed(like.dtype)
    )


def picked(
    arrays: Sequence[mgpu.FragmentedArray], numbers: Sequence[int], like: plgpu.ShapeDtypeStruct
) -> mgpu.FragmentedArray:
    """Some of the scalars of arrays, counted end to end. Whole registers are reused as they are."""
    every = [r if array.shape else _join([r]) for array in arrays for r in array.registers.flat]
    places = [(n, i) for n, register in enumerate(every) for i in range(register.type.shape[0])]
    layout = like.layout.to_mgpu()
    registers = np.empty(layout.registers_shape(like.shape), object)
    scalars = functools.cache(lambda n: _split(every[n]))

    @functools.cache
    def joined(wanted: tuple[tuple[int, int], ...]) -> Register:
        first = wanted[0][0]
        if wanted == tuple((first, i) for i in range(every[first].type.shape[0])):
            return every[first]
        return _join([scalars(n)[i] for n, i in wanted])

    wanted = itertools.batched(map(places.__getitem__, numbers), len(numbers) // registers.size)
    for index, some in zip(np.ndindex(registers.shape), wanted, strict=True):
        registers[index] = joined(some)
    return mgpu.FragmentedArray(
        _registers=registers, _layout=layout, _is_signed=utils.is_signed(like.dtype)
    )


def printf(condition: Register, text: str, values: Sequence[Register]) -> None:
    with mgpu.when(condition):
        gpu.printf(text + "\n", *values)


def pack(scalars: Sequence[Register]) -> Register:
    """Scalars as the bits of one integer, the first lowest."""
    joined = _join(scalars)
    word = ir.VectorType.get((1,), integer(mgpu.bitwidth(joined.type)))
    return _split(vector.bitcast(word, joined))[0]


def unpack(word: Register, dtype: np.dtype) -> list[Register]:
    """The inverse of `pack`."""
    count = mgpu.bitwidth(word.type) // (8 * dtype.itemsize)
    as_scalars = ir.VectorType.get((count,), utils.dtype_to_ir_type(dtype))
    return _split(vector.bitcast(as_scalars, _join([word])))


def resize(word: Register, bits: int) -> Register:
    """An integer, widened with zeros or cut down to `bits`."""
    now = mgpu.bitwidth(word.type)
    return (
        word if now == bits else (arith.extui if now < bits else arith.trunci)(integer(bits), word)
    )


def constraint(bits: int) -> str:
    return {16: "h", 32: "r", 64: "l"}[bits]


def cells(rows: int | None, columns: int | None) -> list[tuple[int, int]]:
    """Where a thread's scalars lie in wgmma's layout, from its `corner`. None makes a vector."""
    return [
        (block + half, first + neighbour)
        for block in range(0, rows or 1, 64)
        for first in range(0, columns or 1, 8)
        for half in ((0, 8) if rows else (0,))
        for neighbour in ((0, 1) if columns else (0,))
    ]


def corner() -> tuple[Int, Int]:
    """The row and column of this thread's first scalar in wgmma's layout."""
    number = thread()
    return number // 32 * 16 + number % 32 // 4, number % 4 * 2


def access(bytes_: int) -> tuple[str, int, int]:
    """For a load or store of that size: PTX's name for its type, its words, and their bits."""
    words, bits = max(1, bytes_ // 4), min(32, 8 * bytes_)
    return f"v{words}.b32" if words > 1 else f"b{bits}", words, bits


def inline(
    function: Callable[..., Any],
    arrays: Sequence[tuple[Any, Any]],
    scalars: Sequence[Any] = (),
    gives: Any = None,
) -> Any:
    """Runs `function(arrays, scalars)` at lowering. Each array or ref has its layout or type."""

    @plgpu.inline_mgpu(
        arg_types=([type_ for _, type_ in arrays], [SCALAR] * len(scalars)), return_type=gives
    )
    def lowered(_: Any, values: list[Any], splats: list[mgpu.FragmentedArray]) -> Any:
        return function(values, [Int(splat.registers.item()) for splat in splats])

    call: Any = lowered  # The decorator supplies the first argument.
    return call([value for value, _ in arrays], [jnp.int32(scalar) for scalar in scalars])


# From jax 0.12, a kernel may not pass an input to inline code that might write it.
READ_ONLY = plgpu.RefType(**dict[str, Any](write=False) if hasattr(plgpu.RefType, "write") else {})


def swizzled(swizzle: int) -> plgpu.RefType:
    transform = plgpu.SwizzleTransform(swizzle)  # pyright: ignore[reportAbstractUsage]
    return plgpu.RefType((transform,))


def typed(value: Any, layout: Any) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(value.shape, value.dtype, layout=layout)
