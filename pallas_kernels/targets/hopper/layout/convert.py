"""Moves cells between threads: to change an array's layout, or to rearrange it.

`gather` finds who holds each cell that a thread wants, and takes the cheapest way that serves:

1. If every thread has its cells already, their registers are only renamed.
2. If the cells stay in their warps, they move by shuffles.
3. Otherwise they pass through shared memory, in as many rounds as the scratch needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.arrays import (
    Array,
    Arrays,
    Conversion,
    Vector,
    lift,
    remembered,
)
from pallas_kernels.targets.hopper.layout.layouts import Layout
from pallas_kernels.targets.hopper.layout.machine import Route

# From the indices of a wanted cell to those of its source. It takes NumPy tables or registers.
type Index = Callable[..., Sequence[Any]]

_MOST_SOURCES = 8  # A register that lanes take from more than this many goes through memory.
_BANKS = 32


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
    """A vector that has been made in several layouts. The compiler drops those that go unused."""
    known = {array.layout: array for array in ready}
    (axis,) = ready[0].layout
    assert axis is not None
    return Vector(axis.extent, lambda to: convert_layout(arrays, known.get((to,), ready[0]), (to,)))


def aligned(arrays: Arrays, values: Sequence[Any]) -> list[Any]:
    """Values of one shape in one layout: that of the largest, so that the least is moved."""
    laid = [x for x in values if isinstance(x, Array) and any(x.layout)]
    if not laid:
        return [settled(arrays, x) for x in values]
    laid.sort(key=lambda x: -sum(map(bool, x.layout)))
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
    at = layouts.coordinates(layout, threads)
    shape = at[0].shape
    wanted = [np.broadcast_to(each, shape) for each in index(*at)]
    matters = np.ones(shape, bool)
    for axis, table in (*zip(layout, at, strict=True), *zip(source.layout, wanted, strict=True)):
        matters &= (table >= 0) & (table < axis.extent) if axis else True
    if not shifts and (places := _in_warp(source, wanted, matters)) is not None:
        return Array(_by_shuffles(arrays, source, *places), layout)
    return Array(_by_memory(arrays, source, layout, index, shifts, wanted, matters), layout)


def _note(arrays: Arrays, source: Array, words: int = 0) -> None:
    shape = tuple(axis.extent if axis else 1 for axis in source.layout)
    arrays.conversions.append(Conversion(arrays.cause, source.dtype, shape, words))


def _in_warp(
    source: Array, wanted: Sequence[np.ndarray], matters: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """By lane and register, the lane and the register that have the cell; -1 where any will do.

    None if a cell is in another warp, or if the warps would need different instructions.
    """
    thread = np.arange(len(matters))[:, None]
    owner, register, digits = thread + np.zeros_like(matters, int), 0, []
    for axis, table in zip(source.layout, wanted, strict=True):
        if axis:
            table = np.where(matters, table, 0)
            digits += [(cut, cut.digit(table)) for cut in axis.cuts]
            offset = table - sum(cut.digit(table) * cut.stride for cut in axis.cuts)
            register = register * axis.cells + np.searchsorted(axis.offsets, offset)
    for cut, digit in digits:
        owner += (digit - cut.of(thread)) * cut.unit
    is_near = owner // LANES_PER_WARP == thread // LANES_PER_WARP
    for cut, digit in digits:  # The last lanes of a cut that does not fill a warp have no peers.
        is_near &= cut.of(owner) == digit
    places = np.where(matters, register * LANES_PER_WARP + owner % LANES_PER_WARP, -1)
    by_warp = places.reshape(-1, LANES_PER_WARP, places.shape[1])
    places = by_warp.max(axis=0)
    if (matters & ~is_near).any() or ((by_warp >= 0) & (by_warp != places)).any():
        return None
    registers = places // LANES_PER_WARP
    if any(len(set(column.tolist()) - {-1}) > _MOST_SOURCES for column in registers.T):
        return None
    return np.where(places < 0, -1, places % LANES_PER_WARP), registers


def _by_shuffles(arrays: Arrays, source: Array, lanes: np.ndarray, registers: np.ndarray) -> Any:
    """Each result is one of a few registers, which may be shuffled first; its lane says which."""
    machine, lane = arrays.machine, np.arange(LANES_PER_WARP)
    own, choices = (0,) * LANES_PER_WARP, []
    for froms, numbers in zip(lanes.T, registers.T, strict=True):
        flips = np.where(froms < 0, 0, froms ^ lane)
        choices.append(
            [
                (tuple(flips.tolist()) if flips[numbers == n].any() else own, n, numbers == n)
                for n in sorted(set(numbers.tolist()) - {-1})
            ]
            or [(own, 0, lane < 0)]
        )
    moved = sorted({choice[:2] for each in choices for choice in each if choice[0] != own})
    places = {(own, n): n for n in range(source.numbers.size)}
    places |= {key: place for place, key in enumerate(moved, len(places))}
    pool = [arrays.filled(source, source.layout)]
    if moved:
        _note(arrays, source)
        words = arrays.words(source)
        for flips, group in itertools.groupby(moved, lambda key: key[0]):
            theirs = machine.shuffle(
                machine.pick([words], [n for _, n in group]), _by_lane(arrays, np.array(flips))
            )
            pool.append(arrays.from_words(theirs, source.dtype))
    result = machine.pick(pool, [places[each[0][:2]] for each in choices])
    for number in range(1, max(map(len, choices))):
        layer = [each[min(number, len(each) - 1)] for each in choices]
        other = machine.pick(pool, [places[choice[:2]] for choice in layer])
        result = arrays.select(_lane_bits(arrays, [x[2] for x in layer]) != 0, other, result)
    return result


def _lane_bits(arrays: Arrays, tables: Sequence[np.ndarray]) -> Any:
    """A register for each table of one bit to a lane. The tables become 32-bit constants."""
    masks = np.packbits(np.array(tables, bool), axis=1, bitorder="little").view(np.int32)
    lane = indices.rem(arrays.machine.thread(), LANES_PER_WARP)
    return (
        arrays.machine.constants(masks.ravel().tolist()) >> arrays.repeated(lane, len(tables))
    ) & 1


def _by_lane(arrays: Arrays, table: np.ndarray) -> Any:
    """Each lane's entry in a table of lane numbers."""
    if (table == table[0]).all():
        return int(table[0])
    bits = (1 << n for n in range(5))
    return sum(_lane_bits(arrays, [table & bit]) * bit for bit in bits if (table & bit).any())


