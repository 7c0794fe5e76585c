"""Folds: in a thread's own registers, then by shuffles, then through shared memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.layout.arrays import (
    Array,
    Arrays,
    AxisLayout,
    Cut,
    Layout,
    held,
    lift,
    made,
)
from pallas_kernels.targets.hopper.layout.machine import EXCHANGED

type Combine = Callable[[Sequence[Any]], Sequence[Any]]  # Of the arrays of two values, in a row.

_READ_ALONE = 4  # Up to this many partial results, one lane reads them all.


class Reductions:
    """For threads of which `group` share a tile, cut by `cuts`, in blocks of `threads`."""

    def __init__(self, arrays: Arrays, cuts: Collection[Cut], threads: int, group: int) -> None:
        self.arrays, self.machine = arrays, arrays.machine
        self.cuts, self.threads, self.group = cuts, threads, group
        self.exchanges = {False: 0, True: 0}  # So far, in the block and in the cluster.

    @contextlib.contextmanager
    def optional(self) -> Iterator[None]:
        """Around code that runs any number of times: it leaves the same buffers free."""
        before = dict(self.exchanges)
        yield
        for far, count in before.items():
            if (self.exchanges[far] - count) % 2:
                self.machine.barrier(far)
        self.exchanges = before

    def is_first(self, kept: Collection[Cut]) -> jax.Array:
        """Picks one of the threads that `kept` does not tell apart."""
        thread = self.machine.thread()
        return indices.rem(thread, self.group) == sum(cut.of(thread) * cut.unit for cut in kept)

    def own(
        self, combine: Combine, values: Sequence[Any], spreads: Layout, dims: Sequence[int]
    ) -> list[Any]:
        """Folds a thread's cells along `dims`, which go. `spreads` has what lies along them."""
        arrays = self.arrays
        along = tuple(spread if dim in dims else None for dim, spread in enumerate(spreads))
        if not dims:
            return list(values)
        values = [arrays.broadcast(x, along) for x in values]
        for dim in dims:
            spare = []
            while (count := held(values[0].spreads)[dim]) > 1:
                half = count // 2
                spare += [[arrays.taken(x, dim, [count - 1]) for x in values]] if count % 2 else []
                halves = range(half), range(half, 2 * half)
                values = combine([arrays.taken(x, dim, each) for each in halves for x in values])
            values = [arrays.taken(x, dim, [0]) for x in values]
            values = functools.reduce(lambda a, b: combine([*a, *b]), spare, values)
        return [
            made(x.registers, tuple(s for dim, s in enumerate(x.spreads) if dim not in dims))
            for x in values
        ]

    def across(self, combine: Combine, values: Sequence[Any], cuts: Collection[Cut]) -> list[Any]:
        """Merges the values of the threads that `cuts` tell apart, and gives each the result."""
        near = [cut for cut in cuts if cut.unit < LANES_PER_WARP]
        if odd := [cut for cut in near if (cut.unit * cut.count).bit_count() > 1]:
            raise ValueError(
                f"lanes: an array is reduced over {odd[0].count} lanes that are {odd[0].unit} "
                "apart, but shuffles pair lanes by their bits; use powers of two as counts."
            )
        bits = sorted(cut.unit << n for cut in near for n in range(cut.count.bit_length() - 1))
        values = self._shuffled(combine, values, bits)
        for far in (False, True):
            own = [c for c in cuts if c not in near and (c.unit >= self.threads) == far]
            values = self._exchanged(combine, values, own, bits, far) if own else values
        return list(values)

    def _shuffled(
        self, combine: Combine, values: Sequence[Any], bits: Sequence[int]
    ) -> Sequence[Any]:
        def theirs(bit: int, value: Any) -> Any:
            words = self.machine.shuffle(self._words(value), bit)
            return made(_from_words(words, lift(value, 0).registers.dtype), lift(value, 0).spreads)

        for bit in bits:
            values = combine([*values, *(theirs(bit, x) for x in values)])
        return values

    def _exchanged(
        self,
        combine: Combine,
        values: Sequence[Any],
        cuts: Sequence[Cut],
        bits: list[int],
        far: bool,
    ) -> Sequence[Any]:
        """Lanes that hold the same value each read some of the peers, and then shuffle again."""
        machine, thread, peers = (
            self.machine,
            self.machine.thread(),
            math.prod(c.count for c in cuts),
        )
        lanes = math.gcd(peers, 1 << len(bits)) if peers > _READ_ALONE else 1
        bits, count = bits[: lanes.bit_length() - 1], peers // lanes
        helper = sum(indices.rem(indices.div(thread, bit), 2) << n for n, bit in enumerate(bits))
        others = (c for c in self.cuts if c.unit >= LANES_PER_WARP and c not in cuts)
        first = thread - indices.rem(thread, self.group) + indices.rem(thread, LANES_PER_WARP)
        first += sum(cut.of(thread) * cut.unit for cut in others)
        peer = machine.constants(range(0, peers, lanes)) + machine.pick(
            [jnp.int32(helper)], [0] * count
        )
        places = indices.unravel(peer, [cut.count for cut in cuts])
        sources = machine.pick([first], [0] * count)
        sources += sum(place * cut.unit for place, cut in zip(places, cuts, strict=True))
        words, arrays = list(map(self._words, values)), [lift(x, 0) for x in values]
        sizes = [array.numbers.size for array in arrays]
        chunks, received, where = list(itertools.batched(range(sum(sizes)), EXCHANGED)), [], {}
        for chunk in chunks:
            received.append(
                machine.exchange(machine.pick(words, chunk), sources, far, self.exchanges[far] % 2)
            )
            self.exchanges[far] += 1
            where |= {
                key: n for n, key in enumerate(itertools.product(range(count), chunk), len(where))
            }
        gathered = []
        for array, size, end in zip(arrays, sizes, itertools.accumulate(sizes), strict=True):
            order = [where[key] for key in itertools.product(range(count), range(end - size, end))]
            registers = _from_words(machine.pick(received, order), array.registers.dtype)
            gathered.append(Array(registers, (AxisLayout.whole(count), *array.spreads)))
        return self._shuffled(combine, self.own(combine, gathered, gathered[0].spreads, [0]), bits)

    def _words(self, value: Any) -> jax.Array:
        registers = self.arrays.filled(value, lift(value, 0).spreads)
        if registers.dtype == jnp.bool:
            return jnp.where(
                registers, self.machine.pick([jnp.int32(1)], [0] * lift(value, 0).numbers.size), 0
            )
        return lax.bitcast_convert_type(registers.astype(_wide(registers.dtype)), jnp.int32)


def _wide(dtype: Any) -> Any:
    if dtype.itemsize == 4:
        return dtype
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _from_words(words: jax.Array, dtype: Any) -> jax.Array:
    return (
        words != 0
        if dtype == jnp.bool
        else lax.bitcast_convert_type(words, _wide(dtype)).astype(dtype)
    )
