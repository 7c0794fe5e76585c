"""The plan of each drain: its pieces, their way out, and how partial sums are merged first."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from pallas_kernels.space import algebra
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Space
from pallas_kernels.space.level import Merge, Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import (
    ATOM,
    SECTOR_BYTES,
    SWIZZLES,
    TMA_ALIGNMENT,
    WGMMA_ROWS,
)
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.plan.stages import Storage

SUM_BYTES = 4
_RUN_PIECES = 4  # 512 bytes of a row: a 16-byte word for each lane.


@dataclasses.dataclass(frozen=True)
class Piece:
    """The scratch through which the `number`th output of a drain leaves, as rows of that output."""

    number: int
    rows: int
    width: int
    dtype: np.dtype

    @property
    def swizzle(self) -> int:
        return self.width * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Route:
    """The way from registers to one output.

    Attributes:
        piece: The scratch that it goes through; None to store straight from registers.
        transposed: Whether the output's rows lie along the registers' columns.
        by_tma: Whether TMA can address the output. If not, threads copy the scratch out.
        splits_sectors: Whether its rows start in the middle of 32-byte sectors.
    """

    piece: Piece | None = None
    transposed: bool = False
    by_tma: bool = False
    splits_sectors: bool = False


@dataclasses.dataclass(frozen=True)
class Merging:
    """Who holds partial sums of the same cells.

    Attributes:
        warpgroups: The cuts over a block's warpgroups. These merge first, in shared memory.
        blocks: The cuts over blocks, which then merge through global memory by `method`.
        kept: The cuts that tell apart the warpgroups that hold different cells.
        method: How blocks merge, if any do. Blocks of one cluster need only its barrier.
        groups: How many sets of cells are merged across blocks.
        slots: How many tiles of sums the workspace holds.
    """

    warpgroups: tuple[Digit, ...]
    blocks: tuple[Digit, ...]
    kept: tuple[Digit, ...]
    method: Merge | Literal["cluster"] | None
    groups: int
    slots: int

    @property
    def scatters(self) -> bool:
        """Whether each block finishes a share of the pieces, rather than one block all of them."""
        return self.method in ("cluster", "second_pass")

    @property
    def counts_arrivals(self) -> bool:
        return self.method is not None and not self.scatters

    @property
    def local_slots(self) -> int:
        """How many tiles of sums shared memory holds."""
        own = [digit for digit in self.kept if digit.scope is Scope.WARPGROUPS]
        return partitions.count(own) * (partitions.count(self.warpgroups) - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class StorePlan:
    """A drain of a tile, which registers hold as `frame`, in pieces of 64 rows by `width`."""

    frame: Space
    width: int
    routes: tuple[Route, ...]
    sums: tuple[np.dtype, ...]  # The accumulators' dtypes.
    merging: Merging | None
    via: ir.Via | None
    adds: bool

    def __str__(self) -> str:
        ways = (
            "TMA" if route.by_tma else "threads, from scratch" if route.piece else "threads"
            for route in self.routes
        )
        text = f"{len(self.corners)} pieces of {WGMMA_ROWS}x{self.width}, stored by "
        text += " and ".join(dict.fromkeys(ways))
        if merging := self.merging:
            steps = ["in shared memory"] * bool(merging.warpgroups)
            steps += [f"by {merging.method!r}"] * bool(merging.method)
            text += f", after a merge {' and '.join(steps)}"
        return text

    @property
    def extents(self) -> Space:
        """Of one piece."""
        return Space(zip(self.frame, (WGMMA_ROWS, self.width), strict=True))

    @property
    def corners(self) -> list[tuple[int, int]]:
        rows, columns = self.frame.shape
        return [(r, c) for r in range(0, rows, WGMMA_ROWS) for c in range(0, columns, self.width)]

    def runs(self, slots: int) -> list[tuple[int, ...]]:
        """The pieces, in the groups that leave together from a scratch of so many `slots`.

        Each end of a row that splits a sector is slow, so there threads write rows as long as the
        scratch holds. That beats TMA only if they are the tile's whole width.
        """
        routes = [route for route in self.routes if route.piece]
        side = int(all(route.transposed for route in routes))
        lines = sorted({corner[side] for corner in self.corners})
        rows = [[n for n, corner in enumerate(self.corners) if corner[side] == at] for at in lines]
        length = min(slots, len(rows[0]), _RUN_PIECES)
        pays = any(not r.by_tma or (r.splits_sectors and length == len(rows[0])) for r in routes)
        can = not (self.adds or self.via) and len({route.transposed for route in routes}) == 1
        return [
            run for row in rows for run in itertools.batched(row, length if pays and can else 1)
        ]

    def buffer(self, slots: int) -> tuple[int, int, int]:
        """The shape that holds `slots` tiles of one accumulator's sums."""
        return slots * len(self.corners), WGMMA_ROWS, self.width

    def buffer_bytes(self, slots: int) -> int:
        return len(self.sums) * math.prod(self.buffer(slots)) * SUM_BYTES


