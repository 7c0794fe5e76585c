"""How operands lie in global and shared memory for TMA and wgmma to read them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import (
    ATOM,
    BOX_ALIGNMENT,
    COPY_ALIGNMENT,
    MAX_BOX,
    SWIZZLES,
    TMA_ALIGNMENT,
    WGMMA_ROWS,
)
from pallas_kernels.targets.hopper.plan.specialization import WarpSpecialization, cluster_name


@dataclasses.dataclass(frozen=True)
class Storage:
    """The array that the kernel is given for an operand: the operand itself, or a copy of it."""

    operand: ir.Operand
    extents: Space

    @property
    def copy(self) -> str | None:
        """What is done to the operand on the way in, if anything."""
        if self.extents.axes != self.operand.axes:
            return (
                f"{self.operand.name} is transposed so that {self.extents.axes[-1]} is contiguous"
            )
        if self.extents.shape != self.operand.shape:
            return f"{self.operand.name} is padded to rows of a multiple of {TMA_ALIGNMENT} bytes"
        return None

    @property
    def is_aligned(self) -> bool:
        return self.extents.shape[-1] * self.operand.dtype.itemsize % TMA_ALIGNMENT == 0

    def arrange(self, array: jax.Array) -> jax.Array:
        axes = self.operand.axes or ()
        array = array.transpose([axes.index(axis) for axis in self.extents])
        widths = [(0, to - size) for size, to in zip(array.shape, self.extents.shape, strict=True)]
        return jnp.pad(array, widths) if array.shape != self.extents.shape else array


@dataclasses.dataclass(frozen=True)
class Panels:
    """A stage in shared memory: panels of one swizzle's width side by side, each one TMA box.

    A panel has no tiling, so its copies clip at any edge of the array.
    """

    axes: tuple[Axis, Axis]  # Rows, then the contiguous axis.
    rows: int
    count: int
    swizzle: int
    dtype: np.dtype
    by_threads: bool  # Whether fillers' threads copy it, because TMA cannot address its rows.
    multicast: tuple[str, ...]  # The cluster axes along which blocks share each copy.
    tf32: Literal["by_tma", "by_consumers"] | None  # Who rounds float32 for the tensor cores.
    per: tuple[int, int]  # How many indices of each axis share an element.
    run: int  # How many rows are sure to be consecutive in global memory.
    is_gathered: bool = False  # Whether fillers' threads copy each row from a projected place.
    grain: int = 0  # If it is copied by threads, the bytes that its rows are aligned to.

    def __str__(self) -> str:
        way = "cp.async" if self.lands_later else "threads" if self.by_threads else "TMA"
        way += " multicast" * bool(self.multicast)
        return f"{self.rows}x{self.count * self.width} by {way}, swizzled in {self.swizzle} bytes"

    @property
    def lands_later(self) -> bool:
        """Whether threads only start its copies, with `cp.async`."""
        return self.is_gathered or (self.by_threads and self.grain >= COPY_ALIGNMENT)

    @property
    def width(self) -> int:
        return self.swizzle // self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, self.rows, self.width

    @property
    def bytes(self) -> int:
        return self.count * self.rows * self.swizzle

    @property
    def box_rows(self) -> int:
        """The rows of one copy: TMA takes at most 256."""
        return max(rows for rows in range(ATOM, MAX_BOX + 1, ATOM) if self.run % rows == 0)

    @property
    def copies(self) -> int:
        return (
            0 if self.by_threads or self.is_gathered else self.count * (self.rows // self.box_rows)
        )


def storage_of(program: ir.Program, operand: ir.Operand, views: list[ir.View]) -> Storage:
    """The least change to `operand` that lets its staged `views` be fetched and multiplied."""
    staged = [view for view in views if view.operand == operand]
    axes = tuple(operand.axes or ())
    extents = dict(zip(axes, operand.shape, strict=True))
    if not staged:
        return Storage(operand, Space(extents))
    allowed = set(axes).intersection(*(view.tile for view in staged))
    if operand.dtype.itemsize != 2:  # wgmma transposes 16-bit operands only.
        for mma in program.all(ir.Mma):
            for view in ir.views_read(mma) if mma.accumulator.instruction == "wgmma" else ():
                if view.operand == operand and view is not mma.decoded:
                    allowed &= {mma.contracted(view)}
    if not allowed:
        raise ValueError(
            f"{program.name}: the uses of {operand.name} need different axes to be contiguous; "
            "pass it once for each use."
        )
    minor = [axis for axis in axes if axis in allowed][-1]
    size, itemsize = extents.pop(minor), operand.dtype.itemsize
    by_threads = any(walk.level.fillers > 1 for walk in program.partition.walks)
    by_threads &= not (operand.packing or operand.paging or any(v.projection for v in staged))
    if operand.paging and operand.paging.pages.axis == minor:
        raise NotImplementedError(
            f"{program.name}: wgmma would contract the pages of {operand.name}, which it does "
            "only for 16 bits; convert the stage with load() and staged()."
        )
    if minor != axes[-1] or (size * itemsize % TMA_ALIGNMENT and not by_threads):
        # A copy is made anyway, so long rows may as well start on cache lines: they load faster.
        line = SWIZZLES[0] if size * itemsize > 4 * SWIZZLES[0] else TMA_ALIGNMENT
        size = indices.round_up(size, line // itemsize)
    storage = Storage(operand, Space(extents | {minor: size}))
    if operand.is_output and storage.copy:
        raise NotImplementedError(
            f"{program.name}: to be staged, {storage.copy}, so it cannot be updated in place; "
            "load() it instead, or pass it as an input too."
        )
    return storage


def swizzle_for(row_bytes: int, allowed: Sequence[int] = SWIZZLES) -> int:
    """Wide panels copy fastest, and are worth fetching a quarter more than is needed."""
    thrifty = (s for s in allowed if indices.round_up(row_bytes, s) * 4 <= row_bytes * 5)
    return next(thrifty, allowed[-1])


def panels_of(
    program: ir.Program, roles: WarpSpecialization, view: ir.View, storage: Storage
) -> Panels:
    """The stage that holds `view` for all the consumers that cooperate on it."""
    minor = storage.extents.axes[-1]
    if view.projection and (view.reads or minor in view.projection.axes):
        raise NotImplementedError(
            f"{program.name}: a stage of {view.operand.name} is copied a row at a time, so it "
            f"cannot be both projected and mapped, nor projected by {minor}; "
            "use levels with lanes, whose threads load each cell."
        )
    (major,) = (axis for axis in view.tile if axis != minor)
    per, itemsize = view.operand.per, view.operand.dtype.itemsize
    tile = Space((axis, extent // per.get(axis, 1)) for axis, extent in view.tile.items())
    shared = {axis: roles.readers_along(axis) for axis in tile}
    parts = [read for _, read in program.reads if read.stage is view.stage]
    starts = {axis: [part.part.get(axis, 0) for part in parts] for axis in tile}
    # Threads read words, and may start anywhere in a panel.
    starts[minor] += [tile[minor]] * (shared[minor] > 1 and per.get(minor, 1) == 1)
    for mma in program.all(ir.Mma):
        if mma.columns and mma.rhs.stage is view.stage:
            cut = program.partition.levels._cuts_of(mma.accumulator.tile.axes[1])
            starts[mma.columns] += [mma.rhs.tile[mma.columns]] * bool(cut)
    columns = tile[minor] * shared[minor] * itemsize
    fitting = [s for s in SWIZZLES if all(start * itemsize % s == 0 for start in starts[minor])]
    misplaced = view.offsets.get(minor, 0) * itemsize % TMA_ALIGNMENT
    if not fitting or misplaced or any(n % ATOM for n in (tile[major], *starts[major])):
        raise ValueError(
            f"{program.name}: {view.operand.name} has a tile of [{view.tile}]; to stage it, "
            f"cut {major} at multiples of {ATOM} and {minor} at multiples of "
            f"{SWIZZLES[-1] // itemsize}. "
            "An axis that passes down whole can be given a larger extent in the leaf."
        )
    swizzle = swizzle_for(columns, fitting)
    rows, count = tile[major] * shared[major], indices.cdiv(columns, swizzle)
    is_tma = storage.is_aligned and not view.projection
    multicast = roles.multicast(view.operand) if is_tma else ()
    dtype, tf32 = view.operand.dtype, None
    uses = [(op, read) for op, read in program.reads if read.operand == view.operand and read.stage]
    if dtype == np.float32 and all(
        isinstance(op, ir.Mma) and op.accumulator.instruction == "wgmma" for op, _ in uses
    ):
        tf32 = "by_tma" if is_tma and not any(v.reads for _, v in uses) else "by_consumers"
    panels = Panels(
        (major, minor),
        rows,
        count,
        swizzle,
        dtype,
        not storage.is_aligned,
        multicast,
        tf32,
        (per.get(major, 1), per.get(minor, 1)),
        math.gcd(rows, paging.page) if (paging := view.operand.paging) else rows,
        view.projection is not None,
        math.gcd(storage.extents[minor] * itemsize, TMA_ALIGNMENT),
    )
    # Each block that shares a copy fetches an equal run of its rows for all of them.
    sharers = math.prod(d.count for d in roles.cluster if cluster_name(d) in multicast)
    if panels.box_rows % (multiple := sharers * BOX_ALIGNMENT // swizzle) and sharers > 1:
        raise ValueError(
            f"{program.name}: {sharers} blocks of a cluster share each copy of "
            f"{panels.box_rows} rows of {view.operand.name}, which must be a multiple of "
            f"{multiple}; change the cluster's size, or the tile's extent along {major}."
        )
    return panels


def put_panels(program: ir.Program, view: ir.View, sharers: int) -> Panels:
    """The stage that so many consumers each put a tile in, one beneath another."""
    (major, minor), (rows, columns), dtype = view.tile.axes, view.tile.shape, view.operand.dtype
    swizzle = next((s for s in SWIZZLES if columns * dtype.itemsize % s == 0), None)
    is_transposed = any(
        op.accumulator.instruction == "wgmma" and op.contracted(read) != minor
        for op, read in program.reads
        if isinstance(op, ir.Mma) and read.stage is view.stage
    )
    if rows % WGMMA_ROWS or not swizzle or (is_transposed and dtype.itemsize != 2):
        raise ValueError(
            f"{program.name}: a staged value is {dtype}[{view.tile}]; give it a multiple of "
            f"{WGMMA_ROWS} rows of a multiple of {SWIZZLES[-1]} bytes, and 16 bits if wgmma "
            "contracts its first axis."
        )
    count = columns * dtype.itemsize // swizzle
    return Panels(
        (major, minor), rows * sharers, count, swizzle, dtype, False, (), None, (1, 1), rows
    )


def frame_of(program: ir.Program, accumulator: ir.Accumulator) -> Space:
    """An accumulator's axes as registers hold them: swapped, if only that gives 64 rows.

    An operand that is decoded comes from registers, so its axis must be the rows.
    """
    tile = accumulator.tile
    products = (mma for mma in program.all(ir.Mma) if mma.accumulator is accumulator)
    decoded = [mma.decoded for mma in products if mma.decoded]
    for frame in (tile, tile.only(reversed(tile.axes))):
        rows, columns = frame.shape
        if any(frame.axes[0] not in view.tile for view in decoded):
            continue
        if rows % WGMMA_ROWS == 0 and columns % ATOM == 0 and columns <= 256:
            return frame
    raise ValueError(
        f"{program.name}: an accumulator is [{tile}]; one extent must be a multiple of "
        f"{WGMMA_ROWS}, and the other a multiple of {ATOM} up to 256."
        + " The first must be that of its packed operands."
        * bool(decoded)
    )
