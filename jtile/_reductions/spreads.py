"""Chooses levels for kernels that memory limits: wide accesses, side by side, on every SM."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

from jtile._targets import Target
from pallas_kernels.space import device as devices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import cdiv
from pallas_kernels.space.level import CAPACITY, Scope
from pallas_kernels.space.levels import Levels
from pallas_kernels.targets import hopper


@dataclasses.dataclass(frozen=True)
class Constants:
    """Chosen by timing on an H100 SXM."""

    threads: int = 256  # In a block,
    widest: int = 512  # and the most, for a row that a cluster of those cannot hold.
    cells: int = 32  # What a thread loads at a time, of all its inputs,
    most: int = 64  # the most that it holds of a long row,
    window: int = 128  # and of a small window, which then needs no walk.
    streams: int = 8  # Blocks to an SM, where they only fold.
    walkers: int = 128  # Threads in a block that walks over rows: few, for cheap barriers.


H100 = Constants()
_LONG = 64  # A folded axis from this size on is worth threads of its own.
_REUSE = 4
_CLUSTER_STEPS = 8  # A second pass takes about as long as this many steps.
_SECTOR = 32  # Bytes.
_GRID_TILE, _GRID_ROW, _GRID_CELLS = 256, 8192, 2**21


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a choice depends on.

    Attributes:
        sizes: Every axis, the contiguous one last.
        folded: The axes that some output lacks.
        held: An axis that must lie whole in one tile.
        itemsize: The bytes of the widest element that has all the axes.
        is_contiguous: Whether neighbours along the last axis are neighbours in every operand.
        loads: How many inputs have all the axes.
    """

    sizes: Space
    folded: frozenset[Axis]
    held: Axis | None
    itemsize: int
    loads: int = 1
    is_contiguous: bool = True

    @property
    def vector(self) -> int:
        """How many elements one access can take."""
        return vector_of(self.sizes.shape[-1], self.itemsize) if self.is_contiguous else 1


@dataclasses.dataclass(frozen=True)
class Choice:
    """`levels`, whose tile has the axes of `frame`, with one walk over those `walked`."""

    levels: Levels
    frame: tuple[Axis, ...]
    walked: tuple[Axis, ...]


