"""Named axes, and spaces: an extent along each of some axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping


@dataclasses.dataclass(frozen=True, order=True)
class Axis:
    """One axis of a problem. Axes with the same name are the same axis."""

    name: str

    def __repr__(self) -> str:
        return self.name


def axes(names: str) -> tuple[Axis, ...]:
    """Makes one axis for each word: `M, N, K = axes("m n k")`."""
    if not isinstance(names, str):
        raise TypeError(f"axes: got {names!r}; give the names in one string, as in 'm n k'.")
    made = tuple(map(Axis, names.replace(",", " ").split()))
    require_distinct("axes", made)
    return made


def require_distinct(call: str, named: Iterable[Axis]) -> None:
    """Refuses anything but axes, each named once."""
    seen = set()
    for axis in named:
        if not isinstance(axis, Axis):
            raise TypeError(
                f"{call}: {axis!r} is not an axis; unpack what jtile.axes gives, as in "
                "M, N = jtile.axes('m n') or (M,) = jtile.axes('m')."
            )
        if axis in seen:
            raise ValueError(f"{call}: axis {axis} is named twice; name each axis once.")
        seen.add(axis)


class Space(Mapping[Axis, int]):
    """An ordered, hashable mapping from axes to extents."""

    def __init__(self, extents: Mapping[Axis, int] | Iterable[tuple[Axis, int]] = ()) -> None:
        self._extents = dict(extents)

    def __getitem__(self, axis: Axis) -> int:
        return self._extents[axis]

    def __iter__(self) -> Iterator[Axis]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and tuple(self.items()) == tuple(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return " ".join(f"{axis}={extent}" for axis, extent in self.items())

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(self._extents)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._extents.values())

    def only(self, kept: Iterable[Axis]) -> Space:
        """The extents of those of `kept` that this space has, in the order of `kept`."""
        return Space((axis, self[axis]) for axis in kept if axis in self)
