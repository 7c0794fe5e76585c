"""Attention's options, as functions of a query's index `i` and a key's index `j`.

An option names the arrays that it needs by `Operand`s. `Options.bound` puts values in their place:
a kernel's tiles and tables, or plain arrays. So the kernels and the plain-JAX definition run the
same code. The masks are in `masks`, and the functions of scores in `scores`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.tile import Axis

type Range = tuple[Any, Any]  # A start and a stop.

FAR = 2**31 - 1


@dataclass_transform(frozen_default=True)
def option[T](cls: type[T]) -> type[T]:
    """A frozen dataclass whose fields may hold `Operand`s."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for one of a call's arrays, whose axes are `letters` of `[b, h, t, s]`.

    A "scalar" has at most `b` and `h`, and is bound to its value. A "tile" is bound to a function
    that gives its values at the current cells. A "table" is bound to something that takes indices.
    """

    name: str
    letters: str
    kind: Literal["scalar", "tile", "table"]


class Mask:
    """Hides keys from queries. All but `sees` only save work."""

    def sees(self, i: jax.Array, j: jax.Array) -> jax.Array:
        raise NotImplementedError

    def hides_none(self, queries: Range, keys: Range) -> Any:
        """Whether a tile is sure to be all visible. A mask that has `kinds` leaves it to those."""
        return True

    def reach(self, axis: Axis, rows: Range) -> Range:
        """The range along queries or keys outside which `rows`, of the other, see nothing."""
        return 0, FAR

    def padding(self, axis: Axis) -> Range | None:
        """The range along an axis outside which the operands need not hold numbers."""
        return None

    def kinds(self) -> jax.Array | None:
        """Bound to plain arrays: each tile's kind, if no formula gives it."""
        return None


class Reading(NamedTuple):
    """A score's use of a float array: at `place(i, j)`, or with None, at the score's own cell."""

    name: str
    place: Callable[[Any, Any], list[Any]] | None
    slope: Any


class Score:
    """Changes the logits. It takes and gives them less a factor, which the softmax applies free."""

    @property
    def factor(self) -> Any:
        """What its results are yet to be multiplied by. With None, nothing: they may be huge."""
        return None

    def __call__(self, x: jax.Array, factor: Any, i: jax.Array, j: jax.Array) -> jax.Array:
        raise NotImplementedError

    def slopes(self, x: Any, factor: Any, y: Any, i: Any, j: Any) -> tuple[Any, list[Reading]]:
        """Given its result `y`, the derivatives by its input and by each float that it reads."""
        raise NotImplementedError


@option
class Places:
    """Where a piece of a sequence lies in the whole: from these firsts on, `stride` apart."""

    stride: int = 1
    query: Any = None
    key: Any = None

    def __call__(self, i: Any, j: Any) -> tuple[Any, Any]:
        if self.query is None:
            return i, j
        return i * self.stride + self.query, j * self.stride + self.key


WHOLE = Places()


@option
class Dropout:
    """Whether a weight is kept is a hash of its head's int32 `seed` and its place."""

    rate: float
    seed: Any
    places: Places = WHOLE

    def __call__(self, x: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        def mixed(x: jax.Array, multiplier: int) -> jax.Array:
            x ^= lax.shift_right_logical(x, np.int32(16))
            x *= np.uint32(multiplier).view(np.int32)
            return x ^ lax.shift_right_logical(x, np.int32(15))

        i, j = self.places(i, j)
        by_row = mixed(mixed(i + self.seed, 0x21F0AAAD) ^ self.seed, 0x735A2D97)
        by_column = mixed(j, 0x9E3779B1)
        bits = mixed(by_row + by_column, 0x7FEB352D) * np.uint32(0x846CA68B).view(np.int32)
        is_kept = bits >= np.int32(min(round(self.rate * 2**32), 2**32 - 1) - 2**31)
        return jnp.where(is_kept, x * (1 / (1 - self.rate)), 0)


@option
class Tiles:
    """Tables of the tiles to visit, over `[b, h]`, of which either may have size 1.

    Attributes:
        kinds: `[..., query tile, key tile]`.
        steps: `[..., row]`: the length of the walk of a block in that row of tiles.
        numbers: `[..., row, n]`: the nth tile that it visits.
    """

    kinds: Any
    steps: Any = None
    numbers: Any = None


@option
class Options:
    """Products are multiplied by `scale`, which is positive, and then go through the rest."""

    scale: Any
    scores: tuple[Score, ...] = ()
    masks: tuple[Mask, ...] = ()
    sink: Any = None
    dropout: Dropout | None = None
    gain: Any = 1.0  # Multiplies the output.
    tiles: Tiles | None = None

    @property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(x for x in jax.tree.leaves(self) if isinstance(x, Operand)))

    def bound(self, value: Callable[[Operand], Any]) -> Options:
        return jax.tree.map(lambda x: value(x) if isinstance(x, Operand) else x, self)

    @property
    def factor(self) -> Any:
        """What the last of the `logits` are yet to be multiplied by, as for a `Score`."""
        return self.scores[-1].factor if self.scores else self.scale

    def logits(self, x: jax.Array, i: Any, j: Any) -> Iterator[tuple[jax.Array, Any]]:
        """The products and each score's results, with their factors."""
        yield x, (factor := self.scale)
        for score in self.scores:
            x, factor = score(x, factor, i, j), 1.0 if score.factor is None else score.factor
            yield x, factor

    def sees(self, i: jax.Array, j: jax.Array) -> Any:
        return functools.reduce(operator.and_, (mask.sees(i, j) for mask in self.masks), True)

    def reach(self, axis: Axis, rows: Range, size: int) -> Range:
        starts, stops = zip((0, size), *(m.reach(axis, rows) for m in self.masks), strict=True)
        return _extreme(max, jnp.maximum, starts), _extreme(min, jnp.minimum, stops)


def _extreme(of_numbers: Any, of_arrays: Any, ends: tuple[Any, ...]) -> Any:
    known = of_numbers(end for end in ends if isinstance(end, int))
    return functools.reduce(of_arrays, (end for end in ends if not isinstance(end, int)), known)
