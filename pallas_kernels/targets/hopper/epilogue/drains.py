"""Drains: registers to global memory, a piece at a time, through scratch and TMA where possible."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import codes, indices, shares
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.block.machine import LINES, TILE, Cells
from pallas_kernels.targets.hopper.block.memory import meet
from pallas_kernels.targets.hopper.block.role import Role, box
from pallas_kernels.targets.hopper.layout import arithmetic, registers
from pallas_kernels.targets.hopper.layout.registers import Line, Value
from pallas_kernels.targets.hopper.loads import access
from pallas_kernels.targets.hopper.plan.store_plan import StorePlan

type Source = Callable[[int], Any]  # Gives the piece of that number.

_RUN_PIECES = 4  # 512 bytes of a row: a 16-byte word for each lane.


class TileDrain:
    """One drain of a tile with two axes. Making it starts the loads of its vector arguments."""

    def __init__(
        self,
        role: Role,
        drain: ir.Drain,
        store: StorePlan,
        consumer: Index,
        staged: Mapping[int, Value],
    ) -> None:
        """`staged` has, by their numbers, the sources that were loaded from stages."""
        self.role, self.drain, self.store, self.consumer = role, drain, store, consumer
        registers.require_fits(store.frame.shape)
        self.extents = store.extents
        self.sources = {
            number: self._value(staged[number], source.tile)
            if number in staged
            else self._source(source)
            for number, source in enumerate(drain.sources)
            if not isinstance(source, ir.Read)
        }

    def _source(self, source: Any) -> Source:
        role, corners = self.role, self.store.corners
        if not isinstance(source, ir.View):
            return self._value(source, self.drain.outs[0].tile)
        if len(source.tile) == 2:
            return lambda piece: access.read(role, source, self._cells(source, piece))
        if not source.tile:
            return self._value(access.load_direct(role, source), self.store.frame)
        side = self.store.frame.axes.index(source.tile.axes[0])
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
        if tile != self.store.frame:
            raise NotImplementedError(
                f"drain_into: registers hold the accumulator as [{self.store.frame}] and an "
                f"argument as [{tile}]; pass a window that is not staged, "
                "which loads in either order."
            )
        return self.pieces_of(registers.tile(value, tile.shape))

    def pieces_of(self, tile: jax.Array) -> Source:
        def cut(piece: int) -> jax.Array:
            (row, column), (rows, columns) = self.store.corners[piece], self.extents.shape
            return tile[row : row + rows, column : column + columns]

        return cut

    def _start(self, piece: int) -> Space:
        return Space(zip(self.store.frame, self.store.corners[piece], strict=True))

    def _cells(self, view: ir.View, piece: int) -> Cells:
        rows, columns = (axis if axis in view.tile else None for axis in self.store.frame)
        return access.cells(self.role, view, (rows, columns), self._start(piece), self.extents)

    def arguments(self, sums: Sequence[Source], piece: int) -> list[Any]:
        totals = iter(sums)
        return [
            (self.sources.get(n) or next(totals))(piece) for n in range(len(self.drain.sources))
        ]

    def _runs(self) -> list[list[int]]:
        """The pieces, in the groups that leave together.

        Each end of a row that splits a sector is slow, so there threads write rows as long as the
        scratch holds. That beats TMA only if they are the tile's whole width.
        """
        corners, slots = self.store.corners, self.role.plan.piece_slots
        routes = [route for route in self.store.routes if route.piece]
        side = int(all(route.transposed for route in routes))
        lines = sorted({corner[side] for corner in corners})
        rows = [[n for n, corner in enumerate(corners) if corner[side] == at] for at in lines]
        length = min(slots, len(rows[0]), _RUN_PIECES)
        pays = any(not r.by_tma or (r.splits_sectors and length == len(rows[0])) for r in routes)
        length = (
            length
            if pays
            and not (self.drain.adds or self.store.via)
            and len({route.transposed for route in routes}) == 1
            else 1
        )
        return [list(run) for row in rows for run in itertools.batched(row, length)]

    def run(self, sums: Sequence[Source]) -> None:
        """Writes every piece. `sums` has a source for each of the drain's accumulators."""
        if self.drain.in_turns:
            self._run_in_turns(sums)
            return
        if self.store.via == "whole":
            self._run_together(sums)
            return
        slots, runs = self.role.plan.piece_slots, self._runs()
        order = [piece for run in runs for piece in run]
        is_wide, following = len(runs) < len(order), dict(itertools.pairwise(order))
        upcoming = self.arguments(sums, order[0])
        for number, run in enumerate(runs):
            first = 0 if is_wide else number % slots
            for slot, piece in enumerate(run, first):
                arguments = upcoming
                if piece in following:  # Its loads overlap this piece.
                    upcoming = self.arguments(sums, following[piece])
                results = self.results(arguments)
                if piece == order[0] or not is_wide:
                    self._await_slot(number)
                self._put(piece, results, slot)
            self._send(run, first, by_threads=is_wide)

    def write(self, piece: int, results: Sequence[jax.Array], number: int | None = None) -> None:
        """Writes one piece, as the `number`th of a run of them: by default, of all the tile's."""
        number = piece if number is None else number
        slot = number % self.role.plan.piece_slots
        self._await_slot(number)
        self._put(piece, results, slot)
        self._send([piece], slot, by_threads=False)

    def _run_together(self, sums: Sequence[Source]) -> None:
        pieces = range(len(self.store.corners))
        for piece in pieces:
            results = self.results(self.arguments(sums, piece))
            self._await_slot(piece)
            self._put(piece, results, piece)
        for piece in pieces:
            self._send([piece], piece, by_threads=False)

    def _run_in_turns(self, sums: Sequence[Source]) -> None:
        """In each round, the warpgroups that hold the same cells each add other pieces."""
        role, axes = self.role, self.drain.outs[0].operand.axes or ()
        digits = shares.share(role.partition, axes).across(Scope.WARPGROUPS)
        counts = [digit.count for digit in digits]
        rank, rounds = indices.ravel([role.position[d] for d in digits], counts), math.prod(counts)

        def one_round(number: Index, _: None) -> None:
            self.run_some(sums, lambda piece: indices.rem(rank + number, rounds) == piece % rounds)
            plgpu.wait_smem_to_gmem(0)
            role.block.machine.fence("release")
            meet(role.block.smem["writers"])

        lax.fori_loop(0, rounds, one_round, None)

    def run_some(self, sums: Sequence[Source], is_mine: Callable[[int], Any]) -> None:
        def write(piece: int) -> None:
            self.write(piece, self.results(self.arguments(sums, piece)), number=0)

        for piece in range(len(self.store.corners)):
            pl.when(is_mine(piece))(functools.partial(write, piece))

    def results(self, arguments: list[Any]) -> list[jax.Array]:
        """The epilogue's, one for each output."""
        results = registers.elementwise_in(self.role.block, TILE).call(
            self.drain.epilogue, *arguments
        )
        return [registers.tile(result, self.extents.shape) for result in results]

    def _await_slot(self, number: int) -> None:
        if any(route.piece for route in self.store.routes):
            await_slot(number, self.role.plan.piece_slots)

    def _put(self, piece: int, results: Sequence[jax.Array], slot: int) -> None:
        block = self.role.block
        for out, route, result in zip(self.drain.outs, self.store.routes, results, strict=True):
            if self.drain.adds and out.bounds:  # TMA adds whole pieces.
                result = access.zero_outside(result, self._cells(out, piece).limits, TILE)
            if out.operand.packing:
                result = self._encoded(out, piece, result)
            if route.piece is None:
                block.machine.store(self._cells(out, piece), result, self.drain.adds)
            else:
                scratch = block.smem[route.piece].at[self.consumer, slot]
                block.machine.put(scratch, result, route.transposed)

    def _encoded(self, out: ir.View, piece: int, value: jax.Array) -> jax.Array:
        """Writes the scales of a piece, each of whose rows is one block, and gives its codes."""
        assert out.operand.packing is not None
        role, code, (scale,) = self.role, out.operand.packing.code, out.operand.packing.scales
        inside = self._cells(out, piece).limits[1]
        value = access.zero_outside(value, (None, inside), TILE)
        scales = code.scale_for(jnp.abs(value).max(axis=1), scale.dtype)
        view, sides = dataclasses.replace(out, operand=scale), (self.store.frame.axes[0], None)
        cells = access.cells(role, view, sides, self._start(piece), self.extents)
        store = functools.partial(role.block.machine.store, cells, scales)
        pl.when(True if inside is None else inside[1] > 0)(store)
        return code.encode(
            value * registers.tile(Line.of(1 / codes.factor(scales), 0), value.shape)
        )

    def _send(self, run: list[int], slot: int, by_threads: bool) -> None:
        """Sends out the pieces that lie from `slot` on."""
        block, copies = self.role.block, []
        for out, route in zip(self.drain.outs, self.store.routes, strict=True):
            if route.piece is None:
                continue
            major, minor = self.store.frame.axes[:: -1 if route.transposed else 1]
            extents = Space({major: self.extents[major], minor: self.extents[minor] * len(run)})
            cells = access.cells(self.role, out, (major, minor), self._start(run[0]), extents)
            scratch = block.smem[route.piece].at[self.consumer]
            origin = dict(zip(out.operand.axes or (), cells.origin, strict=True))
            if self.drain.adds:
                add = functools.partial(
                    block.machine.add, cells, scratch.at[slot], box(cells.ref, origin, extents)
                )
                copies.append((access.is_placed(self.role, out), add))
                continue
            whole = route.by_tma and not by_threads and self.is_whole(out, origin)
            panels = scratch.at[slot : slot + len(run)]
            pl.when(whole ^ True)(functools.partial(block.machine.store_rows, cells, panels))
            if whole is not False:
                ends = scratch.at[slot], box(cells.ref, origin, extents)
                copies.append(
                    (whole, functools.partial(plgpu.copy_smem_to_gmem, *ends, commit_group=False))
                )
        if copies:
            plgpu.commit_smem()
            for whole, copy in copies:
                pl.when(whole)(copy)
            plgpu.commit_smem_to_gmem_group()

    def origin(self, out: ir.View, piece: int) -> dict[Axis, Index]:
        return dict(zip(out.operand.axes or (), self._cells(out, piece).origin, strict=True))

    def is_whole(self, out: ir.View, origin: Mapping[Axis, Index]) -> Any:
        """Whether TMA, which clips at the array's edge only, may write the piece at `origin`."""
        whole = [access.is_placed(self.role, out)]
        for axis in (axis for axis in self.extents if axis in out.bounds):
            low, high = out.bounds[axis]
            end = indices.minimum(
                origin[axis] + self.extents[axis], self.role.partition.sizes[axis]
            )
            whole += [low <= origin[axis], end <= high]
        return evaluator.conjunction(whole)