def vector_of(size: int, itemsize: int) -> int:
    return math.gcd(size, 16 // itemsize)


def can_hold(problem: Problem, target: Target) -> bool:
    if problem.held is None:
        return True
    if target.backend != "hopper":
        return problem.sizes[problem.held] <= _GRID_ROW
    return _Layout(problem, target.device.sms).fits


def fills(problem: Problem, target: Target) -> bool:
    """Whether holding rows gives most SMs work, or there is too little work for that to matter."""
    if problem.held is None or target.backend != "hopper":
        return True
    rows = math.prod(problem.sizes.shape) // problem.sizes[problem.held]
    return (
        rows * devices.MAX_CLUSTER >= target.device.sms // 2 or problem.sizes[problem.held] <= 2**17
    )


def choose(problem: Problem, target: Target, counted: Axis | None = None) -> Choice:
    """With `counted`, the tile also walks that further axis, an index at a time."""
    if target.backend == "hopper":
        layout = _Layout(problem, target.device.sms)
        tile, levels, blocks = layout.tile, layout.levels(counted), layout.blocks
    else:
        tile, blocks = dict.fromkeys(problem.sizes, 1), None
        rank, most = (2, _GRID_TILE) if problem.loads else (3, _GRID_TILE // 2)
        for axis in (*problem.sizes.axes[-rank:], *filter(None, [problem.held])):
            tile[axis] = (
                problem.sizes[axis] if axis == problem.held else min(problem.sizes[axis], most)
            )
        levels = Levels.leaf(tile | dict.fromkeys(filter(None, [counted]), 1))
    counts = {axis: cdiv(size, tile[axis]) for axis, size in problem.sizes.items()}
    walked = tuple(axis for axis in counts if axis in problem.folded and counts[axis] > 1)
    kept = [axis for axis in counts if axis not in walked]
    if walked or counted:
        levels = levels.walk_every(*walked, *filter(None, [counted]))
    splits = _splits(problem, blocks, counts, walked, math.prod(tile.values()))
    levels = levels.blocks(splits, *kept)
    return Choice(levels, tuple(axis for axis in tile if tile[axis] > 1), walked)


def _splits(
    problem: Problem,
    blocks: int | None,
    counts: dict[Axis, int],
    walked: Collection[Axis],
    cells: int,
) -> dict[Axis, int]:
    """Cuts walks into runs: on a GPU up to `blocks`, and on a TPU until a run fits VMEM."""
    steps = math.prod(counts[axis] for axis in walked)
    tiles, splits = math.prod(counts.values()) // steps, {}
    if blocks is None:
        wanted = cdiv(steps * cells, _GRID_CELLS)
    else:
        kept = math.prod(n for axis, n in problem.sizes.items() if axis not in problem.folded)
        wanted = min(blocks // tiles, steps // 2, hopper.MAX_WORKSPACE_BYTES // (16 * kept))
        wanted *= steps > _CLUSTER_STEPS and 2 * tiles <= blocks
    for axis in sorted(walked, key=lambda axis: -counts[axis]):
        if (count := min(wanted, counts[axis])) > 1:
            splits[axis] = cdiv(counts[axis], cdiv(counts[axis], count))
            wanted //= splits[axis]
    return splits


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class _Layout:
    """How many `threads` share each axis, and how many `repeats` each takes along it."""

    def __init__(self, problem: Problem, sms: int) -> None:
        self.problem, self.sms, self.minor = problem, sms, problem.sizes.axes[-1]
        self.threads, self.repeats = (dict.fromkeys(problem.sizes, 1) for _ in range(2))
        self.walks_rows = bool(problem.held and problem.folded - {problem.held})
        most = H100.cells if self.walks_rows and problem.itemsize > 2 else H100.most
        usual = H100.cells if problem.loads and not self.walks_rows else most
        self.cells, self.most = (
            max(problem.vector, n // max(1, problem.loads)) for n in (usual, most)
        )
        self.cluster, self.fits = 1, True
        rest = [axis for axis in reversed(problem.sizes.axes) if axis != problem.held]
        self.folded = [axis for axis in rest if axis in problem.folded]
        self.kept = [axis for axis in rest if axis not in problem.folded]
        self.is_long = math.prod(problem.sizes[axis] for axis in self.folded) >= _LONG
        is_short = problem.sizes[self.minor] * problem.itemsize <= _SECTOR
        if self.minor in rest and not (is_short and self.minor in self.folded):
            self._deal(self.minor, self._beside(problem.held) if problem.held else 32)
        if problem.held:
            self._hold(problem.held)
        self._fill_threads()
        self._fill_block()
        if not problem.held and self.is_long and self._room == 1:
            self._fill_cluster()

    def _fill_threads(self) -> None:
        problem = self.problem
        for axis in self.kept * (not problem.loads):  # As in a product, a load serves many cells.
            self._repeat(axis, _REUSE if axis != self.minor else 1)
        window = self._tiles(self.folded) * problem.vector
        if not self.is_long and not problem.held and window <= H100.window:
            self.cells = max(self.cells, window)
        for axis in self.folded:
            self._repeat(axis)

    def _fill_block(self) -> None:
        """A block that takes many kept cells merges nothing, if there are enough for every SM."""
        is_wide = self._tiles(self.kept) >= 4 * self.sms * self._room or not self.is_long
        for axis in (*self.kept, *self.folded) if is_wide else (*self.folded, *self.kept):
            self._deal(axis, self._room)
        for axis in self.kept:
            if self._tiles(self.kept) >= 16 * self.sms:
                self._repeat(axis)

    def _fill_cluster(self) -> None:
        """A cluster merges a few short walks far sooner than a second kernel would."""
        if 1 < self._tiles(self.folded) <= _CLUSTER_STEPS:
            axis, spare = max(self.folded, key=self._left), 4 * self.sms // self._tiles(self.kept)
            most = min(devices.MAX_CLUSTER, _power_of_two(self._left(axis)), max(1, spare))
            self.cluster = 1 << most.bit_length() - 1
            self.threads[axis] *= self.cluster

    def _tiles(self, axes: Collection[Axis]) -> int:
        return math.prod(map(self._left, axes))

    @property
    def tile(self) -> dict[Axis, int]:
        tile = {axis: n * self.repeats[axis] for axis, n in self.threads.items()}
        tile[self.minor] *= self.problem.vector
        return tile

    @property
    def _room(self) -> int:
        block = H100.walkers if self.walks_rows else H100.threads
        return max(1, block // math.prod(self.threads.values()))

    @property
    def blocks(self) -> int:
        """How many fill the GPU. Threads that walk over rows take all the registers they can."""
        threads = max(H100.walkers, math.prod(self.threads.values()))
        return self.sms * H100.threads // threads if self.walks_rows else self.sms * H100.streams

    def _beside(self, held: Axis) -> int:
        """Lanes along the contiguous axis: a cache line's, or to spare a cluster, a sector's."""
        vector, bytes_ = self.problem.vector, self.problem.vector * self.problem.itemsize
        fitting = H100.threads * (self.most // vector) // _power_of_two(self.problem.sizes[held])
        return min(32, max(_SECTOR // bytes_, min(128 // bytes_, fitting)))

    def _left(self, axis: Axis) -> int:
        return cdiv(self.problem.sizes[axis], self.tile[axis])

    def _deal(self, axis: Axis, most: int) -> None:
        """Gives an axis more threads, but not so many that over a quarter are idle."""
        left = self._left(axis)
        options = (1 << n for n in reversed(range(min(most, _power_of_two(left)).bit_length())))
        self.threads[axis] *= next(n for n in options if 4 * left >= 3 * n * cdiv(left, n))

    def _repeat(self, axis: Axis, most: int = 256) -> None:
        room = self.cells // self.problem.vector // math.prod(self.repeats.values())
        self.repeats[axis] *= cdiv(
            self._left(axis), cdiv(self._left(axis), max(1, min(room, most)))
        )

    def _hold(self, axis: Axis) -> None:
        problem, left = self.problem, self._left(axis)
        beside, rows = (
            self.threads[self.minor],
            math.prod(problem.sizes.shape) // problem.sizes[axis],
        )
        usual, most = self.cells // problem.vector, self.most // problem.vector
        is_few, block = rows < 4 * self.sms and not self.walks_rows, H100.threads // beside
        if is_few and left * beside <= H100.widest:  # Then each thread makes just one load.
            block = H100.widest // beside
        least = min(8, _power_of_two(left)) if axis == self.minor else 1
        threads = max(least, _power_of_two(left if is_few else cdiv(left, usual)))
        if threads > block:  # A cluster's barrier is slow, so threads first take more.
            threads = max(block, _power_of_two(cdiv(left, usual if is_few else most)))
            self.cluster = min(devices.MAX_CLUSTER, threads // block)
            widest = H100.threads if self.walks_rows else H100.widest
            threads = min(threads, widest // beside * self.cluster)
        self.threads[axis], self.repeats[axis] = threads, cdiv(left, threads)
        self.fits = self.repeats[axis] <= most

    def levels(self, counted: Axis | None) -> Levels:
        leaf = dict.fromkeys((*self.problem.sizes, *filter(None, [counted])), 1)
        levels = Levels.leaf(leaf | {self.minor: self.problem.vector})
        if repeats := {axis: n for axis, n in self.repeats.items() if n > 1}:
            levels = levels.walk(repeats, stages=1)
        left, block = dict(self.threads), math.prod(self.threads.values()) // self.cluster
        rooms = CAPACITY | {Scope.WARPGROUPS: cdiv(block, 128)}
        for scope, room in rooms.items():
            cuts = {}
            for axis in reversed(left):
                count = min(room, left[axis])
                left[axis], room = left[axis] // count, room // count
                cuts = {axis: count, **cuts} if count > 1 else cuts
            if cuts or scope is Scope.LANES:
                add = getattr(levels, str(scope))
                levels = add(cuts or {self.minor: 1}, interleaved=[a for a in cuts if a in repeats])
        return levels
