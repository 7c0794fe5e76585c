"""The plans of the attention kernels, and their levels."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from jtile._targets import Target
from pallas_kernels.attention.axes import B, D, E, G, H, M, N
from pallas_kernels.attention.logits import extent_of
from pallas_kernels.attention.masks import SIDE
from pallas_kernels.attention.paged import P
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper
from pallas_kernels.tile import Levels, Snake

MAX_SUMS = 256  # The columns of one warpgroup's accumulator, and so a head's size for gradients.
MAX_HEAD_SIZES = 576, 2 * MAX_SUMS  # Of keys and of values, for the forward pass in 16 bits.
_REGISTERS = {1: 196, 2: 196, 3: 128}  # For a consumer's tiles, by the number of consumers.
_DRAIN_BYTES = 9 * 1024  # For each consumer: one piece, and barriers.
_PAGED_DRAIN_BYTES = 24 * 1024  # As much, and float32 weights on their way.
_SMALL_BYTES = 5 * 1024  # Barriers, and one reduction's exchange.
_PAGED_STAGES = 6
_FEW_ROWS = 16
_BAND_BYTES = 16 * 2**20  # Of what the heads of one band walk over, which should stay in L2.


@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """So many consumers, with 64 rows each, walk in steps of `step` through a ring of `stages`."""

    warpgroups: int
    step: int
    stages: int

    @property
    def _kind(self) -> tuple[int, int]:
        return self.warpgroups, self.step

    def _check(self, call: str) -> None:
        if not all(type(n) is int and n > 0 for n in dataclasses.astuple(self)):
            raise ValueError(f"{call}: the plan's fields must be positive integers")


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
        is_listed: Whether it walks listed tiles, which its own must then divide.
        splits_heads: Whether a block of keys takes one of their query heads, not all in turn.
        sees_all: Whether it is a forward pass with no mask, and nothing else done to its scores.
    """

    rows: Axis
    resident: Sequence[Axis]
    staged: Sequence[Axis]
    sums: Sequence[Axis]
    tiles: float
    most_stages: int = 3
    steps: Sequence[int] = (128, 64, 32)
    most_warpgroups: int = 2
    is_listed: bool = False
    splits_heads: bool = False
    sees_all: bool = False

    @property
    def walked(self) -> Axis:
        return N if self.rows == M else M

    @property
    def walks_heads(self) -> bool:
        return self.rows == N and not self.splits_heads


