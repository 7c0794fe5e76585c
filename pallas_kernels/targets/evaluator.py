"""What all targets share in running a program: the equation loop, and where each tile lies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index, is_static
from pallas_kernels.space.partition import Bounds, Position, Steps
from pallas_kernels.targets import elementwise, ir


class Interpreter:
    """Runs code an equation at a time, with calls inlined."""

    def run(self, code: ir.Code, args: Sequence[Any]) -> list[Any]:
        values: dict[core.Var, Any] = dict(zip(code.inputs, args, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in code.equations:
            results = self.equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in code.outputs]

    def call(self, function: ir.Function, *args: Any) -> list[Any]:
        return self.run(function.code, (*function.closure, *args))

    def call_jaxpr(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return self.run(ir.Code.of(jaxpr), (*jaxpr.consts, *args))

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if (name := equation.primitive.name) in elementwise.CALLS:
            return self.call_jaxpr(equation.params[elementwise.CALLS[name]], args)
        return self.primitive(equation, args)

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return args if equation.primitive.name in elementwise.IDENTITIES else bind(equation, args)


class Broadcasting(Interpreter):
    """Runs code that was traced on scalars on arrays instead. `lookup` reads any tables."""

    def __init__(self, lookup: Callable[[ir.Lookup], Sequence[Any]] = ir.Lookup.emit) -> None:
        self.lookup = lookup

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive is ir.tile_p:
            return self.lookup(ir.operation_of(equation, args))
        return super().primitive(equation, list(jnp.broadcast_arrays(*args)))


class Evaluator(Interpreter):
    """Runs a body for the worker at `position`. A target adds a method for each tile operation."""

    def __init__(self, program: ir.Program, position: Position, group: Any = None) -> None:
        self.program = program
        self.partition = program.partition
        self.position = position
        self.group = group  # The range along a ragged axis.

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive is ir.tile_p:
            operation = ir.operation_of(equation, args)
            return getattr(self, type(operation).__name__.lower())(operation) or ()
        if equation.primitive.name == "cond":
            return self.cond(equation, args)
        return super().equation(equation, args)

    def cond(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return bind(equation, args)

    def parts_of(self, equation: core.JaxprEqn, args: list[Any]) -> tuple[Any, Any, list[Any]]:
        """A while loop's test and its step, as functions of a carry; and its first carry."""
        params, first = equation.params, equation.params["cond_nconsts"]
        last = first + params["body_nconsts"]
        return (
            lambda carry: self.call_jaxpr(params["cond_jaxpr"], [*args[:first], *carry])[0],
            lambda carry: self.call_jaxpr(params["body_jaxpr"], [*args[first:last], *carry]),
            args[last:],
        )

    def writes(self, drain: ir.Drain) -> Any:
        """Whether this worker has a part in a drain: one whose share is empty must not write."""
        if drain.adds:
            return True
        idle = self.program.share(drain).idle
        return conjunction([self.position[digit] == 0 for digit in idle if digit in self.position])

    def rank_among(self, digits: Sequence[partitions.Digit]) -> Index:
        """This worker's number among those that `digits` tell apart."""
        return indices.ravel([self.position[d] for d in digits], [d.count for d in digits])

    def span(self, operation: ir.Span) -> Sequence[Any]:
        return self.partition.span(operation.axis, self.position)

    def grouprange(self, _: ir.GroupRange) -> Sequence[Any]:
        return self.group

    def steps_of(self, loop: ir.Loop, position: Position) -> Steps:
        def entry(listing: ir.Listing, number: Index) -> Index:
            return self.call(listing.function, jnp.int32(number))[0]

        lists = {x.axis: (x.count, functools.partial(entry, x)) for x in loop.listings}
        return self.partition.walks[loop.walk].steps(position, loop.bounds, lists)

    @contextlib.contextmanager
    def moved(self, position: Position) -> Iterator[None]:
        """Fixes more digits, for the length of a step."""
        outer, self.position = self.position, {**self.position, **position}
        try:
            yield
        finally:
            self.position = outer

    def origin(self, view: ir.View, axis: Axis) -> Index:
        """The index along `axis` of the view's first element."""
        origin = partitions.origin(axis, self.position)
        return origin + view.offsets[axis] if axis in view.offsets else origin

    def right_operand(self, mma: ir.Mma) -> ir.View:
        """A product's `rhs`, moved to this worker's columns if another axis stands for those."""
        if mma.columns is None:
            return mma.rhs
        start = {mma.columns: partitions.origin(mma.accumulator.tile.axes[1], self.position)}
        return dataclasses.replace(mma.rhs, offsets={**mma.rhs.offsets, **start}, part=start)

    def runs(self, view: ir.View, extent: int, entry: Any) -> list[tuple[int, int, Index]]:
        """The runs in a pool's tile of that `extent`: start, length, and place in the pool.

        `entry(table, index)` reads the page table.
        """
        paging = view.operand.paging
        assert paging is not None
        axis, width = paging.pages.axis, paging.table.shape[1]
        pages = view.operand.shape[(view.operand.axes or ()).index(axis)] // paging.page
        length = math.gcd(extent, paging.page)
        row = partitions.origin(paging.pages.by, self.position)
        runs = []
        for start in range(0, extent, length):
            at = self.origin(view, axis) + start
            number = indices.minimum(indices.div(at, paging.page), width - 1)
            page = indices.minimum(
                indices.maximum(entry(paging.table, row * width + number), 0), pages - 1
            )
            runs.append((start, length, page * paging.page + indices.rem(at, paging.page)))
        return runs

    def limits(self, view: ir.View) -> Bounds:
        """The range that counts along each axis on which the view may reach outside it."""
        sizes = self.partition.sizes
        return {
            axis: view.bounds.get(axis, (0, sizes[axis]))
            for axis in view.axes
            if axis in view.bounds
            or self.partition.overhangs(axis)
            or not is_static(view.offsets.get(axis, 0))
        }

    def contributes(self, views: Sequence[ir.View], axis: Axis, k: Index) -> Any:
        """Whether index `k` of the tiles of `views` along `axis` is inside all of their limits."""
        limited = [(view, self.limits(view).get(axis)) for view in views]
        return conjunction(
            [inside(self.origin(v, axis) + k, limit) for v, limit in limited if limit]
        )


def bind(equation: core.JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation's primitive to `args`."""
    primitive = equation.primitive
    if primitive.name == "add_any":  # Derivatives make it, and not every target has a rule for it.
        return [lax.add(*args)]
    results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def inside(index: Any, limit: tuple[Index, Index]) -> Any:
    return (index >= limit[0]) & (index < limit[1])


def conjunction(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions) if conditions else True
