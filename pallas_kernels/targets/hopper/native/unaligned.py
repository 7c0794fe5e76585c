"""Copies by threads between shared memory and rows that TMA cannot address."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.machine import Cells, Fill
from pallas_kernels.targets.hopper.native import memory, ptx
from pallas_kernels.targets.hopper.native.ptx import Int
from pallas_kernels.targets.hopper.team import THREADS

_WORD = 16  # Bytes.
_WARP_ROWS = 16

# Of the eight 32-bit words $0-$7, stores to [$8] the four that begin $9 bytes in, masked by $10-$13.
_SHIFT_AND_STORE = "\n".join([
    "{ .reg .b32 a<6>, b<5>, c<4>, t; .reg .pred p;",
    "and.b32 t, $9, 8; setp.ne.u32 p, t, 0;",
    *(f"selp.b32 a{i}, ${i + 2}, ${i}, p;" for i in range(6)),
    "and.b32 t, $9, 4; setp.ne.u32 p, t, 0;",
    *(f"selp.b32 b{i}, a{i + 1}, a{i}, p;" for i in range(5)),
    "shl.b32 t, $9, 3;",
    *(f"shf.r.wrap.b32 c{i}, b{i}, b{i + 1}, t; and.b32 c{i}, c{i}, ${10 + i};" for i in range(4)),
    "@$14 st.shared.v4.b32 [$8], {c0, c1, c2, c3}; }",
])  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Word:
    """Sixteen bytes of a stage. Those past the first `valid` become zeros."""

    source: Int
    target: Int
    valid: Int
    row_counts: Int
    row_exists: Int


def fill(fills: Sequence[Fill], slot: Index, batch: int) -> None:
    """Each word is cut from the two aligned words around it; `batch` of them are in flight."""
    scalars = [memory.scalars_of(each.cells) for each in fills]

    def emit(refs: list[Any], values: list[Int]) -> None:
        rest, words = iter(values[1:]), []
        for number, (each, own) in enumerate(zip(fills, scalars, strict=True)):
            base = ptx.address(refs[2 * number + 1], 32) + values[0] * each.panels.bytes
            words += _words(
                each, memory.place(each.cells, refs[2 * number], [next(rest) for _ in own]), base
            )
        size = indices.cdiv(len(words), indices.cdiv(len(words), batch))
        for some in itertools.batched(words, size):
            for word, loaded in [(word, _load_around(word)) for word in some]:
                _shift_and_store(word, loaded)

    refs = [
        pair
        for each in fills
        for pair in (
            (each.cells.ref, plgpu.RefType()),
            (each.ref, ptx.swizzled(each.panels.swizzle)),
        )
    ]
    ptx.inline(emit, refs, [slot, *itertools.chain(*scalars)])


def _words(each: Fill, place: memory.Place, base: Int) -> Iterator[_Word]:
    panels, itemsize = each.panels, each.panels.dtype.itemsize
    across = panels.swizzle // _WORD
    row, byte = ptx.thread() // across, ptx.thread() % across * _WORD
    source = place.address + row.wide() * place.steps[0] + byte.wide()
    target = base + memory.swizzle(row, byte, panels.swizzle)
    limit = place.limits[1]
    for panel in range(panels.count):
        columns = limit[1].clamp(0, 256 * 256) if limit else ptx.constant(256 * 256)
        valid = (columns * itemsize - byte - panel * panels.swizzle).clamp(0, _WORD)
        for down in range(0, panels.rows, THREADS // across):
            exists = row + down < panels.rows
            yield _Word(
                source + (down * place.steps[0] + panel * panels.swizzle),
                target + (panel * panels.rows + down) * panels.swizzle,
                valid,
                place.inside(0, row + down) & exists,
                exists,
            )


def _load_around(word: _Word) -> list[Any]:
    shift, aligned, loaded = word.source.narrow() % _WORD, word.source & -_WORD, []
    # Neither load touches a word that has no byte of the array.
    for offset, needed in ((0, word.valid >= 1), (_WORD, shift + word.valid >= _WORD + 1)):
        loaded += ptx.asm(
            "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
            f"@$5 ld.global.nc.L2::128B.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];",
            [("l", aligned.value), ("b", (needed & word.row_counts).value)],
            [("&r", ptx.integer(32))] * 4,
        )
    return loaded


def _shift_and_store(word: _Word, loaded: list[Any]) -> None:
    masks = [
        # A shift by 32 bits or more gives zero.
        ptx.asm(
            "shr.u32 $0, 0xFFFFFFFF, $1;",
            [("r", bits.value)],
            [("r", ptx.integer(32))],
            volatile=False,
        )[0]
        for bits in ((ptx.constant(4 * i + 4) - word.valid).clamp(0, 4) * 8 for i in range(4))
    ]
    operands = [*loaded, word.target.value, word.source.narrow().value, *masks]
    ptx.asm(_SHIFT_AND_STORE, [*(("r", x) for x in operands), ("b", word.row_exists.value)])


def store_rows(cells: Cells, scratch: Any) -> None:
    """Each warp stores the 16 rows that it wrote to `scratch`, with its lanes along them."""
    itemsize, width = cells.ref.dtype.itemsize, cells.shape[1]
    length = 1 + cells.paired
    bits, held = memory.word_bits(cells)
    across = min(LANES_PER_WARP, width // length)

    def emit(refs: list[Any], scalars: list[Int]) -> None:
        place, lane = memory.place(cells, refs[0], scalars), ptx.thread() % LANES_PER_WARP
        row = ptx.thread() // LANES_PER_WARP * _WARP_ROWS + lane // across
        column = lane % across * length
        target = place.address + row.wide() * place.steps[0] + column.wide() * itemsize
        offsets = itertools.product(
            range(0, _WARP_ROWS, LANES_PER_WARP // across), range(0, width, across * length)
        )
        ptx.asm("bar.warp.sync 0xFFFFFFFF;")
        for some in itertools.batched(offsets, math.gcd(_WARP_ROWS, 512 // bits)):
            sources = [
                memory.swizzle(row + r, (column + c) * itemsize, width * itemsize) for r, c in some
            ]
            results = [(ptx.constraint(held), ptx.integer(held))]
            words = [
                ptx.asm(
                    f"ld.shared.b{bits} $0, [$1];",
                    [("r", (ptx.address(refs[1], 32) + at).value)],
                    results,
                )[0]
                for at in sources
            ]
            for (r, c), word in zip(some, words, strict=True):
                inside = place.inside(0, row + r) & place.inside(1, column + c)
                memory.store_word(cells, target + (r * place.steps[0] + c * itemsize), word, inside)
        ptx.asm("bar.warp.sync 0xFFFFFFFF;")

    refs = [(cells.ref, plgpu.RefType()), (scratch, ptx.swizzled(width * itemsize))]
    ptx.inline(emit, refs, memory.scalars_of(cells))
