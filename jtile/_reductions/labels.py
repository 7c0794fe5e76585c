"""Lays arrays with labelled axes over as few of a kernel's axes as reshapes allow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.core

from jtile._operands import MAX_AXIS
from jtile._operations import Labels, join_neighbours
from pallas_kernels.space.axes import Axis, Space


@dataclasses.dataclass(frozen=True)
class Laid:
    """`axes` for each array, and `sizes` in the order of the largest."""

    axes: list[tuple[Axis, ...]]
    sizes: Space
    groups: Mapping[Axis, Labels]

    def of(self, labels: Collection[int]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.sizes if set(self.groups[axis]) & set(labels))

    def shaped(self, number: int, x: jax.Array) -> jax.Array:
        return x.reshape(self.sizes.only(self.axes[number]).shape)


def lay(arrays: Sequence[Labels], sizes: Mapping[int, int], together: Labels = ()) -> Laid:
    """Labels that are `together` join only each other."""
    every = [[label for label in own if sizes[label] > 1] for own in (*arrays, together)]
    grouped = join_neighbours(every, ())
    huge = [
        g for groups in grouped for g in groups if math.prod(map(sizes.__getitem__, g)) > MAX_AXIS
    ]
    grouped = join_neighbours(every, [label for group in huge for label in group])[:-1]
    ordered = dict.fromkeys(
        group for own in sorted(grouped, key=len, reverse=True) for group in own[::-1]
    )
    groups = {Axis(f"x{number}"): group for number, group in enumerate(list(ordered)[::-1] or [()])}
    names = {group: axis for axis, group in groups.items()}
    return Laid(
        [tuple(names[group] for group in own) for own in grouped],
        Space((axis, math.prod(sizes[label] for label in group)) for axis, group in groups.items()),
        groups,
    )


def dimension(call: str, axis: Any, rank: int) -> int:
    """One of an array's axes, counted from the first."""
    if (
        isinstance(axis, bool)
        or not hasattr(axis, "__index__")
        or isinstance(axis, jax.core.Tracer)
    ):
        raise TypeError(f"{call}: axis is {axis!r}; give a static integer.")
    if not -rank <= axis < rank:
        raise ValueError(
            f"{call}: axis is {axis}, and the array has {rank} axes; give one of those."
        )
    return int(axis) % rank


def dimensions(call: str, axis: Any, rank: int) -> Labels:
    """The same for one axis, several, or with None all."""
    if axis is None:
        return tuple(range(rank))
    dims = [
        dimension(call, each, rank) for each in (axis if isinstance(axis, Sequence) else [axis])
    ]
    if len(set(dims)) < len(dims):
        raise ValueError(f"{call}: axis is {axis}, which names one twice; name each once.")
    return tuple(sorted(dims))
