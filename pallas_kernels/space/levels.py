"""`Levels`: how a problem's axes are cut into tiles and who takes them, from the leaf up."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import tabulate

from pallas_kernels.space.axes import Axis, Space, require_distinct
from pallas_kernels.space.level import CAPACITY, Count, Cut, Level, Merge, Scope
from pallas_kernels.space.orders import Order, RowMajor

type Cuts = Axis | Mapping[Axis, int | Count]  # A bare axis stands for all of its tiles.
type Axes = Axis | Sequence[Axis]


class _Parts(TypedDict, total=False):
    interleaved: Axes
    reverse: Axes
    overhang: bool


@dataclasses.dataclass(frozen=True)
class Levels:
    """A partitioning, for problems of any size. Start with `Levels.leaf`; each method adds a level.

    A level groups the tiles of the one beneath it. A bare axis takes all of that axis's tiles,
    `{axis: n}` takes n, and an axis that no level names passes down whole. A count above a
    `walk_every` of the same axis splits that walk into n runs: this is split-K.

    Every level takes these keywords:
        interleaved: Axes on which worker w takes steps w, w + n, ... and not a contiguous run.
        reverse: Axes whose tiles go out last first.
        overhang: If False, a size that the level's tiles do not divide is refused, not clipped.
    """

    tile: Space
    _levels: tuple[Level, ...] = ()

    @classmethod
    def leaf(cls, tile: Mapping[Axis, int]) -> Levels:
        """The tile that arithmetic is written on. An axis of extent 1 is dropped from its shape."""
        if not isinstance(tile, Mapping):
            raise TypeError(f"leaf: got {tile!r}; give a mapping such as {{M: 64, N: 128}}.")
        require_distinct("leaf", tile)
        if not tile or any(not isinstance(extent, int) or extent < 1 for extent in tile.values()):
            raise ValueError(
                f"leaf: the tile {dict(tile)} is empty; give each axis a positive integer extent."
            )
        return cls(Space(tile))

    def lanes(self, *cuts: Cuts, spanning: int | None = None, **parts: Unpack[_Parts]) -> Levels:
        """Distributes tiles over the lanes of a warp; the axis named last takes the low lane bits.

        `{axis: TURNS}` deals all of an axis's tiles in turns over the lanes that are left. With
        `spanning=n`, tiles go straight to all the lanes of the launch, n to a block.
        """
        return self._add(Scope.LANES, cuts, spanning=spanning, **parts)

    def warps(self, *cuts: Cuts, spanning: int | None = None, **parts: Unpack[_Parts]) -> Levels:
        """Distributes tiles over the warps of a warpgroup or, with `spanning`, of the launch."""
        return self._add(Scope.WARPS, cuts, spanning=spanning, **parts)

    def warpgroups(self, *cuts: Cuts, **parts: Unpack[_Parts]) -> Levels:
        """Distributes tiles over a block's warpgroups.

        Beneath a walk they cooperate: each stage is fetched once for all of them. Above it each
        has its own stages and they take turns (ping-pong), so one drains while another multiplies.
        """
        return self._add(Scope.WARPGROUPS, cuts, **parts)

    def walk(
        self, *cuts: Cuts, stages: int = 2, fillers: int = 1, **parts: Unpack[_Parts]
    ) -> Levels:
        """One worker takes the tiles in sequence, `stages` of them in flight.

        `fillers` is the number of warpgroups that only fill stages.
        """
        return self._add(Scope.WALK, cuts, stages=stages, fillers=fillers, **parts)

    def walk_every(
        self, *axes: Axis, stages: int = 2, fillers: int = 1, **parts: Unpack[_Parts]
    ) -> Levels:
        """A `walk` over all the tiles of `axes` that the levels above hand down."""
        require_distinct("walk_every", axes)
        return self.walk(*axes, stages=stages, fillers=fillers, **parts)

    def cluster(self, *cuts: Cuts, **parts: Unpack[_Parts]) -> Levels:
        """Distributes tiles over a cluster's blocks. A stage that they share is multicast."""
        return self._add(Scope.CLUSTER, cuts, **parts)

    def blocks(
        self,
        *cuts: Cuts,
        order: Order | None = None,
        batches: Axes = (),
        persistent: bool | int = False,
        shared_by: int | None = None,
        merge: Merge | None = None,
        **parts: Unpack[_Parts],
    ) -> Levels:
        """Distributes tiles over the launch's blocks (its clusters, if there is such a level).

        Args:
            cuts: The axes to cut.
            order: The order of the tiles; row-major by default.
            batches: Axes that a block takes one index of. They vary slowest.
            persistent: Launches one block for each SM, or this many, each looping over tiles.
            shared_by: This many blocks divide all (tile, step) pairs evenly: stream-K.
            merge: How partial sums meet across blocks: "second_pass" (the default for a split),
                "last_arrival" (the default for `shared_by`), "relay" or "atomic".
            parts: The keywords that every level takes.
        """
        return self._add(
            Scope.BLOCKS,
            cuts,
            order=RowMajor() if order is None else order,
            batches=_as_tuple("batches", batches),
            persistent=persistent,
            shared_by=shared_by,
            merge=merge,
            **parts,
        )

    def _with_batch(self, axis: Axis) -> Levels:
        """The same levels with one more batch axis, which varies slowest."""
        if not self._levels or not self._levels[-1].is_launch:
            return self.blocks(batches=axis)
        *beneath, top = self._levels
        top = dataclasses.replace(top, batches=(axis, *top.batches))
        return Levels(Space({**self.tile, axis: 1}), (*beneath, top))

    def _add(
        self,
        scope: Scope,
        given: Sequence[Cuts],
        interleaved: Axes = (),
        reverse: Axes = (),
        **parts: Any,
    ) -> Levels:
        counts = [
            pair
            for cut in given
            for pair in (cut.items() if isinstance(cut, Mapping) else [(cut, Count.ALL)])
        ]
        interleaved, reverse = _as_tuple("interleaved", interleaved), _as_tuple("reverse", reverse)
        cuts = tuple(Cut(axis, n, axis in interleaved, axis in reverse) for axis, n in counts)
        if unknown := parts.keys() - _KEYWORDS[scope] - {"overhang", "shared_by"}:
            raise TypeError(f"{scope}: this level has no part {min(unknown)!r}; see help(Levels).")
        level = Level(scope, cuts, **parts)
        if stray := [axis for axis in (*interleaved, *reverse) if axis not in level.axes]:
            raise level.refusal(
                f"{stray[0]} is reversed or interleaved but not cut here", "name it as a cut too"
            )
        self._check_place(level)
        for cut in cuts:
            self._check_cut(level, cut)
        for axis in level.batches:
            if self.tile.get(axis, 1) != 1 or self._cuts_of(axis):
                raise level.refusal(f"batch axis {axis} is also tiled", "name it as a cut instead")
        tile = Space({**self.tile, **dict.fromkeys(level.batches, 1)})
        return Levels(tile, (*self._levels, level))

    def _check_place(self, level: Level) -> None:
        if self._levels and self._levels[-1].is_launch:
            raise level.refusal("the level beneath already fills the launch", "move this one down")
        highest = max((below.scope for below in self._levels), default=Scope.WALK)
        if Scope.WALK < level.scope < highest:
            raise level.refusal(f"it stands above {highest}", "state levels from the leaf up")
        workers = self._workers(level.scope) * level.stated
        if not level.is_launch and workers > CAPACITY.get(level.scope, workers):
            raise level.refusal(
                f"the counts multiply to {workers}, and the most is {CAPACITY[level.scope]}",
                "give the rest to a level above",
            )
        if level.shared_by and len(self._of(Scope.WALK)) > 1:
            raise level.refusal(
                "shared_by divides the steps of one walk", "put at most one beneath"
            )

    def _check_cut(self, level: Level, cut: Cut) -> None:
        if cut.axis not in self.tile:
            raise level.refusal(f"the leaf has no extent for {cut.axis}", "give it one")
        beneath = self._cuts_of(cut.axis)
        if isinstance(cut.count, Count) and any(isinstance(c.count, Count) for _, c in beneath):
            raise level.refusal(
                f"a level beneath already takes all tiles of {cut.axis}",
                f"leave it out, or split it into runs with {{{cut.axis}: n}}",
            )
        walked = any(below.scope is Scope.WALK for below, _ in beneath)
        if cut.interleaved and (level.scope is Scope.WALK or not walked):
            raise level.refusal(
                f"{cut.axis} is interleaved, which needs workers that each walk it",
                "put a walk of it beneath a distributed level",
            )

    def _of(self, scope: Scope) -> tuple[Level, ...]:
        """The levels of one scope, from the leaf up."""
        return tuple(level for level in self._levels if level.scope is scope)

    def _workers(self, scope: Scope) -> int:
        """The product of the stated counts of one scope."""
        return math.prod(level.stated for level in self._of(scope))

    def _cuts_of(self, axis: Axis) -> list[tuple[Level, Cut]]:
        return [(level, cut) for level in self._levels for cut in level.cuts if cut.axis == axis]

    def __str__(self) -> str:
        extents: dict[Axis, int | None] = dict(self.tile)
        rows = [("leaf", "", repr(self.tile), "")]
        for level in self._levels:
            for cut in level.cuts:
                below = extents[cut.axis]
                extents[cut.axis] = (
                    below * cut.count if below and isinstance(cut.count, int) else None
                )
            extents.update(dict.fromkeys(level.batches))
            covers = " ".join(f"{axis}={extent or 'all'}" for axis, extent in extents.items())
            rows.append((str(level.scope), ", ".join(map(str, level.cuts)), covers, level.notes()))
        return tabulate.tabulate(rows[::-1], headers=("level", "tiles", "covers", ""))


_KEYWORDS = {
    Scope.WALK: {"stages", "fillers"},
    Scope.LANES: {"spanning"},
    Scope.WARPS: {"spanning"},
    Scope.WARPGROUPS: set(),
    Scope.CLUSTER: set(),
    Scope.BLOCKS: {"order", "batches", "persistent", "merge"},
}


def _as_tuple(name: str, axes: Axes) -> tuple[Axis, ...]:
    if not isinstance(axes, Axis | Iterable):
        raise TypeError(f"Levels: {name} is {axes!r}; give an axis, or several.")
    return (axes,) if isinstance(axes, Axis) else tuple(axes)
