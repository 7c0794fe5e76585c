"""Moves cells between threads: to change an array's layout, or to rearrange it.

`gather` finds who holds each cell that a thread wants, and takes the cheapest way that serves:

1. If every thread has its cells already, their registers are only renamed.
2. If the cells stay in their warps, they move by shuffles (`shuffles.py`).
3. Otherwise they pass through shared memory, in as many rounds as it takes (`scratch.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.layout import layouts, scratch, shuffles
from pallas_kernels.targets.hopper.layout.arrays import (
    Array,
    Arrays,
    Vector,
    lift,
    remembered,
)
from pallas_kernels.targets.hopper.layout.layouts import Layout

# From the indices of a wanted cell to those of its source. It takes NumPy tables or registers.
type Index = Callable[..., Sequence[Any]]


def convert_layout(arrays: Arrays, value: Any, layout: Layout) -> Any:
    """The same values in `layout`. Along a dimension on which they are equal, they stay so."""
    if isinstance(value, Vector):
        return value.laid(layout[0])
    if not isinstance(value, Array):
        return value
    wanted = tuple(to if own else None for own, to in zip(value.layout, layout, strict=True))
    if wanted == value.layout:
        return value
    return remembered(
        value.conversions, wanted, lambda: gather(arrays, value, wanted, lambda *at: at)
    )


def settled(arrays: Arrays, value: Any) -> Any:
    """A value, made now if it is a vector that was waiting for a layout."""
    if not isinstance(value, Vector):
        return value
    return value.laid(arrays.threads.natural([value.extent])[0])


def either(arrays: Arrays, ready: Sequence[Array]) -> Vector:
    """A vector that is `ready` in several layouts. The compiler drops those that go unused."""
    known = {array.layout: array for array in ready}
    (axis,) = ready[0].layout
    assert axis is not None
    return Vector(axis.extent, lambda to: convert_layout(arrays, known.get((to,), ready[0]), (to,)))


def aligned(arrays: Arrays, values: Sequence[Any]) -> list[Any]:
    """Values of one shape in one layout: that of the largest, so that the least is moved.

    Among equals, a mask gives way if its layout takes more registers than another's.
    """
    laid = [x for x in values if isinstance(x, Array) and any(x.layout)]
    if not laid:
        return [settled(arrays, x) for x in values]
    fewest = min(x.numbers.size for x in laid)
    laid.sort(
        key=lambda x: (-sum(map(bool, x.layout)), x.dtype == bool and x.numbers.size > fewest)
    )
    layout = arrays.threads.joined([x.layout for x in laid])
    return [convert_layout(arrays, x, layout) for x in values]


def gather(
    arrays: Arrays, source: Array, layout: Layout, index: Index, shifts: Sequence[Any] = ()
) -> Array:
    """The array in `layout` whose cell `at` is the source's `index(*at)`, plus any `shifts`.

    Shifts may be run-time scalars. A cell whose index is outside the source may hold anything.
    """
    if not any(source.layout):
        return lift(source.registers, len(layout))
    threads = max(arrays.threads.count, LANES_PER_WARP)
    at = layouts.coordinates(layout, threads)  # Like the rest, NumPy tables by thread and register.
    shape = at[0].shape
    wanted = [np.broadcast_to(each, shape) for each in index(*at)]
    matters = np.ones(shape, bool)
    for axis, table in (*zip(layout, at, strict=True), *zip(source.layout, wanted, strict=True)):
        matters &= (table >= 0) & (table < axis.extent) if axis else True
    if not shifts and (places := shuffles.places_in_warp(source, wanted, matters)) is not None:
        return Array(shuffles.fetched(arrays, source, *places), layout)
    slabs = scratch.plan_slabs(arrays, source, wanted, None if shifts else matters)
    return Array(scratch.fetched(arrays, source, slabs, layout, index, shifts), layout)
