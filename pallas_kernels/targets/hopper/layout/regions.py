"""Loads and stores between global memory and registers in any layout.

Each thread takes its own cells, in runs as long as alignment allows, and skips those outside.
"""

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
from pallas_kernels.targets.hopper.arch import WORD_BYTES
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, lift
from pallas_kernels.targets.hopper.layout.layouts import AxisLayout, Layout, held
from pallas_kernels.targets.hopper.layout.machine import Access


@dataclasses.dataclass(frozen=True)
class Region:
    """Cells of an array in global memory.

    Attributes:
        ref: The array.
        stored: Its axes and sizes.
        origins: The first cell's index along each axis that places the region.
        axes: The layout along each axis of the tile.
        limits: The range that counts, along the axes where some cells may not.
        grain: What the origin and the limits along the contiguous axis are multiples of.
        projected: Gives the indices along the array's other axes, from coordinates.
        is_written: Whether the kernel writes the array.
    """

    ref: Any
    stored: Space
    origins: Mapping[Axis, Any]
    axes: Mapping[Axis, AxisLayout | None]
    limits: Bounds
    grain: int
    projected: Callable[[Mapping[Axis, Any]], Mapping[Axis, Any]] | None = None
    is_written: bool = False

    @functools.cached_property
    def frame(self) -> tuple[Axis, ...]:
        """The tile's axes, the contiguous one last."""
        return tuple(sorted(self.axes, key=lambda axis: axis == contiguous(self.stored)))

    @property
    def layout(self) -> Layout:
        return tuple(map(self.axes.get, self.frame))

    @functools.cached_property
    def length(self) -> int:
        """The elements in one access."""
        minor = contiguous(self.stored)
        if minor is None or not (axis := self.axes.get(minor)):
            return 1
        widest = WORD_BYTES // self.ref.dtype.itemsize
        return math.gcd(axis.run, axis.extent, self.grain, self.stored[minor], widest)

    def _of_runs(self, length: int) -> tuple[Layout, list[int]]:
        """The layout that has a cell for each run, and how many indices each cell stands for."""
        layout, steps = list(self.layout), [1] * len(self.frame)
        if length > 1 and (last := layout[-1]):
            cuts = (dataclasses.replace(cut, stride=cut.stride // length) for cut in last.cuts)
            layout[-1], steps[-1] = AxisLayout(last.extent // length, tuple(cuts)), length
        return tuple(layout), steps

    def _placed(self, arrays: Arrays, length: int) -> tuple[Mapping[Axis, Any], list[Any]]:
        """For runs of that length: the projected indices, and the conditions for one to count."""
        (layout, steps), ranges = self._of_runs(length), []
        coordinates: dict[Axis, Any] = {a: jnp.int32(at) for a, at in self.origins.items()}
        for dim, (axis, own) in enumerate(zip(self.frame, layout, strict=True)):
            if self.projected or axis in self.limits:
                coordinates[axis] = arrays.indices(self.origins[axis], layout, dim, steps[dim])
            if own and own.padded > own.extent:
                ranges.append((arrays.indices(0, layout, dim), 0, own.extent))
        found = self.projected(coordinates) if self.projected else {}
        ranges += [(coordinates[axis], *map(jnp.int32, ends)) for axis, ends in self.limits.items()]
        ranges += [(index, 0, self.stored[axis]) for axis, index in found.items()]
        return found, [arrays.map(between, *each) for each in ranges]

    def inside(self, arrays: Arrays) -> Any:
        """Which cells count, over the tile's axes."""
        conditions = self._placed(arrays, 1)[1]
        return self._in_order(arrays, all_of(arrays, conditions)) if conditions else True

    def access(self, arrays: Arrays, *conditions: Any) -> Access:
        (layout, steps), thread = self._of_runs(self.length), arrays.machine.thread()
        found, inside = self._placed(arrays, self.length)
        terms, offsets = [], np.zeros(held(layout), np.int64)
        for number, axis in enumerate(self.stored):
            stride = math.prod(self.stored.shape[number + 1 :])
            if axis in found:
                terms.append((arrays.filled(found[axis], layout), stride))
                continue
            own = self.axes.get(axis)
            terms.append(
                (jnp.int32(self.origins[axis] + (own.start(thread) if own else 0)), stride)
            )
            if own:
                shape = [-1 if other == axis else 1 for other in self.frame]
                step = steps[self.frame.index(axis)]
                offsets = offsets + np.reshape(own.offsets[::step], shape) * stride
        conditions = (*(each for each in conditions if each is not True), *inside)
        valid = arrays.filled(all_of(arrays, conditions), layout) if conditions else True
        offsets = offsets.ravel().tolist()
        return Access(self.ref, terms, offsets, valid, self.length, self.is_written)

    def unpacked(self, arrays: Arrays, words: Any) -> Any:
        """The array for the words that were loaded by its `access`."""
        registers = arrays.machine.unpack(words, self.ref.dtype, self.length)
        return self._in_order(arrays, Array(registers, self.layout))

    def load(self, arrays: Arrays) -> Any:
        return self.unpacked(arrays, arrays.machine.load(self.access(arrays)))

    def store(self, arrays: Arrays, value: Any, *conditions: Any, add: bool = False) -> None:
        """Of the threads that hold the same cell, one writes it."""
        order = [list(self.axes).index(axis) for axis in self.frame]
        registers = arrays.filled(arrays.transposed(lift(value, len(order)), order), self.layout)
        is_first = arrays.is_first([cut for axis in self.layout if axis for cut in axis.cuts])
        arrays.machine.store(self.access(arrays, is_first, *conditions), registers, add)

    def _in_order(self, arrays: Arrays, value: Any) -> Any:
        order = [self.frame.index(axis) for axis in self.axes]
        return arrays.transposed(lift(value, len(order)), order)


def contiguous(stored: Space) -> Axis | None:
    return next((axis for axis in reversed(stored.axes) if stored[axis] > 1), None)


def between(index: Any, low: Any, high: Any) -> Any:
    return evaluator.inside(index, (low, high))


def all_of(arrays: Arrays, conditions: Sequence[Any]) -> Any:
    # The smallest first, so that what many cells share is computed once.
    ordered = sorted(conditions, key=lambda each: lift(each).numbers.size)
    return functools.reduce(functools.partial(arrays.map, jnp.logical_and), ordered)
