"""The layouts in which a kernel's tile operations take and give their arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.layouts import AxisLayout, Cut, Layout, Threads


@dataclasses.dataclass(frozen=True)
class TileLayouts:
    """Levels with lanes or warps give each axis a layout. Without them, tiles take wgmma's.

    Attributes:
        program: The kernel.
        threads: Those that share a tile.
        axes: The layout of each axis, if the levels give it.
        operands: The layouts of stages in registers that a product wants in another.
        stages: The axes of each stage in shared memory, as its rows and then its columns.
        frames: For each accumulator in wgmma's layout, its axes as rows and then columns.
        pieces: The same for each drain that leaves a piece at a time, by its epilogue.
    """

    program: ir.Program
    threads: Threads = dataclasses.field(default_factory=Threads)
    axes: Mapping[Axis, AxisLayout | None] | None = None
    operands: Mapping[ir.Stage, Mapping[Axis, AxisLayout | None]] = dataclasses.field(
        default_factory=dict
    )
    stages: Mapping[ir.Stage | None, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    frames: Mapping[ir.Accumulator, Space] = dataclasses.field(default_factory=dict)
    pieces: Mapping[ir.Code, Space] = dataclasses.field(default_factory=dict)

    def of(self, tile: Space) -> Layout:
        if self.axes is None:
            return self.threads.natural(tile.shape)
        whole, own = self.program.partition.tile, list(map(self.axes.get, tile))
        return tuple(
            axis if extent == whole[name] else layouts.along(extent, layouts.cuts_of([axis]))
            for (name, extent), axis in zip(tile.items(), own, strict=True)
        )

    def in_frame(self, tile: Space, frame: Space) -> Layout:
        """The layout of a tile whose axes are some of those of `frame`, in any order."""
        return tuple(map(dict(zip(frame, self.of(frame), strict=True)).get, tile))

    def of_stage(self, stage: ir.Stage) -> Layout:
        """The layout of a stage that is held in registers."""
        if stage not in self.operands:
            return self.of(stage.tile)
        return tuple(map(self.operands[stage].get, stage.tile))

    def staged_frame(self, view: ir.View) -> Space | None:
        """The rows and columns as which a view is read from shared memory, if it is.

        One that does not fill wgmma's layout is read from global memory instead.
        """
        if view.stage not in self.stages:
            return None
        frame = view.tile if view.operand.packing else view.tile.only(self.stages[view.stage])
        if layouts.fits_wgmma(frame.shape):
            return frame
        if view.operand.packing or view.operand.paging or view.own_stage.is_put:
            raise NotImplementedError(
                f"{self.program.name}: {view.operand.name} is loaded from a stage as [{frame}], "
                "which must be a multiple of 64 rows by 8 columns; change the leaf."
            )
        return None

    def of_accumulator(self, accumulator: ir.Accumulator) -> Layout:
        folded = (fold.frame for fold in self._folds(accumulator))
        frame = self.frames.get(accumulator) or next(folded, accumulator.tile)
        return self.in_frame(accumulator.tile, frame)

    def partial(self, accumulator: ir.Accumulator) -> list[Cut]:
        """The cuts whose threads each hold a part of an accumulator's results."""
        for frame in (fold.frame for fold in self._folds(accumulator)):
            lacking = frame.only(axis for axis in frame if axis not in accumulator.tile)
            return layouts.cuts_of(self.in_frame(lacking, frame))
        contracted = {
            mma.axis for mma in self.program.all(ir.Mma) if mma.accumulator is accumulator
        }
        cuts = layouts.cuts_of(map((self.axes or {}).get, sorted(contracted)))
        return [c for c in cuts if accumulator.instruction != "mma" or c.unit >= LANES_PER_WARP]

    def _folds(self, accumulator: ir.Accumulator) -> list[ir.Fold]:
        return [fold for fold in self.program.all(ir.Fold) if accumulator in fold.accumulators]
