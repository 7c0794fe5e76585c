"""Paged axes: a table says where in a pool each run of an axis lies."""

from __future__ import annotations

import dataclasses

from pallas_kernels.space.axes import Axis, require_distinct


@dataclasses.dataclass(frozen=True)
class Pages:
    """In place of an operand's axes: it is a table `[by, page number]` of pages along `axis`.

    Every input with that axis is then a pool, which has two dimensions for it: pages, and the
    elements of one. Pools are read-only, and an entry outside a pool is clamped to it.
    """

    axis: Axis
    by: Axis

    def __post_init__(self) -> None:
        require_distinct("Pages", (self.axis, self.by))
