"""Copies rows into a stage with `cp.async`, so that a filler never waits for its loads."""

from __future__ import annotations

import itertools
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.arch import ATOM, THREADS, WORD_BYTES
from pallas_kernels.targets.hopper.plan.stages import Panels
from pallas_kernels.targets.hopper.ptx import memory, ptx
from pallas_kernels.targets.hopper.ptx.ptx import Int
from pallas_kernels.targets.hopper.ptx.registers import RegisterFile
from pallas_kernels.targets.hopper.worker.machine import Fill, Rows


def copy_rows(rows: Rows, ref: Any, panels: Panels, slot: Index) -> None:
    """Neighbouring lanes copy one row of a panel, and get its start by a shuffle."""
    across, per_word = panels.swizzle // WORD_BYTES, WORD_BYTES // panels.dtype.itemsize
    text = """{ .reg .pred in; .reg .b32 bytes; .reg .b64 at;
        setp.ge.and.s32 in, $2, 0, $3; selp.b32 bytes, 16, 0, in; mad.wide.s32 at, $2, 16, $1;
        @$4 cp.async.cg.shared.global.L2::128B [$0], [at], 16, bytes; }"""

    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        (source, target, starts), (slot, column) = arrays, scalars
        lane, word = ptx.thread() % 32, ptx.thread() % across
        row, column = lane // across * 4 + ptx.thread() // 32, column + word * per_word
        base = ptx.address(source, 64) + column.wide() * panels.dtype.itemsize
        place = ptx.address(target, 32) + slot * panels.bytes
        place += memory.swizzle(row, word * WORD_BYTES, panels.swizzle)
        for first in range(0, panels.rows, THREADS // across):
            operands = (
                ptx.elements(starts)[first // THREADS],
                (lane // across + first % THREADS // 4).value,
            )
            shuffle = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
            (start,) = ptx.asm(shuffle, [("r", x) for x in operands], [("r", ptx.integer(32))])
            is_whole = first + THREADS // across <= panels.rows
            exists = ptx.constant(1, bits=1) if is_whole else row + first < panels.rows
            for panel in range(panels.count):
                ptx.asm(
                    text,
                    [
                        ("r", (place + (panel * panels.rows + first) * panels.swizzle).value),
                        ("l", (base + panel * panels.swizzle).value),
                        ("r", start),
                        ("b", (column + panel * panels.width < rows.ref.shape[-1]).value),
                        ("b", exists.value),
                    ],
                )

    starts = RegisterFile(in_pairs=True).typed(rows.starts)
    arrays = (rows.ref, ptx.READ_ONLY), (ref, ptx.swizzled(panels.swizzle)), starts
    ptx.inline(emit, arrays, [slot, rows.column])


def copy_cells(fill: Fill, slot: Index) -> None:
    """Neighbouring lanes copy one row of a panel, in runs as long as its alignment allows."""
    panels, size = fill.panels, fill.panels.grain
    across = panels.swizzle // size
    text = f"""{{ .reg .b32 bytes; selp.b32 bytes, {size}, 0, $2;
        @$3 cp.async.ca.shared.global.L2::128B [$0], [$1], {size}, bytes; }}"""

    def emit(refs: list[Any], scalars: list[Int]) -> None:
        place = memory.place(fill.cells, refs[0], scalars[1:])
        row, byte = ptx.thread() // across, ptx.thread() % across * size
        source = place.address + row.wide() * place.steps[0] + byte.wide()
        base = ptx.address(refs[1], 32) + scalars[0] * panels.bytes
        passes = range(0, panels.rows, THREADS // across)
        for down, panel in itertools.product(passes, range(panels.count)):
            column = byte // panels.dtype.itemsize + panel * panels.width
            target = base + memory.swizzle(row + down % ATOM, byte, panels.swizzle)
            is_whole = down + passes.step <= panels.rows
            operands = [
                ("r", target + (panel * panels.rows + down // ATOM * ATOM) * panels.swizzle),
                ("l", source + (down * place.steps[0] + panel * panels.swizzle)),
                ("b", place.inside(0, row + down) & place.inside(1, column)),
                ("b", ptx.constant(1, bits=1) if is_whole else row + down < panels.rows),
            ]
            ptx.asm(text, [(code, x.value) for code, x in operands])

    refs = (fill.cells.ref, ptx.READ_ONLY), (fill.ref, ptx.swizzled(panels.swizzle))
    ptx.inline(emit, refs, [slot, *memory.scalars_of(fill.cells)])


def _barrier(ref: Any, slot: Int) -> tuple[str, Any]:
    return "r", (ptx.address(ref, 32) + slot * 8).value


def open_rows(barriers: Any, filler: Index, fillers: int) -> None:
    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        slot = ptx.thread() * fillers + scalars[0]
        operands = [_barrier(arrays[0], slot), ("b", (slot < barriers.shape[0]).value)]
        ptx.asm(f"@$1 mbarrier.init.shared.b64 [$0], {THREADS};", operands)
        mgpu.warpgroup_barrier()

    ptx.inline(emit, [(barriers, plgpu.RefType())], [filler])


def commit_rows(barriers: Any, slot: Index) -> None:
    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        ptx.asm(
            "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [_barrier(arrays[0], scalars[0])]
        )

    ptx.inline(emit, [(barriers, plgpu.RefType())], [slot])


def await_rows(barriers: Any, fill: Index) -> None:
    """The fence orders what the copies wrote before wgmma's reads."""
    text = """{ .reg .pred landed;
        again: mbarrier.try_wait.parity.shared.b64 landed, [$0], $1; @!landed bra again;
        fence.proxy.async.shared::cta; }"""

    def emit(arrays: list[Any], scalars: list[Int]) -> None:
        depth = barriers.shape[0]
        ptx.asm(
            text, [_barrier(arrays[0], scalars[0] % depth), ("r", (scalars[0] // depth % 2).value)]
        )

    ptx.inline(emit, [(barriers, plgpu.RefType())], [fill])
