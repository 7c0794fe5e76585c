"""The levels of the attention kernels: the largest steps that registers and shared memory allow."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from jtile._targets import Target
from pallas_kernels.attention.logits import B, D, E, G, H, M, N
from pallas_kernels.attention.paged import P
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import hopper
from pallas_kernels.tile import Levels, Snake

MAX_HEAD_SIZE = 256
_REGISTERS = {1: 196, 2: 196, 3: 128}  # For a consumer's tiles, by the number of consumers.
_DRAIN_BYTES = 9 * 1024  # For each consumer: one piece, and barriers.
_PAGED_DRAIN_BYTES = 24 * 1024  # As much, and float32 weights on their way.
_PAGED_STAGES = 6
_BAND_BYTES = 16 * 2**20  # Of what the heads of one band walk over, which should stay in L2.


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a kernel holds. Its blocks own `rows`, and walk the other of queries and keys.

    Attributes:
        resident: The head-size axis of each stage along the rows,
        staged: of each along the walk,
        sums: and of each accumulator that lasts the whole walk.
        tiles: How many float32 tiles of scores are in registers at once, at most.
        most_stages: Limits the ring, as `steps` limit the walk's tiles, and `most_warpgroups` the
            consumers.
    """

    rows: Axis
    resident: Sequence[Axis]
    staged: Sequence[Axis]
    sums: Sequence[Axis]
    tiles: float
    most_stages: int = 3
    steps: Sequence[int] = (128, 64, 32)
    most_warpgroups: int = 2

    @property
    def walked(self) -> Axis:
        return N if self.rows == M else M


def head_extent(size: int, itemsize: int) -> int:
    """A head size, padded to what one wgmma contracts."""
    return round_up(size, max(16, hopper.WGMMA_DEPTH // itemsize))


def block(needs: Needs, sizes: Space, itemsize: int, target: Target) -> tuple[Levels, int]:
    """The levels beneath the walk, and how many stages it can have."""
    single = dict.fromkeys((B, H, G), 1)
    if target.backend != "hopper":
        return Levels.leaf({**single, M: 128, N: 128}), 2
    heads = {axis: head_extent(sizes[axis], itemsize) for axis in (D, E)}

    def row_bytes(axes: Sequence[Axis]) -> int:
        each = (heads[axis] * itemsize for axis in axes)
        return sum(round_up(n, hopper.swizzle_for(n)) for n in each)

    def leaf(warpgroups: int, step: int) -> Levels:
        levels = Levels.leaf({**single, needs.rows: 64, needs.walked: step, **heads})
        return levels.warpgroups({needs.rows: warpgroups}) if warpgroups > 1 else levels

    teams = (2, 1) if sizes[needs.rows] > 64 else (1,)
    # With small heads, exponentials take as long as products: a third consumer fills the gaps.
    third = [(3, 128)] * (needs.most_warpgroups > 2 and sizes[needs.rows] >= 1024)
    for warpgroups, step in [*third, *itertools.product(teams, needs.steps), (1, 16)]:
        registers = sum(heads[axis] for axis in needs.sums) / 2 + needs.tiles * step / 2
        other = warpgroups * (64 * row_bytes(needs.resident) + _DRAIN_BYTES)
        stages = hopper.stages_that_fit(target.device, step * row_bytes(needs.staged), other)
        is_wasteful = step > 32 and step >= 2 * sizes[needs.walked]
        if registers <= _REGISTERS[warpgroups] and stages >= 2 and not is_wasteful:
            return leaf(warpgroups, step), min(
                stages, 2 if step * row_bytes(needs.staged) > 32 * 1024 else needs.most_stages
            )
    return leaf(1, 16), 1


def levels_for(
    needs: Needs, sizes: Space, itemsize: int, is_slanted: bool, target: Target
) -> Levels:
    """If the work `is_slanted`, as causal attention's is, it grows or shrinks along the rows.

    Tiles then go out down and up wide bands of heads, so that those dealt together take about as
    long as each other, and the shortest come last.
    """
    levels, stages = block(needs, sizes, itemsize, target)
    rows, heads = needs.rows, (B, H, G) if needs.rows == M else (B, H)
    # Causal walks over queries all end at the last, so they start there and keep step in L2.
    walked, reverse = ([N], []) if rows == M else ([M, G], [M] * is_slanted)
    levels = levels.walk_every(*walked, stages=stages, reverse=reverse)
    count, sharing = sizes[B] * sizes[H], sizes[G] if rows == M else 1
    width, reverse = 1, False
    if is_slanted:
        walked = sizes[needs.walked] * (sizes[D] + sizes[E]) * itemsize * sizes[G] // sharing
        down = cdiv(sizes[rows], levels.tile[rows] * levels._workers(Scope.WARPGROUPS)) * sharing
        width = max(_BAND_BYTES // walked, cdiv(2 * target.device.sms, down))
        width = cdiv(count, bands := cdiv(count, width))
        reverse = (bands % 2 == 1) == (rows == M)
    return levels.blocks(
        rows,
        *heads,
        order=Snake(width * sharing, down=rows),
        reverse=[rows] * reverse,
        persistent=True,
    )


def levels_for_bias(axes: Sequence[Axis], sizes: Space, itemsize: int, target: Target) -> Levels:
    """Blocks own the axes that a bias has, and walk the rest."""
    heads = {axis: head_extent(sizes[axis], itemsize) for axis in (D, E)}
    row_bytes, rows = sum(heads.values()) * itemsize, M if M in axes else N
    tile = {rows: 64, N if rows == M else M: 64 if row_bytes <= 1024 else 32, **heads}
    tile = tile if target.backend == "hopper" else {M: 128, N: 128}
    lacking = [axis for axis in (B, H, G, M, N) if axis not in axes]
    levels = Levels.leaf(dict.fromkeys((B, H, G), 1) | tile)
    if lacking:
        levels = levels.walk(*lacking, stages=2 if row_bytes <= 512 else 1)
    return levels.blocks(*axes, persistent=True)


def levels_for_pages(d: int, e: int, itemsize: int, target: Target) -> tuple[Levels, Levels]:
    """For the kernel that attends to pieces of a pool of that `itemsize`, and for their merge."""
    tile, stages, merged = {M: 128, N: 128}, 2, {M: 128, E: 128}
    if target.backend == "hopper":
        heads = {D: head_extent(d, itemsize), E: head_extent(e, itemsize)}
        step = 32 if itemsize == 4 else 128 if max(heads.values()) <= 128 else 64
        stage = step * sum(round_up(n * itemsize, 128) for n in heads.values())
        queries = 2 * 64 * round_up(heads[D] * max(itemsize, 2), 128)
        widened = 2 * stage * (itemsize == 1)
        room = hopper.stages_that_fit(target.device, stage, queries + widened + _PAGED_DRAIN_BYTES)
        tile, merged = {M: 64, N: step, **heads}, {M: 64, E: 8}
        stages = min(_PAGED_STAGES, max(1, room))
    attending = Levels.leaf({P: 1, H: 1, **tile}).walk_every(N, stages=stages)
    merging = Levels.leaf({P: 1, **merged}).walk_every(P, stages=8)
    return attending.blocks(P, H, M, batches=B, persistent=True), merging.blocks(M, E, batches=B)