def leaves_in_pieces(drain: ir.Drain, frames: Mapping[ir.Accumulator, Space]) -> bool:
    """Whether a drain is of whole tiles in wgmma's layout. Any other is stored cell by cell."""
    if drain.accumulators:
        return all(accumulator in frames for accumulator in drain.accumulators)
    return layouts.fits_wgmma(drain.outs[0].tile.shape)


def store_plan_of(
    program: ir.Program,
    schedule: Schedule,
    drain: ir.Drain,
    frames: Mapping[ir.Accumulator, Space],
    storage: Mapping[ir.Operand, Storage],
) -> StorePlan:
    frame, *others = {frames[acc] for acc in drain.accumulators} or {drain.outs[0].tile}
    if others:
        raise ValueError(
            f"{program.name}: one drain takes accumulators of [{frame}] and [{others[0]}]; "
            "open them over the same axes in the same order."
        )
    merging, (rows, columns) = _merging(program, schedule, drain), frame.shape
    stored = [storage[out.operand] for out in drain.outs]
    transposed = all(_is_transposable(each, frame) for each in stored)
    itemsizes = tuple(out.operand.dtype.itemsize for out in drain.outs)
    choices = piece_widths(columns, itemsizes, transposed)
    # Where blocks share out the pieces, there should be one for each.
    wanted = partitions.count(merging.blocks) if merging and merging.scatters else 1
    if drain.in_turns:
        wanted = partitions.count(program.share(drain).across(Scope.WARPGROUPS))
    width = next((w for w in choices if rows // WGMMA_ROWS * (columns // w) >= wanted), choices[-1])
    if blocks := {_output_block(out) for out in drain.outs if out.operand.packing}:
        if len(blocks) > 1 or frame.axes != drain.outs[0].tile.axes:
            raise NotImplementedError(
                f"{program.name}: a drain quantises blocks of one length along the columns of "
                f"registers, which hold [{frame}]; give the first axis a multiple of 64."
            )
        (width,) = blocks
    routes = [_route(n, out, stored[n], frame, width) for n, out in enumerate(drain.outs)]
    # Only TMA adds from scratch.
    routes = [
        Route() if drain.via == "straight" or (drain.adds and not r.by_tma) else r for r in routes
    ]
    if drain.via in ("pieces", "whole") and not all(route.piece for route in routes):
        raise NotImplementedError(
            f"{program.name}: to go through scratch, {stored[0].operand.name} needs the columns of "
            f"[{frame}] as its last axis, no projection, and to be added to, rows of a multiple "
            f"of {TMA_ALIGNMENT} bytes; drop via."
        )
    sums = tuple(acc.dtype for acc in drain.accumulators)
    return StorePlan(frame, width, tuple(routes), sums, merging, drain.via, drain.adds)


def _output_block(out: ir.View) -> int:
    (block,) = out.operand.parts[1].per.values()
    return block


@functools.cache
def piece_widths(columns: int, itemsizes: tuple[int, ...], transposed: bool) -> list[int]:
    """The widths that a tile's pieces may have, best first, for outputs of those `itemsizes`."""
    itemsize = max(itemsizes)
    if transposed and itemsize == 2:  # The width is the scratch's rows, which may be any number.
        fitting = [w for w in range(128, 0, -ATOM) if columns % w == 0]
        return [w for w in fitting if w <= 64] if any(32 <= w <= 64 for w in fitting) else fitting
    # Whole lines of three outputs would take the room of a stage, and too many registers.
    widest = SWIZZLES[len(itemsizes) > 2 and min(itemsizes) == itemsize] // itemsize
    return [w for w in (128, 64, 32, 16) if w <= widest and columns % w == 0] or [ATOM]


def _is_transposable(stored: Storage, frame: Space) -> bool:
    """Whether the output's rows run down the registers' tile, in a dtype stmatrix transposes."""
    return stored.extents.axes[-1] == frame.axes[0] and stored.operand.dtype.itemsize == 2


def _route(number: int, out: ir.View, stored: Storage, frame: Space, width: int) -> Route:
    dtype, minor = out.operand.dtype, stored.extents.axes[-1]
    if out.projection:
        return Route()
    if transposed := _is_transposable(stored, frame):
        piece = Piece(number, width, WGMMA_ROWS, dtype)
    elif minor == frame.axes[1] and width * dtype.itemsize in SWIZZLES:
        piece = Piece(number, WGMMA_ROWS, width, dtype)
    else:
        return Route()
    alignment = math.gcd(stored.extents[minor], out.offsets.get(minor, 0)) * dtype.itemsize
    return Route(piece, transposed, alignment % TMA_ALIGNMENT == 0, alignment % SECTOR_BYTES != 0)


def _merging(program: ir.Program, schedule: Schedule, drain: ir.Drain) -> Merging | None:
    partition, out, share = program.partition, drain.outs[0], program.share(drain)
    warpgroups = share.across(Scope.WARPGROUPS)
    blocks = (*share.across(Scope.BLOCKS), *share.across(Scope.CLUSTER))
    streamed = bool(schedule.shared_tiles) and Scope.BLOCKS in share.partial
    if drain.adds or not (warpgroups or blocks or streamed):
        return None
    method = schedule.level.merge_method if streamed or share.across(Scope.BLOCKS) else None
    method = method or ("cluster" if blocks else None)
    problem = None
    if any(acc.dtype.itemsize != SUM_BYTES for acc in drain.accumulators):
        problem = "only 32-bit sums are merged; accumulate in float32 or int32"
    elif method == "atomic" and any(a.semiring.add != algebra.SUM for a in drain.accumulators):
        problem = "atomic merges can only add; choose another merge"
    elif method == "relay" and any(not digit.stated or digit.reversed for digit in blocks):
        problem = "a relay needs runs that go out in order; split with a stated count"
    elif blocks and partition.ragged_digit:
        problem = "blocks that cut a ragged axis cannot merge; split over warpgroups instead"
    elif streamed and blocks:
        problem = "shared_by cannot merge a second split across blocks; drop one of the two"
    if problem:
        raise ValueError(f"{program.name}: {out.operand.name} is {share}, and {problem}.")
    distributed = [d for d in partition.digits if d.scope is not Scope.WALK and d.axis in out.axes]
    kept = tuple(d for d in distributed if not (streamed and d.scope is Scope.BLOCKS))
    members = partitions.count(kept)
    groups = members * schedule.shared_tiles if streamed else members
    if method in ("atomic", "relay", None):
        slots = groups if method else 0
    else:
        slots = members * (
            schedule.sharers + schedule.shared_tiles if streamed else partitions.count(blocks)
        )
    return Merging(warpgroups, blocks, kept, method, groups, slots)
