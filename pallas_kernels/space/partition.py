"""Levels applied to a problem of known size.

Each cut of an axis is one digit of a mixed-radix number, and an element's index is
`sum(digit value * digit stride) + offset in the leaf`. A worker is a choice of values for the
distributed digits; it walks the others. All placement follows from that.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.groups import Groups
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import CAPACITY, Count, Cut, Level, Scope
from pallas_kernels.space.levels import Levels

_MAX_INDEX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Digit:
    """One level's part in the index along one axis."""

    axis: Axis
    depth: int  # The level's place, counted from the leaf.
    scope: Scope
    count: int
    stride: int
    reversed: bool = False
    stated: bool = True  # Whether the count was given as a number.
    is_open: bool = False  # Whether groups decide its values, which may then pass `count`.


type Position = Mapping[Digit, Index]  # A digit that is left out is zero.
type Bounds = Mapping[Axis, tuple[Index, Index]]
type Lists = Mapping[Axis, tuple[Index, Callable[[Index], Index]]]  # How many tiles, and the nth.


@dataclasses.dataclass(frozen=True)
class Partition:
    """`levels` over a problem whose axes have `sizes`, all of them positive."""

    levels: Levels
    sizes: Space
    groups: Groups | None = None

    def __post_init__(self) -> None:
        if self.groups:
            self._check_groups(self.groups)
        for axis in self.levels.tile:
            if axis not in self.sizes:
                raise ValueError(f"levels: no operand has axis {axis}; remove it from the levels.")
        for axis, size in self.sizes.items():
            covered = self.reach(axis, self.digits)
            if covered < size:
                raise ValueError(
                    f"levels: they cover {covered} of the {size} elements of {axis}; "
                    f"walk it with walk_every({axis}) or deal it out with blocks({axis})."
                )
            if covered > _MAX_INDEX:
                raise ValueError(
                    f"levels: the tiles of {axis} reach index {covered}, and the most is "
                    f"{_MAX_INDEX}; split the axis in two."
                )

    def _check_groups(self, groups: Groups) -> None:
        top, cuts = self.levels._levels[-1:], self.levels._cuts_of(groups.axis)
        if not top or groups.by not in top[0].batches or not cuts:
            raise ValueError(
                f"levels: {groups.axis} is ragged, so they must cut it and take its groups as "
                f"batches; add it to a walk or to the blocks, and add batches={groups.by}."
            )
        if top[0].shared_by or any(cut.reversed for _, cut in cuts):
            raise ValueError(
                f"levels: the number of tiles of {groups.axis} is not known until run time, so "
                "they cannot be reversed or shared_by; drop that."
            )

    @functools.cached_property
    def ragged_digit(self) -> Digit | None:
        """The launch's cut of the ragged axis, whose count then depends on the group."""
        axis = self.groups and self.groups.axis
        return next((d for d in self.launch_digits if d.axis == axis and not d.stated), None)

    def told_by(self, axes: Collection[Axis]) -> tuple[Axis, ...]:
        """The axes whose indices follow from those along `axes`: a row tells its group."""
        by = [self.groups.by] if self.groups and self.groups.axis in axes else []
        return (*axes, *by)

    def is_ragged(self, axis: Axis | None) -> bool:
        return self.groups is not None and axis == self.groups.axis

    @functools.cached_property
    def digits(self) -> tuple[Digit, ...]:
        """Every digit, by level from the leaf up, and within a level in the order named."""
        found = [digit for axis in self.levels.tile for digit in self._digits_of(axis)]

        def place(digit: Digit) -> tuple[int, int]:
            level = self.levels._levels[digit.depth]
            return digit.depth, (*level.batches, *level.axes).index(digit.axis)

        return tuple(sorted(found, key=place))

    def _cuts_by_significance(self, axis: Axis) -> list[tuple[int, Scope, Cut]]:
        cuts: list[tuple[int, Scope, Cut]] = []
        for depth, level in enumerate(self.levels._levels):
            batches = (Cut(batch, Count.ALL) for batch in level.batches)
            for cut in (cut for cut in (*batches, *level.cuts) if cut.axis == axis):
                if cut.count is Count.TURNS:
                    lanes = CAPACITY[Scope.LANES] // self.levels._workers(Scope.LANES)
                    cuts.append((depth, Scope.LANES, dataclasses.replace(cut, count=lanes)))
                    cuts.append((depth, Scope.WALK, Cut(axis, Count.ALL)))
                elif cut.interleaved:
                    walk = max(i for i, (_, scope, _) in enumerate(cuts) if scope is Scope.WALK)
                    cuts.insert(walk, (depth, level.scope, cut))
                else:
                    cuts.append((depth, level.scope, cut))
        return cuts

    def _digits_of(self, axis: Axis) -> Iterable[Digit]:
        cuts = self._cuts_by_significance(axis)
        size, stride = self.sizes[axis], self.levels.tile[axis]
        stated = stride * math.prod(c.count for _, _, c in cuts if isinstance(c.count, int))
        for depth, scope, cut in cuts:
            is_stated = isinstance(cut.count, int)
            count = cut.count if isinstance(cut.count, int) else indices.cdiv(size, stated)
            level = self.levels._levels[depth]
            if not level.overhang and size % (stride * count):
                raise level.refusal(
                    f"{count} tiles of {stride} do not divide the {size} elements of {axis}",
                    "allow overhang, or pad the operands",
                )
            if scope is Scope.BLOCKS:  # No block is launched for a run that starts past the edge.
                count = min(count, indices.cdiv(size, stride))
            is_open = scope is Scope.BLOCKS and not is_stated
            is_open = (
                is_open and self.groups is not None and axis in (self.groups.axis, self.groups.by)
            )
            yield Digit(axis, depth, scope, count, stride, cut.reversed, is_stated, is_open)
            stride *= count

    def level_of(self, digit: Digit) -> Level:
        return self.levels._levels[digit.depth]

    def of(self, scope: Scope) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.scope is scope)

    def reach(self, axis: Axis, free: Iterable[Digit]) -> int:
        """From the first element to past the last, as the `free` digits take all their values."""
        leaf = self.levels.tile.get(axis, self.sizes[axis])
        return leaf + sum((d.count - 1) * d.stride for d in free if d.axis == axis)

    def overhangs(self, axis: Axis) -> bool:
        """Whether some tile reaches past the edge of `axis`."""
        if self.groups and (
            axis == self.groups.axis or (axis == self.groups.by and self.ragged_digit)
        ):
            return True
        return self.reach(axis, self.digits) > self.sizes[axis]

    @property
    def is_by_threads(self) -> bool:
        """Whether the levels, and not wgmma, say which thread holds which cell."""
        return bool(self.levels._of(Scope.LANES) or self.levels._of(Scope.WARPS))

    @functools.cached_property
    def _layout_depth(self) -> int:
        """How many levels only choose a register layout.

        Those are lanes and warps, all beneath them, and warpgroups and clusters right above.
        """
        depth = 0
        for number, level in enumerate(self.levels._levels, 1):
            is_inner = level.scope in (Scope.LANES, Scope.WARPS)
            continues = level.scope in (Scope.WARPGROUPS, Scope.CLUSTER) and 0 < depth == number - 1
            depth = number if (is_inner or continues) and not level.is_launch else depth
        return depth

    @functools.cached_property
    def layout(self) -> tuple[Digit, ...]:
        """The digits that lie inside the tile."""
        return tuple(digit for digit in self.digits if digit.depth < self._layout_depth)

    @functools.cached_property
    def tile(self) -> Space:
        """The tile that a kernel's body computes on: the leaf, times the register layout."""
        return Space((axis, self.reach(axis, self.layout)) for axis in self.sizes)

    @functools.cached_property
    def walks(self) -> tuple[Walk, ...]:
        """The walks that a kernel's body takes, outermost first."""
        return tuple(
            Walk(self, level, tuple(digit for digit in self.digits if digit.depth == depth))
            for depth, level in reversed(list(enumerate(self.levels._levels)))
            if level.scope is Scope.WALK and depth >= self._layout_depth
        )

    @property
    def launch_digits(self) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if self.level_of(digit).is_launch)

    def span(self, axis: Axis, position: Position) -> tuple[Index, Index]:
        """The range along `axis` of all the members of a block or cluster at `position`."""
        placing = (Scope.BLOCKS, Scope.WALK)
        fixed = {d: i for d, i in position.items() if d.scope in placing or d in self.launch_digits}
        start = origin(axis, fixed)
        reach = self.reach(axis, (digit for digit in self.digits if digit not in fixed))
        return start, indices.minimum(start + reach, self.sizes[axis])


