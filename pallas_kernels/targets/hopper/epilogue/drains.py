"""Drains: registers to global memory, a piece at a time, through scratch and TMA where possible."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import codes, indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.arrays import lift
from pallas_kernels.targets.hopper.loads import access
from pallas_kernels.targets.hopper.plan.store_plan import StorePlan
from pallas_kernels.targets.hopper.worker import fragments
from pallas_kernels.targets.hopper.worker.machine import Cells
from pallas_kernels.targets.hopper.worker.role import Role, box

type Source = Callable[[int], Any]  # Gives the piece of that number.


class TileDrain:
    """One drain of a tile with two axes. Making it starts the loads of its vector arguments."""

    def __init__(self, role: Role, drain: ir.Drain, store: StorePlan, consumer: Index) -> None:
        self.role, self.drain, self.store, self.consumer = role, drain, store, consumer
        self.extents = store.extents
        self._kept: dict[int, Sequence[jax.Array]] = {}  # By piece, the results for no output.
        self.sources = {
            number: self._source(role.in_pieces(drain, source))
            for number, source in enumerate(drain.sources)
            if not isinstance(source, ir.Read)
        }

    def _source(self, source: Any) -> Source:
        role, frame = self.role, self.store.frame
        if isinstance(source, ir.View) and len(source.tile) == 2:
            return lambda piece: self._loaded(self._part(source, piece, self.extents))
        if isinstance(source, ir.View):
            value = role.fetched(source, role.tiles.in_frame(source.tile, frame))
            source = role.arranged(value, source.tile, frame)
        array = lift(source, 2)
        if not any(array.layout):
            scalar = role.uniform(array.registers, "")
            return lambda _: scalar
        return self.pieces_of(role.fragments_of(array, frame.shape))

    def _part(self, view: ir.View, piece: int, tile: Space) -> ir.View:
        """The cells of a view that begin where a piece does."""
        offsets = {a: view.offsets.get(a, 0) + at for a, at in self._start(piece).items()}
        return dataclasses.replace(view, tile=tile, offsets=view.offsets | offsets)

    def _loaded(self, view: ir.View) -> jax.Array:
        shape = view.tile.shape
        return self.role.fragments_of(self.role.fetched(view, layouts.wgmma(shape)), shape)

    def pieces_of(self, tile: jax.Array) -> Source:
        def cut(piece: int) -> jax.Array:
            (row, column), (rows, columns) = self.store.corners[piece], self.extents.shape
            return tile[row : row + rows, column : column + columns]

        return cut

    def _start(self, piece: int) -> Space:
        return Space(zip(self.store.frame, self.store.corners[piece], strict=True))

    def _cells(self, view: ir.View, piece: int) -> Cells:
        rows, columns = self.store.frame
        return access.cells(self.role, view, (rows, columns), self._start(piece), self.extents)

    def arguments(self, sums: Sequence[Source], piece: int) -> list[Any]:
        totals = iter(sums)
        return [
            (self.sources.get(n) or next(totals))(piece) for n in range(len(self.drain.sources))
        ]

    def run(self, sums: Sequence[Source]) -> None:
        """Writes every piece. `sums` has a source for each of the drain's accumulators."""
        if self.drain.in_turns:
            self._run_in_turns(sums)
            return
        if self.store.via == "whole":
            self._run_together(sums)
            return
        slots = self.role.plan.piece_slots
        runs = self.store.runs(slots)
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
        role = self.role
        digits = role.program.share(self.drain).across(Scope.WARPGROUPS)
        rank, rounds = role.rank_among(digits), partitions.count(digits)

        def one_round(number: Index, _: None) -> None:
            self.run_some(sums, lambda piece: indices.rem(rank + number, rounds) == piece % rounds)
            plgpu.wait_smem_to_gmem(0)
            role.block.machine.fence("release")
            role.block.meet_at(role.block.smem["writers"])

        lax.fori_loop(0, rounds, one_round, None)

    def run_some(self, sums: Sequence[Source], is_mine: Callable[[int], Any]) -> None:
        def write(piece: int) -> None:
            self.write(piece, self.results(self.arguments(sums, piece)), number=0)

        for piece in range(len(self.store.corners)):
            pl.when(is_mine(piece))(functools.partial(write, piece))

    def results(self, arguments: list[Any]) -> list[jax.Array]:
        """The epilogue's, for one piece."""
        results = self.role.arithmetic().call(self.drain.epilogue, *arguments)
        return [fragments.filled(result, self.extents.shape) for result in results]

    def given_back(self) -> list[jax.Array]:
        """After `run`, the whole tile of each result that went to no output."""
        by_result = zip(*(self._kept[piece] for piece in sorted(self._kept)), strict=True)
        return [fragments.joined(pieces, self.store.frame.shape) for pieces in by_result]

    def _await_slot(self, number: int) -> None:
        if any(route.piece for route in self.store.routes):
            await_slot(number, self.role.plan.piece_slots)

    def _put(self, piece: int, results: Sequence[jax.Array], slot: int) -> None:
        block = self.role.block
        if kept := results[len(self.drain.outs) :]:  # Now, or all that they need would stay alive.
            are_words = all(x.dtype.itemsize == 4 for x in kept)
            self._kept[piece] = block.machine.settle(*kept) if are_words else kept
        for out, route, result in zip(self.drain.outs, self.store.routes, results, strict=False):
            if self.drain.adds and out.bounds and route.piece:  # TMA adds whole pieces.
                result = fragments.zero_outside(result, self._cells(out, piece).limits)
            if out.operand.packing:
                result = self._encoded(out, piece, result)
            if route.piece is None:
                array = self.role.array_of(result)
                region = self.role.region(self._part(out, piece, self.extents), array.layout)
                region.store(self.role.arrays, array, add=self.drain.adds)
            else:
                scratch = block.smem[route.piece].at[self.consumer, slot]
                block.machine.put(scratch, result, route.transposed)

    def _encoded(self, out: ir.View, piece: int, value: jax.Array) -> jax.Array:
        """Writes the scales of a piece, each of whose rows is one block, and gives its codes."""
        assert out.operand.packing is not None
        role, code, (scale,) = self.role, out.operand.packing.code, out.operand.packing.scales
        inside = self._cells(out, piece).limits[1]
        value = fragments.zero_outside(value, (None, inside))
        scales = code.scale_for(jnp.abs(value).max(axis=1), scale.dtype)
        rows, array = self.extents.only(self.extents.axes[:1]), role.array_of(scales, side=0)
        view = dataclasses.replace(self._part(out, piece, rows), operand=scale)
        role.region(view, array.layout).store(role.arrays, array)
        return code.encode(value * fragments.spread(1 / codes.factor(scales), 0, value.shape))

    def _send(self, run: Sequence[int], slot: int, by_threads: bool) -> None:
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
