"""The tile that each step of the grid visits.

A `BlockSpec` cannot start between blocks, so a tile of a ragged axis that holds parts of several
groups is visited once for each, in a row, and stays in VMEM meanwhile.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.space import groups, indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.space.orders import RowMajor
from pallas_kernels.space.partition import Partition, Position
from pallas_kernels.space.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Route:
    schedule: Schedule

    @classmethod
    def of(cls, partition: Partition) -> Route:
        """Tiles are taken in row-major order, in which a tile's partials come in their own."""
        each = (dataclasses.replace(x, order=RowMajor()) for x in partition.levels._levels)
        levels = dataclasses.replace(partition.levels, _levels=tuple(each))
        return cls(Schedule(dataclasses.replace(partition, levels=levels), sms=1))

    @property
    def _visits(self) -> int:
        """The most pairs of a group and a tile of the ragged axis that touch."""
        ragged = self.schedule.partition.ragged_digit
        return self.schedule.group_digit.count + (ragged.count if ragged else 0)

    @property
    def length(self) -> int:
        schedule = self.schedule
        return (
            schedule.beside_groups * self._visits if schedule.partition.groups else schedule.tiles
        )

    def tables(self, sizes: jax.Array) -> list[jax.Array]:
        """For each visit: its group, its tile along the ragged axis, and the group's range."""
        partition = self.schedule.partition
        assert partition.groups is not None
        ragged, extent = partition.ragged_digit, partition.sizes[partition.groups.axis]
        edges = jnp.pad(groups.stops(sizes, extent), 1, constant_values=(0, extent))
        starts, stops, visit = edges[:-1], edges[1:], jnp.arange(self._visits)
        if ragged is None:
            return [visit, visit, starts, stops]
        firsts = starts // ragged.stride
        counts = jnp.where(starts < stops, indices.cdiv(stops, ragged.stride) - firsts, 0)
        ends = jnp.cumsum(counts)
        real = jnp.minimum(visit, ends[-1] - 1)  # The others repeat the last, with nothing to do.
        group = jnp.searchsorted(ends, real, side="right", method="compare_all")
        tile = (firsts + counts - ends)[group] + real
        return [group, tile, starts[group], jnp.where(visit == real, stops[group], starts[group])]

    def visit(self, step: Index, tables: Sequence[Any]) -> tuple[Position, Any, Any]:
        """A step's position, its group's range, and whether its tile is new."""
        schedule, partition = self.schedule, self.schedule.partition
        # A tile stays in VMEM only while consecutive steps write it, so its partials come together.
        if partition.groups is None:
            return schedule.position(step, runs_last=True), None, True
        runs = partitions.count(digit for digit in partition.launch_digits if digit.stated)
        counts = (schedule.beside_groups // runs, self._visits, runs)
        other, visit, run = indices.unravel(step, counts)
        group, tile, start, stop = (table[visit] for table in tables)
        own = {schedule.group_digit: group}
        is_new = True
        if partition.ragged_digit:
            own[partition.ragged_digit] = tile
            is_new = (visit == 0) | (tile != tables[1][indices.maximum(visit - 1, 0)])
        position = schedule.position(other * runs + run, True, dict.fromkeys(own, 1))
        return {**position, **own}, (start, stop), is_new
