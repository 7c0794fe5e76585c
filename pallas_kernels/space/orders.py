"""The orders in which a level deals out its tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index


@dataclasses.dataclass(frozen=True)
class RowMajor:
    """The last axis named varies fastest."""

    def _unravel(self, index: Index, counts: Sequence[Index]) -> tuple[Index, ...]:
        return indices.unravel(index, counts)

    def __str__(self) -> str:
        return "row-major"


@dataclasses.dataclass(frozen=True)
class Snake:
    """Down a band that is `width` tiles of the last axis wide, then up the next band.

    Blocks that run at the same time then read few distinct rows and columns, which stay in L2.
    A band runs `down` the last axis but one, or a named one: all after that then make its width.
    """

    width: int
    down: Axis | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.width, int) or self.width < 1:
            raise ValueError(f"Snake: the width is {self.width!r}; give a positive integer.")

    def _unravel(self, index: Index, counts: Sequence[Index]) -> tuple[Index, ...]:
        is_wide = len(counts) > 1 and indices.is_static(counts[-1]) and counts[-1] > self.width
        if not is_wide or (indices.is_static(counts[-2]) and counts[-2] == 1):
            return indices.unravel(index, counts)
        *outer, rows, columns = counts
        *outer_at, index = indices.unravel(index, (*outer, rows * columns))
        band, index = indices.div(index, rows * self.width), indices.rem(index, rows * self.width)
        row = indices.div(index, self.width)
        column = indices.rem(index, self.width)
        if narrow := columns % self.width:
            in_last = band == columns // self.width
            row = indices.select(in_last, indices.div(index, narrow), row)
            column = indices.select(in_last, indices.rem(index, narrow), column)
        row = indices.select(indices.rem(band, 2) == 1, rows - 1 - row, row)
        return (*outer_at, row, band * self.width + column)

    def __str__(self) -> str:
        return f"snake of {self.width}" + f" down {self.down}" * bool(self.down)


type Order = RowMajor | Snake
