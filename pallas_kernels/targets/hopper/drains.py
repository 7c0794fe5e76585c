"""Drains: registers to global memory, a piece at a time, through scratch and TMA where possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper import access, registers
from pallas_kernels.targets.hopper.machine import LINES, TILE
from pallas_kernels.targets.hopper.registers import Line, Value
from pallas_kernels.targets.hopper.role import Role, box
from pallas_kernels.targets.hopper.storage import WGMMA_ROWS

type Corner = tuple[Index, Index]  # Where a piece begins in its tile.
type Source = Callable[[Corner], Any]


class TileDrain:
    """One drain of a tile with two axes. Making it starts the loads of its vector arguments."""

    def __init__(
        self, role: Role, drain: ir.Drain, consumer: Index, staged: Mapping[int, Value]
    ) -> None:
        """`staged` has, by their numbers, the sources that were loaded from stages."""
        self.role, self.drain, self.consumer = role, drain, consumer
        self.frame = role.layout.frame_of(drain)
        registers.require_fits(self.frame.shape)
        width, self.pieces = role.layout.pieces_of(drain)
        self.extents = Space(zip(self.frame, (WGMMA_ROWS, width), strict=True))
        rows, columns = self.frame.shape
        self.corners = [
            (r, c) for r in range(0, rows, WGMMA_ROWS) for c in range(0, columns, width)
        ]
        self.sources = {
            number: self._value(staged[number], source.tile)
            if number in staged
            else self._source(source)
            for number, source in enumerate(drain.sources)
            if not isinstance(source, ir.Read)
        }

    def _source(self, source: Any) -> Source:
        if not isinstance(source, ir.View):
            return self._value(source, self.drain.outs[0].tile)
        if len(source.tile) == 2:
            return lambda corner: access.read(self.role, source, self._cells(source, corner))
        if not source.tile:
            return self._value(access.load_direct(self.role, source), self.frame)
        side = self.frame.axes.index(source.tile.axes[0])
        starts = {corner[side]: corner for corner in self.corners}
        vectors = {
            at: access.read(self.role, source, self._cells(source, c)) for at, c in starts.items()
        }
        return lambda corner: registers.tile(
            Line.of(vectors[corner[side]], side), self.extents.shape
        )

    def _value(self, value: Value, tile: Space) -> Source:
        if not isinstance(value, Line) and not jnp.ndim(value):
            return lambda _: value
        if tile != self.frame:
            raise NotImplementedError(
                f"drain_into: registers hold the accumulator as [{self.frame}] and an argument as "
                f"[{tile}]; pass a window that is not staged, which loads in either order."
            )
        return functools.partial(self.cut, registers.tile(value, self.frame.shape))

    def cut(self, tile: jax.Array, corner: Corner) -> jax.Array:
        (row, column), (rows, columns) = corner, self.extents.shape
        return tile[row : row + rows, column : column + columns]

    def _cells(self, view: ir.View, corner: Corner) -> Any:
        rows, columns = (axis if axis in view.tile else None for axis in self.frame)
        start = Space(zip(self.frame, corner, strict=True))
        return access.cells(self.role, view, (rows, columns), start, self.extents)

    def run(self, sums: Mapping[ir.Accumulator, Source]) -> None:
        sources = [
            sums[source.accumulator] if isinstance(source, ir.Read) else self.sources[number]
            for number, source in enumerate(self.drain.sources)
        ]
        epilogue = registers.Elementwise(self.role.program, TILE)
        slots = self.role.layout.piece_slots
        upcoming = [source(self.corners[0]) for source in sources]
        for number, corner in enumerate(self.corners):
            arguments = upcoming
            if number + 1 < len(self.corners):  # Its loads overlap this piece's arithmetic.
                upcoming = [source(self.corners[number + 1]) for source in sources]
            results = epilogue.call(self.drain.epilogue, *arguments)
            results = [registers.tile(result, self.extents.shape) for result in results]
            if any(self.pieces) and (number == 0 or number >= slots):
                plgpu.wait_smem_to_gmem(slots - 1 if number else 0, wait_read_only=True)
            self._write(corner, results, number % slots if slots else 0)

    def _write(self, corner: Corner, results: list[jax.Array], slot: int) -> None:
        role, copies = self.role, []
        for out, piece, result in zip(self.drain.outs, self.pieces, results, strict=True):
            store = functools.partial(role.block.machine.store, self._cells(out, corner), result)
            if piece is None:
                store()
                continue
            scratch = role.block.pieces[piece].at[self.consumer, slot]
            scratch[...] = result
            window, whole = self._window(out, corner)
            copies.append(
                (
                    whole,
                    functools.partial(plgpu.copy_smem_to_gmem, scratch, window, commit_group=False),
                )
            )
            pl.when(whole ^ True)(store)
        if copies:
            plgpu.commit_smem()
            for whole, copy in copies:
                pl.when(whole)(copy)
            plgpu.commit_smem_to_gmem_group()

    def _window(self, out: ir.View, corner: Corner) -> tuple[Any, Any]:
        """A piece's place in the output, and whether TMA, which clips at the edge only, may write it."""
        role, start = self.role, dict(zip(self.frame, corner, strict=True))
        origin = {
            axis: role.origin(out, axis) + start.get(axis, 0) for axis in out.operand.axes or ()
        }
        whole = [access.is_placed(role, out)]
        for axis in out.bounds.keys() & start.keys():
            low, high = out.bounds[axis]
            end = indices.minimum(origin[axis] + self.extents[axis], role.partition.sizes[axis])
            whole += [low <= origin[axis], end <= high]
        return box(role.block.gmem[out.operand], origin, self.extents), evaluator.conjunction(whole)


def drain_small(role: Role, drain: ir.Drain) -> None:
    """Drains a vector or a scalar, straight from registers."""
    tile = drain.outs[0].tile
    values = [access.load_direct(role, s) if isinstance(s, ir.View) else s for s in drain.sources]
    if len(tile) > 1:
        raise NotImplementedError(
            f"store: the tile of {drain.outs[0].operand.name} is [{tile}]; the hopper backend writes "
            "at most two axes. Make the others batches, or pick them with at()."
        )
    side = registers.side_of(tile.shape, next((v for v in values if isinstance(v, Line)), None))
    arguments = [registers.pack(value, tile.shape, side) for value in values]
    layout = None if side is None else LINES[side]
    results = registers.Elementwise(role.program, layout).call(drain.epilogue, *arguments)
    for out, result in zip(drain.outs, results, strict=True):
        if side is None:
            store = functools.partial(access.scalar_cell(role, out).__setitem__, ..., result)
            pl.when(access.is_placed(role, out))(store)
        else:
            cells = access.cells(role, out, access.along(tile.axes[0], side), Space(), tile)
            role.block.machine.store(
                cells, result if jnp.ndim(result) else registers.splat(result, tile.shape, layout)
            )
