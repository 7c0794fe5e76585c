"""A body's arrays, spread over threads.

A thread holds a small array of its own for each. Broadcasts, transposes, and slices along an axis
that no thread cuts, only rename its registers. A scalar is not wrapped.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.targets.hopper.layout.machine import Machine, Registers


@dataclasses.dataclass(frozen=True)
class Cut:
    """`count` sets of threads, whose numbers are `unit` apart, hold cells `stride` apart.

    The pattern starts again every `period` threads.
    """

    unit: int
    count: int
    stride: int
    period: int

    def of(self, thread: Any) -> Any:
        return indices.rem(indices.div(indices.rem(thread, self.period), self.unit), self.count)


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """Which indices along an axis a thread holds: `offsets` from where its `cuts` put it."""

    offsets: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()

    @classmethod
    def whole(cls, extent: int) -> AxisLayout | None:
        return cls(tuple(range(extent))) if extent > 1 else None

    def start(self, thread: Any) -> Any:
        return sum(cut.of(thread) * cut.stride for cut in self.cuts)

    @property
    def run(self) -> int:
        """The length of the aligned runs of neighbouring indices that a thread's are made of."""
        pairs = enumerate(itertools.pairwise(self.offsets), 1)
        breaks = (end for place, (a, b) in pairs if b != a + 1 for end in (place, b))
        return math.gcd(len(self.offsets), *breaks, *(cut.stride for cut in self.cuts))


type Layout = tuple[AxisLayout | None, ...]  # None along an axis on which all cells are equal.


@dataclasses.dataclass(frozen=True)
class Array:
    registers: Registers
    spreads: Layout

    @property
    def numbers(self) -> np.ndarray:
        """The register of each of a thread's cells."""
        shape = held(self.spreads)
        return np.arange(math.prod(shape)).reshape(shape)


def held(spreads: Layout) -> tuple[int, ...]:
    return tuple(len(spread.offsets) if spread else 1 for spread in spreads)


def lift(value: Any, rank: int) -> Array:
    return value if isinstance(value, Array) else Array(value, (None,) * rank)


def made(registers: Registers, spreads: Layout) -> Any:
    return Array(registers, spreads) if spreads else registers


def common(each: Sequence[Layout]) -> Layout:
    """The spreads of what arrays broadcast to."""
    spreads = []
    for dim, along in enumerate(zip(*each, strict=True)):
        if len(found := set(along) - {None}) > 1:
            raise NotImplementedError(
                f"kernel: two arrays meet whose cells along dimension {dim} lie in different "
                "threads; load both over the same axes, and take indices from jtile.coordinates."
            )
        spreads.append(next(iter(found), None))
    return tuple(spreads)


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Operations on arrays that need no other thread."""

    machine: Machine

    def renamed(self, array: Array, numbers: np.ndarray, spreads: Layout) -> Any:
        """The array whose cells are those registers of `array`."""
        order = numbers.ravel().tolist()
        if order == list(range(array.numbers.size)):
            return made(array.registers, spreads)
        return made(self.machine.pick([array.registers], order), spreads)

    def filled(self, value: Any, spreads: Layout) -> Registers:
        """A register for every cell, in every thread."""
        array = lift(value, len(spreads))
        numbers = np.broadcast_to(array.numbers, held(common([array.spreads, spreads])))
        if jnp.ndim(array.registers) and numbers.size == array.numbers.size:
            return array.registers
        return self.machine.pick([array.registers], numbers.ravel().tolist())

    def broadcast(self, value: Any, spreads: Layout) -> Any:
        """The same values, spread along every dimension that `spreads` are."""
        both = common([lift(value, len(spreads)).spreads, spreads])
        return made(self.filled(value, both), both)

    def map(self, function: Callable[..., Registers], *values: Any) -> Any:
        """Applies an elementwise function of registers to arrays and scalars."""
        spreads = common([x.spreads for x in values if isinstance(x, Array)])
        arrays = [lift(x, len(spreads)) for x in values]
        given = (self.filled(x, spreads) if jnp.ndim(x.registers) else x.registers for x in arrays)
        return made(function(*given), spreads)

    def indices(self, start: Any, spreads: Layout, dim: int) -> Array:
        """The indices along one dimension, given that of the tile's first cell."""
        spread = spreads[dim]
        own = tuple(spread if other == dim else None for other in range(len(spreads)))
        if spread is None:
            return Array(jnp.int32(start), own)
        offsets = Array(self.machine.constants(spread.offsets), own)
        return self.map(jnp.add, offsets, jnp.int32(start + spread.start(self.machine.thread())))

    def transposed(self, array: Array, order: Sequence[int]) -> Any:
        spreads = tuple(array.spreads[dim] for dim in order)
        return self.renamed(array, array.numbers.transpose(order), spreads)

    def taken(self, array: Array, dim: int, places: Sequence[int]) -> Array:
        """Some of a thread's own cells along a dimension, as an axis that no thread cuts."""
        if array.spreads[dim] is None:
            return array
        spreads = (*array.spreads[:dim], AxisLayout.whole(len(places)), *array.spreads[dim + 1 :])
        return self.renamed(array, array.numbers.take(places, dim), spreads)

    def joined(self, arrays: Sequence[Array], extents: Sequence[int], dim: int) -> Array:
        """Arrays of those `extents` along `dim`, end to end."""
        rest = common([(*x.spreads[:dim], None, *x.spreads[dim + 1 :]) for x in arrays])
        numbers, first = [], 0
        for array, extent in zip(arrays, extents, strict=True):
            shape = (*held(rest)[:dim], extent, *held(rest)[dim + 1 :])
            numbers.append(first + np.broadcast_to(array.numbers, shape))
            first += array.numbers.size
        order = np.concatenate(numbers, dim).ravel().tolist()
        spreads = (*rest[:dim], AxisLayout.whole(sum(extents)), *rest[dim + 1 :])
        return Array(self.machine.pick([x.registers for x in arrays], order), spreads)
