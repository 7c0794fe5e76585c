"""The producer: runs the body's scalar arithmetic, and issues the copies that fill its stages."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import elementwise, evaluator, ir
from pallas_kernels.targets.hopper.role import Role, Run, box

_UNKNOWN = object()  # A value that only consumers compute.


class Producer(Role):
    filler: Index = 0  # Which of the team's fillers this is.

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        unknown = [_UNKNOWN] * len(equation.outvars)
        known = all(arg is not _UNKNOWN for arg in args)
        if equation.primitive is ir.tile_p:
            operation = ir.operation_of(equation, args)
            if isinstance(operation, ir.Loop | ir.Fetch):
                super().equation(equation, args)
                return unknown
            is_scalar = isinstance(operation, ir.Span | ir.Lookup)
            return super().equation(equation, args) if is_scalar and known else unknown
        if equation.primitive.name in elementwise.CALLS:
            return super().equation(equation, args)
        is_scalar = not any(out.aval.shape for out in equation.outvars)
        if known and is_scalar and not any(ir.operations(equation)):
            return evaluator.bind(equation, args)
        return unknown

    def fetch(self, operation: ir.Fetch) -> None:
        self._require_known(operation.view.offsets)
        for turn in range(self.team.turns):
            with self.moved(partitions.place(self.team.alternating, turn)):
                self._fill((operation.view,), turn, ahead=turn)
        for ring in self.layout.rings_of((operation.view,)):
            self.counts[ring] += self.team.turns

    def loop(self, operation: ir.Loop) -> None:
        inner = self.inner_rings(operation)
        own = self.layout.rings_of(operation.staged)
        if not own and not inner:
            return
        self._require_known((operation.bounds, [view.offsets for view in operation.staged]))

        def step(run: Run, turn: int, number: Index, counts: list[Index]) -> list[Index]:
            self.counts.update(zip(inner, counts, strict=True))
            with self.moved(
                {**partitions.place(self.team.alternating, turn), **run.position(number)}
            ):
                self._fill(operation.staged, turn, ahead=number)
                if inner:
                    self.call(operation.step, *[_UNKNOWN] * len(operation.carry))
            return [jnp.int32(self.counts[ring]) for ring in inner]

        for turn in range(self.team.turns):
            run = self.run_of(operation, turn)
            counts = [self.counts[ring] for ring in inner]
            counts = lax.fori_loop(0, run.length, functools.partial(step, run, turn), counts)
            self.counts.update(zip(inner, counts, strict=True))
            for ring in own:
                self.counts[ring] += run.length

    def _require_known(self, scalars: Any) -> None:
        if any(leaf is _UNKNOWN for leaf in jax.tree.leaves(scalars)):
            raise ValueError(
                f"{self.program.name}: a window is placed by a loaded or carried value, but stages "
                "are fetched ahead of those; compute its bounds from span() and tables."
            )

    def _fill(self, views: tuple[ir.View, ...], turn: int, ahead: Index) -> None:
        by_stage, issued = {view.stage: view for view in views}, 0
        for ring in self.layout.rings_of(views):
            barriers, count = self.block.barriers[ring], self.counts[ring] + ahead
            barriers.await_empty(count)
            for stage in ring.stages:
                for copy in self._copies(by_stage[stage], stage, barriers.slot(count)):
                    issue = functools.partial(copy, barriers.filled(count, turn))
                    pl.when(self.filler == issued % self.team.fillers)(issue)
                    issued += 1

    def _copies(self, view: ir.View, stage: ir.Stage, slot: Index) -> list[Any]:
        panels, axes = self.layout.panels[stage], self.layout.storage[view.operand].extents.axes
        origin = {axis: self.origin(view, axis) for axis in axes}
        major, minor = panels.axes
        copies = []
        for panel in range(panels.count):
            for row in range(0, panels.rows, panels.box_rows):
                corner = origin | {
                    major: origin[major] + row,
                    minor: origin[minor] + panel * panels.width,
                }
                copies.append(
                    functools.partial(
                        plgpu.copy_gmem_to_smem,
                        box(
                            self.block.gmem[view.operand],
                            corner,
                            {major: panels.box_rows, minor: panels.width},
                        ),
                        self.block.smem[stage].at[slot, panel, pl.ds(row, panels.box_rows)],
                        collective_axes=self.team.multicast(view.operand) or None,
                    )
                )
        return copies
