"""Loads and stores by single threads: predicated in global memory, swizzled in shared memory."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.plan.stages import Panels
from pallas_kernels.targets.hopper.ptx import ptx
from pallas_kernels.targets.hopper.ptx.ptx import Int
from pallas_kernels.targets.hopper.worker.machine import LINES, TILE, Cells, Shared

_LINE_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Place:
    """`Cells` as a thread sees them: the first's address, and row and column strides in bytes."""

    address: Int
    steps: Sequence[int]
    limits: Sequence[tuple[Int, Int] | None]

    def inside(self, side: int, index: Int) -> Int:
        limit = self.limits[side]
        return (index >= limit[0]) & (index < limit[1]) if limit else ptx.constant(1, bits=1)


def scalars_of(cells: Cells) -> list[Index]:
    return [*cells.origin, *(end for limit in cells.limits for end in limit or ())]


def place(cells: Cells, ref: Any, scalars: list[Int]) -> Place:
    """`scalars` are the lowered `scalars_of(cells)`."""
    shape, itemsize = cells.ref.shape, cells.ref.dtype.itemsize
    strides = [math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    address, ends = ptx.address(ref, 64), iter(scalars[len(shape) :])
    for index, stride in zip(scalars, strides, strict=False):
        address += index.wide() * stride
    steps = [strides[dim] for dim in cells.dims]
    return Place(address, steps, [limit and (next(ends), next(ends)) for limit in cells.limits])


def prefetch(cells: Cells) -> None:
    (rows, columns), itemsize = cells.shape, cells.ref.dtype.itemsize

    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        first = place(cells, arrays[0], scalars)
        for down, across in itertools.product(
            range(0, rows, THREADS), range(0, columns, _LINE_BYTES // itemsize)
        ):
            row = ptx.thread() + down
            inside = (row < rows) & first.inside(0, row) & first.inside(1, ptx.constant(across))
            address = first.address + row.wide() * first.steps[0] + across * itemsize
            ptx.asm("@$1 prefetch.global.L2 [$0];", [("l", address.value), ("b", inside.value)])

    ptx.inline(emit, [(cells.ref, ptx.READ_ONLY)], scalars_of(cells))


def swizzle(row: Int, byte: Int, width: int) -> Int:
    """Where a byte lies in a panel: a row's address bits from 7 up permute its 16-byte words."""
    return row * width + (byte ^ row * width // 128 % (width // 16) * 16)


def in_panels(panels: Panels, row: Int, column: Int) -> Int:
    """Where an element lies in a slot of a stage."""
    panel, byte = column // panels.width, column % panels.width * panels.dtype.itemsize
    return panel * (panels.rows * panels.swizzle) + swizzle(row, byte, panels.swizzle)


def add(cells: Cells, scratch: Any, window: Any) -> None:
    plgpu.copy_smem_to_gmem(scratch, window, commit_group=False, reduction_op="add")


def put(scratch: Any, value: jax.Array, transposed: bool) -> None:
    if value.dtype.itemsize != 2:
        scratch[...] = value
        return
    width = 2 * scratch.shape[1]

    def emit(arrays: list[Any], _: list[Int]) -> None:
        # Registers hold 8x8 blocks, a warp's two above each other and then the next two across.
        # Eight lanes give the addresses of each block's rows, or transposed of its columns.
        words = [ptx.pack(pair) for pair in itertools.batched(ptx.elements(arrays[1]), 2)]
        lane, warp, base = ptx.thread() % 32, ptx.thread() // 32, ptx.address(arrays[0], 32)
        if transposed:
            first = swizzle(lane // 16 * 8 + lane % 8, warp * 32 + lane // 8 % 2 * 16, width)
        else:
            first = swizzle(warp * 16 + lane % 16, lane // 16 * 16, width)
        for number, some in enumerate(itertools.batched(words, 4)):
            address = base + (first + number * 16 * width if transposed else first ^ number * 32)
            shape = f"m8n8.x{len(some)}{'.trans' * transposed}"
            ptx.asm(
                f"stmatrix.sync.aligned.{shape}.shared.b16 [$0], {ptx.listed(1, len(some))};",
                [("r", x) for x in (address.value, *some)],
            )

    ptx.inline(emit, [(scratch, ptx.swizzled(width)), (value, TILE)])


def clear(tile: Shared, rows: tuple[Index, Index], reader: Index, readers: int) -> None:
    panels = tile.panels
    across = panels.swizzle // 16

    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        slot, low, high, number = scalars
        word = number * THREADS + ptx.thread()
        base = ptx.address(arrays[0], 32) + slot * panels.bytes + word * 16
        for down in range(0, panels.rows, readers * THREADS // across):
            row = word // across + down
            outside = ~((row >= low) & (row < high)) & (row < panels.rows)
            for panel in range(panels.count):
                at = base + (panel * panels.rows + down) * panels.swizzle
                text = "@$1 st.shared.v4.b32 [$0], {0, 0, 0, 0};"
                ptx.asm(text, [("r", at.value), ("b", outside.value)])

    ptx.inline(emit, [(tile.ref, ptx.swizzled(panels.swizzle))], [tile.slot, *rows, reader])


def clear_vector(ref: Any, kept: tuple[Index, Index], reader: Index) -> None:
    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        (low, high, number), size = scalars, ref.dtype.itemsize
        for first in range(0, ref.shape[0], THREADS):
            at = ptx.thread() + first
            outside = ~((at >= low) & (at < high)) & (at < ref.shape[0]) & (number < 1)
            address = ptx.address(arrays[0], 32) + at * size
            ptx.asm(
                f"@$1 st.shared.b{8 * size} [$0], 0;", [("r", address.value), ("b", outside.value)]
            )

    ptx.inline(emit, [(ref, plgpu.RefType())], [*kept, reader])


def vector(ref: Any, side: int) -> jax.Array:
    return plgpu.load(ref, layout=LINES[side], optimized=False)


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
            return read_shared(base + in_panels(panels, row, column), length, dtype)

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


def read_words(address: Int) -> list[Any]:
    """Sixteen bytes of shared memory."""
    text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return ptx.asm(text, [("r", address.value)], [("r", ptx.integer(32))] * 4)


def read_shared(address: Int, length: int, dtype: Any) -> list[Any]:
    bits = 8 * dtype.itemsize * length
    if bits == 128:
        return [x for word in read_words(address) for x in ptx.unpack(word, dtype)]
    result = ptx.constraint(max(bits, 16)), ptx.integer(max(bits, 16))
    (word,) = ptx.asm(f"ld.shared.b{bits} $0, [$1];", [("r", address.value)], [result])
    return ptx.unpack(ptx.resize(word, bits), dtype)
