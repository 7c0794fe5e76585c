"""The tile operations on the grid target."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.extend import core

from pallas_kernels.space import algebra, codes, indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Position
from pallas_kernels.targets import decompositions, evaluator, ir
from pallas_kernels.targets.grid import projections
from pallas_kernels.targets.grid.memory import Memory


class Worker(evaluator.Evaluator):
    def __init__(self, program: ir.Program, position: Position, memory: Memory, group: Any) -> None:
        super().__init__(program, position, group)
        self.memory = memory
        self.values: dict[ir.Stage | None, jax.Array] = {}  # Of the stages that it has put.

    def cond(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        index, *args = args
        branches = equation.params["branches"]
        return lax.switch(index, [functools.partial(self.call_jaxpr, b, args) for b in branches])

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        """A loop's step may hold tile operations, so it is evaluated here too."""
        if equation.primitive.name == "scan" and any(ir.operations(equation)):
            return self.call(decompositions.decomposed(equation), *args)
        if equation.primitive.name == "debug_print":  # Pallas has no ordered effects.
            equation = equation.replace(params={**equation.params, "ordered": False})
        if equation.primitive.name == "while":
            goes_on, step, carry = self.parts_of(equation, args)
            return lax.while_loop(goes_on, step, carry)
        return super().equation(equation, args)

    def coordinates(self, operation: ir.Coordinates) -> Sequence[Any]:
        origin = partitions.origin(operation.axis, self.position)
        return [origin + lax.iota(jnp.int32, operation.extent)]

    def lookup(self, operation: ir.Lookup) -> Sequence[Any]:
        return [self.memory.entries(operation.table, operation.index)]

    def fetch(self, operation: ir.Fetch) -> None:
        """The grid's own pipeline has staged the whole block."""

    def isowner(self, _: ir.IsOwner) -> Sequence[Any]:
        return [jnp.bool(True)]

    def hand(self, operation: ir.Hand) -> Sequence[Any]:
        return operation.values

    def put(self, operation: ir.Put) -> None:
        value = operation.value
        value = self._values(value) if isinstance(value, ir.View) else value
        self.values[operation.view.stage] = value.astype(operation.view.operand.dtype)

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        steps = self.steps_of(operation, self.position)

        def step(number: Index, carry: list[Any]) -> list[Any]:
            with self.moved(steps.position(number)):
                return self.call(operation.step, *carry)

        return lax.fori_loop(0, steps.length, step, list(operation.carry))

    def _cells(self, view: ir.View, given: Mapping[Axis, Any] | None = None) -> Any:
        """The view's part of its operand's block."""
        ref, index = self.memory.refs[view.operand], []
        for axis, held in zip(view.operand.axes or (), ref.shape, strict=True):
            start = self.memory.start(self.origin(view, axis), view.operand, axis, held)
            per = view.operand.per.get(axis, 1)
            start, extent = indices.div(start, per), view.tile.get(axis, 0) // per
            if given and axis in given:
                index.append(given[axis])
            elif axis not in view.tile:
                index.append(indices.minimum(indices.maximum(start, 0), held - 1))
            elif extent == held:
                index.append(slice(None))
            elif indices.is_static(start) or axis in view.offsets:
                index.append(pl.ds(start, extent))
            else:
                index.append(pl.ds(pl.multiple_of(start, extent), extent))
        return ref.at[tuple(index)]

    def _mask(self, view: ir.View, limits: partitions.Bounds) -> jax.Array:
        conditions = []
        for axis, limit in limits.items():
            index = jnp.full(view.tile.shape, self.origin(view, axis), jnp.int32)
            if axis in view.tile:
                index += lax.broadcasted_iota(jnp.int32, index.shape, view.tile.axes.index(axis))
            conditions.append(evaluator.inside(index, limit))
        return evaluator.conjunction(conditions)

    def _map(self, function: ir.Function, *args: Any) -> list[jax.Array]:
        """Applies a function of scalars to arrays that broadcast together."""
        shape = jnp.broadcast_shapes(*map(jnp.shape, args))
        results = evaluator.Broadcasting().call(function, *args)
        return [jnp.broadcast_to(result, shape) for result in results]

    def load(self, operation: ir.Load) -> Sequence[Any]:
        view = operation.view
        return [self._values(view).astype(view.operand.value_dtype)]

    def _values(self, view: ir.View) -> jax.Array:
        if view.stage and view.stage.is_put:
            value, whole = self.values[view.stage], view.stage.tile
            starts = [view.part.get(axis, 0) for axis in whole]
            ends = [view.part.get(axis, 0) + view.tile[axis] for axis in whole]
            return _arrange(lax.slice(value, starts, ends), view.tile.only(whole), view.tile)
        if view.operand.packing:
            value = self._decoded(view)
        elif view.projection:
            value, inside = projections.read(self, self.memory, view)
            return jnp.where(inside, self._through(view, value), jnp.zeros_like(value))
        else:
            stored = view.tile.only(view.operand.axes or ())
            value = self._paged(view) if view.operand.paging else self._cells(view)[...]
            value = _arrange(value, stored, view.tile)
        return self._through(view, value)

    def _through(self, view: ir.View, value: jax.Array) -> jax.Array:
        for read in view.reads:
            (value,) = self._map(read, value)
        if limits := self.limits(view):
            value = jnp.where(self._mask(view, limits), value, jnp.zeros_like(value))
        return value

    def _paged(self, view: ir.View) -> jax.Array:
        assert view.operand.paging is not None
        axis = view.operand.paging.pages.axis
        runs = self.runs(view, view.tile[axis], lambda table, at: self.memory.refs[table][at])
        pages = [self._cells(view, {axis: pl.ds(at, length)})[...] for _, length, at in runs]
        return jnp.concatenate(pages, view.tile.only(view.operand.axes or ()).axes.index(axis))

    def _decoded(self, view: ir.View) -> jax.Array:
        packing, stored = view.operand.packing, view.tile.only(view.operand.axes or ())
        assert packing is not None
        code, value = packing.code, self._cells(view)[...]
        value = code.decode(code.unpack(value, stored.axes.index(packing.axis)))
        value = _arrange(value, stored, view.tile)
        if packing.zeros:
            value -= self._spread(view, packing.zeros)
        for scale in view.scales:
            value *= self._spread(view, scale)
        return value

    def _spread(self, view: ir.View, scale: ir.Operand) -> jax.Array:
        """A scale for each of a view's cells. Masks pick them out, for a TPU has no gather."""
        axes = scale.axes or ()
        index = []
        for axis, held in zip(axes, self.memory.refs[scale].shape, strict=True):
            start = self.memory.start(self.origin(view, axis), scale, axis, held)
            if axis in scale.per:
                index.append(slice(None))
            elif axis in view.tile:
                index.append(
                    slice(None) if view.tile[axis] == held else pl.ds(start, view.tile[axis])
                )
            else:
                index.append(pl.ds(indices.minimum(indices.maximum(start, 0), held - 1), 1))
        value = codes.factor(self.memory.refs[scale][tuple(index)])
        for axis, per in scale.per.items():
            dim, extent, origin = axes.index(axis), view.tile.get(axis, 1), self.origin(view, axis)
            shape = [extent if other == axis else 1 for other in axes]
            wanted = indices.div(origin + lax.broadcasted_iota(jnp.int32, shape, dim), per)
            have, spread = lax.broadcasted_iota(jnp.int32, value.shape, dim), jnp.float32(0)
            for number in range(indices.cdiv(extent - 1, per) + 1):
                block = indices.div(origin, per) + number
                own = jnp.where(have == block, value, 0).sum(dim, keepdims=True)
                spread = jnp.where(wanted == block, own, spread)
            value = spread
        kept = view.tile.only(axes)
        return _arrange(value.reshape(kept.shape), kept, view.tile)

    def write(self, operation: ir.Write) -> None:
        acc, value = operation.accumulator, operation.value
        if value is None:
            value = jnp.full(acc.tile.shape, acc.semiring.add._identities(acc.dtype))
        self.memory.accumulators[acc][...] = value

    def read(self, operation: ir.Read) -> Sequence[Any]:
        return [self.memory.accumulators[operation.accumulator][...]]

    def mma(self, operation: ir.Mma) -> None:
        acc = operation.accumulator
        axis = operation.axis
        ref = self.memory.accumulators[operation.accumulator]
        views = [side for side in (operation.lhs, operation.rhs) if isinstance(side, ir.View)]
        # Scales that tensor cores leave for promotion are applied to the codes here.
        dtype = acc.dtype if operation.dtype.itemsize == 1 else operation.dtype
        dtype = operation.dtype if dtype == np.int32 else dtype
        (lhs, lhs_dim), (rhs, rhs_dim) = (
            (self._values(side).astype(dtype), side.tile.axes.index(operation.contracted(side)))
            if isinstance(side, ir.View)
            else (side.astype(dtype), 1)
            for side in (operation.lhs, self.right_operand(operation))
        )
        if acc.semiring == algebra.SUM_PROD:
            exact = acc.instruction == "registers" and lhs.dtype == jnp.float32
            ref[...] += lax.dot_general(
                lhs,
                rhs,
                (((lhs_dim,), (rhs_dim,)), ((), ())),
                precision=lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT,
                preferred_element_type=acc.dtype,
            )
            return
        lhs = jnp.moveaxis(lhs, lhs_dim, 1).astype(acc.dtype)
        rhs = jnp.moveaxis(rhs, rhs_dim, 0).astype(acc.dtype)
        total = ref[...]
        for k in range(rhs.shape[0]):
            term = acc.semiring.multiply(lhs[:, k : k + 1], rhs[k : k + 1])
            total = jnp.where(
                self.contributes(views, axis, k), acc.semiring.add.combine(total, term), total
            )
        ref[...] = total

    def fold(self, operation: ir.Fold) -> None:
        frame, refs = operation.frame, [self.memory.accumulators[a] for a in operation.accumulators]
        tile = operation.accumulators[0].tile
        lacking = [dim for dim, axis in enumerate(frame) if axis not in tile]
        totals = _folded(operation.combine, operation.values, lacking)
        totals = [
            _arrange(total, frame.only(a for a in frame if a in tile), tile) for total in totals
        ]
        totals = evaluator.Broadcasting().run(operation.combine, [*(r[...] for r in refs), *totals])
        for ref, total in zip(refs, totals, strict=True):
            ref[...] = jnp.broadcast_to(total, tile.shape)

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive.name == "mul" and self.memory.can_gather:
            return list(map(_rounded, super().primitive(equation, args)))
        if equation.primitive.name != "reduce":
            return super().primitive(equation, args)
        code, half = ir.Code.of(equation.params["jaxpr"]), len(args) // 2
        totals = _folded(code, args[:half], equation.params["dimensions"])
        return evaluator.Broadcasting().run(code, [*args[half:], *totals])

    def drain(self, operation: ir.Drain) -> Sequence[Any] | None:
        if operation.adds or operation.given_back:
            return self._emit(operation, self.memory.accumulators)
        pl.when(self.writes(operation))(lambda: self._merge(operation))

    def _merge(self, operation: ir.Drain) -> None:
        splits = self.program.share(operation).digits
        splits = tuple(d for d in splits if d in self.position)  # Layout levels split nothing here.
        totals = {acc: self.memory.accumulators[acc] for acc in operation.accumulators}
        if not splits:
            self._emit(operation, totals)
            return
        # Partials are made in sequence, so the last one to be made finishes the tile.
        order = [d.count - 1 - self.position[d] if d.reversed else self.position[d] for d in splits]
        rank = indices.ravel(order, [digit.count for digit in splits])
        kept = [digit for digit in self.memory.members if digit not in splits]
        member = indices.ravel(
            [self.position[d] for d in kept], [d.count + d.is_open for d in kept]
        )
        for group, combine in self.program.merges(operation.accumulators).items():
            own = [totals[acc][...] for acc in group]
            totals |= {acc: self.memory.merged[acc].at[member] for acc in group}
            both = evaluator.Broadcasting().run(combine, [*(totals[a][...] for a in group), *own])
            for acc, first, later in zip(group, own, both, strict=True):
                totals[acc][...] = jnp.where(rank == 0, first, later)

        @pl.when(rank == partitions.count(splits) - 1)
        def _() -> None:
            self._emit(operation, totals)

    def _emit(self, operation: ir.Drain, totals: Mapping[ir.Accumulator, Any]) -> Sequence[Any]:
        frame = operation.outs[0].tile

        def value_of(source: Any) -> jax.Array:
            if isinstance(source, ir.Read):
                return _arrange(totals[source.accumulator][...], source.accumulator.tile, frame)
            if isinstance(source, ir.View):
                return _arrange(self.load(ir.Load(source))[0], source.tile, frame)
            return source

        results = self._map(operation.epilogue, *map(value_of, operation.sources))
        results = [jnp.broadcast_to(result, frame.shape) for result in results]
        for out, result in zip(operation.outs, results, strict=False):
            value = _arrange(result, frame, out.tile)
            if out.operand.packing:
                value = self._encoded(out, value)
            if out.projection:
                inside = self._mask(out, self.limits(out))
                projections.write(self, self.memory, out, value, inside, operation.adds)
            else:
                self._write(out, value + self._cells(out)[...] if operation.adds else value)
        return results[len(operation.outs) :]

    def _encoded(self, out: ir.View, value: jax.Array) -> jax.Array:
        """Writes the scales of a packed output, and gives its codes."""
        assert out.operand.packing is not None
        code, (scale,) = out.operand.packing.code, out.operand.packing.scales
        (block,), limits = scale.per.values(), self.limits(out)
        value = jnp.where(self._mask(out, limits), value, 0) if limits else value
        blocks = value.reshape(len(value), -1, block)
        scales = code.scale_for(jnp.abs(blocks).max(axis=2), scale.dtype)
        self._write(dataclasses.replace(out, operand=scale), scales)
        return code.encode(blocks * (1 / codes.factor(scales))[..., None]).reshape(value.shape)

    def _write(self, out: ir.View, value: jax.Array) -> None:
        cells = self._cells(out)
        # The grid clips at the array's edge by itself.
        limits = {
            a: limit for a, limit in self.limits(out).items() if a in {*out.bounds, *out.offsets}
        }
        stored = Space(zip(out.tile, value.shape, strict=True))
        inside = self._mask(dataclasses.replace(out, tile=stored), limits)
        cells[...] = jnp.where(inside, value, cells[...]) if limits else value


