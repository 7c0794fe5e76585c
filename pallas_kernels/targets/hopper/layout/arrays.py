"""A body's arrays in registers, and the operations on them that need no other thread."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.layouts import AxisLayout, Cut, Layout, Threads, held
from pallas_kernels.targets.hopper.layout.machine import Machine, Registers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Array:
    """Registers and their layout. A value with no dimensions is its registers alone."""

    registers: Registers
    layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def numbers(self) -> np.ndarray:
        """The register of each of a thread's cells."""
        shape = held(self.layout)
        return np.arange(math.prod(shape)).reshape(shape)

    @functools.cached_property
    def conversions(self) -> list[tuple[Any, Array]]:
        """The same values in other layouts, so far."""
        return []

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.registers)


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """A vector that is as cheap to make in one layout as in another, such as a range of indices.

    It is made only when its use shows whether it lies along the rows or the columns.
    """

    extent: int
    make: Callable[[AxisLayout | None], Array]
    _made: list[tuple[Any, Array]] = dataclasses.field(default_factory=list)

    def laid(self, axis: AxisLayout | None) -> Array:
        return remembered(self._made, axis, lambda: self.make(axis))


def remembered(known: list[tuple[Any, Array]], key: Any, make: Callable[[], Array]) -> Array:
    """Makes an array once for a key. One that was made in a loop or branch is known only there."""
    key = key, core.get_opaque_trace_state()
    if not any(key == other for other, _ in known):
        known.append((key, make()))
    return next(array for other, array in known if key == other)


def lift(value: Any, rank: int = 0) -> Array:
    return value if isinstance(value, Array) else Array(value, (None,) * rank)


def made(registers: Registers, layout: Layout) -> Any:
    return Array(registers, layout) if layout else registers


