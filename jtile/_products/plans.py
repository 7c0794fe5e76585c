"""`MatmulPlan`: the levels of a product, as a few numbers."""

from __future__ import annotations

import dataclasses
import functools
import math
import typing
from collections.abc import Sequence
from typing import Any

from pallas_kernels.space.device import Device
from pallas_kernels.space.level import Merge
from pallas_kernels.tile import Axis, Levels, Snake, axes

M, N, K = axes("m n k")

type Triple = tuple[int, int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulPlan:
    """How a product is cut up. Triples are (m, n, k), where n is the output's last axis.

    Attributes:
        tile: What one warpgroup multiplies in one step. One of m and n must be a multiple of 64,
            the other a multiple of 8 up to 256, and k a multiple of 32 bytes.
        warpgroups: How many consumer warpgroups a block has along each axis.
        pingpong: Whether they take turns, each with stages of its own, instead of cooperating.
        stages: The steps in flight in shared memory.
        cluster: How many blocks a cluster has along each axis. Shared stages are multicast.
        split_k: Into how many runs K is split across blocks.
        interleaved: Whether the runs of a split take every nth step, and so read side by side.
        stream_k: Whether blocks share the steps of the last, partly empty wave evenly.
        merge: How blocks merge partial sums, as for `Levels.blocks`.
        snake: Tiles go out in bands this many tiles wide, for reuse in L2.
        blocks_per_sm: How many persistent blocks are launched for each SM; 0 for one block a tile.
        fillers: How many warpgroups fill stages. With several, their threads read rows that TMA
            cannot address, in place of a padded copy.
    """

    tile: Triple = (64, 256, 64)
    warpgroups: Triple = (2, 1, 1)
    pingpong: bool = False
    stages: int = 4
    cluster: Triple = (1, 1, 1)
    split_k: int = 1
    interleaved: bool = False
    stream_k: bool = False
    merge: Merge | None = None
    snake: int = 8
    blocks_per_sm: int = 1
    fillers: int = 1

    def __post_init__(self) -> None:
        for name in ("tile", "warpgroups", "cluster"):
            given = getattr(self, name)
            if not isinstance(given, Sequence) or len(given) != 3 or not all(map(_is_count, given)):
                raise ValueError(
                    f"MatmulPlan: {name} is {given!r}; give three positive integers, (m, n, k)."
                )
            object.__setattr__(self, name, tuple(given))
        for name in ("stages", "split_k", "snake", "blocks_per_sm", "fillers"):
            if not _is_count(given := getattr(self, name)) and (name, given) != (
                "blocks_per_sm",
                0,
            ):
                raise ValueError(f"MatmulPlan: {name} is {given!r}; give a positive integer.")
        if self.merge not in (None, *(known := typing.get_args(Merge.__value__))):
            raise ValueError(f"MatmulPlan: merge is {self.merge!r}; choose None or from {known}.")

    def _check(self, call: str) -> None:
        """Refuses fields that make no sense together, whatever the problem and the device."""
        if (reason := _nonsense(self)) is not None:
            raise ValueError(f"{call}: the plan's {reason}")

    def replace(self, **changes: Any) -> MatmulPlan:
        return dataclasses.replace(self, **changes)

    @property
    def _changes(self) -> str:
        """The plan as one would write it: its tile, and the other fields that are not defaults."""
        fields = ((f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self))
        shown = (f"{name}={x!r}" for name, x, default in fields if x != default or name == "tile")
        return f"MatmulPlan({', '.join(shown)})"

    @property
    def _kind(self) -> tuple[Any, ...]:
        """The plan less its sizes."""
        return (
            self.warpgroups,
            self.pingpong,
            self.cluster,
            self.split_k > 1,
            self.stream_k,
            self.fillers,
            self.blocks_per_sm == 0,
        )

    @property
    def _splits_k(self) -> bool:
        return self.stream_k or max(self.split_k, self.cluster[2], self.warpgroups[2]) > 1

    @property
    def _is_upright(self) -> bool:
        """Whether wgmma's rows lie along m."""
        return self.tile[0] % 64 == 0

    @property
    def _wgmma(self) -> tuple[int, int]:
        """The tile as wgmma's rows and columns."""
        m, n, _ = self.tile
        return (m, n) if self._is_upright else (n, m)

    @property
    def _block(self) -> Triple:
        """What one block multiplies in one step."""
        m, n, k = (extent * count for extent, count in zip(self.tile, self.warpgroups, strict=True))
        return m, n, k

    def _levels(
        self, batches: Sequence[Axis], contracted: Sequence[Axis], device: Device
    ) -> Levels:
        """The levels over M, N and K, for a product with more `batches` and `contracted` axes."""
        warpgroups, cluster, split = (
            {axis: n for axis, n in zip((M, N, K), counts, strict=True) if n > 1}
            for counts in (self.warpgroups, self.cluster, (1, 1, self.split_k))
        )
        levels = Levels.leaf(
            dict(zip((M, N, K), self.tile, strict=True)) | dict.fromkeys(contracted, 1)
        )
        if warpgroups and not self.pingpong:
            levels = levels.warpgroups(warpgroups)
        levels = levels.walk_every(*contracted, K, stages=self.stages, fillers=self.fillers)
        if warpgroups and self.pingpong:
            levels = levels.warpgroups(warpgroups)
        if cluster:
            levels = levels.cluster(cluster, interleaved=[K] * (self.interleaved and K in cluster))
        workers = device.resident(math.prod(self.cluster), self.blocks_per_sm)
        is_persistent = self.blocks_per_sm and not self.stream_k and self.merge != "relay"
        return levels.blocks(
            M,
            N,
            split,
            interleaved=[K] * (self.interleaved and K in split),
            batches=batches,
            order=Snake(self.snake),
            persistent=workers if is_persistent else False,
            shared_by=workers if self.stream_k else None,
            merge=self.merge,
        )


@functools.lru_cache(maxsize=256)
def _nonsense(plan: MatmulPlan) -> str | None:
    try:
        plan._levels((), (), Device())
    except ValueError as error:
        return str(error)
    return None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
