"""Loads and stores by single threads: predicated in global memory, swizzled in shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.machine import LINES, Cells, Shared
from pallas_kernels.targets.hopper.native import ptx
from pallas_kernels.targets.hopper.native.ptx import Int


def _scalars(cells: Cells) -> list[Index]:
    return [*cells.origin, *(end for limit in cells.limits for end in limit or ())]


def _accesses(cells: Cells, ref: Any, scalars: list[Int]) -> Iterator[tuple[Int, Int]]:
    """The address and predicate of each of this thread's words, in the order of its scalars."""
    shape, itemsize = cells.ref.shape, cells.ref.dtype.itemsize
    strides = [math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    steps = [0 if dim is None else strides[dim] for dim in cells.dims]
    corner, ends = ptx.corner(), iter(scalars[len(shape) :])
    limits = [limit and (next(ends), next(ends)) for limit in cells.limits]
    base = ptx.address(ref, 64)
    for index, stride in (*zip(scalars, strides, strict=False), *zip(corner, steps, strict=True)):
        base += index.wide() * stride

    @functools.cache
    def inside(side: int, offset: int) -> Int:
        if (limit := limits[side]) is None:
            return ptx.constant(1, bits=1)
        index = corner[side] + offset
        return (index >= limit[0]) & (index < limit[1])

    extents = iter(cells.shape)
    rows, columns = (None if dim is None else next(extents) for dim in cells.dims)
    for row, column in ptx.cells(rows, columns)[:: 1 + cells.paired]:
        yield base + (row * steps[0] + column * steps[1]), inside(0, row) & inside(1, column)


def _word_bits(cells: Cells) -> tuple[int, int]:
    """The bits of one access, and of the register that holds it."""
    bits = 8 * cells.ref.dtype.itemsize * (1 + cells.paired)
    return bits, max(bits, 16)


def load(cells: Cells) -> jax.Array:
    bits, held = _word_bits(cells)
    gives = plgpu.ShapeDtypeStruct(cells.shape, cells.ref.dtype, layout=cells.layout)

    def emit(arrays: list[Any], scalars: list[Int]) -> Any:
        values = []
        for address, predicate in _accesses(cells, arrays[0], scalars):
            (word,) = ptx.asm(
                f"mov.b{held} $0, 0; @$2 ld.global.nc.b{bits} $0, [$1];",
                [("l", address.value), ("b", predicate.value)],
                [("&" + ptx.constraint(held), ptx.integer(held))],
            )
            values += ptx.unpack(ptx.resize(word, bits), cells.ref.dtype)
        return ptx.assemble(values, gives)

    return ptx.inline(emit, [(cells.ref, plgpu.RefType())], _scalars(cells), gives)


def store(cells: Cells, value: jax.Array) -> None:
    bits, held = _word_bits(cells)

    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        values, length = ptx.elements(arrays[1]), 1 + cells.paired
        for number, (address, predicate) in enumerate(_accesses(cells, arrays[0], scalars)):
            word = ptx.resize(ptx.pack(values[number * length :][:length]), held)
            ptx.asm(
                f"@$2 st.global.b{bits} [$0], $1;",
                [("l", address.value), (ptx.constraint(held), word), ("b", predicate.value)],
            )

    ptx.inline(emit, [(cells.ref, plgpu.RefType()), (value, cells.layout)], _scalars(cells))


def lines(tile: Shared, first: Index, count: int, along: int) -> list[jax.Array]:
    panels, extent = tile.panels, tile.shape[1 - tile.contracted]
    dtype = panels.dtype
    gives = [plgpu.ShapeDtypeStruct((extent,), dtype, layout=LINES[along])] * count
    offsets = [cell[along] for cell in ptx.cells(*((None, extent) if along else (extent, None)))]

    def emit(arrays: list[Any], scalars: list[Int]) -> Any:
        slot, kept, contracted = scalars
        base = ptx.address(arrays[0], 32) + slot * panels.bytes
        kept += ptx.corner()[along]

        def read(row: Int, column: Int, length: int) -> list[Any]:
            within = column % panels.width * dtype.itemsize
            # A row's 16-byte chunks are permuted by the bits of its address from 7 up.
            twist = row * panels.swizzle // 128 % (panels.swizzle // 16) * 16
            start = (column // panels.width * panels.rows + row) * panels.swizzle
            return _read_shared(base + start + (within ^ twist), length, dtype)

        if tile.contracted:
            by_index = [read(kept + offset, contracted, count) for offset in offsets]
            vectors = list(zip(*by_index, strict=True))
        else:
            vectors = [
                [
                    x
                    for offset in offsets[:: 1 + along]
                    for x in read(contracted + k, kept + offset, 1 + along)
                ]
                for k in range(count)
            ]
        return [ptx.assemble(vector, like) for vector, like in zip(vectors, gives, strict=True)]

    start = tile.start[1 - tile.contracted], tile.start[tile.contracted] + first
    return ptx.inline(emit, [(tile.ref, ptx.swizzled(panels.swizzle))], [tile.slot, *start], gives)


def _read_shared(address: Int, length: int, dtype: Any) -> list[Any]:
    bits = 8 * dtype.itemsize * length
    if bits == 128:
        text, words = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", [32] * 4
    else:
        text, words = f"ld.shared.b{bits} $0, [$1];", [bits]
    results = [(ptx.constraint(max(word, 16)), ptx.integer(max(word, 16))) for word in words]
    loaded = ptx.asm(text, [("r", address.value)], results)
    return [x for word in loaded for x in ptx.unpack(ptx.resize(word, words[0]), dtype)]