@dataclasses.dataclass(frozen=True)
class Walk:
    """A level whose tiles one worker takes in sequence."""

    partition: Partition = dataclasses.field(repr=False)
    level: Level
    digits: tuple[Digit, ...]

    @property
    def length(self) -> int:
        return math.prod(digit.count for digit in self.digits)

    def steps(self, position: Position, bounds: Bounds, lists: Lists | None = None) -> Steps:
        """The steps of the worker at `position` that touch the array and `bounds`, or are listed.

        Warpgroups beneath the walk share its stages, so they all get the same steps.
        """
        lists = lists or {}
        partition, depth = self.partition, self.digits[0].depth
        above = {digit: index for digit, index in position.items() if digit.depth > depth}
        beneath = [digit for digit in partition.digits if digit.depth < depth]
        firsts, counts = [], []
        for digit in self.digits:
            axis, size = digit.axis, partition.sizes[digit.axis]
            first, last = 0, digit.count
            if axis in lists:
                last = indices.maximum(lists[axis][0], 0)
            elif axis in bounds or partition.overhangs(axis):
                start, stop = bounds.get(axis, (0, size))
                base = origin(axis, above)
                last = indices.minimum(
                    last, indices.cdiv(indices.maximum(stop - base, 0), digit.stride)
                )
                if axis in bounds:
                    behind = start - base - partition.reach(axis, beneath) + digit.stride
                    first = indices.div(indices.maximum(behind, 0), digit.stride)
                    last = indices.select(start < stop, indices.maximum(last, first), first)
            firsts.append(first)
            counts.append(last - first)
        if partition.groups and partition.ragged_digit:
            by = partition.groups.by
            counts[0] = indices.select(origin(by, above) < partition.sizes[by], counts[0], 0)
        return Steps(self.digits, tuple(firsts), tuple(counts), lists)


