"""The `threads.machine.Machine` that emits PTX."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.targets.hopper.layout.arithmetic import Arithmetic, scalar
from pallas_kernels.targets.hopper.layout.machine import EXCHANGED, Access, Registers
from pallas_kernels.targets.hopper.plan.specialization import THREADS
from pallas_kernels.targets.hopper.ptx import functions, ptx, tensor_cores
from pallas_kernels.targets.hopper.ptx.ptx import Int

_MEET = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"


def layout_of(count: int) -> Any:
    """`count` registers: element i is in thread i % 128."""
    return plgpu.Layout.WG_STRIDED((count * THREADS,), 1)


def count_of(registers: Registers) -> int:
    return max(1, jnp.size(registers) // THREADS)


def typed(registers: Registers) -> tuple[Any, Any]:
    """Registers as `ptx.inline` takes them."""
    if not jnp.ndim(registers):
        return scalar(registers), ptx.SCALAR
    layout = layout_of(count_of(registers))
    return plgpu.layout_cast(registers, layout), layout


def _make(count: int, dtype: Any, emit: Callable[..., Any], *inputs: tuple[Any, Any]) -> jax.Array:
    """The registers that `emit` gives, of a ref for each ref and of scalars for each array."""
    gives = plgpu.ShapeDtypeStruct((count * THREADS,), jnp.dtype(dtype), layout=layout_of(count))
    return ptx.inline(
        lambda xs, _: ptx.assemble(list(emit(*map(_open, xs))), gives), inputs, gives=gives
    )


def _open(value: Any) -> Any:
    return ptx.elements(value) if isinstance(value, mgpu.FragmentedArray) else value


def _word() -> tuple[str, Any]:
    return "r", ptx.integer(32)


def _shape(bytes_: int) -> tuple[str, int, int]:
    """For an access of that size: PTX's name for its type, its words, and the bits of each."""
    words, bits = max(1, bytes_ // 4), min(32, 8 * bytes_)
    return f"v{words}.b32" if words > 1 else f"b{bits}", words, bits


@dataclasses.dataclass(frozen=True)
class Lanes:
    """For blocks of `threads`, `cluster` to a cluster, with `buffers` in shared memory."""

    buffers: Any
    threads: int
    cluster: int
    is_fast: bool

    def thread(self) -> jax.Array:
        def emit() -> Iterator[Any]:
            number = Int(mgpu.thread_idx())
            if self.cluster > 1:
                (rank,) = ptx.asm(
                    "mov.u32 $0, %cluster_ctarank;", results=[_word()], volatile=False
                )
                number += Int(rank) * self.threads
            yield number.value

        return _make(1, jnp.int32, emit)

    def constants(self, numbers: Sequence[int]) -> jax.Array:
        return _make(len(numbers), jnp.int32, lambda: [ptx.constant(n).value for n in numbers])

    def pick(self, arrays: Sequence[Registers], numbers: Sequence[int]) -> jax.Array:
        inputs = list(map(typed, arrays))
        dtype = inputs[0][0].dtype
        gives = plgpu.ShapeDtypeStruct(
            (len(numbers) * THREADS,), dtype, layout=layout_of(len(numbers))
        )
        return ptx.inline(lambda xs, _: ptx.picked(xs, numbers, gives), inputs, gives=gives)

    def elementwise(self, equation: core.JaxprEqn, arrays: list[Registers]) -> Registers:
        layout = layout_of(max(map(count_of, arrays)))
        arrays = [typed(x)[0] for x in arrays]
        return Arithmetic(functions.function, self.is_fast, layout).primitive(equation, arrays)[0]

    def shuffle(self, words: jax.Array, mask: int) -> jax.Array:
        def emit(own: list[Any]) -> Iterator[Any]:
            for word in own:
                yield from ptx.asm(
                    f"shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;", [("r", word)], [_word()]
                )

        return _make(count_of(words), jnp.int32, emit, typed(words))

    def exchange(self, words: jax.Array, sources: jax.Array, far: bool, buffer: int) -> jax.Array:
        row = 4 * self.threads

        def emit(ref: Any, own: list[Any], numbers: list[Any]) -> Iterator[Any]:
            base = ptx.address(ref, 32) + (2 * far + buffer) * EXCHANGED * row
            mine = base + Int(mgpu.thread_idx()) * 4
            for n, word in enumerate(own):
                ptx.asm(f"st.shared.b32 [$0+{n * row}], $1;", [("r", mine.value), ("r", word)])
            self._barrier(far)
            for source in map(Int, numbers):
                address = (base + source % self.threads * 4).value
                if far:
                    operands = [("r", address), ("r", (source // self.threads).value)]
                    (address,) = ptx.asm(
                        "mapa.shared::cluster.u32 $0, $1, $2;", operands, [_word()], False
                    )
                for n in range(len(own)):
                    text = f"ld.shared{'::cluster' * far}.b32 $0, [$1+{n * row}];"
                    yield from ptx.asm(text, [("r", address)], [_word()])

        inputs = (self.buffers, plgpu.RefType()), typed(words), typed(sources)
        return _make(count_of(words) * count_of(sources), jnp.int32, emit, *inputs)

    def _barrier(self, far: bool) -> None:
        # A plain release would also wait for every store to global memory.
        fence = "fence.release.sync_restrict::shared::cta.cluster;"
        ptx.asm(fence + _MEET if far else "barrier.sync 0;")

    def barrier(self, far: bool) -> None:
        ptx.inline(lambda *_: self._barrier(far), [])

    def leave(self) -> None:
        """A block's shared memory must outlive its cluster's reads of it."""
        ptx.inline(lambda *_: ptx.asm(_MEET) or None, [])

    def _inputs(self, access: Access) -> list[tuple[Any, Any]]:
        guards = [] if access.valid is True else [access.valid]
        return [typed(x) for x in (*(index for index, _ in access.terms), *guards)]

    def _runs(self, access: Access, ref: Any, inputs: Sequence[list[Any]]) -> Iterator[list[Any]]:
        """For each run: its address, and its predicate if it has one."""
        size, start, varying = access.ref.dtype.itemsize, ptx.address(ref, 64), []
        for index, (_, stride) in zip(inputs, access.terms, strict=False):
            if len(index) == 1:
                start += Int(index[0]).wide() * (stride * size)
            else:
                varying.append((index, stride * size))
        for number, offset in enumerate(access.offsets):
            address = sum((Int(index[number]).wide() * step for index, step in varying), start)
            guards = [("b", each[number % len(each)]) for each in inputs[len(access.terms) :]]
            yield [("l", (address + offset * size).value), *guards]

    def load(self, access: Access) -> jax.Array:
        type_, words, _ = _shape(access.length * access.ref.dtype.itemsize)
        text = f"ld.global.nc.{type_} {ptx.listed(0, words)}, [${words}];"
        if access.valid is not True:
            text = "".join(f"mov.b32 ${n}, 0; " for n in range(words)) + f"@${words + 1} {text}"

        def emit(ref: Any, *inputs: list[Any]) -> Iterator[Any]:
            for operands in self._runs(access, ref, inputs):
                yield from ptx.asm(text, operands, [("&r", ptx.integer(32))] * words)

        inputs = (access.ref, ptx.READ_ONLY), *self._inputs(access)
        return _make(len(access.offsets) * words, jnp.int32, emit, *inputs)

    def unpack(self, words: jax.Array, dtype: np.dtype, length: int) -> jax.Array:
        _, _, bits = _shape(length * dtype.itemsize)

        def emit(own: list[Any]) -> list[Any]:
            return [x for word in own for x in ptx.unpack(ptx.resize(word, bits), dtype)]

        return _make(count_of(words) * bits // (8 * dtype.itemsize), dtype, emit, typed(words))

    def store(self, access: Access, value: jax.Array, add: bool) -> None:
        type_, words, bits = _shape(access.length * value.dtype.itemsize)
        text, guard = (
            f"st.global.{type_} [${words}], {ptx.listed(0, words)};",
            f"@${words + 1} " * (access.valid is not True),
        )
        if add:
            kind = "f32" if value.dtype == jnp.float32 else "u32"
            text = guard.join(
                f"red.global.add.{kind} [${words}+{4 * n}], ${n}; " for n in range(words)
            )

        def emit(arrays: list[Any], _: list[Int]) -> None:
            ref, scalars, *inputs = map(_open, arrays)
            pieces = itertools.batched(scalars, bits // (8 * value.dtype.itemsize))
            runs = itertools.batched((("r", ptx.resize(ptx.pack(x), 32)) for x in pieces), words)
            for data, operands in zip(runs, self._runs(access, ref, inputs), strict=True):
                ptx.asm(guard + text, [*data, *operands])

        ptx.inline(emit, [(access.ref, plgpu.RefType()), typed(value), *self._inputs(access)])

    def mma(self, lhs: jax.Array, rhs: jax.Array, sums: jax.Array) -> jax.Array:
        per, kind = 4 // lhs.dtype.itemsize, "f32" if sums.dtype == jnp.float32 else "s32"
        types = ".".join(tensor_cores.TYPES[x.dtype] for x in (lhs, rhs))
        text = (
            f"mma.sync.aligned.m16n8k{8 * per}.row.col.{kind}.{types}.{kind} "
            f"{ptx.listed(0, 4)}, {{$8, $10, $9, $11}}, {ptx.listed(12, 2)}, {ptx.listed(0, 4)};"
        )

        def words(scalars: list[Any]) -> Iterator[tuple[str, Any]]:
            for word in map(ptx.pack, itertools.batched(scalars, per)):
                rounded = (
                    ptx.asm("cvt.rna.tf32.f32 $0, $1;", [("r", word)], [_word()], False)
                    if per == 1
                    else [word]
                )
                yield "r", rounded[0]

        def emit(left: list[Any], right: list[Any], totals: list[Any]) -> Iterator[Any]:
            pairs = itertools.product(
                itertools.batched(words(left), 4), itertools.batched(words(right), 2)
            )
            for own, (a, b) in zip(itertools.batched(totals, 4), pairs, strict=True):
                yield from ptx.updating(text, own, [*a, *b])

        return _make(count_of(sums), sums.dtype, emit, typed(lhs), typed(rhs), typed(sums))
