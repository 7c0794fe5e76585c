"""What one step of the grid holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Digit
from pallas_kernels.targets import ir


@dataclasses.dataclass(frozen=True)
class Memory:
    """One grid step's refs. `starts` says where along each axis the operands' blocks begin."""

    refs: Mapping[ir.Operand, Any]
    starts: Mapping[Axis, Index]
    accumulators: Mapping[ir.Accumulator, Any]
    merged: Mapping[ir.Accumulator, Any]  # Running totals of partials, by the `members`.
    members: tuple[Digit, ...]
    can_gather: bool  # A TPU cannot.

    def start(self, origin: Index, part: ir.Operand, axis: Axis, held: int) -> Index:
        """Where an index of the problem lies in the block of an operand, or of one of its parts."""
        is_whole = held == part.shape[(part.axes or ()).index(axis)]
        return origin - (0 if is_whole else self.starts[axis])
