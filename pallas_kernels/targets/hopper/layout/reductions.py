"""Reductions: in a thread's own registers, then by shuffles, then through shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.layout import convert, layouts
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, common, lift, made
from pallas_kernels.targets.hopper.layout.layouts import Cut, Layout, held
from pallas_kernels.targets.hopper.layout.machine import EXCHANGED

# A monoid's value is a list of arrays. This takes those of two values in a row, and gives one's.
type Combine = Callable[[Sequence[Any]], Sequence[Any]]

_READ_ALONE = 4  # Up to this many partial results, one lane reads them all.
_MANY = 16  # With this many results in each thread, lanes share them out as they merge.


def unpadded(arrays: Arrays, value: Any, identity: Any, layout: Layout, dims: Sequence[int]) -> Any:
    """A value with registers along `dims` as in `layout`, and the identity in their padding."""
    for dim in dims:
        value = arrays.broadcast(value, layouts.only(layout, dim))
        if (axis := layout[dim]) and axis.padded > axis.extent:
            inside = arrays.map(jnp.less, arrays.indices(0, layout, dim), axis.extent)
            value = arrays.select(inside, value, identity)
    return value


def in_thread(
    arrays: Arrays, combine: Combine, values: Sequence[Array], dims: Sequence[int]
) -> list[Any]:
    """Folds each thread's own cells along `dims`, which go."""
    for dim in dims:
        spare = []
        while (count := held(values[0].layout)[dim]) > 1:
            half = count // 2
            spare += [[arrays.taken(x, dim, [count - 1]) for x in values]] if count % 2 else []
            halves = range(half), range(half, 2 * half)
            values = combine([arrays.taken(x, dim, each) for each in halves for x in values])
        values = [arrays.taken(x, dim, [0]) for x in values]
        values = functools.reduce(lambda a, b: combine([*a, *b]), spare, values)
    return [
        made(x.registers, tuple(axis for dim, axis in enumerate(x.layout) if dim not in dims))
        for x in map(lift, values)
    ]


def across(
    arrays: Arrays, combine: Combine, values: Sequence[Any], cuts: Collection[Cut]
) -> list[Any]:
    """Merges the values of the threads that `cuts` tell apart. The result's layout may differ."""
    near = [cut for cut in cuts if cut.unit < LANES_PER_WARP]
    odd = [cut for cut in near if (cut.unit * cut.count).bit_count() > 1]
    bits = sorted(
        c.unit << n for c in near if c not in odd for n in range(c.count.bit_length() - 1)
    )
    if len(bits) > 1 and lift(values[0]).numbers.size >= _MANY:
        while bits and (halved := _halved(arrays, combine, values, bits[-1])):
            values, bits = halved, bits[:-1]
    values = _shuffled(arrays, combine, values, bits)
    for number, cut in enumerate(odd, 1):  # No butterfly pairs these lanes.
        apart = [*odd[number:], *(other for other in cuts if other not in near)]
        values = in_thread(arrays, combine, [peers(arrays, x, cut, apart) for x in values], [0])
    for far in (False, True):
        own = [c for c in cuts if c not in near and (c.unit >= arrays.threads.per_block) == far]
        values = _exchanged(arrays, combine, values, own, bits, far) if own else values
    return list(values)


def peers(arrays: Arrays, value: Any, cut: Cut, apart: Sequence[Cut] = ()) -> Array:
    """The values of all the threads along a cut, in each of them, along a new first dimension.

    The values may also differ along the cuts `apart`, which their layout does not show.
    """
    array = lift(value)
    own, *others = (
        layouts.along(c.count, [Cut(c.unit, c.count, 1, c.period)]) for c in (cut, *apart)
    )
    every = Array(arrays.filled(array, array.layout), (own, *others, *array.layout))
    every = convert.convert_layout(arrays, every, (layouts.along(cut.count), *every.layout[1:]))
    return Array(every.registers, (every.layout[0], *array.layout))


