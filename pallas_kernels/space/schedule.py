"""Which block takes which of the launch's tiles, and when."""

from __future__ import annotations

import dataclasses
import functools
import math

from pallas_kernels.space import indices, partition
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Level, Scope
from pallas_kernels.space.partition import Partition, Position


@dataclasses.dataclass(frozen=True)
class Job:
    """One tile's work for one block: all of its walk, or the `steps` from one up to another."""

    worker: Index
    tile: Index
    steps: tuple[Index, Index] | None = None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs of a launch on a device with `sms` SMs. A worker is a block, or a whole cluster."""

    partition: Partition
    sms: int

    @functools.cached_property
    def level(self) -> Level:
        levels = self.partition.levels.levels
        return levels[-1] if levels and levels[-1].is_launch else Level(Scope.BLOCKS, ())

    @property
    def tiles(self) -> int:
        return partition.count(self.partition.launch_digits)

    @property
    def resident(self) -> int:
        """How many workers fit on the device at one block to an SM."""
        return max(1, self.sms // self.partition.levels.workers(Scope.CLUSTER))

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

    def position(self, tile: Index, runs_last: bool = False) -> Position:
        """Where a tile lies. Batches vary slowest, then the runs of a split, unless `runs_last`.

        Neighbouring blocks then read the same run of K at once, which L2 serves far faster.
        """
        digits = self.partition.launch_digits
        batches = tuple(d for d in digits if d.axis in self.level.batches)
        runs = tuple(d for d in digits if d.stated)
        ordered = tuple(d for d in digits if d not in batches + runs)
        sizes = [partition.count(group) for group in (batches, runs, ordered)]
        if runs_last:
            batch, tile, run = indices.unravel(tile, (sizes[0], sizes[2], sizes[1]))
        else:
            batch, run, tile = indices.unravel(tile, sizes)
        counts = [digit.count for digit in ordered]
        values = zip(ordered, self.level.order.unravel(tile, counts), strict=True)
        return {
            **partition.place(batches, batch),
            **{digit: digit.count - 1 - i if digit.reversed else i for digit, i in values},
            **partition.place(runs, run),
        }
