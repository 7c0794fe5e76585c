"""Copies by threads between shared memory and rows that TMA cannot address."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.arch import THREADS, WORD_BYTES
from pallas_kernels.targets.hopper.ptx import memory, ptx
from pallas_kernels.targets.hopper.ptx.ptx import Int
from pallas_kernels.targets.hopper.worker.machine import Cells, Fill

# Of the eight 32-bit words $4-$11, gives as $0-$3 the four that begin $12 bytes in.
_SHIFT = "\n".join([
    "{ .reg .b32 a<6>, b<5>, t; .reg .pred p;",
    "and.b32 t, $12, 8; setp.ne.u32 p, t, 0;",
    *(f"selp.b32 a{i}, ${i + 6}, ${i + 4}, p;" for i in range(6)),
    "and.b32 t, $12, 4; setp.ne.u32 p, t, 0;",
    *(f"selp.b32 b{i}, a{i + 1}, a{i}, p;" for i in range(5)),
    "shl.b32 t, $12, 3;",
    *(f"shf.r.wrap.b32 ${i}, b{i}, b{i + 1}, t;" for i in range(4)),
    "}",
])  # fmt: skip


def _shifted(words: Sequence[Any], shift: Int) -> list[Any]:
    operands = [("r", x) for x in (*words, shift.value)]
    return ptx.asm(_SHIFT, operands, [("r", ptx.integer(32))] * 4, volatile=False)


def _store(space: str, address: tuple[str, Any], words: Sequence[Any], predicate: Int) -> None:
    operands = [address, *(("r", word) for word in words), ("b", predicate.value)]
    ptx.asm(f"@$5 st.{space}.v4.b32 [$0], {{$1, $2, $3, $4}};", operands)


@dataclasses.dataclass(frozen=True)
class _Word:
    """Sixteen bytes of a stage. Those past the first `valid` become zeros."""

    source: Int
    target: Int
    valid: Int
    row_counts: Int
    row_exists: Int
    end: Int | None  # Of the array's whole aligned words, if some bytes follow them.


def fill(fills: Sequence[Fill], slot: Index, batch: int) -> None:
    """Each word is cut from the two aligned words around it; `batch` of them are in flight."""
    scalars = [memory.scalars_of(each.cells) for each in fills]

    def emit(refs: list[Any], values: list[Int]) -> None:
        rest, placed = iter(values[1:]), []
        for number, (each, own) in enumerate(zip(fills, scalars, strict=True)):
            source, target = refs[2 * number : 2 * number + 2]
            place = memory.place(each.cells, source, [next(rest) for _ in own])
            base = ptx.address(target, 32) + values[0] * each.panels.bytes
            whole, odd = divmod(
                math.prod(each.cells.ref.shape) * each.panels.dtype.itemsize, WORD_BYTES
            )
            placed.append(
                (each, place, base, ptx.address(source, 64) + whole * WORD_BYTES if odd else None)
            )
        words = [word for each in placed for word in _words(*each)]
        size = indices.cdiv(len(words), indices.cdiv(len(words), batch))
        for some in itertools.batched(words, size):
            loaded = [_load_around(word) for word in some]
            # A wait for one load is a wait for the newest too, so ptxas must not mix the batches.
            mgpu.warpgroup_barrier()
            for word, around in zip(some, loaded, strict=True):
                _shift_and_store(word, around)
            mgpu.warpgroup_barrier()
        for each, place, base, end in placed:
            if end is not None:
                _fill_last_bytes(each, place, base, end)

    refs = [
        pair
        for each in fills
        for pair in (
            (each.cells.ref, ptx.READ_ONLY),
            (each.ref, ptx.swizzled(each.panels.swizzle)),
        )
    ]
    ptx.inline(emit, refs, [slot, *itertools.chain(*scalars)])


def _words(each: Fill, place: memory.Place, base: Int, end: Int | None) -> Iterator[_Word]:
    panels, itemsize = each.panels, each.panels.dtype.itemsize
    across = panels.swizzle // WORD_BYTES
    row, byte = ptx.thread() // across, ptx.thread() % across * WORD_BYTES
    source = place.address + row.wide() * place.steps[0] + byte.wide()
    target = base + memory.swizzle(row, byte, panels.swizzle)
    limit = place.limits[1]
    for panel in range(panels.count):
        columns = limit[1].clamp(0, 256 * 256) if limit else ptx.constant(256 * 256)
        valid = (columns * itemsize - byte - panel * panels.swizzle).clamp(0, WORD_BYTES)
        for down in range(0, panels.rows, THREADS // across):
            exists = row + down < panels.rows
            yield _Word(
                source + (down * place.steps[0] + panel * panels.swizzle),
                target + (panel * panels.rows + down) * panels.swizzle,
                valid,
                place.inside(0, row + down) & exists,
                exists,
                end,
            )


def _fill_last_bytes(each: Fill, place: memory.Place, base: Int, end: Int) -> None:
    """Copies singly the elements from `end` on, whose aligned word would reach past the array."""
    itemsize, (rows, columns), step = each.panels.dtype.itemsize, each.cells.shape, place.steps[0]
    byte = ptx.thread() * itemsize
    source = end + byte.wide()
    offset = source - place.address
    row, column = (offset // step).narrow(), offset % step // itemsize
    inside = (byte < math.prod(each.cells.ref.shape) * itemsize % WORD_BYTES) & (column < columns)
    inside &= (
        (offset >= 0)
        & (offset < rows * step)
        & place.inside(0, row)
        & place.inside(1, column.narrow())
    )
    target, bits = base + memory.in_panels(each.panels, row, column.narrow()), 8 * itemsize
    ptx.asm(
        f"{{ .reg .b32 x; @$2 ld.global.b{bits} x, [$0]; @$2 st.shared.b{bits} [$1], x; }}",
        [("l", source.value), ("r", target.value), ("b", inside.value)],
    )


def _load_around(word: _Word) -> list[Any]:
    shift, aligned, loaded = word.source.narrow() % WORD_BYTES, word.source & -WORD_BYTES, []
    # Neither load touches a word that is not all inside the array.
    for offset, needed in (
        (0, word.valid >= 1),
        (WORD_BYTES, shift + word.valid >= WORD_BYTES + 1),
    ):
        if word.end is not None:
            needed &= aligned < word.end - offset
        loaded += ptx.asm(
            "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
            f"@$5 ld.global.ca.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];",
            [("l", aligned.value), ("b", (needed & word.row_counts).value)],
            [("&r", ptx.integer(32))] * 4,
        )
    return loaded


def _shift_and_store(word: _Word, loaded: list[Any]) -> None:
    masked = []
    for number, part in enumerate(_shifted(loaded, word.source.narrow())):
        bits = (ptx.constant(4 * number + 4) - word.valid).clamp(0, 4) * 8
        text, result = "shr.u32 $0, 0xFFFFFFFF, $1;", [("r", ptx.integer(32))]  # By 32, it gives 0.
        (mask,) = ptx.asm(text, [("r", bits.value)], result, volatile=False)
        masked.append((Int(part) & Int(mask)).value)
    _store("shared", ("r", word.target.value), masked, word.row_exists)


def store_rows(cells: Cells, scratch: Any) -> None:
    """Writes aligned 16-byte words, and only a row's two ends an element at a time.

    A write to part of a 32-byte sector is several times slower than a write to all of it.
    """
    _, rows, width = scratch.shape
    itemsize = scratch.dtype.itemsize
    swizzle, length = width * itemsize, cells.shape[1] * itemsize

    def emit(refs: list[Any], scalars: list[Int]) -> None:
        place, base = memory.place(cells, refs[0], scalars), ptx.address(refs[1], 32)
        ends = place.limits[1] or (ptx.constant(0), ptx.constant(cells.shape[1]))
        low, high = (end.clamp(0, cells.shape[1]) * itemsize for end in ends)

        def shared(row: Int, byte: Int) -> Int:
            return (
                base
                + byte // swizzle * (rows * swizzle)
                + memory.swizzle(row, byte % swizzle, swizzle)
            )

        def dealt(across: int) -> Iterator[tuple[Int, Int, Int, Int]]:
            """With `across` threads a row: this one's row, place in it, address, if it counts."""
            first, place_in_row = ptx.thread() // across, ptx.thread() % across
            start = place.address + first.wide() * place.steps[0]
            for down in range(0, rows, THREADS // across):
                counts = place.inside(0, first + down) & (first + down < rows)
                yield (first + down) % rows, place_in_row, start + down * place.steps[0], counts

        def words(row: Int, number: Int, address: Int, counts: Int) -> Callable[[], None]:
            byte, head = number * WORD_BYTES, ptx.constant(0)
            loaded = memory.read_words(shared(row, byte.clamp(0, length - WORD_BYTES)))
            if not cells.aligned:
                head = (ptx.constant(0) - address.narrow()) % WORD_BYTES
                following = memory.read_words(
                    shared(row, (byte + WORD_BYTES).clamp(0, length - WORD_BYTES))
                )
                loaded = _shifted([*loaded, *following], head)
            byte += head
            whole = counts & (byte >= low) & (high >= byte + WORD_BYTES)
            return lambda: _store("global", ("l", (address + byte.wide()).value), loaded, whole)

        def ends_of_rows(row: Int, number: Int, address: Int, counts: Int) -> Callable[[], Any]:
            first = (
                low + (ptx.constant(0) - address.narrow() - low) % WORD_BYTES
            )  # Of the whole words.
            last = first + (high - first).clamp(0, length) // WORD_BYTES * WORD_BYTES
            is_tail, offset = number // (WORD_BYTES // itemsize), number * itemsize % WORD_BYTES
            byte = low + (last - low) * is_tail + offset
            inside = counts & (byte < high) & (byte < first + is_tail * length)
            bits, held = 8 * itemsize, max(16, 8 * itemsize)
            source = [("r", shared(row, byte.clamp(0, length - itemsize)).value)]
            (element,) = ptx.asm(
                f"ld.shared.b{bits} $0, [$1];", source, [(ptx.constraint(held), ptx.integer(held))]
            )
            operands = [("l", (address + byte.wide()).value), (ptx.constraint(held), element)]
            text = f"@$2 st.global.b{bits} [$0], $1;"
            return lambda: ptx.asm(text, [*operands, ("b", inside.value)])

        passes = [(words, each) for each in dealt(1 << (length // WORD_BYTES - 1).bit_length())]
        passes += (
            []
            if cells.aligned
            else [(ends_of_rows, each) for each in dealt(2 * WORD_BYTES // itemsize)]
        )
        mgpu.warpgroup_barrier()
        for some in itertools.batched(passes, 4):
            for store in [load(*each) for load, each in some]:
                store()
        mgpu.warpgroup_barrier()

    refs = [(cells.ref, plgpu.RefType()), (scratch, ptx.swizzled(swizzle))]
    ptx.inline(emit, refs, memory.scalars_of(cells))
