"""Emits what every kernel's body may do: control flow, and loads and stores by single threads."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.partition import Position
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays
from pallas_kernels.targets.hopper.layout.body import Body
from pallas_kernels.targets.hopper.layout.layouts import Layout
from pallas_kernels.targets.hopper.layout.machine import Access
from pallas_kernels.targets.hopper.layout.regions import Region, contiguous
from pallas_kernels.targets.hopper.plan.kernel_plan import KernelPlan

RANK = Axis("rank of a split")


class Worker[P: KernelPlan](Body):
    """`gmem` has a ref for each operand, and for each (drain, accumulator) that has a workspace."""

    has_tile: Any = True  # False in a block's spare threads, which repeat a tile and write nothing.

    def __init__(
        self,
        plan: P,
        arrays: Arrays,
        gmem: Mapping[Any, Any],
        position: Position,
        group: Any = None,
    ) -> None:
        super().__init__(plan.tiles, arrays, position, group)
        self.plan, self.gmem = plan, gmem

    def entries(self, table: ir.Operand, index: Array) -> Any:
        ref, machine = self.gmem[table], self.arrays.machine
        if not jnp.ndim(index.registers):
            return ref[index.registers]
        access = Access(ref, [(index.registers, 1)], [0] * index.numbers.size, True, 1)
        return machine.unpack(machine.load(access), table.dtype, 1)

    def region(self, view: ir.View, layout: Layout) -> Region:
        """A view's cells in global memory, for registers in that layout."""
        stored, projection = self.plan.storage[view.operand].extents, view.projection
        origins = {axis: self.origin(view, axis) for axis in view.axes}
        limits = dict(self.limits(view))
        for axis, per in view.operand.per.items():  # Scales, of which the tile lies in one block.
            origins[axis] = indices.div(origins[axis], per)
            if axis in limits:
                limits[axis] = indices.div(limits[axis][0], per), indices.cdiv(limits[axis][1], per)
        minor, grain = contiguous(stored), 1
        is_projected = projection is not None and minor in projection.axes
        if minor and minor not in view.bounds and not is_projected:
            steps = [digit.stride for digit in self.position if digit.axis == minor]
            steps += [view.offsets.get(minor, 0), self.partition.sizes[minor]]
            grain = math.gcd(*steps) if indices.is_static(*steps) else 1

        def projected(coordinates: Mapping[Axis, Any]) -> Mapping[Axis, Any]:
            assert projection is not None
            found = self.call(projection.function, *map(coordinates.get, projection.axes))
            return dict(zip(projection.targets, found, strict=True))

        axes = dict(zip(view.tile, layout, strict=True))
        ref, place = self.gmem.get(view.operand), projected if projection else None
        return Region(ref, stored, origins, axes, limits, grain, place, view.operand.is_output)

    def fetched(self, view: ir.View, layout: Layout) -> Any:
        region = self.region(view, layout)
        return self.through(view, region, region.load(self.arrays))

    def through(self, view: ir.View, region: Region, value: Any) -> Any:
        """A region's values through the view's read functions. Those outside it stay zero."""
        for function in view.reads:
            (value,) = self.call(function, value)
        if not view.reads or (inside := region.inside(self.arrays)) is True:
            return value
        return self.arrays.select(inside, value, jnp.zeros((), view.operand.dtype))

    def stored(self, drain: ir.Drain, out: ir.View, value: Any, layout: Layout) -> None:
        region = self.region(out, layout)
        self.await_reads(out)
        region.store(self.arrays, value, self.has_tile, self.writes(drain), add=drain.adds)

    def await_reads(self, *outs: ir.View) -> None:
        """Before an update in place: a cell's writer need not be its only reader."""
        if any(self.program.updates(out.operand) for out in outs):
            self.arrays.machine.barrier(self.tiles.threads.count > self.tiles.threads.per_block)

    def drain(self, operation: ir.Drain) -> Sequence[Any] | None:
        """Straight from registers: to the outputs, or as partial results for a second pass."""
        totals, out = self.totals(operation.accumulators), operation.outs[0]
        if not (split := self.plan.splits.get(operation.epilogue.code)):
            return self.finish(operation, totals)
        rank = self.rank_among(split)
        for acc, total in totals.items():
            value = self.arranged(total, acc.tile, out.tile)
            region = self.workspace(operation, acc, rank, self.layout_for([value], out.tile))
            region.store(self.arrays, value, self.has_tile, self.writes(operation))

    def workspace(self, drain: ir.Drain, acc: ir.Accumulator, rank: Any, layout: Layout) -> Region:
        region, ref = self.region(drain.outs[0], layout), self.gmem[drain.epilogue.code, acc]
        stored = Space({RANK: ref.shape[0], **region.stored})
        return dataclasses.replace(
            region, ref=ref, stored=stored, origins={RANK: rank, **region.origins}
        )

    def touched(self, operations: Iterable[Any]) -> list[ir.Accumulator]:
        """The open accumulators that these operations use."""
        used = {acc for operation in operations for acc in ir.accumulators_used(operation)}
        return [accumulator for accumulator in self.held if accumulator in used]

    def carried(self, accumulator: ir.Accumulator) -> Any:
        """An accumulator's registers, in the one form in which they cross loops and branches."""
        return self.held[accumulator]

    def wait(self, accumulator: ir.Accumulator | None = None) -> None:
        """Waits for products that are still running, where they can be."""

    @contextlib.contextmanager
    def nested(self, held: Mapping[ir.Accumulator, Any]) -> Iterator[None]:
        """Around a branch or the step of a loop, in which the accumulators start as `held`."""
        outer, self.held = self.held, {**self.held, **held}
        with self.arrays.repeatable():
            yield
        self.held = outer

    def state(self, key: Any, values: Sequence[Any], touched: Sequence[ir.Accumulator]) -> Any:
        """What crosses the loop or branch that the plan knows by `key`."""
        values = self.conformed(values, self.plan.survey.carried[key])
        return values, list(map(self.carried, touched))

    def _entering(self, equation: core.JaxprEqn) -> list[ir.Accumulator]:
        if any(map(ir.accumulators_used, ir.operations(equation))):
            self.wait()
        return self.touched(ir.operations(equation))

    def branch(self, equation: core.JaxprEqn, index: Any, args: list[Any]) -> Sequence[Any]:
        touched = self._entering(equation)

        def one(jaxpr: Any) -> Any:
            with self.nested({}):
                if jaxpr.eqns:
                    self.keep_branch()
                results = self.call_jaxpr(jaxpr, args)
                self.wait()
                return self.state(equation, results, touched)

        branches = [functools.partial(one, jaxpr) for jaxpr in equation.params["branches"]]
        results, held = lax.switch(index, branches)
        self.held.update(zip(touched, held, strict=True))
        return results

    def keep_branch(self) -> None:
        """Keeps the compiler from computing a branch always, where that is worth preventing."""

    def repeat(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        goes_on, step, carry = self.parts_of(equation, args)
        touched = self._entering(equation)

        def tested(carry: Sequence[Any]) -> Any:
            state = self.state(equation, carry, touched)
            return jnp.int32(self.uniform(goes_on(state[0]), "a loop ends on")), *state

        def one(state: Any) -> Any:
            with self.nested(dict(zip(touched, state[2], strict=True))):
                carry = step(state[1])
                self.wait()
                return tested(carry)

        _, carry, held = lax.while_loop(lambda state: state[0] != 0, one, tested(carry))
        self.held.update(zip(touched, held, strict=True))
        return carry
