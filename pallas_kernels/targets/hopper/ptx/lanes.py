"""The `layout.machine.Machine` that emits PTX."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.targets.hopper.layout.arithmetic import Arithmetic
from pallas_kernels.targets.hopper.layout.machine import Access, Registers, Route
from pallas_kernels.targets.hopper.ptx import functions, ptx, tensor_cores
from pallas_kernels.targets.hopper.ptx.ptx import Int
from pallas_kernels.targets.hopper.ptx.registers import RegisterFile, count_of, opened, picked

_MEET = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"


def _word() -> tuple[str, Any]:
    return "r", ptx.integer(32)


def _in_block(address: Int, block: Int) -> Int:
    """The same place in the shared memory of another block of the cluster."""
    operands = [("r", address.value), ("r", block.value)]
    return Int(ptx.asm("mapa.shared::cluster.u32 $0, $1, $2;", operands, [_word()], False)[0])


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The `threads` of a block, in clusters of `cluster`; or just those of one `warpgroup`."""

    smem: Mapping[Any, Any]
    threads: int
    is_fast: bool
    cluster: int = 1
    warpgroup: Any = None

    @property
    def _file(self) -> RegisterFile:
        return RegisterFile(in_pairs=self.warpgroup is not None)

    def _own(self) -> Int:
        return Int(mgpu.thread_idx()) if self.warpgroup is None else ptx.thread()

    def _buffer(self, name: str) -> tuple[Any, Any]:
        return self.smem[name].at[0 if self.warpgroup is None else self.warpgroup], plgpu.RefType()

    def thread(self, fresh: bool = False) -> jax.Array:
        def emit() -> Sequence[Any]:
            number = self._own()
            if self.cluster > 1:
                text = "mov.u32 $0, %cluster_ctarank;"
                number += Int(ptx.asm(text, results=[_word()], volatile=False)[0]) * self.threads
            return ptx.updating("", [number.value]) if fresh else [number.value]

        return self._file.make(1, jnp.int32, emit)

    def constants(self, numbers: Sequence[int]) -> jax.Array:
        return self._file.make(
            len(numbers), jnp.int32, lambda: [ptx.constant(n).value for n in numbers]
        )

    def pick(self, arrays: Sequence[Registers], numbers: Sequence[int]) -> jax.Array:
        inputs = list(map(self._file.typed, arrays))
        gives = self._file.type(len(numbers), inputs[0][0].dtype)
        return picked(inputs, numbers, gives)

    def elementwise(self, equation: core.JaxprEqn, arrays: list[Registers]) -> Registers:
        count = max(map(count_of, arrays))
        dtype: Any = equation.params.get("new_dtype")
        is_to_fp8 = tensor_cores.TYPES.get(dtype) in ("e4m3", "e5m2")
        if is_to_fp8 and jnp.result_type(arrays[0]) == jnp.float32 and count % 4 == 0:
            narrowed = functools.partial(functions.narrowed, dtype)
            return self._file.make(count, dtype, narrowed, self._file.typed(arrays[0]))
        layout, arrays = self._file.layout(count), [self._file.typed(x)[0] for x in arrays]
        return Arithmetic(functions.function, self.is_fast, layout).primitive(equation, arrays)[0]

    def scalar(self, register: jax.Array) -> jax.Array:
        """An integer may steer a branch. A shuffle shows ptxas that a warp takes that together."""
        gives = plgpu.ShapeDtypeStruct((), register.dtype, layout=ptx.SCALAR)

        def emit(arrays: list[Any], _: Any) -> Any:
            own = opened(arrays[0])
            if register.dtype == jnp.int32:
                own = ptx.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [("r", own[0])], [_word()])
            return ptx.assemble(own, gives)

        return ptx.inline(emit, [self._file.typed(register)], gives=gives)

    def shuffle(self, words: jax.Array, lanes: int | jax.Array) -> jax.Array:
        def emit(own: list[Any], flips: list[Any]) -> Iterator[Any]:
            for word in own:
                text = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
                yield from ptx.asm(text, [("r", word), ("r", flips[0])], [_word()])

        return self._file.make(
            count_of(words),
            jnp.int32,
            emit,
            self._file.typed(words),
            self._file.typed(jnp.int32(lanes)),
        )

    def exchange(self, words: jax.Array, sources: jax.Array, far: bool, buffer: int) -> jax.Array:
        row, room = 4 * self.threads, self._buffer("exchange")[0].shape[-2]
        assert count_of(words) <= room

        def emit(ref: Any, own: list[Any], numbers: list[Any]) -> Iterator[Any]:
            base = ptx.address(ref, 32) + (2 * far + buffer) * room * row
            mine = base + self._own() * 4
            for n, word in enumerate(own):
                ptx.asm(f"st.shared.b32 [$0+{n * row}], $1;", [("r", mine.value), ("r", word)])
            self._barrier(far)
            for source in map(Int, numbers):
                address = base + source % self.threads * 4
                address = _in_block(address, source // self.threads) if far else address
                for n in range(len(own)):
                    text = f"ld.shared{'::cluster' * far}.b32 $0, [$1+{n * row}];"
                    yield from ptx.asm(text, [("r", address.value)], [_word()])

        inputs = self._buffer("exchange"), self._file.typed(words), self._file.typed(sources)
        return self._file.make(count_of(words) * count_of(sources), jnp.int32, emit, *inputs)

    def route(self, words: jax.Array, route: Route) -> jax.Array:
        far = route.blocks is not None
        guard = f"{{ .reg .pred p; setp.lt.u32 p, $2, {route.size};"

        def emit(ref: Any, own: list[Any], *places: list[Any]) -> Iterator[Any]:
            (base,), writes, reads, *blocks = (list(map(Int, each)) for each in places)
            base = ptx.address(ref, 32) + base * 4
            self._barrier(far)  # The last round may still be being read.
            for word, at in zip(own, writes, strict=True):
                operands = [("r", x) for x in ((base + at * 4).value, word, at.value)]
                ptx.asm(f"{guard} @p st.shared.b32 [$0], $1; }}", operands)
            self._barrier(far)
            for number, at in enumerate(reads):
                address = _in_block(base, blocks[0][number]) + at * 4 if far else base + at * 4
                text = f"{guard} mov.b32 $0, 0; @p ld.shared{'::cluster' * far}.b32 $0, [$1]; }}"
                operands = [("r", address.value), ("r", at.value)]
                yield from ptx.asm(text, operands, [("&r", ptx.integer(32))])

        places = [route.base, route.writes, route.reads, *[route.blocks] * far]
        inputs = self._buffer("scratch"), self._file.typed(words), *map(self._file.typed, places)
        return self._file.make(count_of(route.reads), jnp.int32, emit, *inputs)

    def print(self, text: str, values: Sequence[jax.Array], valid: jax.Array) -> None:
        def emit(arrays: list[Any], _: list[Int]) -> None:
            for condition, *own in zip(*map(opened, arrays), strict=True):
                ptx.printf(condition, text, own)

        ptx.inline(emit, list(map(self._file.typed, (valid, *values))))

    def _barrier(self, far: bool) -> None:
        if self.warpgroup is not None:
            mgpu.warpgroup_barrier()
            return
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
        return [self._file.typed(x) for x in (*(index for index, _ in access.terms), *guards)]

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
        type_, words, _ = ptx.access(access.length * access.ref.dtype.itemsize)
        space = "global" if access.is_written else "global.nc"
        text = f"ld.{space}.{type_} {ptx.listed(0, words)}, [${words}];"
        if access.valid is not True:
            text = "".join(f"mov.b32 ${n}, 0; " for n in range(words)) + f"@${words + 1} {text}"

        def emit(ref: Any, *inputs: list[Any]) -> Iterator[Any]:
            for operands in self._runs(access, ref, inputs):
                yield from ptx.asm(text, operands, [("&r", ptx.integer(32))] * words)

        inputs = (access.ref, ptx.READ_ONLY), *self._inputs(access)
        return self._file.make(len(access.offsets) * words, jnp.int32, emit, *inputs)

    def unpack(self, words: jax.Array, dtype: np.dtype, length: int) -> jax.Array:
        _, _, bits = ptx.access(length * dtype.itemsize)

        def emit(own: list[Any]) -> list[Any]:
            return [x for word in own for x in ptx.unpack(ptx.resize(word, bits), dtype)]

        return self._file.make(
            count_of(words) * bits // (8 * dtype.itemsize), dtype, emit, self._file.typed(words)
        )

    def store(self, access: Access, value: jax.Array, add: bool) -> None:
        type_, words, bits = ptx.access(access.length * value.dtype.itemsize)
        text = f"st.global.{type_} [${words}], {ptx.listed(0, words)};"
        guard = f"@${words + 1} " * (access.valid is not True)
        if add:
            kind = "f32" if value.dtype == jnp.float32 else "u32"
            text = guard.join(
                f"red.global.add.{kind} [${words}+{4 * n}], ${n}; " for n in range(words)
            )

        def emit(arrays: list[Any], _: list[Int]) -> None:
            ref, scalars, *inputs = map(opened, arrays)
            pieces = itertools.batched(scalars, bits // (8 * value.dtype.itemsize))
            runs = itertools.batched((("r", ptx.resize(ptx.pack(x), 32)) for x in pieces), words)
            for data, operands in zip(runs, self._runs(access, ref, inputs), strict=True):
                ptx.asm(guard + text, [*data, *operands])

        ptx.inline(
            emit, [(access.ref, plgpu.RefType()), self._file.typed(value), *self._inputs(access)]
        )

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

        return self._file.make(
            count_of(sums),
            sums.dtype,
            emit,
            self._file.typed(lhs),
            self._file.typed(rhs),
            self._file.typed(sums),
        )
