"""The plan for levels with lanes or warps, whose threads each load their own cells."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from pallas_kernels.space import device as devices
from pallas_kernels.space import indices, shares
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.device import LANES_PER_WARP, Device
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import THREADS, WGMMA_DEPTH
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.layouts import AxisLayout, Cut, Threads
from pallas_kernels.targets.hopper.layout.tiles import TileLayouts
from pallas_kernels.targets.hopper.plan import stages
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan

MAX_CELLS = 256  # Of one tile in one thread.
_SCRATCH_WORDS = 8192  # The most for a block's conversions. More would leave an SM fewer blocks.
# One warp's part of wgmma's layout.
_MMA_ROWS, _MMA_COLUMNS = layouts.WGMMA_ROW_CUTS[0], layouts.WGMMA_COLUMN_CUTS[0]


class ThreadPlan(KernelPlan):
    def __init__(self, program: ir.Program, device: Device) -> None:
        schedule = Schedule(program.partition, device.sms)
        tiles = _layouts(program, schedule)
        storage = {
            o: stages.storage_of(program, o, []) for o in program.operands if o.axes is not None
        }
        super().__init__(device, schedule, storage, tiles)
        self.scratch_words = min(self.survey.words, _SCRATCH_WORDS // tiles.threads.tiles_per_block)
        self.shared = self.thread_buffers(1, self.scratch_words)
        self.require_room()

    @property
    def workers(self) -> int:
        return indices.cdiv(self.schedule.workers, self.tiles.threads.tiles_per_block)

    def runs_ahead(self, loop: ir.Loop) -> bool:
        """Whether a step's loads start before the previous step's arithmetic."""
        return self.program.partition.walks[loop.walk].level.stages > 1

    def decisions(self) -> Iterator[str]:
        threads = self.tiles.threads
        yield f"threads: {threads.per_block} in a block, {threads.count} on each tile"
        for loop in self.program.all(ir.Loop):
            when = "one step ahead" if self.runs_ahead(loop) else "when they are needed"
            yield f"walk {loop.walk}: threads load their own cells, {when}"
        yield from super().decisions()


def _layouts(program: ir.Program, schedule: Schedule) -> TileLayouts:
    partition, top = program.partition, schedule.level
    units = shares.thread_units(partition)
    per_block = THREADS * partition.levels._workers(Scope.WARPGROUPS)
    count = per_block * partition.levels._workers(Scope.CLUSTER)
    periods = dict.fromkeys(Scope, count)
    periods |= {Scope.LANES: LANES_PER_WARP, Scope.WARPS: THREADS, Scope.WARPGROUPS: per_block}
    if top.spanning:
        each = 1 if top.scope is Scope.LANES else LANES_PER_WARP
        used = partitions.count(digit for digit in units if digit.scope is top.scope)
        per_block, count = top.spanning * each, each << (used - 1).bit_length()
        periods[top.scope] = count
    cuts = {
        digit: Cut(unit, digit.count, digit.stride, periods[digit.scope])
        for digit, unit in units.items()
        if digit.count > 1
    }
    products = [mma for mma in program.all(ir.Mma) if mma.accumulator.instruction == "mma"]
    _check(program, schedule, per_block, cuts, products)

    def along(axis: Axis, as_rows: bool = False) -> AxisLayout | None:
        own = [cut for digit, cut in cuts.items() if digit.axis == axis]
        if as_rows or any(mma.accumulator.tile.axes[0] == axis for mma in products):
            own.append(_MMA_ROWS)
        elif any(axis in mma.rhs.tile for mma in products):
            own.append(_MMA_COLUMNS)
        return layouts.along(partition.tile[axis], own)

    axes = {axis: along(axis) for axis in partition.sizes}
    # The instruction takes its right operand's columns as it takes its left one's rows.
    operands = {
        mma.rhs.own_stage: {a: along(a, as_rows=a != mma.axis) for a in mma.rhs.tile}
        for mma in products
    }
    every = (*cuts.values(), *((_MMA_ROWS, _MMA_COLUMNS) if products else ()))
    known = sorted(filter(None, axes.values()), key=lambda axis: not axis.cuts)
    tiles = TileLayouts(program, Threads(count, per_block, every, tuple(known)), axes, operands)
    _require_few_cells(tiles)
    return tiles


def _check(
    program: ir.Program,
    schedule: Schedule,
    threads: int,
    cuts: Mapping[Digit, Cut],
    products: list[ir.Mma],
) -> None:
    partition, top, most = program.partition, schedule.level, THREADS * devices.MAX_WARPGROUPS
    rows = {mma.accumulator.tile.axes[0] for mma in products}
    leaf = {**partition.sizes, **partition.levels.tile}
    faults = {
        "warpgroups or a cluster stand above a walk; move them beneath it": any(
            digit not in partition.layout for digit in cuts
        ),
        f"a block has {threads} threads; give a multiple of {THREADS}, up to {most}": (
            threads % THREADS or threads > most
        ),
        "an operand is ragged, paged or packed, which only stages serve; drop those levels": (
            partition.groups or any(x.paging or x.packing for x in program.operands)
        ),
        "blocks merge by a second pass only; drop shared_by and merge": (
            top.shared_by or top.merge not in (None, "second_pass")
        ),
        f"mma takes multiples of 16 rows, 8 columns and {WGMMA_DEPTH} contracted bytes; "
        "change the leaf": any(
            leaf[mma.accumulator.tile.axes[0]] % 16
            or leaf[mma.accumulator.tile.axes[1]] % 8
            or leaf[mma.axis] * mma.dtype.itemsize % WGMMA_DEPTH
            for mma in products
        ),
        "an axis is the rows of one mma product and not of another; transpose one": any(
            rows & set(mma.rhs.tile) for mma in products
        ),
        "mma reads its right operand from memory; make the staged value its left one": any(
            mma.rhs.own_stage.is_put for mma in products
        ),
    }
    if fault := next((text for text, applies in faults.items() if applies), None):
        raise ValueError(f"{program.name}: the levels have lanes or warps, and {fault}.")


def _require_few_cells(tiles: TileLayouts) -> None:
    program = tiles.program
    views = [view for _, view in program.reads]
    views += [out for drain in program.all(ir.Drain) for out in drain.outs]
    for tile in {view.tile for view in views} | {acc.tile for acc in program.accumulators}:
        if (cells := math.prod(layouts.held(tiles.of(tile)))) > MAX_CELLS:
            raise ValueError(
                f"{program.name}: a thread would hold {cells} cells of [{tile}], and the most is "
                f"{MAX_CELLS}; deal them out to more threads, or walk them with walk_every."
            )
