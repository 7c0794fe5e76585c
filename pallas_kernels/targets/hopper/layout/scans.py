"""Running totals along a dimension, such as `cumsum`.

The dimension is viewed as its layout's digits, each of which lies either in a thread's registers or
across threads. The lowest digit is scanned first; its totals are scanned over the digits above,
and the two results are combined.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from pallas_kernels.targets.hopper.layout import layouts, reductions, shapes
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays
from pallas_kernels.targets.hopper.layout.layouts import Cut
from pallas_kernels.targets.hopper.layout.reductions import Combine


def scan(
    arrays: Arrays, combine: Combine, identity: Any, array: Array, dim: int, reverse: bool
) -> Array:
    """For a commutative monoid. The array has registers along `dim`, and identities as padding."""
    axis, layout = array.layout[dim], array.layout
    if axis is None:
        return array
    digits = [part for digit in axis.digits for part in _factors(digit)]
    own = [
        layouts.along(x.count, [Cut(x.unit, x.count, 1, x.period)])
        if isinstance(x, Cut)
        else layouts.along(x)
        for x in reversed(digits)
    ]
    split = (*layout[:dim], *own, *layout[dim + 1 :])
    totals = Array(array.registers, split)
    pending = [totals]
    for each in reversed(range(dim, dim + len(digits))):
        earlier, totals = _digit(arrays, combine, identity, totals, each, reverse)
        if earlier.numbers.size == pending[-1].numbers.size:  # Waiting would save no work.
            (earlier,) = combine([earlier, pending.pop()])
        pending.append(earlier)
    result = functools.reduce(lambda a, b: combine([a, b])[0], reversed(pending))
    return Array(arrays.filled(result, split), layout)


def _factors(digit: int | Cut) -> Sequence[int | Cut]:
    """Threads are scanned a bit at a time, so that each step takes one partner's value."""
    if isinstance(digit, Cut) and digit.count > 2 and digit.count % 2 == 0:
        low, high = digit.split(2)
        return [low, *_factors(high)]
    return [digit]


def _digit(
    arrays: Arrays, combine: Combine, identity: Any, array: Array, dim: int, reverse: bool
) -> tuple[Array, Array]:
    """Along one digit: the total of the places before each, and the total of them all."""
    axis = array.layout[dim]
    assert axis is not None
    rest = layouts.replaced(array.layout, dim, None)
    if axis.cuts and axis.extent == 2:
        other = shapes.sliced(arrays, array, dim, range(1, -1, -1))
        is_second = axis.cuts[0].of(arrays.machine.thread()) != int(reverse)
        total = Array(combine([array, other])[0].registers, rest)
        return arrays.select(is_second, other, identity), total
    if axis.cuts:
        every = reductions.peers(arrays, Array(array.registers, rest), axis.cuts[0])
        parts = [Array(arrays.taken(every, 0, [n]).registers, rest) for n in range(axis.extent)]
    else:
        parts = [arrays.taken(array, dim, [n]) for n in range(axis.extent)]
    step = -1 if reverse else 1
    *running, total = itertools.accumulate(parts[::step], lambda a, b: combine([a, b])[0])
    before = [arrays.broadcast(identity, rest), *running][::step]
    if not axis.cuts:
        return arrays.stacked(before, dim), total
    place, chosen = axis.cuts[0].of(arrays.machine.thread()), before[0]
    for number, other in enumerate(before[1:], 1):
        chosen = arrays.select(place == number, other, chosen)
    return Array(chosen.registers, array.layout), total
