"""Shares: who holds only a partial result for an operand, derived from the levels."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit, Partition


@dataclasses.dataclass(frozen=True)
class Share:
    """What each worker holds of an operand.

    Attributes:
        partial: The scopes across which results must be merged, innermost first.
        digits: The cuts that cause it: those of axes that the operand lacks.
        idle: Such cuts whose first worker has the whole axis. They split nothing; it alone writes.
        lane_mask: The lane bits in which lanes that merge with each other differ.
        lanes: How many lanes of a warp the levels tell apart. The others repeat their work.
        warps: The cuts that tell the warps of a warpgroup apart.
    """

    partial: tuple[Scope, ...]
    digits: tuple[Digit, ...]
    idle: tuple[Digit, ...]
    lane_mask: int
    lanes: int
    warps: tuple[Digit, ...]

    def across(self, scope: Scope) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.scope is scope)

    def writes(self, lane: Index, warp: Index) -> Index:
        """Whether this lane is the one, of all that merge or repeat its cells, to write them."""
        writes = (lane < self.lanes) & (lane & self.lane_mask == 0)
        writes &= warp < partitions.count(self.warps)
        for digit, value in partitions.place(self.warps, warp).items():
            writes &= (value == 0) | (digit not in self.digits + self.idle)
        return writes

    def __str__(self) -> str:
        return f"partial across {', '.join(map(str, self.partial))}" if self.partial else "whole"


def share(partition: Partition, axes: Collection[Axis]) -> Share:
    """The share of an operand with `axes`: cutting an axis that it lacks leaves partials."""
    launch, axes = partition.launch_digits, partition.told_by(axes)
    lacking = [d for d in partition.digits if d.scope and d.axis not in axes and d.count > 1]
    splits = tuple(digit for digit in lacking if digit.stride < partition.sizes[digit.axis])
    idle = tuple(digit for digit in lacking if digit not in splits)
    scopes = {Scope.BLOCKS if digit in launch else digit.scope for digit in splits}
    if any(level.shared_by and level.shared_by > 1 for level in partition.levels.levels):
        walked = [digit for walk in partition.walks for digit in walk.digits]
        if any(digit.axis not in axes and digit.count > 1 for digit in walked):
            scopes.add(Scope.BLOCKS)
    lanes = tuple(digit for digit in partition.of(Scope.LANES) if digit not in launch)
    warps = tuple(digit for digit in partition.of(Scope.WARPS) if digit not in launch)
    mask, low = 0, 1
    for digit in reversed(lanes):
        if digit in lacking:
            if (low * digit.count).bit_count() != 1:
                raise ValueError(
                    f"lanes: {digit.axis} is merged over {digit.count} lanes that are {low} apart, "
                    "but shuffles pair lanes by their bits; use counts that are powers of two."
                )
            mask |= (digit.count - 1) * low
        low *= digit.count
    return Share(tuple(sorted(scopes)), splits, idle, mask, low, warps)