def head_extent(size: int, itemsize: int) -> int:
    """A head size, padded to what one wgmma contracts."""
    return round_up(size, max(16, hopper.WGMMA_DEPTH // itemsize))


def _heads(sizes: Space, itemsize: int) -> tuple[dict[Axis, int], bool]:
    """A warpgroup's extents along the head sizes, and whether two must share the values."""
    heads, is_wide = {axis: head_extent(sizes[axis], itemsize) for axis in (D, E)}, False
    if sizes[E] > MAX_SUMS:
        heads[E], is_wide = round_up(cdiv(sizes[E], 2), 64), True
    return heads, is_wide


def plans(
    needs: Needs, sizes: Space, itemsize: int, backend: str, device: Device
) -> list[AttentionPlan]:
    """First the largest steps that registers and shared memory allow; then others, to tune."""
    if backend != "hopper":
        return [AttentionPlan(1, SIDE, 2)]
    heads, is_wide = _heads(sizes, itemsize)

    def row_bytes(axes: Sequence[Axis]) -> int:
        each = (heads[axis] * itemsize * (1 + (is_wide and axis == E)) for axis in axes)
        return sum(round_up(n, hopper.swizzle_for(n)) for n in each)

    def fitting(warpgroups: int, step: int, spare: int = 0) -> Iterator[AttentionPlan]:
        registers = sum(heads[axis] for axis in needs.sums) / 2 + needs.tiles * step / 2
        other = warpgroups * (64 * row_bytes(needs.resident) + _DRAIN_BYTES)
        other += (_DRAIN_BYTES + _SMALL_BYTES) * is_wide
        room = hopper.stages_that_fit(device, stage := step * row_bytes(needs.staged), other)
        is_wasteful = step > 32 and step >= 2 * sizes[needs.walked]
        divides = not needs.is_listed or SIDE % step == SIDE % (64 * warpgroups) == 0
        if registers <= _REGISTERS[warpgroups] + spare and divides and not is_wasteful:
            usual = min(room, 2 if stage > 32 * 1024 else needs.most_stages)
            counts = (n for n in (usual, *range(2, 5)) if 2 <= n <= room)
            yield from (AttentionPlan(warpgroups, step, stages) for stages in counts)

    teams = (2, 1) if sizes[needs.rows] > 64 and not is_wide else (1,)
    # With small heads, exponentials take as long as products: a third consumer fills the gaps.
    third = [(3, 128)] * (needs.most_warpgroups > 2 and sizes[needs.rows] >= 1024 and not is_wide)
    usual = [*third, *itertools.product(teams, needs.steps), (1, 16)]
    found = [plan for each in usual for plan in fitting(*each)] or [AttentionPlan(1, 16, 1)]
    # A longer step shares its waits among more keys, but under a mask it would waste more too.
    is_usual = found[0]._kind == (2, 128) and heads[D] == heads[E] == 128
    if needs.sees_all and is_usual and 50 * (-sizes[N] % 160) <= sizes[N]:
        found = [*fitting(2, 160), *found]
    others = itertools.product(range(1, 2 if is_wide else 4), (192, 176, 160, 128, 96, 80, 64))
    return list(dict.fromkeys(found + [plan for each in others for plan in fitting(*each, 16)]))


def walk(plan: AttentionPlan, needs: Needs, sizes: Space, itemsize: int, backend: str) -> Levels:
    """The levels of one block."""
    single = dict.fromkeys((B, H, G), 1)
    levels = Levels.leaf({**single, M: SIDE, N: SIDE})
    if backend == "hopper":
        heads, is_wide = _heads(sizes, itemsize)
        levels = Levels.leaf({**single, needs.rows: 64, needs.walked: plan.step, **heads})
        if is_wide or plan.warpgroups > 1:
            levels = levels.warpgroups({E: 2} if is_wide else {needs.rows: plan.warpgroups})
    # Causal walks over queries all end at the last, so they start there and keep step in L2.
    walked, reverse = [needs.walked, *[G] * needs.walks_heads], [M] * (needs.rows == N)
    return levels.walk_every(*walked, stages=plan.stages, reverse=reverse)


def queued(levels: Levels, needs: Needs) -> Levels:
    """A launch that is numbered as `visits.queue` has it."""
    return levels.blocks(B, H, needs.rows, *[G] * (not needs.walks_heads), persistent=True)


def dealt(
    levels: Levels, needs: Needs, sizes: Space, itemsize: int, is_slanted: bool, sms: int
) -> Levels:
    """If the work `is_slanted`, as causal attention's is, it grows or shrinks along the rows.

    Tiles then go out down and up wide bands of heads, so that those dealt together take about as
    long as each other, and the shortest come last.
    """
    rows, heads = needs.rows, (B, H) if needs.walks_heads else (B, H, G)
    sharing = sizes[G] if rows == M else 1  # The heads that walk over the same arrays.
    count, width, reverse = math.prod(sizes.only(heads).shape) // sharing, 1, False
    if is_slanted:
        walked = sizes[needs.walked] * (sizes[D] + sizes[E]) * itemsize
        walked *= sizes[G] if needs.walks_heads else 1
        down = cdiv(sizes[rows], extent_of(levels, rows)) * sharing
        width = max(_BAND_BYTES // walked, cdiv(2 * sms, down))
        width = cdiv(count, bands := cdiv(count, width))
        # Bands go down and up by turns. The last must end at the short rows: the first queries',
        # or the last keys'.
        reverse = (bands % 2 == 1) == (rows == M)
    order = Snake(width * sharing, down=rows)
    return levels.blocks(rows, *heads, order=order, reverse=[rows] * reverse, persistent=True)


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


def _on_pages(
    sizes: Space, itemsize: int, has_values: bool, consumers: int, device: Device
) -> tuple[Levels, list[Axis]]:
    """A block of up to so many consumers on a pool of that `itemsize`; and E, if blocks cut it.

    An fp8 stage is widened into one that each consumer has to itself.
    """
    heads, is_wide = _heads(sizes, itemsize)
    if not has_values:  # The keys' stage must reach as far as the values' tiles do.
        heads[D] = max(heads[D], heads[E] * (1 + is_wide))
    is_narrow, height = max(heads.values()) <= 128, 64
    if is_wide and not has_values and itemsize == 2 and sizes.get(M, 64) <= _FEW_ROWS:
        # Keys and features take wgmma's rows, and the queries its columns. One consumer will do.
        height, heads[E], is_wide = _FEW_ROWS, round_up(sizes[E], 64), False
        cut, step = {M: 1}, 64
    elif itemsize == 1 and is_wide:  # There is room to widen for one consumer only.
        cut, step = {M: 1}, 64
    elif itemsize == 1 and consumers > 1:
        cut, step = {M: consumers if is_narrow else 1}, 64
    elif is_wide:
        cut, step = {E: 2}, 32 if has_values else 64
    else:
        rows = consumers if heads[D] <= MAX_SUMS else 1
        cut, step = {M: rows}, 32 if itemsize == 4 else 128 if is_narrow else 64
    across = [E] * (is_wide and E not in cut)
    widths = heads[D], heads[E] * cut.get(E, 1) * has_values
    stage = step * sum(round_up(n * itemsize, 128) for n in widths)
    queries = height * cut.get(M, 1) * round_up(heads[D] * max(itemsize, 2), 128)
    widened = 2 * stage * cut.get(M, 1) * (itemsize == 1)
    # Small heads leave room for scratch, and to fetch the next tile's queries early.
    spare = queries + _PAGED_DRAIN_BYTES
    if heads[D] > MAX_SUMS:
        spare = _SMALL_BYTES + 2 * _DRAIN_BYTES * has_values
    room = hopper.stages_that_fit(device, stage, queries + widened + spare)
    single = {H: 1, G: 1} if G in sizes else {P: 1, H: 1}
    levels = Levels.leaf({**single, M: height, N: step, **heads})
    levels = levels.warpgroups(cut) if max(cut.values()) > 1 else levels
    least = 2 if cut.get(M, 1) > 1 and itemsize == 2 else 1  # A late product holds a stage.
    return levels.walk_every(N, stages=min(_PAGED_STAGES, max(least, room))), across


def levels_for_pieces(sizes: Space, itemsize: int, has_values: bool, target: Target) -> Levels:
    """For the kernel in which a few queries attend to pieces of a pool."""
    levels, across = Levels.leaf({P: 1, H: 1, M: SIDE, N: SIDE}).walk_every(N), []
    if target.backend == "hopper":
        levels, across = _on_pages(sizes, itemsize, has_values, 1, target.device)
    return levels.blocks(P, H, M, *across, batches=B, persistent=True)


def levels_for_merging(pieces: int, features: int, target: Target) -> Levels:
    """Lanes share out a typical sequence's `pieces`, so that all their loads start together."""
    if target.backend != "hopper":
        return Levels.leaf({P: 1, M: SIDE, E: SIDE}).walk_every(P).blocks(M, E, batches=B)
    down, own = (1, max(pieces, 2)) if pieces <= 4 else (8, 2 if pieces <= 16 else 4)
    across = min(32 // down, 1 << (cdiv(features, 4) - 1).bit_length())
    runs = min(cdiv(features, 4 * across), 2 if pieces <= 2 else 1)
    levels = Levels.leaf({P: own, M: 1, E: 4}).walk({E: runs})
    levels = levels.lanes({M: 32 // down // across, P: down, E: across}, interleaved=E)
    levels = levels.warps({M: 4}).walk_every(P, stages=1 + (pieces > down * own))
    return levels.blocks(M, E, batches=B)


def levels_for_prompts(sizes: Space, itemsize: int, has_values: bool, target: Target) -> Levels:
    """For the forward kernel on a pool. `sizes` has G."""
    levels, across = Levels.leaf({H: 1, G: 1, M: SIDE, N: SIDE}).walk_every(N), []
    if target.backend == "hopper":
        levels, across = _on_pages(sizes, itemsize, has_values, 2, target.device)
    return levels.blocks(M, H, G, *across, batches=B, persistent=True)