def _swapped(arrays: Arrays, value: Any, bit: int) -> Any:
    words = arrays.machine.shuffle(arrays.words(value), bit)
    return made(arrays.from_words(words, lift(value).dtype), lift(value).layout)


def _shuffled(
    arrays: Arrays, combine: Combine, values: Sequence[Any], bits: Sequence[int]
) -> Sequence[Any]:
    for bit in bits:
        values = combine([*values, *(_swapped(arrays, x, bit) for x in values)])
    return values


def _halved(arrays: Arrays, combine: Combine, values: Sequence[Any], bit: int) -> Sequence[Any]:
    """Two lanes each merge half of their cells, in half the shuffles. Empty if that cannot be."""
    layout = common([x.layout for x in values])
    dim = int(np.argmax(held(layout)))
    if (axis := layout[dim]) is None:
        return []
    stride, found = 1, None
    for digit in axis.digits:
        stride *= digit.count if isinstance(digit, Cut) else digit
        if isinstance(digit, int) and digit % 2 == 0:
            found = Cut(bit, 2, stride // 2, LANES_PER_WARP)
    if found is None:
        return []
    after = layouts.replaced(layout, dim, layouts.along(axis.extent, (*axis.cuts, found)))
    is_upper, digits = found.of(arrays.machine.thread()) == 1, found.digit(np.array(axis.offsets))
    kept, sent = [], []
    for x in (arrays.broadcast(x, layout) for x in values):
        low, high = (
            arrays.renamed(x, x.numbers.compress(digits == half, dim), after) for half in (0, 1)
        )
        kept.append(arrays.select(is_upper, high, low))
        sent.append(_swapped(arrays, arrays.select(is_upper, low, high), bit))
    return combine([*kept, *sent])


def _exchanged(
    arrays: Arrays,
    combine: Combine,
    values: Sequence[Any],
    cuts: Sequence[Cut],
    bits: list[int],
    far: bool,
) -> Sequence[Any]:
    """Lanes that hold the same value each read some of the peers, and then shuffle again."""
    machine = arrays.machine
    thread = arrays.machine.thread()
    total = math.prod(c.count for c in cuts)
    lanes = math.gcd(total, 1 << len(bits)) if total > _READ_ALONE else 1
    bits, count = bits[: lanes.bit_length() - 1], total // lanes
    helper = sum(indices.rem(indices.div(thread, bit), 2) << n for n, bit in enumerate(bits))
    first = thread - indices.rem(thread, arrays.threads.count) + indices.rem(thread, LANES_PER_WARP)
    every = [cut for cut in arrays.threads.cuts if cut.unit >= LANES_PER_WARP]
    first += sum(cut.of(thread) * cut.unit for cut in every if cut not in cuts)
    first -= sum(cut.of(thread) * cut.unit for cut in cuts if cut not in every)
    peer = machine.constants(range(0, total, lanes)) + arrays.repeated(jnp.int32(helper), count)
    places = indices.unravel(peer, [cut.count for cut in cuts])
    sources = arrays.repeated(first, count)
    sources += sum(place * cut.unit for place, cut in zip(places, cuts, strict=True))
    words, each = list(map(arrays.words, values)), list(map(lift, values))
    sizes, received, where = [array.numbers.size for array in each], [], {}
    for chunk in itertools.batched(range(sum(sizes)), EXCHANGED):
        buffer = arrays.exchanges[far] % 2
        received.append(machine.exchange(machine.pick(words, chunk), sources, far, buffer))
        arrays.exchanges[far] += 1
        where |= {
            key: n for n, key in enumerate(itertools.product(range(count), chunk), len(where))
        }
    gathered = []
    for array, size, end in zip(each, sizes, itertools.accumulate(sizes), strict=True):
        order = [where[key] for key in itertools.product(range(count), range(end - size, end))]
        registers = arrays.from_words(machine.pick(received, order), array.dtype)
        gathered.append(Array(registers, (layouts.along(count), *array.layout)))
    return _shuffled(arrays, combine, in_thread(arrays, combine, gathered, [0]), bits)
