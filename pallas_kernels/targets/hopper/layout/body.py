"""A kernel's body as arrays in registers: every choice of layout, and every conversion.

The planner runs this on a machine that does nothing, to learn which layouts the body's loops carry
and which conversions it needs. The emitter then runs it on the real machine.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Space
from pallas_kernels.space.partition import Position
from pallas_kernels.targets import decompositions, elementwise, evaluator, ir
from pallas_kernels.targets.hopper.layout import (
    convert,
    layouts,
    reductions,
    shapes,
)
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, Vector, lift, made
from pallas_kernels.targets.hopper.layout.layouts import Layout
from pallas_kernels.targets.hopper.layout.primitives import Lowering
from pallas_kernels.targets.hopper.layout.tiles import TileLayouts


@dataclasses.dataclass(frozen=True)
class Form:
    """How a value crosses into a loop's next step, or out of a branch."""

    layout: Layout
    has_registers: bool  # If not, it is one scalar.


class Body(evaluator.Evaluator):
    """A subclass adds memory (`fetched`, `staged`, `stored`), products and control flow."""

    def __init__(
        self, tiles: TileLayouts, arrays: Arrays, position: Position, group: Any = None
    ) -> None:
        super().__init__(tiles.program, position, group)
        self.tiles, self.arrays = tiles, arrays
        self.lowering = Lowering(self.program.name, arrays)
        self.held: dict[ir.Accumulator, Any] = {}  # This thread's part of each open accumulator.

    def fetched(self, view: ir.View, layout: Layout) -> Any:
        """A view's values, from global memory."""
        raise NotImplementedError

    def staged(self, view: ir.View) -> Any:
        """A view's values from its stage, or None if it has none."""
        raise NotImplementedError

    def entries(self, table: ir.Operand, index: Array) -> Any:
        """The registers of a table's elements."""
        raise NotImplementedError

    def stored(self, drain: ir.Drain, out: ir.View, value: Any, layout: Layout) -> None:
        raise NotImplementedError

    def branch(self, equation: core.JaxprEqn, index: Any, args: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def repeat(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive.name in elementwise.CALLS:
            with self.arrays.lowering(equation):
                return super().equation(equation, args)
        if decompositions.applies(equation):
            with self.arrays.lowering(equation):
                return self.call(decompositions.decomposed(equation), *args)
        if equation.primitive.name == "while":
            return self.repeat(equation, args)
        if equation.primitive is ir.tile_p and self.tiles.threads.tiles_per_block == 1:
            args = [x if isinstance(x, Array | Vector) else self.uniform(x, "") for x in args]
        return super().equation(equation, args)

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return self.lowering.primitive(equation, args)

    def uniform(self, value: Any, what: str) -> Any:
        """A value with no dimensions as a scalar, which all of a block's threads can act on."""
        if not getattr(value, "ndim", 0):
            return value
        if self.tiles.threads.tiles_per_block > 1:
            raise NotImplementedError(
                f"{self.program.name}: {what} a value that may differ between a block's threads; "
                "select with jnp.where, or take it from span() and tables under a blocks level."
            )
        return self.arrays.machine.scalar(value)

    def cond(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        index, *args = args
        is_pure = not equation.effects and not any(ir.operations(equation))
        if not (jnp.ndim(index) and self.tiles.threads.tiles_per_block > 1 and is_pure):
            return self.branch(equation, self.uniform(index, "lax.cond depends on"), args)
        # The tiles of one block may disagree, so each takes every branch and keeps one result.
        results, *others = (self.call_jaxpr(each, args) for each in equation.params["branches"])
        for number, own in enumerate(others, 1):
            pairs = (convert.aligned(self.arrays, pair) for pair in zip(own, results, strict=True))
            results = [self.arrays.select(index == number, *pair) for pair in pairs]
        return results

    def converted(self, value: Any, layout: Layout, cause: str) -> Any:
        with self.arrays.lowering(cause):
            return convert.convert_layout(self.arrays, value, layout)

    def conformed(self, values: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
        def one(value: Any, form: Form) -> Any:
            if not form.has_registers:
                return made(jnp.asarray(lift(value).registers), form.layout)
            value = self.converted(value, form.layout, "a carry")
            return made(self.arrays.filled(value, form.layout), form.layout)

        return list(map(one, values, forms))

    def arranged(self, value: Any, tile: Space, frame: Space) -> Any:
        """A value over the axes of `tile`, shaped to broadcast over those of `frame`."""
        order = [tile.axes.index(axis) for axis in frame if axis in tile]
        if not isinstance(value, Vector):
            value = self.arrays.transposed(lift(value, len(order)), order)
        dims = [dim for dim, axis in enumerate(frame) if axis in tile]
        return shapes.broadcast(self.arrays, value, frame.shape, dims)

    def coordinates(self, operation: ir.Coordinates) -> Sequence[Any]:
        origin = partitions.origin(operation.axis, self.position)
        if not self.partition.is_by_threads:
            return [shapes.iota(self.arrays, origin, operation.extent)]
        layout = self.tiles.of(Space({operation.axis: operation.extent}))
        return [self.arrays.indices(origin, layout, 0)]

    def lookup(self, operation: ir.Lookup) -> Sequence[Any]:
        def at(index: Array) -> Any:
            return made(self.entries(operation.table, index), index.layout)

        if isinstance(index := operation.index, Vector):
            return [Vector(index.extent, lambda axis: at(index.laid(axis)))]
        return [at(lift(index))]

    def load(self, operation: ir.Load) -> Sequence[Any]:
        view, position = operation.view, self.position
        if (value := self.staged(view)) is not None:
            return [value]
        # A vector waits to be loaded in the layout that its use wants, unless it may be written.
        can_wait = len(view.tile) == 1 and view.tile.shape != (1,) and not view.operand.is_output
        if self.partition.is_by_threads or not can_wait:
            return [self.fetched(view, self.tiles.of(view.tile))]

        def make(axis: layouts.AxisLayout | None) -> Array:
            with self.moved(position):
                return self.fetched(view, (axis,))

        return [Vector(view.tile.shape[0], make)]

    def part(self, value: Any, stage: ir.Stage, view: ir.View) -> Any:
        """What a view has of a whole stage's values."""
        for dim, axis in enumerate(stage.tile):
            start = view.part.get(axis, 0)
            with self.arrays.lowering("at()"):
                value = shapes.sliced(
                    self.arrays, value, dim, range(start, start + view.tile[axis])
                )
        return self.arranged(value, stage.tile, view.tile)

    def to_stage(self, operation: ir.Put) -> Any:
        """The array that is put in a stage."""
        view, value = operation.view, operation.value
        if isinstance(value, ir.View):
            value = self.load(ir.Load(value))[0]
            value = self.lowering.cast(value, view.operand.dtype)
        return self.converted(value, self.tiles.of(view.tile), "staged")

    def left_operand(self, mma: ir.Mma) -> Array:
        """The left side of a product as (rows, k), with registers for all of it."""
        tile = Space({**mma.accumulator.tile, **mma.rhs.tile})
        lhs, shape = mma.lhs, (tile.shape[0], mma.rhs.tile[mma.axis])
        if self.partition.is_by_threads:
            tile = tile.only((tile.axes[0], mma.axis))
            lhs = (
                self.arranged(self.staged(lhs), lhs.tile, tile) if isinstance(lhs, ir.View) else lhs
            )
        layout = self.tiles.of(tile) if self.partition.is_by_threads else layouts.wgmma(shape)
        return self.arrays.broadcast(self.converted(lhs, layout, "mma"), layout)

    def operands(self, mma: ir.Mma) -> tuple[Array, Array]:
        """Both sides of a product whose stages are registers. The right one is (k, columns)."""
        tile = mma.rhs.tile.only((mma.axis, mma.accumulator.tile.axes[1]))
        rhs = self.arranged(self.staged(mma.rhs), mma.rhs.tile, tile)
        if mma.accumulator.instruction == "registers":
            rhs = self.arrays.broadcast(
                self.converted(rhs, self.tiles.of(tile), "mma"), self.tiles.of(tile)
            )
        return self.left_operand(mma), rhs

    def write(self, operation: ir.Write) -> None:
        acc, arrays = operation.accumulator, self.arrays
        layout, nothing = self.tiles.of_accumulator(acc), identity(acc)
        value = nothing if operation.value is None else operation.value
        value = self.converted(value, layout, "set")
        if operation.value is not None and (cuts := self.tiles.partial(acc)):
            is_first = sum(cut.of(arrays.machine.thread()) for cut in cuts) == 0
            value = arrays.select(is_first, value, nothing)
        self.held[acc] = arrays.broadcast(value, layout)

    def fold(self, operation: ir.Fold) -> None:
        """Each thread folds its own cells. Threads merge only when the result is wanted."""
        arrays, frame, accumulators = self.arrays, operation.frame, operation.accumulators
        tile, layout = accumulators[0].tile, self.tiles.of(frame)
        combine = self.lowering.combining(operation.combine)
        lacking = [dim for dim, axis in enumerate(frame) if axis not in tile]
        values = [self.converted(x, layout, "Reducer.add") for x in operation.values]
        values = [
            reductions.unpadded(arrays, x, identity(acc), layout, lacking)
            for x, acc in zip(values, accumulators, strict=True)
        ]
        kept = frame.only(axis for axis in frame if axis in tile)
        own = [
            self.arranged(x, kept, tile)
            for x in reductions.in_thread(arrays, combine, values, lacking)
        ]
        totals = combine([*(self.held[acc] for acc in accumulators), *own])
        for acc, total in zip(accumulators, totals, strict=True):
            self.held[acc] = arrays.broadcast(total, self.tiles.of_accumulator(acc))

    def partial_sums(self, accumulator: ir.Accumulator) -> Any:
        return self.held[accumulator]

    def totals(self, accumulators: Sequence[ir.Accumulator]) -> dict[ir.Accumulator, Any]:
        """Their values, merged over the threads of the tile."""
        totals = {}
        for group, code in self.program.merges(accumulators).items():
            own, combine = list(map(self.partial_sums, group)), self.lowering.combining(code)
            merged = reductions.across(self.arrays, combine, own, self.tiles.partial(group[0]))
            totals.update(zip(group, merged, strict=True))
        return totals

    def read(self, operation: ir.Read) -> Sequence[Any]:
        return [self.totals([operation.accumulator])[operation.accumulator]]

    def layout_for(self, values: Sequence[Any], tile: Space) -> Layout:
        """A layout for every cell of a tile, which is that of the values where they have one."""
        own = [x.layout for x in values if isinstance(x, Array)]
        return self.tiles.threads.joined([*own, self.tiles.of(tile)])

    def finish(self, drain: ir.Drain, totals: Mapping[ir.Accumulator, Any]) -> list[Any]:
        """Runs a drain's epilogue, and stores each result from whatever layout it is in."""
        frame, values = drain.outs[0].tile, []
        for source in drain.sources:
            if isinstance(source, ir.Read):
                source = self.arranged(totals[source.accumulator], source.accumulator.tile, frame)
            elif isinstance(source, ir.View) and (value := self.staged(source)) is not None:
                source = self.arranged(value, source.tile, frame)
            values.append(source)
        axes = dict(zip(frame, self.layout_for(values, frame), strict=True))
        for number, view in enumerate(values):
            if isinstance(view, ir.View):
                value = self.fetched(view, tuple(map(axes.get, view.tile)))
                values[number] = self.arranged(value, view.tile, frame)
        results = [convert.settled(self.arrays, x) for x in self.call(drain.epilogue, *values)]
        for out, result in zip(drain.outs, results, strict=False):
            value = self.arranged(result, frame, out.tile)
            self.stored(drain, out, value, self.layout_for([value], out.tile))
        return [self.arranged(x, frame, frame) for x in results[len(drain.outs) :]]

    def in_pieces(self, drain: ir.Drain, source: Any) -> Any:
        """Brings one of a drain's sources into wgmma's layout, for a drain that leaves in pieces.

        An accumulator is in it already, and a view that has no stage will be loaded in it.
        """
        tile, frame = drain.outs[0].tile, self.tiles.pieces[drain.epilogue.code]
        if isinstance(source, ir.View) and (value := self.staged(source)) is not None:
            source, tile = value, source.tile
        if isinstance(source, ir.Read | ir.View):
            return source
        return self.converted(self.arranged(source, tile, frame), self.tiles.of(frame), "a drain")


def identity(accumulator: ir.Accumulator) -> Any:
    return accumulator.semiring.add._identities(accumulator.dtype)
