"""Sums and other registers on their way between warpgroups and blocks, and their signals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.arch import THREADS, WORD_BYTES
from pallas_kernels.targets.hopper.ptx import ptx
from pallas_kernels.targets.hopper.ptx.ptx import Int
from pallas_kernels.targets.hopper.ptx.registers import RegisterFile
from pallas_kernels.targets.hopper.worker.machine import TILE


def _words(ref: Any, index: Int, shape: tuple[int, ...]) -> tuple[str, list[tuple[str, Any]]]:
    """The memory space of a piece, and the addresses of this thread's words in it.

    A piece lies thread by thread, a word at a time, so that accesses coalesce.
    """
    size, is_shared = math.prod(shape[1:]) * 4, utils.is_smem_ref(ref)
    offset = index * size + ptx.thread() * WORD_BYTES
    base = ptx.address(ref, 32) + offset if is_shared else ptx.address(ref, 64) + offset.wide()
    addresses = [
        ("r" if is_shared else "l", (base + at).value)
        for at in range(0, size, THREADS * WORD_BYTES)
    ]
    return "shared" if is_shared else "global.cg", addresses


def store_partial(ref: Any, index: Index, value: jax.Array, add: bool = False) -> None:
    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        space, addresses = _words(arrays[0], scalars[0], ref.shape)
        words = [("r", ptx.pack([scalar])) for scalar in ptx.elements(arrays[1])]
        if not add:
            text = f"st.{space}.v4.b32 [$0], {{$1, $2, $3, $4}};"
        elif value.dtype == jnp.float32:
            text = "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};"
        else:
            text = "".join(
                f"red.relaxed.gpu.global.add.u32 [$0+{4 * i}], ${i + 1};" for i in range(4)
            )
        for number, address in enumerate(addresses):
            ptx.asm(text, [address, *words[4 * number :][:4]])

    ptx.inline(emit, [(ref, plgpu.RefType()), (value, TILE)], [index])


def load_partial(ref: Any, index: Index) -> jax.Array:
    gives = plgpu.ShapeDtypeStruct(ref.shape[1:], ref.dtype, layout=TILE)

    def emit(arrays: list[Any], scalars: list[Int]) -> Any:
        space, addresses = _words(arrays[0], scalars[0], ref.shape)
        text, results = f"ld.{space}.v4.b32 {{$0, $1, $2, $3}}, [$4];", [("r", ptx.integer(32))] * 4
        words = [word for address in addresses for word in ptx.asm(text, [address], results)]
        return ptx.assemble([ptx.unpack(word, ref.dtype)[0] for word in words], gives)

    return ptx.inline(emit, [(ref, ptx.READ_ONLY)], [index], gives)


def _runs(ref: Any, base: Int) -> Iterator[tuple[int, tuple[str, Any]]]:
    """For `send`: the bytes and the address of each of a thread's accesses."""
    size = ref.size // THREADS * ref.dtype.itemsize
    run = math.gcd(size, WORD_BYTES)
    for at in range(0, size, run):
        yield run, ("r", (base + at * THREADS + ptx.thread() * run).value)


def send(ref: Any, registers: jax.Array) -> None:
    def emit(arrays: list[Any], _: list[Int]) -> None:
        scalars = iter(ptx.elements(arrays[1]))
        for run, address in _runs(ref, ptx.address(arrays[0], 32)):
            type_, count, bits = ptx.access(run)
            cells = bits // (8 * ref.dtype.itemsize)
            words = (ptx.pack(list(itertools.islice(scalars, cells))) for _ in range(count))
            operands = [*(("r", ptx.resize(word, 32)) for word in words), address]
            ptx.asm(f"st.shared.{type_} [${count}], {ptx.listed(0, count)};", operands)

    ptx.inline(emit, [(ref, plgpu.RefType()), RegisterFile(in_pairs=True).typed(registers)])


def receive(ref: Any) -> jax.Array:
    def emit(own: Any) -> Iterator[Any]:
        for run, address in _runs(ref, ptx.address(own, 32)):
            type_, count, bits = ptx.access(run)
            text = f"ld.shared.{type_} {ptx.listed(0, count)}, [${count}];"
            for word in ptx.asm(text, [address], [("r", ptx.integer(32))] * count):
                yield from ptx.unpack(ptx.resize(word, bits), ref.dtype)

    file = RegisterFile(in_pairs=True)
    return file.make(ref.size // THREADS, ref.dtype, emit, (ref, plgpu.RefType()))


def fence(kind: Literal["release", "acquire"]) -> None:
    def emit(*_: Any) -> None:
        ptx.asm(f"fence.{kind}.cluster;")
        if kind == "release":  # One thread signals for the whole warpgroup.
            mgpu.warpgroup_barrier()

    ptx.inline(emit, [])


def _counter(ref: Any, index: Int) -> tuple[str, Any]:
    return "l", (ptx.address(ref, 64) + index.wide() * 4).value


def arrive(counters: Any, index: Index, count: Index) -> jax.Array:
    def emit(arrays: list[Any], scalars: list[Int]) -> Any:
        mgpu.warpgroup_barrier()
        barrier = Int(mgpu.thread_idx()) // THREADS + 1  # Mosaic's own for this warpgroup.
        operands = [ptx.thread(), scalars[1] - 1, barrier]
        (is_last,) = ptx.asm(
            """{ .reg .pred first, last; .reg .b32 before;
            setp.eq.u32 first, $2, 0;
            @first atom.acq_rel.gpu.global.add.u32 before, [$1], 1;
            setp.eq.and.u32 last, before, $3, first;
            bar.red.or.pred $0, $4, 128, last; }""",
            [_counter(arrays[0], scalars[0]), *(("r", x.value) for x in operands)],
            [("b", ptx.integer(1))],
        )
        return mgpu.FragmentedArray.splat(is_last, (), is_signed=False)

    gives = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=ptx.SCALAR)
    return ptx.inline(emit, [(counters, plgpu.RefType())], [index, count], gives)


def draw(counter: Any, tickets: Any, slot: Index) -> None:
    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        addresses = ptx.address(arrays[0], 64), ptx.address(arrays[1], 32) + scalars[0] * 4
        ptx.asm(
            """{ .reg .pred first; .reg .b32 ticket;
            setp.eq.u32 first, $2, 0;
            @first atom.relaxed.gpu.global.add.u32 ticket, [$0], 1;
            @first st.shared.u32 [$1], ticket; }""",
            [("l", addresses[0].value), ("r", addresses[1].value), ("r", ptx.thread().value)],
        )
        mgpu.warpgroup_barrier()

    ptx.inline(emit, [(counter, plgpu.RefType()), (tickets, plgpu.RefType())], [slot])


def await_arrivals(counters: Any, index: Index, count: Index) -> None:
    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        ptx.asm(
            """{ .reg .pred early; .reg .b32 seen;
            again: ld.acquire.gpu.global.u32 seen, [$0];
            setp.lt.u32 early, seen, $1;
            @early bra again; }""",
            [_counter(arrays[0], scalars[0]), ("r", scalars[1].value)],
        )
        mgpu.warpgroup_barrier()

    ptx.inline(emit, [(counters, plgpu.RefType())], [index, count])
