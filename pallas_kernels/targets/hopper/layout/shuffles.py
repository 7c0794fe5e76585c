"""Moves of cells that stay within their warps. All is planned on NumPy tables, by lane."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays

_MOST_SOURCES = 8  # A register that lanes take from more than this many goes through memory.
_OWN = (0,) * LANES_PER_WARP


class _Source(NamedTuple):
    """A register, which each lane reads from the lane whose number is its own XOR its `masks`."""

    masks: tuple[int, ...]
    register: int


def places_in_warp(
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


def fetched(arrays: Arrays, source: Array, lanes: np.ndarray, registers: np.ndarray) -> Any:
    """The registers at those places. Each is one of a few sources, chosen by the lane."""
    machine = arrays.machine
    choices = list(map(_choices, lanes.T, registers.T))
    shuffled = sorted({each for own in choices for each, _ in own if each.masks != _OWN})
    sources = [*(_Source(_OWN, n) for n in range(source.numbers.size)), *shuffled]
    pool, places = [arrays.filled(source, source.layout)], {s: n for n, s in enumerate(sources)}
    if shuffled:
        arrays.note_conversion()
        words = arrays.words(source)
        for masks, group in itertools.groupby(shuffled, lambda each: each.masks):
            some = machine.pick([words], [each.register for each in group])
            theirs = machine.shuffle(some, _by_lane(arrays, np.array(masks)))
            pool.append(arrays.from_words(theirs, source.dtype))
    result = None
    for number in range(max(map(len, choices))):
        layer, takers = zip(*(own[min(number, len(own) - 1)] for own in choices), strict=True)
        values = machine.pick(pool, [places[each] for each in layer])
        result = (
            arrays.select(_lane_bits(arrays, takers) != 0, values, result) if number else values
        )
    return result


def _choices(lanes: np.ndarray, registers: np.ndarray) -> list[tuple[_Source, np.ndarray]]:
    """The sources of one result, each with the lanes that take it."""
    masks, choices = np.where(lanes < 0, 0, lanes ^ np.arange(LANES_PER_WARP)), []
    for register in sorted(set(registers.tolist()) - {-1}) or [0]:
        takers = registers == register
        choices.append(
            (_Source(tuple(masks.tolist()) if masks[takers].any() else _OWN, register), takers)
        )
    return choices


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
