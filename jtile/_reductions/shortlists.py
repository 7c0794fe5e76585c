"""Narrows long rows to the groups of columns in which their k largest values lie."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from jtile._targets import Target
from pallas_kernels import selection
from pallas_kernels.selection import COLUMN, MEMBER, PLACE, ROW
from pallas_kernels.space.device import MAX_CLUSTER
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.space.levels import Levels

_SHORTEST = 16384  # A row that one block can hold is searched as it is.
_BLOCK = 256 * 32  # Cells in one block, while a cluster has room for more blocks.
LONGEST = MAX_CLUSTER * 512 * 64  # Cells in the registers of a cluster.


def holding(length: int, places: int = 0) -> Levels:
    """For a block or cluster with a row of that `length`. A thread's cells are neighbours."""
    cluster = min(MAX_CLUSTER, 1 << (cdiv(length, 2 * _BLOCK) - 1).bit_length())
    warpgroups = min(4, cdiv(length, cluster * _BLOCK // 4))
    cells = round_up(cdiv(length, 128 * warpgroups * cluster), 4)
    levels = (
        Levels.leaf({COLUMN: cells} | ({PLACE: places} if places else {}))
        .lanes({COLUMN: 32})
        .warps({COLUMN: 4})
    )
    return levels.warpgroups({COLUMN: warpgroups}).cluster({COLUMN: cluster})


@dataclasses.dataclass(frozen=True)
class Shortlist:
    """`count` groups of `size` columns. With none, rows stay whole."""

    count: int = 0
    size: int = 0

    @classmethod
    def of(cls, length: int, k: int) -> Shortlist:
        """The size leaves about as many maxima to search as candidates."""
        size = 1 << round(math.log2(max(length / max(k, 1), 1)) / 2)
        size = min(max(size, 32), 1024)
        pays = length > _SHORTEST and 0 < 4 * k * size <= length
        return cls(k, size) if pays and max(k * size, cdiv(length, size)) <= LONGEST else cls()

    def length(self, whole: int) -> int:
        return self.count * self.size or whole

    def operands(self, target: Target, x: jax.Array) -> list[jax.Array]:
        """The rows, and the numbers of their best groups."""
        if not self.count:
            return [x]
        (rows, length), cells = x.shape, self.size // 32
        groups = jax.ShapeDtypeStruct((rows, cdiv(length, self.size)), jnp.int32)
        levels = (
            Levels.leaf({COLUMN: cdiv(8, cells), MEMBER: 1})
            .walk({MEMBER: cells}, stages=1)
            .lanes({MEMBER: 32}, interleaved=MEMBER)
            .warps({COLUMN: 4})
            .blocks(COLUMN, batches=ROW)
        )
        maxima = target.launch(selection.maxima(levels, self.size), [x], out=groups)
        levels = holding(groups.shape[1], places=4).blocks(PLACE, batches=ROW)
        best = jax.ShapeDtypeStruct((rows, self.count), jnp.int32)
        return [x, *target.launch(selection.best_groups(levels, x.dtype), maxima, out=best)]
