"""The producer: runs the body's scalar arithmetic, and issues the copies that fill its stages."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import elementwise, evaluator, ir
from pallas_kernels.targets.hopper.loads import access, projections
from pallas_kernels.targets.hopper.plan.rings import Ring
from pallas_kernels.targets.hopper.worker.machine import Fill, Window
from pallas_kernels.targets.hopper.worker.role import Role, Run, box

_UNKNOWN = object()  # A value that only consumers compute.


class Producer(Role):
    filler: Index  # Which of the block's fillers it is.

    @functools.cached_property
    def known(self) -> dict[ir.Stage | None, Sequence[Any]]:
        """What each gathered stage's projection reads from tables at this step."""
        return {}

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        unknown = [_UNKNOWN] * len(equation.outvars)
        known = all(arg is not _UNKNOWN for arg in args)
        if equation.primitive is ir.tile_p:
            operation = ir.operation_of(equation, args)
            if isinstance(operation, ir.Loop | ir.Fetch):
                super().equation(equation, args)
                return unknown
            if isinstance(operation, ir.Drain):
                self._prefetch(operation)
            is_scalar = isinstance(operation, ir.Span | ir.Lookup | ir.GroupRange)
            return super().equation(equation, args) if is_scalar and known else unknown
        if equation.primitive.name in elementwise.CALLS:
            return super().equation(equation, args)
        avals: list[Any] = [out.aval for out in equation.outvars]
        is_scalar = not any(aval.shape for aval in avals)
        if known and is_scalar and not equation.effects and not any(ir.operations(equation)):
            is_plain = elementwise.is_supported(equation)
            return self.primitive(equation, args) if is_plain else evaluator.bind(equation, args)
        return unknown

    def fetch(self, operation: ir.Fetch) -> None:
        self._require_known((operation.view.offsets, operation.view.projection))
        for rank in range(self.roles.pingpong):
            with self.moved(partitions.place(self.roles.alternating, rank)):
                self._fill((operation.view,), rank, ahead=rank)
        for ring in self.plan.rings_of((operation.view,)):
            self.counts[ring] += self.roles.pingpong

    def loop(self, operation: ir.Loop) -> None:
        planned = self.plan.loops[operation.step.code]
        own, inner = planned.rings, planned.inner
        if not own and not inner:
            return
        self._require_known(
            (
                operation.bounds,
                operation.listings,
                [(v.offsets, v.projection) for v in operation.staged + operation.vectors],
            )
        )

        gathered = [v for v in operation.staged if v.projection and v.stage in self.plan.panels]

        def at(run: Run, rank: int, number: Index) -> AbstractContextManager[None]:
            return self.moved(
                {**partitions.place(self.roles.alternating, rank), **run.position(number)}
            )

        def look_up(run: Run, rank: int, number: Index) -> list[Any]:
            with at(run, rank, number):
                return [projections.entries(self, view) for view in gathered]

        def step(run: Run, rank: int, number: Index, state: Any) -> Any:
            self.counts.update(zip(inner, state[0], strict=True))
            self.known.update(zip((view.stage for view in gathered), state[1], strict=True))
            following = look_up(run, rank, number + 1)  # A step early, to hide the loads' latency.
            with at(run, rank, number):
                self._fill(operation.staged + operation.vectors, rank, ahead=number)
                if inner:
                    self.call(operation.step, *[_UNKNOWN] * len(operation.carry))
            return [jnp.int32(self.counts[ring]) for ring in inner], following

        for rank in range(self.roles.pingpong):
            run = self.run_of(operation, rank)
            state = [self.counts[ring] for ring in inner], look_up(run, rank, 0)
            counts, _ = lax.fori_loop(0, run.length, functools.partial(step, run, rank), state)
            self.counts.update(zip(inner, counts, strict=True))
            for ring in own:
                self.counts[ring] += run.length

    def _prefetch(self, drain: ir.Drain) -> None:
        """The producer gets here some steps ahead of the consumers, which will load these tiles."""
        for view in filter(self.plan.prefetches, ir.views_read(drain)):
            if all(leaf is not _UNKNOWN for leaf in jax.tree.leaves(view)):
                major, minor = view.tile.only(view.axes)
                extents = Space((a, n * self.roles.readers_along(a)) for a, n in view.tile.items())
                cells = access.cells(self, view, (major, minor), Space(), extents)
                self.block.machine.prefetch(cells)

    def _require_known(self, scalars: Any) -> None:
        if any(leaf is _UNKNOWN for leaf in jax.tree.leaves(scalars)):
            raise ValueError(
                f"{self.program.name}: a window is placed by a loaded or carried value, but stages "
                "are fetched ahead of those; compute its bounds from span() and tables."
            )

    def _fill(self, views: tuple[ir.View, ...], rank: int, ahead: Index) -> None:
        for ring in self.plan.rings_of(views):
            own = list(filter(ring.holds, views))
            count = self.counts[ring] + ahead
            owner = indices.rem(self.block.barriers(ring).slot(count), self.roles.fillers)
            pl.when(owner == self.filler)(
                functools.partial(self._fill_slot, ring, own, count, rank)
            )

    def _fill_slot(self, ring: Ring, views: list[ir.View], count: Index, rank: int) -> None:
        barriers, by_threads = self.block.barriers(ring), []
        slot, filled = barriers.slot(count), barriers.filled(count, rank)
        staged = [view for view in views if view.stage]
        # Pages are looked up, and projections computed, while the slot is still in use.
        rows = {view.stage: self._rows(view) for view in staged if not view.projection}
        places = {
            view.stage: projections.rows(self, view, self.known.get(view.stage, ()))
            for view in staged
            if view.projection
        }
        barriers.await_empty(count)
        # The copies that take longest to land go first.
        staged.sort(key=lambda view: (not view.operand.packing, bool(view.projection)))
        for view in staged:
            panels, ref = self.plan.panels[view.own_stage], self.block.smem[view.stage]
            if panels.is_gathered:
                self.block.machine.copy_rows(places[view.stage], ref, panels, slot)
            elif panels.by_threads:
                extents = Space(
                    zip(panels.axes, (panels.rows, panels.count * panels.width), strict=True)
                )
                whole = dataclasses.replace(view, bounds={})  # Consumers apply the bounds.
                fill = Fill(access.cells(self, whole, panels.axes, Space(), extents), ref, panels)
                if panels.lands_later:
                    self.block.machine.copy_cells(fill, slot)
                else:
                    by_threads.append(fill)
            else:
                with self.block.machine.loading(tf32=panels.tf32 == "by_tma"):
                    self._copy(view, rows[view.stage], ref.at[slot], filled)
        windows = []
        for buffer in ring.scale_buffers:
            view = next(view for view in views if buffer.stage in (view.stage, view.ahead))
            corner, target = self._corner(view, buffer.scale), self.block.smem[buffer].at[slot]
            source = self.block.gmem[buffer.scale]
            if buffer.by_threads:
                extents = tuple(buffer.extents.get(axis, 1) for axis in corner)
                windows.append(
                    Window(source, tuple(corner.values()) or (0,), extents or (1,), target)
                )
            else:
                with self.block.machine.loading(tf32=False):
                    plgpu.copy_gmem_to_smem(box(source, corner, buffer.extents), target, filled)
        if by_threads:
            self.block.machine.fill(by_threads, slot, self.roles.words_in_flight)
        if windows:
            self.block.machine.gather(windows)
        if ring.lands_later:
            self.block.machine.commit_rows(self.block.smem[ring, "rows"], slot)
        if by_threads or windows:
            plgpu.commit_smem()
        if by_threads or windows or ring.lands_later:
            plgpu.barrier_arrive(filled)

    def _corner(self, view: ir.View, part: ir.Operand) -> dict[Axis, Index]:
        """The first element that a view has of one of its operand's parts."""
        axes = self.plan.storage[part].extents
        return {axis: indices.div(self.origin(view, axis), part.per.get(axis, 1)) for axis in axes}

    def _rows(self, view: ir.View) -> dict[int, Index]:
        """For the first row of each copy into a stage, the row of the array that it comes from."""
        panels = self.plan.panels[view.own_stage]
        if view.operand.paging and view.operand.paging.pages.axis == panels.axes[0]:
            runs = self._pages(view, panels.axes[0], panels.rows)
        else:
            runs = [(0, panels.rows, self._corner(view, view.operand)[panels.axes[0]])]
        return {
            start + row: at + row for start, n, at in runs for row in range(0, n, panels.box_rows)
        }

    def _pages(self, view: ir.View, axis: Axis, extent: int) -> list[tuple[int, int, Index]]:
        """A pool's `runs`. Past the table's end they leave the pool, so TMA reads zeros."""
        runs = self.runs(view, extent, lambda table, at: self.block.gmem[table][at])
        if axis not in view.offsets and not self.partition.overhangs(axis):
            return runs
        left = self.partition.sizes[axis] - self.origin(view, axis)
        end = self.plan.storage[view.operand].extents[axis]
        return [(start, n, indices.select(start < left, at, end)) for start, n, at in runs]

    def _copy(self, view: ir.View, sources: dict[int, Index], target: Any, barrier: Any) -> None:
        origin, panels = self._corner(view, view.operand), self.plan.panels[view.own_stage]
        (major, minor), rows = panels.axes, panels.box_rows
        for panel, row in itertools.product(range(panels.count), sources):
            corner = origin | {
                major: sources[row],
                minor: origin[minor] + panel * panels.width,
            }
            plgpu.copy_gmem_to_smem(
                box(self.block.gmem[view.operand], corner, {major: rows, minor: panels.width}),
                target.at[panel, pl.ds(row, rows)],
                barrier,
                collective_axes=panels.multicast or None,
            )
