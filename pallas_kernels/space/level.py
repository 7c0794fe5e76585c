"""One level of a partitioning: which axes it cuts, and who takes the pieces."""

from __future__ import annotations

import dataclasses
import enum
import math
import typing
from typing import Literal

from pallas_kernels.space import device
from pallas_kernels.space.axes import Axis, require_distinct
from pallas_kernels.space.orders import Order, RowMajor, Snake

type Merge = Literal["second_pass", "last_arrival", "relay", "atomic"]


class Scope(enum.IntEnum):
    """Who takes a level's tiles: one worker in sequence, or workers from the smallest up."""

    WALK = 0
    LANES = 1
    WARPS = 2
    WARPGROUPS = 3
    CLUSTER = 4
    BLOCKS = 5

    def __str__(self) -> str:
        return self.name.lower()


# How many workers of each scope the next scope up can hold.
CAPACITY = {
    Scope.LANES: device.LANES_PER_WARP,
    Scope.WARPS: device.WARPS_PER_WARPGROUP,
    Scope.WARPGROUPS: device.MAX_WARPGROUPS,
    Scope.CLUSTER: device.MAX_CLUSTER,
}


class Count(enum.Enum):
    """Numbers of tiles that depend on the problem."""

    ALL = "all"
    TURNS = "all in turns"  # Over however many lanes the other axes leave.


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a level cuts one axis."""

    axis: Axis
    count: int | Count
    interleaved: bool = False  # Else each worker walks a contiguous run.
    reversed: bool = False

    def __str__(self) -> str:
        count = self.count.value if isinstance(self.count, Count) else self.count
        return (
            f"{self.axis}: {count}"
            + " interleaved" * self.interleaved
            + " reversed" * self.reversed
        )


@dataclasses.dataclass(frozen=True)
class Level:
    """One level. The methods of `Levels` build these, and document the fields."""

    scope: Scope
    cuts: tuple[Cut, ...]
    order: Order = dataclasses.field(default_factory=RowMajor)
    batches: tuple[Axis, ...] = ()
    shared_by: int | None = None
    merge: Merge | None = None
    persistent: bool | int = False
    spanning: int | None = None
    stages: int = 1
    fillers: int = 1
    overhang: bool = True

    def __post_init__(self) -> None:
        require_distinct(str(self.scope), (*self.batches, *self.axes))
        for cut in self.cuts:
            self._check_cut(cut)
        for name in ("stages", "fillers", "shared_by", "spanning"):
            if (value := getattr(self, name)) is not None and not _is_positive(value):
                raise self.refusal(f"{name} is {value!r}", "give a positive integer")
        if not isinstance(self.persistent, bool) and not _is_positive(self.persistent):
            raise self.refusal(f"persistent is {self.persistent!r}", "give True or a block count")
        if not isinstance(self.order, RowMajor | Snake):
            raise self.refusal(f"{self.order!r} is not an order", "give jtile.Snake(width)")
        if isinstance(self.order, Snake) and self.order.down not in (None, *self.axes[:-1]):
            raise self.refusal(f"a snake runs down {self.order.down}", "cut it here, and not last")
        if not self.cuts and self.scope is not Scope.BLOCKS:
            raise self.refusal("the level names no axis", "name one, or leave the level out")
        if sum(cut.count is Count.TURNS for cut in self.cuts) > 1:
            raise self.refusal("two axes go in turns", "state a count for all but one")
        if self.shared_by is not None:
            self._check_shared()
        self._check_merge()

    def _check_merge(self) -> None:
        if self.merge not in (None, *(known := typing.get_args(Merge.__value__))):
            raise self.refusal(f"unknown merge {self.merge!r}", f"choose from {known}")
        if self.shared_by and self.merge in ("second_pass", "relay"):
            raise self.refusal(
                f"shared_by cannot merge by {self.merge}", "use last_arrival or atomic"
            )
        if self.persistent and self.merge == "relay":
            raise self.refusal(
                "in a relay, a persistent block could wait for one that has no SM",
                "drop persistent, or choose another merge",
            )

    @property
    def merge_method(self) -> Merge:
        return self.merge or ("last_arrival" if self.shared_by else "second_pass")

    def _check_cut(self, cut: Cut) -> None:
        if cut.count is Count.ALL and self.scope in CAPACITY and self.spanning is None:
            raise self.refusal(
                f"a fixed set of {self.scope} cannot take all tiles of {cut.axis}",
                f"state a count, as in {{{cut.axis}: 2}}, and walk or deal out the rest above",
            )
        if cut.count is Count.TURNS and (self.scope is not Scope.LANES or self.spanning):
            raise self.refusal("only the lanes of one warp take tiles in turns", "state a count")
        if not isinstance(cut.count, Count) and not _is_positive(cut.count):
            raise self.refusal(
                f"{cut.axis} is cut into {cut.count!r} tiles", "give a positive integer"
            )

    def _check_shared(self) -> None:
        if self.scope is not Scope.BLOCKS:
            raise self.refusal("only blocks can share a run of steps", "put shared_by on blocks")
        if any(cut.reversed for cut in self.cuts):
            raise self.refusal(
                "shared_by evens out the work, which leaves a reversed axis no meaning",
                "drop one of the two",
            )
        if self.persistent or any(isinstance(cut.count, int) for cut in self.cuts):
            raise self.refusal(
                "shared_by already fixes the number of blocks and splits the steps",
                "drop persistent and any stated count",
            )

    def refusal(self, cause: str, remedy: str) -> ValueError:
        return ValueError(f"{self.scope}: {cause}; {remedy}.")

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(cut.axis for cut in self.cuts)

    @property
    def stated(self) -> int:
        """The product of the counts that are stated as numbers."""
        return math.prod(cut.count for cut in self.cuts if isinstance(cut.count, int))

    @property
    def is_launch(self) -> bool:
        """Whether this level's tiles go out over the whole launch."""
        return self.scope is Scope.BLOCKS or self.spanning is not None

    def notes(self) -> str:
        """The parts that are not at their defaults, for the printed table."""
        is_walk = self.scope is Scope.WALK
        parts = {
            str(self.order): self.order != RowMajor(),
            f"batches {' '.join(map(str, self.batches))}": self.batches,
            f"shared by {self.shared_by}": self.shared_by,
            f"merge by {self.merge}": self.merge,
            "persistent": self.persistent is True,
            f"persistent on {self.persistent}": not isinstance(self.persistent, bool),
            f"spans the launch, {self.spanning} to a block": self.spanning,
            f"{self.stages} stage{'s' * (self.stages > 1)}": is_walk,
            f"{self.fillers} fillers": self.fillers > 1,
            "no overhang": not self.overhang,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


def _is_positive(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
