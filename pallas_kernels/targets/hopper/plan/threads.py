"""Which thread holds which cell, and what a launch needs."""

from __future__ import annotations

import math

from pallas_kernels.space import device as devices
from pallas_kernels.space import indices, shares
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.device import LANES_PER_WARP, Device
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout.arrays import AxisLayout, Cut
from pallas_kernels.targets.hopper.layout.machine import EXCHANGED
from pallas_kernels.targets.hopper.plan.kernel_plan import MAX_WORKSPACE_BYTES
from pallas_kernels.targets.hopper.plan.specialization import THREADS

MAX_CELLS = 256  # Of one tile in one thread.
_MMA_BYTES = 32  # Along the contracted axis, in one instruction.


class Plan:
    """A program's plan for the chip.

    Attributes:
        threads: In a block.
        cluster: The blocks in a cluster.
        group: The threads that work on one tile. A spanning block has several tiles.
        cuts: For each cut of the tile over threads, those threads.
        splits: For each drain that a second pass finishes, the launch's cuts that it merges.
    """

    def __init__(self, program: ir.Program, device: Device) -> None:
        partition, levels = program.partition, program.partition.levels
        self.program, self.copies = program, list[str]()
        self.schedule = Schedule(partition, device.sms)
        top, units = self.schedule.level, shares.thread_units(partition)
        self.cluster = levels._workers(Scope.CLUSTER)
        self.threads = THREADS * levels._workers(Scope.WARPGROUPS)
        self.group = self.threads * self.cluster
        periods = dict.fromkeys(Scope, self.group) | {
            Scope.LANES: LANES_PER_WARP,
            Scope.WARPS: THREADS,
            Scope.WARPGROUPS: self.threads,
        }
        if top.spanning:
            each = 1 if top.scope is Scope.LANES else LANES_PER_WARP
            used = partitions.count(digit for digit in units if digit.scope is top.scope)
            self.threads, self.group = top.spanning * each, each << (used - 1).bit_length()
            periods[top.scope] = self.group
        self.cuts = {
            digit: Cut(unit, digit.count, digit.stride, periods[digit.scope])
            for digit, unit in units.items()
            if digit.count > 1
        }
        self._products = [m for m in program.all(ir.Mma) if m.accumulator.instruction == "mma"]
        self.spreads = {axis: self.spread(axis) for axis in partition.sizes if self._is_held(axis)}
        self.splits = {
            drain.epilogue.code: split
            for drain in program.all(ir.Drain)
            if not drain.adds and (split := self._split(drain))
        }
        self.shared_bytes = 4 * math.prod(self.buffers)
        self.workspace_bytes = sum(
            math.prod(self.workspace(drain)) * acc.dtype.itemsize
            for drain in program.all(ir.Drain)
            if drain.epilogue.code in self.splits
            for acc in drain.accumulators
        )
        self._check()

    @property
    def tiles_per_block(self) -> int:
        return max(1, self.threads // self.group)

    @property
    def workers(self) -> int:
        return indices.cdiv(self.schedule.workers, self.tiles_per_block)

    @property
    def buffers(self) -> tuple[int, ...]:
        """The words of shared memory: two buffers for the block, and two for its cluster."""
        crosses = any(cut.unit >= LANES_PER_WARP for cut in self.cuts.values())
        return 2 + 2 * (self.cluster > 1), EXCHANGED, self.threads if crosses else 1

    def workspace(self, drain: ir.Drain) -> tuple[int, ...]:
        return partitions.count(self.splits[drain.epilogue.code]), *drain.outs[0].operand.shape

    def _is_held(self, axis: Axis) -> bool:
        """Whether it can be in registers. One that is only projected or picked from need not."""
        partition = self.program.partition
        return axis in partition.levels.tile or partition.sizes[axis] <= MAX_CELLS

    def spread(self, axis: Axis, as_rows: bool = False) -> AxisLayout | None:
        """With `as_rows`, the columns of an mma product lie as its right operand needs them."""
        partition = self.program.partition
        leaf = partition.levels.tile.get(axis, partition.sizes[axis])
        offsets, cuts = list(range(leaf)), []
        if as_rows or any(mma.accumulator.tile.axes[0] == axis for mma in self._products):
            offsets, cuts = offsets[::8], [Cut(4, 8, 1, LANES_PER_WARP)]
        elif any(axis in mma.rhs.tile for mma in self._products):
            offsets, cuts = [n for n in offsets if n % 8 < 2], [Cut(1, 4, 2, LANES_PER_WARP)]
        for digit in (digit for digit in partition.layout if digit.axis == axis):
            if digit in self.cuts:
                cuts.append(self.cuts[digit])
            elif digit.count <= MAX_CELLS or self._refuse_cells(axis, digit.count * len(offsets)):
                offsets = [n + step * digit.stride for step in range(digit.count) for n in offsets]
        return AxisLayout(tuple(sorted(offsets)), tuple(cuts)) if cuts or len(offsets) > 1 else None

    def _split(self, drain: ir.Drain) -> tuple[Digit, ...]:
        partition = self.program.partition
        share = shares.share(partition, drain.outs[0].operand.axes or ())
        return tuple(digit for digit in share.digits if digit in partition.launch_digits)

    def _refuse_cells(self, what: object, cells: int) -> None:
        raise ValueError(
            f"{self.program.name}: a thread would hold {cells} cells of {what}, and the most is "
            f"{MAX_CELLS}; deal them out to more threads, or walk them with walk_every."
        )

    def _check(self) -> None:
        program, partition, top = self.program, self.program.partition, self.schedule.level
        most, operands = THREADS * devices.MAX_WARPGROUPS, program.operands
        rows = {mma.accumulator.tile.axes[0] for mma in self._products}
        leaf = {**partition.sizes, **partition.levels.tile}
        drains = program.all(ir.Drain)
        faults = {
            "warpgroups or a cluster stand above a walk; move them beneath it": any(
                digit not in partition.layout for digit in self.cuts
            ),
            f"a block has {self.threads} threads; give a multiple of {THREADS}, up to {most}": (
                self.threads % THREADS or self.threads > most
            ),
            "an operand is ragged, paged or packed, which only stages serve; drop those levels": (
                partition.groups or any(x.paging or x.packing for x in operands)
            ),
            "blocks merge by a second pass only; drop shared_by and merge": (
                top.shared_by or top.merge not in (None, "second_pass")
            ),
            "drains go straight from registers; drop via and 'in_turns'": any(
                drain.in_turns or drain.via not in (None, "straight") for drain in drains
            ),
            f"merging needs a workspace of {self.workspace_bytes} bytes, and the most is "
            f"{MAX_WORKSPACE_BYTES}; split less": self.workspace_bytes > MAX_WORKSPACE_BYTES,
            f"mma takes multiples of 16 rows, 8 columns and {_MMA_BYTES} contracted bytes; "
            "change the leaf": any(
                leaf[mma.accumulator.tile.axes[0]] % 16
                or leaf[mma.accumulator.tile.axes[1]] % 8
                or leaf[mma.axis] * mma.dtype.itemsize % _MMA_BYTES
                for mma in self._products
            ),
            "an axis is the rows of one mma product and not of another; transpose one": any(
                rows & set(mma.rhs.tile) for mma in self._products
            ),
        }
        if fault := next((text for text, applies in faults.items() if applies), None):
            raise ValueError(f"{program.name}: the levels have lanes or warps, and {fault}.")
        views = [view for op in program.body.operations() for view in ir.views_read(op)]
        views += [out for drain in drains for out in drain.outs]
        for tile in {view.tile for view in views} | {acc.tile for acc in program.accumulators}:
            spreads = (
                self.spreads.get(a) if n == partition.tile[a] else None for a, n in tile.items()
            )
            pairs = zip(spreads, tile.shape, strict=True)
            if (cells := math.prod(len(s.offsets) if s else n for s, n in pairs)) > MAX_CELLS:
                self._refuse_cells(f"[{tile}]", cells)
