"""The geometry of windows that slide along one axis."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import core, export, lax

from pallas_kernels.space import indices


@dataclasses.dataclass(frozen=True)
class Window:
    """Tap t of place p, of `places`, is element `(stride * p + dilation * t + offset) / divisor`.

    There are `size` elements. In a convolution, a fraction is a hole between them. Elsewhere
    the quotient for the first tap is rounded down, and the taps are neighbours.
    """

    size: int
    places: int
    taps: int
    stride: int
    offset: int
    dilation: int = 1
    divisor: int = 1

    def exact(self, place: Any, tap: Any) -> Any:
        """The element, or -1 at a hole."""
        at = self.stride * place + self.dilation * tap + self.offset
        if self.divisor == 1:
            return at
        is_element = (at >= 0) & (indices.rem(at, self.divisor) == 0)
        return jnp.where(is_element, indices.div(at, self.divisor), -1)

    @property
    def inverse(self) -> Window:
        """For `exact`: the place whose tap t is a given element."""
        return Window(
            self.places,
            self.size,
            self.taps,
            self.divisor,
            -self.offset,
            -self.dilation,
            self.stride,
        )

    def first(self, place: Any) -> Any:
        """The first of a place's neighbouring elements."""
        whole, rest = divmod(self.offset, self.divisor)
        return indices.div(self.stride * place + rest, self.divisor) + whole

    @property
    def covering(self) -> Window:
        """For `first`: neighbouring places, among which are all that have a given element."""
        offset = (1 - self.taps) * self.divisor - self.offset + self.stride - 1
        taps = indices.cdiv(self.taps * self.divisor, self.stride)
        return Window(self.places, self.size, taps, self.divisor, offset, divisor=self.stride)

    @property
    def overflows(self) -> bool:
        reach = max(self.stride * self.places, self.divisor * self.size)
        return reach + abs(self.dilation) * self.taps + abs(self.offset) >= 2**30


def as_size(given: Any) -> Any:
    """A Python integer, unless it is symbolic."""
    return given if export.is_symbolic_dim(given) else operator.index(given)


def counts(call: str, name: str, given: Any, rank: int) -> tuple[int, ...]:
    """A positive integer for each spatial axis. None stands for ones."""
    try:
        found = (1,) * rank if given is None else tuple(map(operator.index, given))
    except TypeError:
        found = ()
    if len(found) != rank or min(found, default=1) < 1:
        raise ValueError(f"{call}: {name} is {given!r}; give {rank} positive integers.")
    return found


def pads(
    call: str, padding: Any, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """What is added before and after each spatial axis."""
    if isinstance(padding, str) and padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
        return [
            (as_size(a), as_size(b)) for a, b in lax.padtype_to_pads(sizes, spans, strides, padding)
        ]
    try:
        pairs: Any = padding
        found = [(operator.index(low), operator.index(high)) for low, high in pairs]
    except (TypeError, ValueError):
        found = []
    if len(found) != len(sizes):
        raise ValueError(
            f"{call}: padding is {padding!r}; give 'SAME', 'SAME_LOWER', 'VALID', or a pair of "
            f"integers for each of the {len(sizes)} spatial axes."
        )
    return found


def slide(
    size: int, taps: int, stride: int, pad: tuple[int, int], dilation: int = 1, divisor: int = 1
) -> Window:
    """The windows that fit an axis once it is dilated by `divisor` and padded."""
    room = core.max_dim(0, (size - 1) * divisor + 1) + sum(pad) - max(0, (taps - 1) * dilation + 1)
    return Window(
        size, core.max_dim(0, room // stride + 1), taps, stride, -pad[0], dilation, divisor
    )


def volume(windows: Sequence[Window], part: str) -> int:
    return math.prod(getattr(window, part) for window in windows)
