"""Layouts: which thread holds which cell of an array, and in which register.

An index along a dimension is read as a mixed-radix number. A `Cut` gives one of its digits to the
threads, and the digits that are left number a thread's own registers. For example, wgmma cuts its
columns with a stride of 2 over 4 lanes, so lane 1 holds columns 2, 3, 10, 11, 18 and so on.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.arch import ATOM, THREADS, WGMMA_ROWS

_FEW_CELLS = 64  # A new array leaves threads idle only if each then holds at most this many.


@dataclasses.dataclass(frozen=True)
class Cut:
    """`count` sets of threads, whose numbers are `unit` apart, hold cells that are `stride` apart.

    The pattern starts again every `period` threads, with each warp say, even if `count` is one such
    as 5 that leaves lanes over. Those lanes repeat the work of others.
    """

    unit: int
    count: int
    stride: int
    period: int

    def of(self, thread: Any) -> Any:
        """Which of the sets a thread is in."""
        return indices.rem(indices.div(indices.rem(thread, self.period), self.unit), self.count)

    def digit(self, index: Any) -> Any:
        """Which of the sets holds an index."""
        return indices.rem(indices.div(index, self.stride), self.count)

    def overlaps(self, others: Iterable[Cut]) -> bool:
        """Whether it tells apart the same threads as another, so that no layout can have both."""
        top = self.unit * self.count
        return any(cut.unit < top and self.unit < cut.unit * cut.count for cut in others)

    def split(self, low: int) -> tuple[Cut, Cut]:
        """The two cuts, of `low` sets and of the rest, that together are this one."""
        high = Cut(self.unit * low, self.count // low, self.stride * low, self.period)
        return dataclasses.replace(self, count=low), high


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """How the `extent` indices of one dimension are dealt out to threads.

    The cuts need not divide the extent. Cells past it are padding, and may hold anything.
    """

    extent: int
    cuts: tuple[Cut, ...] = ()

    def __post_init__(self) -> None:
        vars(self).update(cuts=tuple(sorted(self.cuts, key=lambda cut: cut.stride)))

    @property
    def reach(self) -> int:
        """The cuts' pattern repeats after this many indices."""
        return self.cuts[-1].stride * self.cuts[-1].count if self.cuts else 1

    @property
    def padded(self) -> int:
        return indices.round_up(self.extent, self.reach)

    @property
    def cells(self) -> int:
        """How many indices one thread holds."""
        return self.padded // math.prod(cut.count for cut in self.cuts)

    @property
    def digits(self) -> list[int | Cut]:
        """From the lowest: each cut, and the count of each digit that numbers registers."""
        digits, reach = [], 1
        for cut in self.cuts:
            digits += [cut.stride // reach, cut]
            reach = cut.stride * cut.count
        return [digit for digit in (*digits, self.padded // reach) if digit != 1]

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """A thread's indices, counted from its `start`."""
        every = np.arange(self.padded)
        for cut in self.cuts:
            every = every[cut.digit(every) == 0]
        return tuple(every.tolist())

    def start(self, thread: Any) -> Any:
        return sum(cut.of(thread) * cut.stride for cut in self.cuts)

    @property
    def run(self) -> int:
        """A thread's indices come in aligned runs of this many neighbours."""
        return self.cuts[0].stride if self.cuts else self.extent


# None along a dimension on which all cells are equal, which takes no registers.
type Layout = tuple[AxisLayout | None, ...]


def along(extent: int, cuts: Iterable[Cut] = ()) -> AxisLayout | None:
    return AxisLayout(extent, tuple(cuts)) if extent > 1 else None


def held(layout: Layout) -> tuple[int, ...]:
    """The shape of one thread's share. Its registers are in row-major order."""
    return tuple(axis.cells if axis else 1 for axis in layout)


def cuts_of(layout: Iterable[AxisLayout | None]) -> list[Cut]:
    return [cut for axis in layout if axis for cut in axis.cuts]


def replaced(layout: Layout, dim: int, axis: AxisLayout | None) -> Layout:
    return (*layout[:dim], axis, *layout[dim + 1 :])


def only(layout: Layout, dim: int) -> Layout:
    return replaced((None,) * len(layout), dim, layout[dim])


def coordinates(layout: Layout, threads: int) -> list[np.ndarray]:
    """For each dimension, a table by thread and register of the index that is held."""
    thread, tables = np.arange(threads)[:, None], []
    places = np.indices(held(layout)).reshape(len(layout), -1)
    for axis, place in zip(layout, places, strict=True):
        index = axis.start(thread) + np.array(axis.offsets)[place] if axis else 0
        tables.append(np.broadcast_to(index, (threads, len(place))))
    return tables


WGMMA_ROW_CUTS = (
    Cut(unit=4, count=8, stride=1, period=LANES_PER_WARP),
    Cut(unit=LANES_PER_WARP, count=4, stride=16, period=THREADS),
)
WGMMA_COLUMN_CUTS = (Cut(unit=1, count=4, stride=2, period=LANES_PER_WARP),)
WGMMA_CUTS = WGMMA_ROW_CUTS, WGMMA_COLUMN_CUTS


def wgmma(shape: Sequence[int]) -> Layout:
    """The layout of an accumulator of wgmma, and of a left operand in registers."""
    return tuple(map(along, shape, WGMMA_CUTS))


def fits_wgmma(shape: Sequence[int]) -> bool:
    """Whether a tile fills wgmma's layout, with no padding."""
    return len(shape) == 2 and shape[0] % WGMMA_ROWS == 0 and shape[1] % ATOM == 0


def sides(extent: int) -> dict[int, AxisLayout]:
    """A vector's layout along wgmma's rows (0) and along its columns (1), where it fills those."""
    both = (AxisLayout(extent, cuts) for cuts in WGMMA_CUTS)
    return {side: axis for side, axis in enumerate(both) if axis.padded == extent}


@dataclasses.dataclass(frozen=True)
class Threads:
    """The threads that share one tile. By default, one warpgroup.

    Attributes:
        count: How many they are. They may be a part of a block, or span a cluster.
        per_block: How many threads meet at one barrier and share one piece of shared memory.
        cuts: Every way in which they can be told apart.
        axes: The layouts that the levels give to axes. With none, wgmma's layout is preferred.
    """

    count: int = THREADS
    per_block: int = THREADS
    cuts: tuple[Cut, ...] = tuple(itertools.chain(*WGMMA_CUTS))
    axes: tuple[AxisLayout, ...] | None = None

    @property
    def tiles_per_block(self) -> int:
        return max(1, self.per_block // self.count)

    def natural(self, shape: Sequence[int], given: Layout | None = None) -> Layout:
        """A layout for a new array, like those that it is likely to meet. It keeps any `given`."""
        layout = tuple(given or (None,) * len(shape))
        new = [dim for dim, extent in enumerate(shape) if extent > 1 and not layout[dim]]
        for dim in reversed(new):
            cuts = [
                cut
                for cut in self._preferred(shape, dim)
                if cut.stride * cut.count <= shape[dim] and not cut.overlaps(cuts_of(layout))
            ]
            layout = replaced(layout, dim, along(shape[dim], cuts))
        return self._thinned(layout, new)

    def _preferred(self, shape: Sequence[int], dim: int) -> Sequence[Cut]:
        if self.axes is not None:
            return next((axis.cuts for axis in self.axes if axis.extent == shape[dim]), ())
        if len(shape) == 1:  # Along the rows, a vector takes an eighth of the registers.
            return WGMMA_COLUMN_CUTS if shape[0] % WGMMA_ROWS else WGMMA_ROW_CUTS
        return {len(shape) - 2: WGMMA_ROW_CUTS, len(shape) - 1: WGMMA_COLUMN_CUTS}.get(dim, ())

    def frugal(self, layout: Layout) -> Layout:
        """`layout`, unless padding or idle threads make it take far too many registers."""
        if (cells := math.prod(held(layout))) <= _FEW_CELLS:
            return layout
        other = self.natural([axis.extent if axis else 1 for axis in layout])
        return other if cells > 2 * math.prod(held(other)) else layout

    def _thinned(self, layout: Layout, dims: Sequence[int]) -> Layout:
        """While a thread holds many cells, shares one of `dims` among threads that repeat it."""
        for cut in self.cuts:
            shape = held(layout)
            if dims and math.prod(shape) > _FEW_CELLS and not cut.overlaps(cuts_of(layout)):
                dim = max(dims, key=shape.__getitem__)
                if (axis := layout[dim]) and axis.extent > axis.reach:
                    cuts = (*axis.cuts, dataclasses.replace(cut, stride=axis.reach))
                    layout = replaced(layout, dim, along(axis.extent, cuts))
        return layout

    def joined(self, layouts: Sequence[Layout]) -> Layout:
        """The layout in which arrays meet: the first one's, and for the rest what fits with it."""
        layout, shape = layouts[0], [1] * len(layouts[0])
        for dim, axis in (pair for other in layouts[1:] for pair in enumerate(other)):
            if axis and not layout[dim]:
                shape[dim] = axis.extent
                if not any(cut.overlaps(cuts_of(layout)) for cut in axis.cuts):
                    layout = replaced(layout, dim, axis)
        return self.natural(shape, layout)
