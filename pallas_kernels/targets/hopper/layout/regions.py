"""A thread's way to its cells of a view: runs as long as alignment allows, and which are valid."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.partition import Bounds
from pallas_kernels.targets import evaluator
from pallas_kernels.targets.hopper.layout.arrays import (
    Array,
    Arrays,
    AxisLayout,
    Layout,
    held,
    lift,
)
from pallas_kernels.targets.hopper.layout.machine import Access

_WIDEST = 16  # Bytes in one access.


@dataclasses.dataclass(frozen=True)
class Region:
    """Cells of an array in global memory.

    Attributes:
        ref: The array,
        stored: and its axes and sizes.
        origins: The first cell's index along each axis that places the region.
        spreads: What a thread holds along the axes of the tile.
        limits: The range that counts, along the axes where some cells may not.
        grain: What the origin and the limits along the contiguous axis are multiples of.
        projected: Gives the indices along the array's other axes, from coordinates.
    """

    ref: Any
    stored: Space
    origins: Mapping[Axis, Any]
    spreads: Mapping[Axis, AxisLayout | None]
    limits: Bounds
    grain: int
    projected: Callable[[Mapping[Axis, Any]], Mapping[Axis, Any]] | None = None

    @functools.cached_property
    def frame(self) -> tuple[Axis, ...]:
        """The tile's axes, the contiguous one last."""
        return tuple(sorted(self.spreads, key=lambda axis: axis == contiguous(self.stored)))

    @functools.cached_property
    def length(self) -> int:
        minor = contiguous(self.stored)
        if minor is None or not (spread := self.spreads.get(minor)):
            return 1
        widest = _WIDEST // self.ref.dtype.itemsize
        return math.gcd(spread.run, self.grain, self.stored[minor], widest)

    def _runs(self) -> Layout:
        spreads = [self.spreads[axis] for axis in self.frame]
        if self.length > 1 and (last := spreads[-1]):
            spreads[-1] = dataclasses.replace(last, offsets=last.offsets[:: self.length])
        return tuple(spreads)

    def _placed(self, arrays: Arrays, spreads: Layout) -> tuple[Mapping[Axis, Any], list[Any]]:
        """The projected indices, and the conditions for a cell to count."""
        coordinates: dict[Axis, Any] = {
            axis: jnp.int32(origin) for axis, origin in self.origins.items()
        }
        for dim, axis in enumerate(self.frame):
            if self.projected or axis in self.limits:
                coordinates[axis] = arrays.indices(self.origins[axis], spreads, dim)
        found = self.projected(coordinates) if self.projected else {}
        ranges = [(coordinates[axis], *map(jnp.int32, ends)) for axis, ends in self.limits.items()]
        ranges += [(index, 0, self.stored[axis]) for axis, index in found.items()]
        return found, [arrays.map(between, *each) for each in ranges]

    def inside(self, arrays: Arrays) -> Any:
        """Which cells count, over the tile's axes."""
        conditions = self._placed(arrays, tuple(map(self.spreads.get, self.frame)))[1]
        return self._in_order(arrays, all_of(arrays, conditions)) if conditions else True

    def access(self, arrays: Arrays, *conditions: Any) -> Access:
        spreads, thread = self._runs(), arrays.machine.thread()
        found, inside = self._placed(arrays, spreads)
        terms, offsets = [], np.zeros(held(spreads), np.int64)
        for number, axis in enumerate(self.stored):
            stride = math.prod(self.stored.shape[number + 1 :])
            if axis in found:
                terms.append((arrays.filled(found[axis], spreads), stride))
                continue
            spread = spreads[self.frame.index(axis)] if axis in self.frame else None
            terms.append(
                (jnp.int32(self.origins[axis] + (spread.start(thread) if spread else 0)), stride)
            )
            if spread:
                shape = [-1 if other == axis else 1 for other in self.frame]
                offsets = offsets + np.reshape(spread.offsets, shape) * stride
        conditions = (*(each for each in conditions if each is not True), *inside)
        valid = arrays.filled(all_of(arrays, conditions), spreads) if conditions else True
        return Access(self.ref, terms, offsets.ravel().tolist(), valid, self.length)

    def unpacked(self, arrays: Arrays, words: Any) -> Any:
        """The array for the words that were loaded by its `access`."""
        registers = arrays.machine.unpack(words, self.ref.dtype, self.length)
        return self._in_order(arrays, Array(registers, tuple(map(self.spreads.get, self.frame))))

    def load(self, arrays: Arrays) -> Any:
        return self.unpacked(arrays, arrays.machine.load(self.access(arrays)))

    def store(self, arrays: Arrays, value: Any, *conditions: Any, add: bool = False) -> None:
        order = [list(self.spreads).index(axis) for axis in self.frame]
        value = arrays.transposed(lift(value, len(order)), order)
        registers = arrays.filled(value, tuple(map(self.spreads.get, self.frame)))
        arrays.machine.store(self.access(arrays, *conditions), registers, add)

    def _in_order(self, arrays: Arrays, value: Any) -> Any:
        order = [self.frame.index(axis) for axis in self.spreads]
        return arrays.transposed(lift(value, len(order)), order)


def contiguous(stored: Space) -> Axis | None:
    return next((axis for axis in reversed(stored.axes) if stored[axis] > 1), None)


def between(index: Any, low: Any, high: Any) -> Any:
    return evaluator.inside(index, (low, high))


def all_of(arrays: Arrays, conditions: Sequence[Any]) -> Any:
    # The smallest first, so that what many cells share is computed once.
    ordered = sorted(conditions, key=lambda each: lift(each, 0).numbers.size)
    return functools.reduce(functools.partial(arrays.map, jnp.logical_and), ordered)
