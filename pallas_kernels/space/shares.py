"""Shares: who holds only a partial result for an operand, derived from the levels."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from pallas_kernels.space import device
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit, Partition


@dataclasses.dataclass(frozen=True)
class Share:
    """What each worker holds of an operand.

    Attributes:
        partial: The scopes across which results must be merged, innermost first.
        digits: The cuts that cause it: those of axes that the operand lacks.
        idle: Such cuts whose first worker has the whole axis. They split nothing; it alone writes.
        is_local: Whether all that merge compute on one tile, so that its value can be read.
    """

    partial: tuple[Scope, ...]
    digits: tuple[Digit, ...]
    idle: tuple[Digit, ...]
    is_local: bool

    def across(self, scope: Scope) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.scope is scope)

    def __str__(self) -> str:
        return f"partial across {', '.join(map(str, self.partial))}" if self.partial else "whole"


def share(partition: Partition, axes: Collection[Axis]) -> Share:
    """The share of an operand with `axes`: cutting an axis that it lacks leaves partials."""
    launch, axes = partition.launch_digits, partition.told_by(axes)
    lacking = [d for d in partition.digits if d.scope and d.axis not in axes and d.count > 1]
    splits = tuple(digit for digit in lacking if digit.stride < partition.sizes[digit.axis])
    idle = tuple(digit for digit in lacking if digit not in splits)
    scopes = {Scope.BLOCKS if digit in launch else digit.scope for digit in splits}
    if any(level.shared_by and level.shared_by > 1 for level in partition.levels._levels):
        walked = [digit for walk in partition.walks for digit in walk.digits]
        if any(digit.axis not in axes and digit.count > 1 for digit in walked):
            scopes.add(Scope.BLOCKS)
    for digit, unit in thread_units(partition).items():
        if digit.scope is Scope.LANES and digit in lacking and (unit * digit.count).bit_count() > 1:
            raise ValueError(
                f"lanes: {digit.axis} is merged over {digit.count} lanes that are {unit} "
                "apart, but shuffles pair lanes by their bits; use powers of two as counts."
            )
    is_local = Scope.BLOCKS not in scopes and set(splits) <= set(partition.layout)
    return Share(tuple(sorted(scopes)), splits, idle, is_local)


def thread_units(partition: Partition) -> dict[Digit, int]:
    """For each cut inside a cluster, how far apart the numbers of its workers' threads are."""
    warpgroup = device.LANES_PER_WARP * device.WARPS_PER_WARPGROUP
    starts = {
        Scope.LANES: 1,
        Scope.WARPS: device.LANES_PER_WARP,
        Scope.WARPGROUPS: warpgroup,
        Scope.CLUSTER: warpgroup * partition.levels._workers(Scope.WARPGROUPS),
    }
    units = {}
    for scope, unit in starts.items():
        for digit in reversed(partition.of(scope)):
            if digit not in partition.launch_digits:
                units[digit], unit = unit, unit * digit.count
    return units