@dataclasses.dataclass(frozen=True)
class Steps:
    """A box of a walk's tiles, numbered in the order that they are taken."""

    digits: tuple[Digit, ...]
    firsts: tuple[Index, ...]
    counts: tuple[Index, ...]
    lists: Lists

    @property
    def length(self) -> Index:
        return functools.reduce(lambda a, b: a * b, self.counts)

    def position(self, step: Index) -> Position:
        taken = zip(
            self.digits, self.firsts, self.counts, indices.unravel(step, self.counts), strict=True
        )
        position = {d: first + (count - 1 - i if d.reversed else i) for d, first, count, i in taken}
        for digit in (digit for digit in self.digits if digit.axis in self.lists):
            tile = self.lists[digit.axis][1](position[digit])
            position[digit] = indices.minimum(indices.maximum(tile, 0), digit.count - 1)
        return position


def origin(axis: Axis, position: Position) -> Index:
    """The index along `axis` of the first element of the tile at `position`."""
    own = ((d, i) for d, i in position.items() if d.axis == axis)
    terms = [i * d.stride if d.stride > 1 else i for d, i in own if d.count > 1 or d.is_open]
    return sum(terms[1:], terms[0]) if terms else 0


def place(digits: tuple[Digit, ...], worker: Index) -> Position:
    """The position of a numbered worker among those that `digits` tell apart, row-major."""
    values = indices.unravel(worker, [digit.count for digit in digits])
    return {d: d.count - 1 - i if d.reversed else i for d, i in zip(digits, values, strict=True)}


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.count for digit in digits)
