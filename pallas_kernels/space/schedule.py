"""Which block takes which of the launch's tiles, and when."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping

from pallas_kernels.space import indices, partition
from pallas_kernels.space.device import Device
from pallas_kernels.space.groups import Group
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Level, Scope
from pallas_kernels.space.orders import Snake
from pallas_kernels.space.partition import Digit, Partition, Position


@dataclasses.dataclass(frozen=True)
class Job:
    """One tile's work for one block: all of its walk, or the `steps` from one up to another."""

    worker: Index
    tile: Index
    steps: tuple[Index, Index] | None = None
    group: tuple[Index, Index] | None = None  # Its range along a ragged axis.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs of a launch on a device with `sms` SMs. A worker is a block, or a whole cluster.

    A group's tiles begin at the last multiple of `grain` that is not past its start.
    """

    partition: Partition
    sms: int
    grain: int = 1

    @functools.cached_property
    def level(self) -> Level:
        levels = self.partition.levels._levels
        return levels[-1] if levels and levels[-1].is_launch else Level(Scope.BLOCKS, ())

    @property
    def tiles(self) -> int:
        """How many tiles the launch has; if blocks cut a ragged axis, about the most it can."""
        every, ragged = self.partition.launch_digits, self.partition.ragged_digit
        if ragged is None:
            return partition.count(every)
        size = self.partition.sizes[ragged.axis]
        return self.beside_groups * min(ragged.count + self.group_digit.count, size)

    @property
    def group_digit(self) -> Digit:
        opened = (digit for digit in self.partition.launch_digits if digit.is_open)
        return next(digit for digit in opened if digit != self.partition.ragged_digit)

    @property
    def beside_groups(self) -> int:
        """The product of the launch's counts that groups have no say in."""
        theirs = self.group_digit, self.partition.ragged_digit
        return partition.count(d for d in self.partition.launch_digits if d not in theirs)

    @property
    def last_group(self) -> int:
        return self.group_digit.count - (self.partition.ragged_digit is None)

    def after(self, group: Group, size: Index) -> Group:
        """The next group. `size` is what the table has for it, if it has anything."""
        assert self.partition.groups is not None
        number, start = group.number + 1, group.stop
        room = self.partition.sizes[self.partition.groups.axis] - start
        size = indices.minimum(indices.maximum(size, 0), room)
        stop = start + indices.select(number < self.group_digit.count, size, room)
        tiles = self.beside_groups * self._tiles_along(start, stop)
        return Group(number, start, stop, group.end_tile, group.end_tile + tiles)

    def _tiles_along(self, start: Index, stop: Index) -> Index:
        if (ragged := self.partition.ragged_digit) is None:
            return 1
        tiles = indices.cdiv(stop - start + indices.rem(start, self.grain), ragged.stride)
        return tiles if self.grain == 1 else indices.select(start < stop, tiles, 0)

    def position_in(self, group: Group, tile: Index) -> Position:
        """Where one of a group's tiles lies."""
        groups, ragged = self.partition.groups, self.partition.ragged_digit
        assert groups is not None
        counts: dict[Digit, Index] = {self.group_digit: 1}
        if ragged:
            counts[ragged] = self._tiles_along(group.start, group.stop)
        shift = Digit(
            groups.axis, len(self.partition.levels._levels), Scope.BLOCKS, 1, 1, is_open=True
        )
        return {
            **self.position(tile - group.first_tile, counts=counts),
            self.group_digit: group.number,
            shift: group.start - indices.rem(group.start, self.grain),
        }

    @property
    def resident(self) -> int:
        """How many workers fit on the device at one block to an SM."""
        return Device(sms=self.sms).resident(self.partition.levels._workers(Scope.CLUSTER))

    @property
    def workers(self) -> int:
        if self.level.shared_by:
            return min(self.level.shared_by, self.tiles * self.steps)
        if self.level.persistent:
            cap = self.resident if self.level.persistent is True else self.level.persistent
            return min(cap, self.tiles)
        return self.tiles

    @property
    def waves(self) -> float:
        return self.tiles / self.resident

    @property
    def steps(self) -> int:
        """The length of the walk that `shared_by` divides."""
        return math.prod(walk.length for walk in self.partition.walks)

    @property
    def shared_tiles(self) -> int:
        """The tiles whose steps are divided. Whole waves go out whole, which keeps L2 reuse."""
        return self.tiles % self.workers if self.level.shared_by else 0

    @property
    def sharers(self) -> int:
        """The workers that divide the shared tiles: each gets at least one step."""
        return min(self.workers, self.shared_tiles * self.steps)

    def run_start(self, worker: Index) -> Index:
        """Where a worker's run begins among the (shared tile, step) pairs."""
        each, extra = divmod(self.shared_tiles * self.steps, self.sharers)
        worker = indices.minimum(worker, self.sharers)
        return worker * each + indices.minimum(worker, extra)

    def owner(self, pair: Index) -> Index:
        """The worker whose run holds a (shared tile, step) pair."""
        each, extra = divmod(self.shared_tiles * self.steps, self.sharers)
        return indices.maximum(
            indices.div(pair, each + 1), indices.div(indices.maximum(pair - extra, 0), each)
        )

    def jobs(self, worker: Index) -> Index:
        """How many jobs a worker has."""
        if self.tiles % self.workers == 0:
            return self.tiles // self.workers
        if not self.shared_tiles:
            return indices.cdiv(self.tiles - worker, self.workers)
        start, stop = self.run_start(worker), self.run_start(worker + 1)
        touched = indices.cdiv(stop, self.steps) - indices.div(start, self.steps)
        return self.tiles // self.workers + touched

    def job(self, worker: Index, number: Index) -> Job:
        dealt = number * self.workers + worker
        if not self.shared_tiles:
            return Job(worker, dealt)
        rounds = self.tiles // self.workers
        start, stop = self.run_start(worker), self.run_start(worker + 1)
        shared = indices.div(start, self.steps) + number - rounds
        first = indices.maximum(start - shared * self.steps, 0)
        last = indices.minimum(stop - shared * self.steps, self.steps)
        whole = number < rounds
        return Job(
            worker,
            indices.select(whole, dealt, rounds * self.workers + shared),
            (indices.select(whole, 0, first), indices.select(whole, self.steps, last)),
        )

    def sharing(self, job: Job) -> tuple[Index, Index, Index]:
        """A job's tile's number among the shared ones, its first worker and its worker count."""
        number = job.tile - (self.tiles - self.shared_tiles)
        start = indices.maximum(number, 0) * self.steps
        first, last = self.owner(start), self.owner(start + self.steps - 1)
        is_shared = number >= 0
        return (
            number,
            indices.select(is_shared, first, job.worker),
            indices.select(is_shared, last - first + 1, 1),
        )

    def position(
        self, tile: Index, runs_last: bool = False, counts: Mapping[Digit, Index] | None = None
    ) -> Position:
        """Where a tile lies. Batches vary slowest, then the runs of a split, unless `runs_last`.

        Neighbouring blocks then read the same run of K at once, which L2 serves far faster.
        `counts` replace those of some digits.
        """
        counts = {digit: digit.count for digit in self.partition.launch_digits} | dict(counts or {})
        digits = [
            d for d, n in counts.items() if not (d.is_open and indices.is_static(n) and n == 1)
        ]
        batches = tuple(d for d in digits if d.axis in self.level.batches)
        runs = tuple(d for d in digits if d.stated)
        ordered = tuple(d for d in digits if d not in batches + runs)
        sizes = [math.prod(map(counts.__getitem__, each)) for each in (batches, runs, ordered)]
        if runs_last:
            batch, tile, run = indices.unravel(tile, (sizes[0], sizes[2], sizes[1]))
        else:
            batch, run, tile = indices.unravel(tile, sizes)
        values = zip(ordered, self._ordered(tile, {d: counts[d] for d in ordered}), strict=True)
        return {
            **dict.fromkeys(counts, 0),
            **partition.place(batches, batch),
            **{digit: digit.count - 1 - i if digit.reversed else i for digit, i in values},
            **partition.place(runs, run),
        }

    def _ordered(self, tile: Index, counts: Mapping[Digit, Index]) -> tuple[Index, ...]:
        order, axes, sizes = self.level.order, [d.axis for d in counts], list(counts.values())
        if not isinstance(order, Snake) or order.down not in axes[:-1]:
            return order._unravel(tile, sizes)
        across = sizes[axes.index(order.down) + 1 :]
        *rest, column = order._unravel(tile, [*sizes[: -len(across)], math.prod(across)])
        return (*rest, *indices.unravel(column, across))
