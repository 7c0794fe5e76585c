"""Drains: registers to global memory, a piece at a time, through scratch and TMA where possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper import access, registers
from pallas_kernels.targets.hopper.exits import Exit
from pallas_kernels.targets.hopper.machine import LINES, TILE, Cells
from pallas_kernels.targets.hopper.registers import Line, Value
from pallas_kernels.targets.hopper.role import Role, box
from pallas_kernels.targets.hopper.storage import WGMMA_ROWS

type Source = Callable[[int], Any]  # Gives the piece of that number.


class TileDrain:
    """One drain of a tile with two axes. Making it starts the loads of its vector arguments."""

    def __init__(
        self, role: Role, drain: ir.Drain, exit: Exit, consumer: Index, staged: Mapping[int, Value]
    ) -> None:
        """`staged` has, by their numbers, the sources that were loaded from stages."""
        self.role, self.drain, self.exit, self.consumer = role, drain, exit, consumer
        registers.require_fits(exit.frame.shape)
        self.extents = Space(zip(exit.frame, (WGMMA_ROWS, exit.width), strict=True))
        self.sources = {
            number: self._value(staged[number], source.tile)
            if number in staged
            else self._source(source)
            for number, source in enumerate(drain.sources)
            if not isinstance(source, ir.Read)
        }

    def _source(self, source: Any) -> Source:
        role, corners = self.role, self.exit.corners
        if not isinstance(source, ir.View):
            return self._value(source, self.drain.outs[0].tile)
        if len(source.tile) == 2:
            return lambda piece: access.read(role, source, self._cells(source, piece))
        if not source.tile:
            return self._value(access.load_direct(role, source), self.exit.frame)
        side = self.exit.frame.axes.index(source.tile.axes[0])
        pieces = {corner[side]: piece for piece, corner in enumerate(corners)}
        vectors = {
            at: access.read(role, source, self._cells(source, p)) for at, p in pieces.items()
        }
        return lambda piece: registers.tile(
            Line.of(vectors[corners[piece][side]], side), self.extents.shape
        )

    def _value(self, value: Value, tile: Space) -> Source:
        if not isinstance(value, Line) and not jnp.ndim(value):
            return lambda _: value
        if tile != self.exit.frame:
            raise NotImplementedError(
                f"drain_into: registers hold the accumulator as [{self.exit.frame}] and an argument "
                f"as [{tile}]; pass a window that is not staged, which loads in either order."
            )
        return self.pieces_of(registers.tile(value, tile.shape))

    def pieces_of(self, tile: jax.Array) -> Source:
        def cut(piece: int) -> jax.Array:
            (row, column), (rows, columns) = self.exit.corners[piece], self.extents.shape
            return tile[row : row + rows, column : column + columns]

        return cut

    def _start(self, piece: int) -> Space:
        return Space(zip(self.exit.frame, self.exit.corners[piece], strict=True))

    def _cells(self, view: ir.View, piece: int) -> Cells:
        rows, columns = (axis if axis in view.tile else None for axis in self.exit.frame)
        return access.cells(self.role, view, (rows, columns), self._start(piece), self.extents)

    def _arguments(self, sums: Sequence[Source], piece: int) -> list[Any]:
        totals = iter(sums)
        return [
            (self.sources.get(n) or next(totals))(piece) for n in range(len(self.drain.sources))
        ]

    def run(self, sums: Sequence[Source]) -> None:
        """Writes every piece. `sums` has a source for each of the drain's accumulators."""
        slots, count = self.role.layout.piece_slots, len(self.exit.corners)
        upcoming = self._arguments(sums, 0)
        for piece in range(count):
            arguments = upcoming
            if piece + 1 < count:  # Its loads overlap this piece's arithmetic.
                upcoming = self._arguments(sums, piece + 1)
            reuses = piece >= slots and any(self.exit.by_tma)
            self._write(
                piece, arguments, piece % slots, slots - 1 if reuses else None if piece else 0
            )

    def run_some(self, sums: Sequence[Source], is_mine: Callable[[int], Any]) -> None:
        for piece in range(len(self.exit.corners)):
            pl.when(is_mine(piece))(
                lambda piece=piece: self._write(piece, self._arguments(sums, piece), 0, 0)
            )

    def _write(self, piece: int, arguments: list[Any], slot: int, in_flight: int | None) -> None:
        """Writes a piece through `slot`, once no more than `in_flight` earlier ones are being read."""
        role, exit, machine = self.role, self.exit, self.role.block.machine
        results = registers.Elementwise(role.block, TILE).call(self.drain.epilogue, *arguments)
        if in_flight is not None and any(exit.pieces):
            plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
        copies = []
        for out, scratch, by_tma, result in zip(
            self.drain.outs, exit.pieces, exit.by_tma, results, strict=True
        ):
            cells, result = self._cells(out, piece), registers.tile(result, self.extents.shape)
            if scratch is None:
                machine.store(cells, result)
                continue
            ref = role.block.smem[scratch].at[self.consumer, slot]
            ref[...] = result
            origin = dict(zip(out.operand.axes or (), cells.origin, strict=True))
            whole = by_tma and self._is_whole(out, origin)
            pl.when(whole ^ True)(functools.partial(machine.store_rows, cells, ref))
            if by_tma:
                window = box(cells.ref, origin, self.extents)
                copies.append(
                    (
                        whole,
                        functools.partial(plgpu.copy_smem_to_gmem, ref, window, commit_group=False),
                    )
                )
        if copies:
            plgpu.commit_smem()
            for whole, copy in copies:
                pl.when(whole)(copy)
            plgpu.commit_smem_to_gmem_group()

    def _is_whole(self, out: ir.View, origin: Mapping[Axis, Index]) -> Any:
        """Whether TMA, which clips at the array's edge only, may write the piece at `origin`."""
        whole = [access.is_placed(self.role, out)]
        for axis in (axis for axis in self.extents if axis in out.bounds):
            low, high = out.bounds[axis]
            end = indices.minimum(
                origin[axis] + self.extents[axis], self.role.partition.sizes[axis]
            )
            whole += [low <= origin[axis], end <= high]
        return evaluator.conjunction(whole)


def drain_small(role: Role, drain: ir.Drain) -> None:
    """Drains a vector or a scalar, straight from registers."""
    tile = drain.outs[0].tile
    if len(tile) > 1:
        raise NotImplementedError(
            f"store: the tile of {drain.outs[0].operand.name} is [{tile}]; the hopper backend writes "
            "at most two axes. Make the others batches, or pick them with at()."
        )
    values = [access.load_direct(role, s) if isinstance(s, ir.View) else s for s in drain.sources]
    side = registers.side_of(tile.shape, next((v for v in values if isinstance(v, Line)), None))
    arguments = [registers.pack(value, tile.shape, side) for value in values]
    layout = None if side is None else LINES[side]
    results = registers.Elementwise(role.block, layout).call(drain.epilogue, *arguments)
    for out, result in zip(drain.outs, results, strict=True):
        if side is None:
            store = functools.partial(access.scalar_cell(role, out).__setitem__, ..., result)
            pl.when(access.is_placed(role, out))(store)
        else:
            cells = access.cells(role, out, access.along(tile.axes[0], side), Space(), tile)
            vector = result if jnp.ndim(result) else registers.splat(result, tile.shape, layout)
            role.block.machine.store(cells, vector)
