"""The tile operations, for a thread that loads and holds its own cells."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.space.partition import Position
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.hopper.emit import control
from pallas_kernels.targets.hopper.layout import shapes
from pallas_kernels.targets.hopper.layout.arrays import Array, AxisLayout, Cut, Layout, lift, made
from pallas_kernels.targets.hopper.layout.machine import Access
from pallas_kernels.targets.hopper.layout.primitives import Values
from pallas_kernels.targets.hopper.layout.regions import Region, contiguous
from pallas_kernels.targets.hopper.mma import warp_products
from pallas_kernels.targets.hopper.plan.threads import Plan

RANK = Axis("rank of a split")


class Worker(evaluator.Evaluator):
    """`gmem` has a ref for each operand, and for each (drain, accumulator) that has a workspace.

    `has_tile` is False in the last block's spare threads, which repeat a tile and write nothing.
    """

    def __init__(
        self, plan: Plan, values: Values, gmem: Mapping[Any, Any], position: Position, has_tile: Any
    ) -> None:
        super().__init__(plan.program, position)
        self.plan, self.values, self.gmem, self.has_tile = plan, values, gmem, has_tile
        self.arrays, self.reductions, self.spreads = values.arrays, values.reductions, plan.spreads
        self.held: dict[ir.Accumulator, Any] = {}  # This thread's partial results.
        self.stages: dict[ir.Stage | None, tuple[Space, Any]] = {}
        self._read = {
            v.stage or v.ahead for op in self.program.body.operations() for v in ir.views_read(op)
        }
        mmas = (mma for mma in self.program.all(ir.Mma) if mma.accumulator.instruction == "mma")
        self._transposed = {mma.rhs.stage: mma.accumulator.tile.axes[1] for mma in mmas}

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return self.values.primitive(equation, args)

    def cond(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return control.cond(self, equation, args)

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        return control.loop(self, operation)

    def layout_of(self, tile: Space) -> Layout:
        whole = self.partition.tile
        for axis, extent in tile.items():
            if extent not in (1, whole[axis]) and (spread := self.spreads.get(axis)):
                shapes.require_uncut("at", Array(None, (spread,)), 0)
        return tuple(
            self.spreads.get(a) if n == whole[a] else AxisLayout.whole(n) for a, n in tile.items()
        )

    def region(self, view: ir.View, ref: Any = None) -> Region:
        stored, projection = view.operand.extents, view.projection
        spreads = dict(zip(view.tile, self.layout_of(view.tile), strict=True))
        if columns := self._transposed.get(view.stage):
            spreads[columns] = self.plan.spread(columns, as_rows=True)
        minor = contiguous(stored)
        offset = view.offsets.get(minor, 0) if minor else 0
        is_free = minor in view.bounds or not indices.is_static(offset)
        is_free |= projection is not None and minor in projection.axes
        steps = (digit.stride for digit in self.position if digit.axis == minor)

        def projected(coordinates: Mapping[Axis, Any]) -> Mapping[Axis, Any]:
            assert projection is not None
            found = self.call(projection.function, *map(coordinates.get, projection.axes))
            return dict(zip(projection.targets, found, strict=True))

        return Region(
            self.gmem[view.operand] if ref is None else ref,
            stored,
            {axis: self.origin(view, axis) for axis in view.axes},
            spreads,
            self.limits(view),
            1 if is_free else math.gcd(offset, *steps),
            projected if projection else None,
        )

    def start_loads(self, views: Sequence[ir.View], *conditions: Any) -> list[Any]:
        regions = (self.region(view) for view in self.used(views))
        return [self.arrays.machine.load(r.access(self.arrays, *conditions)) for r in regions]

    def used(self, views: Sequence[ir.View]) -> list[ir.View]:
        return [view for view in views if (view.stage or view.ahead) in self._read]

    def finish_loads(self, views: Sequence[ir.View], words: Sequence[Any]) -> None:
        for view, own in zip(self.used(views), words, strict=True):
            region = self.region(view)
            value = self._through(view, region, region.unpacked(self.arrays, own))
            self.stages[view.stage or view.ahead] = view.tile, value

    def _through(self, view: ir.View, region: Region, value: Any) -> Any:
        for function in view.reads:
            (value,) = self.call(function, value)
        if not view.reads or (inside := region.inside(self.arrays)) is True:
            return value
        return self.selected(inside, value, jnp.zeros((), view.operand.dtype))

    def selected(self, condition: Any, on_true: Any, on_false: Any) -> Any:
        code = ir.on_scalars(jnp.where, bool, on_false.dtype, on_false.dtype)
        return self.run(code, [condition, on_true, on_false])[0]

    def fetch(self, operation: ir.Fetch) -> None:
        self.finish_loads([operation.view], self.start_loads([operation.view]))

    def put(self, operation: ir.Put) -> None:
        view, value = operation.view, operation.value
        value = self.value(value) if isinstance(value, ir.View) else value
        self.stages[view.stage] = view.tile, self.cast(value, view.operand.dtype)

    def isowner(self, _: ir.IsOwner) -> Sequence[Any]:
        return [jnp.bool(True)]

    def cast(self, value: Any, dtype: Any) -> Any:
        code = ir.on_scalars(lambda x: x.astype(dtype), lift(value, 0).registers.dtype)
        return self.run(code, [value])[0]

    def value(self, view: ir.View, frame: Space | None = None) -> Any:
        """A view's values, shaped to broadcast over `frame`."""
        if (key := view.stage or view.ahead) not in self.stages:
            region = self.region(view)
            tile, value = view.tile, self._through(view, region, region.load(self.arrays))
        else:
            tile, value = self.stages[key]
            for dim, axis in enumerate(tile):
                if view.tile[axis] < tile[axis]:
                    places = range(view.part[axis], view.part[axis] + view.tile[axis])
                    value = shapes.part(self.arrays, "at", value, dim, places)
        return self.arranged(value, tile, view.tile if frame is None else frame)

    def arranged(self, value: Any, tile: Space, frame: Space) -> Any:
        order = [tile.axes.index(axis) for axis in frame if axis in tile]
        value = lift(self.arrays.transposed(lift(value, len(order)), order), 0)
        own = iter(value.spreads)
        return made(value.registers, tuple(next(own) if axis in tile else None for axis in frame))

    def load(self, operation: ir.Load) -> Sequence[Any]:
        return [self.value(operation.view)]

    def coordinates(self, operation: ir.Coordinates) -> Sequence[Any]:
        spreads = self.layout_of(Space({operation.axis: operation.extent}))
        return [self.arrays.indices(partitions.origin(operation.axis, self.position), spreads, 0)]

    def lookup(self, operation: ir.Lookup) -> Sequence[Any]:
        table, machine = operation.table, self.arrays.machine
        index = indices.ravel(operation.index, table.shape)
        if not jnp.ndim(index):
            return [self.gmem[table][index]]
        words = machine.load(Access(self.gmem[table], [(index, 1)], [0], True, 1))
        return [machine.unpack(words, table.dtype, 1)]

    def _partial(self, accumulator: ir.Accumulator) -> list[Cut]:
        """The cuts whose threads each hold a part of the accumulator's results."""
        mmas = (mma for mma in self.program.all(ir.Mma) if mma.accumulator is accumulator)
        folds = (fold for fold in self.program.all(ir.Fold) if accumulator in fold.accumulators)
        axes = {mma.axis for mma in mmas} | {axis for fold in folds for axis in fold.frame}
        spreads = (self.spreads.get(axis) for axis in sorted(axes - set(accumulator.tile)))
        cuts = [cut for spread in spreads if spread for cut in spread.cuts]
        return [c for c in cuts if accumulator.instruction != "mma" or c.unit >= LANES_PER_WARP]

    def write(self, operation: ir.Write) -> None:
        acc, value, thread = operation.accumulator, operation.value, self.arrays.machine.thread()
        nothing = jnp.asarray(acc.semiring.add._identities(acc.dtype))
        if value is not None and (cuts := self._partial(acc)):
            value = self.selected(sum(cut.of(thread) for cut in cuts) == 0, value, nothing)
        spreads = self.layout_of(acc.tile)
        self.held[acc] = self.arrays.broadcast(nothing if value is None else value, spreads)

    def totals(self, accumulators: Sequence[ir.Accumulator]) -> dict[ir.Accumulator, Any]:
        totals = {}
        for group, code in self.program.merges(accumulators).items():
            own, combine = [self.held[acc] for acc in group], self.values.combining(code)
            merged = self.reductions.across(combine, own, self._partial(group[0]))
            totals.update(zip(group, merged, strict=True))
        return totals

    def read(self, operation: ir.Read) -> Sequence[Any]:
        return [self.totals([operation.accumulator])[operation.accumulator]]

    def fold(self, operation: ir.Fold) -> None:
        frame, accumulators = operation.frame, operation.accumulators
        tile, combine = accumulators[0].tile, self.values.combining(operation.combine)
        lacking = [dim for dim, axis in enumerate(frame) if axis not in tile]
        own = self.reductions.own(combine, operation.values, self.layout_of(frame), lacking)
        own = [self.arranged(x, frame.only(a for a in frame if a in tile), tile) for x in own]
        totals = combine([*(self.held[acc] for acc in accumulators), *own])
        for acc, total in zip(accumulators, totals, strict=True):
            self.held[acc] = self.arrays.broadcast(total, self.layout_of(tile))

    def mma(self, operation: ir.Mma) -> None:
        self.held[operation.accumulator] = warp_products.added(self, operation)

    def drain(self, operation: ir.Drain) -> None:
        totals, out = self.totals(operation.accumulators), operation.outs[0]
        if not (split := self.plan.splits.get(operation.epilogue.code)):
            self.finish(operation, totals)
            return
        rank = indices.ravel([self.position[d] for d in split], [d.count for d in split])
        for acc, total in totals.items():
            region, value = (
                self.workspace(operation, acc, rank),
                self.arranged(total, acc.tile, out.tile),
            )
            region.store(self.arrays, value, *self._writing(operation, region))

    def workspace(self, drain: ir.Drain, accumulator: ir.Accumulator, rank: Any) -> Region:
        region = self.region(drain.outs[0], ref := self.gmem[drain.epilogue.code, accumulator])
        stored, origins = (
            Space({RANK: ref.shape[0], **region.stored}),
            {RANK: rank, **region.origins},
        )
        return dataclasses.replace(region, stored=stored, origins=origins)

    def _writing(self, drain: ir.Drain, region: Region) -> list[Any]:
        kept = [cut for spread in region.spreads.values() if spread for cut in spread.cuts]
        is_alone = math.prod(cut.count for cut in kept) == self.reductions.group
        return [is_alone or self.reductions.is_first(kept), self.has_tile, self.writes(drain)]

    def finish(self, drain: ir.Drain, totals: Mapping[ir.Accumulator, Any]) -> None:
        frame = drain.outs[0].tile

        def value_of(source: Any) -> Any:
            if isinstance(source, ir.Read):
                return self.arranged(totals[source.accumulator], source.accumulator.tile, frame)
            return self.value(source, frame) if isinstance(source, ir.View) else source

        results = self.call(drain.epilogue, *map(value_of, drain.sources))
        for out, result in zip(drain.outs, results, strict=True):
            region = self.region(out)
            store = functools.partial(region.store, self.arrays, add=drain.adds)
            store(self.arranged(result, frame, out.tile), *self._writing(drain, region))