def _rounded(product: jax.Array) -> jax.Array:
    """The same values, behind a select that keeps XLA from fusing the product into an addition.

    XLA fuses some copies of an expression and not others, so they would round differently.
    """
    return jnp.where(jnp.isnan(product), jnp.nan, product) if product.dtype == "f4" else product


def _folded(combine: ir.Code, values: Sequence[jax.Array], dims: Sequence[int]) -> list[jax.Array]:
    """Folds values along `dims` by halves, which a TPU can do with any monoid."""

    def halved(values: Sequence[jax.Array], dim: int) -> Sequence[jax.Array]:
        if (size := values[0].shape[dim]) == 1:
            return values

        def part(start: int, stop: int) -> list[jax.Array]:
            return [lax.slice_in_dim(x, start, stop, axis=dim) for x in values]

        half = size // 2
        both = part(0, half) + part(half, 2 * half)
        totals = halved(evaluator.Broadcasting().run(combine, both), dim)
        return (
            evaluator.Broadcasting().run(combine, [*totals, *part(size - 1, size)])
            if size % 2
            else totals
        )

    return [x.squeeze(tuple(dims)) for x in functools.reduce(halved, dims, values)]


def _arrange(value: jax.Array, tile: Space, frame: Space) -> jax.Array:
    """Orders the axes of a value as `frame` does, with extent 1 along those that it lacks."""
    if tile == frame or not tile:
        return value
    value = value.transpose([tile.axes.index(axis) for axis in frame if axis in tile])
    return value.reshape([tile.get(axis, 1) for axis in frame])