def await_slot(number: int, slots: int) -> None:
    """Waits until the scratch is free for the `number`th of a run of pieces."""
    if number == 0 or number >= slots:
        plgpu.wait_smem_to_gmem(slots - 1 if number else 0, wait_read_only=True)


def drain_small(role: Role, drain: ir.Drain) -> None:
    """Drains a vector or a scalar, straight from registers."""
    tile = drain.outs[0].tile
    if len(tile) > 1:
        raise NotImplementedError(
            f"store: the tile of {drain.outs[0].operand.name} is [{tile}]; the hopper backend "
            "writes at most two axes. Make the others batches, or pick them with at()."
        )
    values = [access.load_direct(role, s) if isinstance(s, ir.View) else s for s in drain.sources]
    side = registers.side_of(tile.shape, next((v for v in values if isinstance(v, Line)), None))
    arguments = [registers.pack(value, tile.shape, side) for value in values]
    layout = None if side is None else LINES[side]
    results = registers.elementwise_in(role.block, layout).call(drain.epilogue, *arguments)
    for out, result in zip(drain.outs, results, strict=True):
        if side is None:
            store = functools.partial(access.scalar_cell(role, out).__setitem__, ..., result)
            pl.when(access.is_placed(role, out))(store)
        else:
            cells = access.cells(role, out, access.along(tile.axes[0], side), Space(), tile)
            vector = result if jnp.ndim(result) else arithmetic.splat(result, tile.shape, layout)
            role.block.machine.store(cells, vector)
