"""Moves of cells through shared memory.

The source is laid out there by its indices, and each thread reads the cells that it wants. If the
scratch is smaller than the array, this is done a slab at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays
from pallas_kernels.targets.hopper.layout.layouts import Layout
from pallas_kernels.targets.hopper.layout.machine import Route

_BANKS = 32


@dataclasses.dataclass(frozen=True)
class Slabs:
    """The source's cells have addresses by `strides`, and `size` words of them fit at a time.

    Each round has its slab's number, and the registers that some thread writes and reads in it.
    """

    strides: Sequence[int]
    size: int
    rounds: Sequence[tuple[int, list[int], list[int]]]


def plan_slabs(
    arrays: Arrays, source: Array, wanted: Sequence[np.ndarray], matters: np.ndarray | None
) -> Slabs:
    """The order of dimensions that takes the fewest accesses. With no `matters`, all are read."""
    have = layouts.coordinates(source.layout, len(wanted[0]))

    def with_outermost(dim: int) -> Slabs:
        strides, size = _slabs(source.layout, dim, arrays.scratch_words)
        written, read = (_address(each, strides) // size for each in (have, wanted))
        rounds = []
        for slab in np.unique(written).tolist():
            is_read = np.ones_like(read) if matters is None else (read == slab) & matters
            each = (np.flatnonzero(table.any(0)).tolist() for table in (written == slab, is_read))
            rounds += [(slab, *each)] * bool(is_read.any())
        return Slabs(strides, size, rounds)

    choices = (with_outermost(dim) for dim, axis in enumerate(source.layout) if axis)
    return min(choices, key=lambda slabs: sum(len(a + b) for _, a, b in slabs.rounds))


def fetched(
    arrays: Arrays,
    source: Array,
    slabs: Slabs,
    layout: Layout,
    index: Callable[..., Sequence[Any]],
    shifts: Sequence[Any],
) -> Any:
    """The registers of `convert.gather`'s result. Indices here are registers, and not tables."""
    machine, threads, count = arrays.machine, arrays.threads, math.prod(layouts.held(layout))
    arrays.note_conversion(slabs.size)
    thread = machine.thread(fresh=True)

    def indices_in(layout: Layout) -> list[Any]:
        each = (arrays.indices(0, layout, dim, thread=thread) for dim in range(len(layout)))
        return [arrays.filled(x, layout) for x in each]

    wanted = [
        x if jnp.ndim(x) else arrays.repeated(jnp.int32(x), count)
        for x in index(*indices_in(layout))
    ]
    if shifts:
        wanted = [x + arrays.repeated(by, count) for x, by in zip(wanted, shifts, strict=True)]
    writes, reads = (_address(x, slabs.strides) for x in (indices_in(source.layout), wanted))
    blocks = None
    if threads.count > threads.per_block:  # The cells may be in another block of the cluster.
        blocks = arrays.repeated(jnp.int32(0), count)
        for axis, x in zip(source.layout, wanted, strict=True):
            for cut in (cut for cut in layouts.cuts_of([axis]) if cut.unit >= threads.per_block):
                blocks += cut.digit(x) * (cut.unit // threads.per_block)
    words, result = arrays.words(source), arrays.repeated(jnp.int32(0), count)
    for slab, written, read in slabs.rounds:
        route = Route(
            writes=machine.pick([writes], written) - slab * slabs.size,
            reads=machine.pick([reads], read) - slab * slabs.size,
            blocks=None if blocks is None else machine.pick([blocks], read),
            base=indices.div(thread, threads.count) * slabs.size,
            size=slabs.size,
        )
        arrived = machine.route(machine.pick([words], written), route)
        places = np.full(count, len(read))
        places[read] = range(len(read))
        result |= machine.pick([arrived, jnp.int32(0)], places.tolist())  # Other slabs give zero.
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
