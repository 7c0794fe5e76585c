"""Runs a body on layouts alone, to find what its loops carry and what its conversions need.

All that the body asks of registers and cannot have is refused here.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import convert, layouts
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, Conversion, lift, made
from pallas_kernels.targets.hopper.layout.body import Body, Form
from pallas_kernels.targets.hopper.layout.layouts import Layout
from pallas_kernels.targets.hopper.layout.tiles import TileLayouts

_UNLIMITED = 2**30  # Words of scratch.


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a body does in registers.

    Attributes:
        carried: The forms of what each loop carries, each branch gives and each `Hand` passes on,
            by its step, equation or key.
        conversions: Each move of cells between threads.
        exchanged: The most registers that a reduction passes through shared memory at once.
    """

    carried: Mapping[Hashable, Sequence[Form]]
    conversions: tuple[Conversion, ...]
    exchanged: int

    @property
    def words(self) -> int:
        """The scratch with which every conversion takes one round."""
        return max((each.words for each in self.conversions), default=0)


def survey(tiles: TileLayouts) -> Survey:
    """A carry may start as a scalar and get a layout in a step, so this repeats until none does."""
    carried: dict[Hashable, Sequence[Form]] = {}
    while True:
        machine: Any = _Idle()
        arrays, before = Arrays(machine, tiles.threads, _UNLIMITED), dict(carried)
        jax.make_jaxpr(lambda a=arrays: _Surveyor(tiles, a, carried).run(tiles.program.body, ()))()
        if {key: x for key, x in carried.items() if x} == {k: x for k, x in before.items() if x}:
            return Survey(carried, tuple(arrays.conversions), machine.exchanged)


def _blank(count: int, dtype: Any = np.int32) -> Any:
    return np.zeros(count, dtype)


class _Idle:
    """A machine of one thread, whose registers have the right number and dtype but no values."""

    exchanged = 0

    def thread(self, fresh: bool = False) -> Any:
        return _blank(1)

    def constants(self, numbers: Sequence[int]) -> Any:
        return _blank(len(numbers))

    def pick(self, arrays: Sequence[Any], numbers: Sequence[int]) -> Any:
        return _blank(len(numbers), jnp.result_type(arrays[0]))

    def scalar(self, register: Any) -> Any:
        return np.zeros((), register.dtype)

    def elementwise(self, equation: Any, arrays: list[Any]) -> Any:
        return np.zeros(max(map(jnp.shape, arrays)), equation.outvars[0].aval.dtype)

    def shuffle(self, words: Any, lanes: Any) -> Any:
        return words

    def exchange(self, words: Any, sources: Any, far: bool, buffer: int) -> Any:
        self.exchanged = max(self.exchanged, words.size)
        return _blank(words.size * sources.size)

    def route(self, words: Any, route: Any) -> Any:
        return _blank(route.reads.size)

    def print(self, *_: Any) -> None:
        pass


class _Surveyor(Body):
    def __init__(
        self, tiles: TileLayouts, arrays: Arrays, carried: dict[Hashable, Sequence[Form]]
    ) -> None:
        # Where a block has several tiles, their positions differ from thread to thread.
        place = _blank(1) if tiles.threads.tiles_per_block > 1 else 0
        digits = tiles.program.partition.launch_digits
        super().__init__(tiles, arrays, dict.fromkeys(digits, place), (0, 0))
        self.carried = carried

    def _array(self, layout: Layout, dtype: Any) -> Any:
        return made(_blank(int(np.prod(layouts.held(layout))), dtype), layout)

    def fetched(self, view: ir.View, layout: Layout) -> Any:
        return self._array(layout, view.operand.value_dtype)

    def staged(self, view: ir.View) -> Any:
        stage, dtype = view.stage or view.ahead, view.operand.value_dtype
        if self.partition.is_by_threads:
            return stage and self.part(self._array(self.tiles.of_stage(stage), dtype), stage, view)
        if view.ahead in self.tiles.stages:
            sides = layouts.sides(*view.tile.shape).values()
            return convert.either(self.arrays, [self._array((axis,), dtype) for axis in sides])
        if (frame := self.tiles.staged_frame(view)) is None:
            return None
        return self.arranged(self._array(layouts.wgmma(frame.shape), dtype), frame, view.tile)

    def stored(self, drain: ir.Drain, out: ir.View, value: Any, layout: Layout) -> None:
        pass

    def entries(self, table: ir.Operand, index: Array) -> Any:
        return np.zeros(jnp.shape(index.registers), table.dtype)

    def span(self, operation: ir.Span) -> Sequence[Any]:
        places = (at for d, at in self.position.items() if d.axis == operation.axis and d.count > 1)
        return [np.zeros(max(map(np.shape, places), default=()), np.int32)] * 2

    def grouprange(self, _: ir.GroupRange) -> Sequence[Any]:
        return [np.int32(0)] * 2

    def isowner(self, _: ir.IsOwner) -> Sequence[Any]:
        return [np.True_]

    def hand(self, operation: ir.Hand) -> Sequence[Any]:
        return self._joined(operation.key, operation.values)

    def fetch(self, operation: ir.Fetch) -> None:
        pass

    def put(self, operation: ir.Put) -> None:
        self.to_stage(operation)

    def mma(self, operation: ir.Mma) -> None:
        if self.partition.is_by_threads:
            self.operands(operation)
        elif not isinstance(operation.lhs, ir.View):
            self.left_operand(operation)

    def drain(self, operation: ir.Drain) -> Sequence[Any]:
        if (frame := self.tiles.pieces.get(operation.epilogue.code)) is None:
            return self.finish(operation, self.totals(operation.accumulators))
        for source in operation.sources:
            self.in_pieces(operation, source)
        arrays = (self._array(layouts.wgmma(frame.shape), x) for x in operation.given_back)
        return [self.arranged(array, frame, operation.outs[0].tile) for array in arrays]

    def _joined(self, key: Hashable, values: Sequence[Any]) -> list[Any]:
        """Widens the forms at `key` to take `values`, and gives those in them."""
        arrays = [lift(convert.settled(self.arrays, x)) for x in values]
        forms = [Form(x.layout, bool(jnp.ndim(x.registers))) for x in arrays]
        self.carried[key] = [
            Form(
                self.tiles.threads.joined([old.layout, new.layout]),
                old.has_registers or new.has_registers,
            )
            for old, new in zip(self.carried.get(key, forms), forms, strict=True)
        ]
        return self.conformed(values, self.carried[key])

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        key = operation.step.code
        return self._joined(key, self.call(operation.step, *self._joined(key, operation.carry)))

    def branch(self, equation: core.JaxprEqn, index: Any, args: list[Any]) -> Sequence[Any]:
        each = (self.call_jaxpr(jaxpr, args) for jaxpr in equation.params["branches"])
        return [self._joined(equation, results) for results in each][-1]

    def repeat(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        goes_on, step, carry = self.parts_of(equation, args)
        carry = self._joined(equation, carry)
        self.uniform(goes_on(carry), "a loop ends on")
        return self._joined(equation, step(carry))
