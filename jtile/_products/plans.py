"""`MatmulPlan`: the levels of a product, as a few numbers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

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
        snake: Tiles go out in bands this many tiles wide, for reuse in L2.
        persistent: Whether one block for each SM loops over the tiles.
    """

    tile: Triple = (64, 256, 64)
    warpgroups: Triple = (2, 1, 1)
    pingpong: bool = False
    stages: int = 4
    cluster: Triple = (1, 1, 1)
    snake: int = 8
    persistent: bool = True

    def __post_init__(self) -> None:
        for name in ("tile", "warpgroups", "cluster"):
            given = getattr(self, name)
            if not isinstance(given, Sequence) or len(given) != 3 or not all(map(_is_count, given)):
                raise ValueError(
                    f"MatmulPlan: {name} is {given!r}; give three positive integers, (m, n, k)."
                )
            object.__setattr__(self, name, tuple(given))
        for name in ("stages", "snake"):
            if not _is_count(given := getattr(self, name)):
                raise ValueError(f"MatmulPlan: {name} is {given!r}; give a positive integer.")
        self.levels()

    def levels(self, batches: Sequence[Axis] = (), contracted: Sequence[Axis] = ()) -> Levels:
        """The levels over M, N and K, for a product with further `batches` and `contracted` axes."""
        warpgroups, cluster = (
            {axis: n for axis, n in zip((M, N, K), counts, strict=True) if n > 1}
            for counts in (self.warpgroups, self.cluster)
        )
        levels = Levels.leaf(
            {**dict(zip((M, N, K), self.tile, strict=True)), **dict.fromkeys(contracted, 1)}
        )
        if warpgroups and not self.pingpong:
            levels = levels.warpgroups(warpgroups)
        levels = levels.walk_every(*contracted, K, stages=self.stages)
        if warpgroups and self.pingpong:
            levels = levels.warpgroups(warpgroups)
        if cluster:
            levels = levels.cluster(cluster)
        return levels.blocks(
            M, N, batches=batches, order=Snake(self.snake), persistent=self.persistent
        )

    @property
    def blocks(self) -> int:
        """The blocks in a cluster."""
        return math.prod(self.cluster)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