def _by_memory(
    arrays: Arrays,
    source: Array,
    layout: Layout,
    index: Index,
    shifts: Sequence[Any],
    wanted: Sequence[np.ndarray],
    matters: np.ndarray,
) -> Any:
    """Lays the source out in shared memory by its indices, a slab at a time."""
    machine, threads = arrays.machine, arrays.threads
    have = layouts.coordinates(source.layout, len(matters))

    def rounds(strides: Sequence[int], size: int) -> list[tuple[int, list[int], list[int]]]:
        """For each slab: its number, and the registers that may be written and read in it."""
        written, read = (_address(each, strides) // size for each in (have, wanted))
        every = [
            (n, (written == n).any(0), ((read == n) & matters).any(0) | bool(shifts))
            for n in range(written.max() + 1)
        ]
        return [
            (n, np.flatnonzero(a).tolist(), np.flatnonzero(b).tolist())
            for n, a, b in every
            if a.any() and b.any()
        ]

    dims = [dim for dim, axis in enumerate(source.layout) if axis]
    orders = [_slabs(source.layout, dim, arrays.scratch_words) for dim in dims]
    strides, size = min(orders, key=lambda x: sum(len(a + b) for _, a, b in rounds(*x)))
    _note(arrays, source, size)

    thread, count = machine.thread(fresh=True), matters.shape[1]
    own, at = (
        [
            arrays.filled(arrays.indices(0, each, dim, thread=thread), each)
            for dim in range(len(each))
        ]
        for each in (source.layout, layout)
    )
    at = [x if jnp.ndim(x) else arrays.repeated(jnp.int32(x), count) for x in index(*at)]
    at = [x + arrays.repeated(by, count) for x, by in zip(at, shifts, strict=False)] or at
    writes, reads, blocks = _address(own, strides), _address(at, strides), None
    if threads.count > threads.per_block:  # The cells may be in another block of the cluster.
        blocks = arrays.repeated(jnp.int32(0), count)
        for axis, x in zip(source.layout, at, strict=True):
            for cut in (cut for cut in layouts.cuts_of([axis]) if cut.unit >= threads.per_block):
                blocks += cut.digit(x) * (cut.unit // threads.per_block)
    base = indices.div(thread, threads.count) * size
    words, result = arrays.words(source), arrays.repeated(jnp.int32(0), count)
    for number, written, read in rounds(strides, size):
        to, of = (
            machine.pick([x], n) - number * size for x, n in ((writes, written), (reads, read))
        )
        route = Route(to, of, None if blocks is None else machine.pick([blocks], read), base, size)
        got, place = machine.route(machine.pick([words], written), route), np.full(count, len(read))
        place[read] = range(len(read))
        result |= machine.pick([got, jnp.int32(0)], place.tolist())
    return arrays.from_words(result, source.dtype)


def _address(at: Sequence[Any], strides: Sequence[int]) -> Any:
    return sum(x * stride for x, stride in zip(at, strides, strict=True) if stride)


def _slabs(layout: Layout, major: int, limit: int) -> tuple[list[int], int]:
    """Strides with `major` outermost, and the words in a slab that fits within `limit`."""
    extents = [axis.padded if axis else 0 for axis in layout]
    strides, stride = [0] * len(layout), 1
    for dim in sorted(range(len(layout)), key=lambda dim: (dim == major, -dim)):
        if extents[dim]:
            stride += 4 * (stride % _BANKS == 0)  # Or all of a column would be in one bank.
            strides[dim], stride = stride, stride * extents[dim]
    if stride <= limit or strides[major] > limit:
        return strides, min(stride, limit)
    return strides, strides[major] << int(math.log2(limit // strides[major]))