def common(each: Sequence[Layout]) -> Layout:
    """The layout that arrays broadcast to, which must agree wherever two of them vary."""
    found = [set(axes) - {None} for axes in zip(*each, strict=True)]
    assert all(len(axes) < 2 for axes in found), each
    return tuple(next(iter(axes), None) for axes in found)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A move of cells between threads. `words` is its size in shared memory, if it goes there."""

    cause: str
    words: int = 0

    def __str__(self) -> str:
        return f"{self.cause}: {'through shared memory' if self.words else 'by shuffles'}"


@dataclasses.dataclass
class Arrays:
    """The threads of one tile, and the machine that they run on.

    Attributes:
        scratch_words: The shared memory that this tile has for conversions.
        causes: What is being lowered, the outermost first.
        conversions: Those made so far.
        exchanges: How many reductions have gone through shared memory: in the block, and in the
            cluster. They use two buffers alternately.
    """

    machine: Machine
    threads: Threads
    scratch_words: int = 0
    causes: list[Any] = dataclasses.field(default_factory=list)
    conversions: list[Conversion] = dataclasses.field(default_factory=list)
    exchanges: dict[bool, int] = dataclasses.field(default_factory=lambda: {False: 0, True: 0})

    @contextlib.contextmanager
    def repeatable(self) -> Iterator[None]:
        """Around code that runs any number of times: it leaves the same exchange buffers free."""
        before = dict(self.exchanges)
        yield
        for far, count in before.items():
            if (self.exchanges[far] - count) % 2:
                self.machine.barrier(far)
        self.exchanges = before

    @contextlib.contextmanager
    def lowering(self, cause: core.JaxprEqn | str) -> Iterator[None]:
        """Around work for an equation or a tile operation, to which `explain` lays conversions."""
        self.causes.append(cause)
        yield
        self.causes.pop()

    @property
    def cause(self) -> str:
        """What the author wrote that is now being lowered."""
        first = self.causes[0] if self.causes else "a merge"
        return first if isinstance(first, str) else ir.described(first)

    def note_conversion(self, words: int = 0) -> None:
        self.conversions.append(Conversion(self.cause, words))

    def is_first(self, kept: Sequence[Cut]) -> Any:
        """Picks one of the threads that `kept` does not tell apart."""
        if math.prod(cut.count for cut in kept) == self.threads.count:
            return True
        thread = self.machine.thread()
        first = sum(cut.of(thread) * cut.unit for cut in kept)
        return indices.rem(thread, self.threads.count) == first

    def repeated(self, register: Registers, count: int) -> jax.Array:
        return self.machine.pick([register], [0] * count)

    def renamed(self, array: Array, numbers: np.ndarray, layout: Layout) -> Any:
        """The array whose cells are those registers of `array`."""
        order = numbers.ravel().tolist()
        if order == list(range(array.numbers.size)):
            return made(array.registers, layout)
        return made(self.machine.pick([array.registers], order), layout)

    def filled(self, value: Any, layout: Layout) -> Registers:
        """A register for every cell, in every thread."""
        array = lift(value, len(layout))
        numbers = np.broadcast_to(array.numbers, held(common([array.layout, layout])))
        if jnp.ndim(array.registers) and numbers.size == array.numbers.size:
            return array.registers
        return self.machine.pick([array.registers], numbers.ravel().tolist())

    def broadcast(self, value: Any, layout: Layout) -> Any:
        """The same values, with registers along every dimension on which `layout` has them."""
        both = common([lift(value, len(layout)).layout, layout])
        return made(self.filled(value, both), both)

    def map(self, function: Callable[..., Registers], *values: Any) -> Any:
        """Applies an elementwise function of registers to scalars and to arrays that agree."""
        layout = common([x.layout for x in values if isinstance(x, Array)])
        arrays = [lift(x, len(layout)) for x in values]
        given = (self.filled(x, layout) if jnp.ndim(x.registers) else x.registers for x in arrays)
        return made(function(*given), layout)

    def indices(
        self, start: Any, layout: Layout, dim: int, step: int = 1, thread: Any = None
    ) -> Array:
        """The indices along one dimension, from `start` and `step` apart."""
        if (axis := layout[dim]) is None:
            return lift(jnp.int32(start), len(layout))
        thread = self.machine.thread() if thread is None else thread
        offsets = self.machine.constants([offset * step for offset in axis.offsets])
        first = jnp.int32(start + axis.start(thread) * step)
        return self.map(jnp.add, Array(offsets, layouts.only(layout, dim)), first)

    def transposed(self, array: Array, order: Sequence[int]) -> Any:
        layout = tuple(array.layout[dim] for dim in order)
        return self.renamed(array, array.numbers.transpose(order), layout)

    def taken(self, array: Array, dim: int, places: Sequence[int]) -> Array:
        """Some of a thread's own cells along a dimension, as a dimension that is not cut."""
        if array.layout[dim] is None:
            return array
        layout = layouts.replaced(array.layout, dim, layouts.along(len(places)))
        return self.renamed(array, array.numbers.take(places, dim), layout)

    def stacked(self, arrays: Sequence[Array], dim: int) -> Array:
        """The inverse of taking each place alone."""
        rest = common([x.layout for x in arrays])
        parts = [Array(self.filled(x, rest), rest) for x in arrays]
        numbers = [x.numbers + n * x.numbers.size for n, x in enumerate(parts)]
        order = np.concatenate(numbers, dim).ravel().tolist()
        layout = layouts.replaced(rest, dim, layouts.along(len(arrays)))
        return Array(self.machine.pick([x.registers for x in parts], order), layout)

    def words(self, value: Any) -> jax.Array:
        """The bits of each register as an int32, which is what threads can pass each other."""
        array = lift(value)
        registers, bits = self.filled(array, array.layout), 8 * array.dtype.itemsize
        if array.dtype == np.bool:
            return jnp.where(registers, self.repeated(jnp.int32(1), array.numbers.size), 0)
        if jnp.issubdtype(array.dtype, jnp.floating):
            registers = lax.bitcast_convert_type(registers, f"int{bits}")
        return registers.astype(jnp.int32)

    def from_words(self, words: jax.Array, dtype: np.dtype) -> jax.Array:
        if dtype == np.bool:
            return words != 0
        if jnp.issubdtype(dtype, jnp.integer):
            return words.astype(dtype)
        return lax.bitcast_convert_type(words.astype(f"int{8 * dtype.itemsize}"), dtype)

    def select(self, condition: Any, on_true: Any, on_false: Any) -> Any:
        """`jnp.where`, for any dtype."""
        return self.elementwise(_selecting(lift(on_true).dtype), [condition, on_false, on_true])

    def elementwise(self, equation: core.JaxprEqn, values: Sequence[Any]) -> Any:
        return self.map(lambda *xs: self.machine.elementwise(equation, list(xs)), *values)


@functools.cache
def _selecting(dtype: np.dtype) -> core.JaxprEqn:
    types = (jax.ShapeDtypeStruct((), each) for each in (np.bool, dtype, dtype))
    return jax.make_jaxpr(lax.select_n)(*types).eqns[0]
