"""What one block of a product's kernel could be: its warpgroups, their tiles, and its stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from jtile._products import costs, traffic
from jtile._products.plans import MatmulPlan, Triple
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper

_MAX_STAGES = 12
_DEEP = 512  # From this K up, loads decide the time rather than drains.
_SHORT = 1024  # Up to this length of an output's shorter side, a third consumer can pay.

type Team = tuple[int, int, Triple, bool]  # A warpgroup's m and n, the warpgroups, and ping-pong.


def blocks(problem: Problem, device: Device) -> Iterator[MatmulPlan]:
    for team in dict.fromkeys(_teams(problem)):
        yield from _with_stages(problem, team, device)


def is_bound_by_l2(problem: Problem) -> bool:
    """Rows that straddle cache lines cost L2 twice the requests, at every step of a long walk.

    No tile is aligned then, so more shapes of tile and of cluster are worth trying.
    """
    return traffic.straddles_lines(problem) and problem.k >= _DEEP


def _teams(problem: Problem) -> Iterator[Team]:
    """wgmma's rows come in 64s and its columns in 8s. Its rows may lie along m or along n."""
    sizes = problem.typical("m"), problem.typical("n")
    groups: list[Triple] = [(1, 1, 1), (2, 1, 1), (1, 2, 1)]
    if is_bound_by_l2(problem) and min(sizes) <= _SHORT:
        groups += [(3, 1, 1), (1, 3, 1)]
    for row_axis, rows, warpgroups in itertools.product((0, 1), (64, 128, 192), groups):
        if 3 in warpgroups and (rows > 64 or warpgroups[row_axis] != 3):
            continue
        size = sizes[row_axis]
        if rows * warpgroups[row_axis] >= size + rows or (rows > 64 and rows >= size + 64):
            continue  # A whole warpgroup, or 64 of its rows, would be past the edge.
        if row_axis == 1 and size <= 8 < sizes[0] and problem.k < 4 * _DEEP:
            continue  # A tile that is nearly empty pays only in a long walk.
        for columns in _widths(problem, 1 - row_axis, warpgroups):
            m, n = (columns, rows) if row_axis else (rows, columns)
            if not (_suits_scales(problem, m, n) and _suits_folds(problem, m, n)):
                continue
            yield m, n, warpgroups, False
            is_tensor = problem.numerics.instruction == "wgmma"
            if is_tensor and warpgroups[0] == 2 and m * n * problem.products >= 128 * 128:
                yield m, n, warpgroups, True


def _widths(problem: Problem, axis: int, warpgroups: Triple) -> Iterator[int]:
    """How many columns a warpgroup's wgmma may have, where those lie along m (0) or n (1)."""
    size, is_cut = problem.typical("mn"[axis]), warpgroups[axis] > 1
    finest = 8 if axis == 0 and problem.itemsize > 1 else 16  # Integer columns come in 16s.
    # Three consumers have few registers, so for them every width counts.
    step = 32 if axis == 1 and 3 not in warpgroups else finest
    if problem.sides[axis].minor == "kept" and problem.itemsize == 2:
        # Along an operand's contiguous axis, whole panels of 64 load best.
        is_free = is_bound_by_l2(problem) and not is_cut and size % 64
        step = 16 if is_free or 3 in warpgroups else 64
    share = cdiv(size, warpgroups[axis])
    whole = round_up(share, problem.out_block or (8 if share <= 8 else finest))
    for columns in sorted({min(width, whole) for width in range(step, 257, step)}):
        # Of widths that come to the same number of tiles, the smallest will do.
        is_padded = columns > step and cdiv(share, columns - step) == cdiv(share, columns)
        is_padded &= not problem.out_block and not problem.promotes
        if not (is_padded or columns < min(whole, 32) or (is_cut and columns % step)):
            yield columns


def _suits_scales(problem: Problem, m: int, n: int) -> bool:
    """Whether a tile holds whole blocks of a quantised output, and few of its factors' scales."""
    if problem.out_block and (m % 64 or n % problem.out_block):
        return False
    return all(
        side.block is None
        or side.block[0] % 8
        or side.block[0] >= size
        or math.gcd(side.block[0], extent) >= min(extent, side.block[0], 32)
        for side, extent, size in zip(problem.sides, (m, n), (problem.m, problem.n), strict=True)
    )


def _suits_folds(problem: Problem, m: int, n: int) -> bool:
    """Whether an epilogue can fold the tile's rows without spilling.

    With those rows along wgmma's own, a fold takes only shuffles.
    """
    if problem.numerics.instruction == "registers":
        return True
    if problem.reads_sums:
        return m % 64 == 0 and n >= min(problem.n, 128)
    return m % 64 == 0 or not (problem.ragged and _reads_tiles(problem))


def _reads_tiles(problem: Problem) -> bool:
    """Whether the epilogue is an activation's derivative: whole tiles in, and several out."""
    return len(problem.outputs) > 1 and problem.argument_bytes >= problem.cells


def _registers(problem: Problem, m: int, n: int) -> int:
    """What a consumer's thread needs. The allowances are those with which ptxas does not spill."""
    cells = m * n * problem.products
    needed = hopper.registers_for(cells)
    if problem.numerics.instruction == "registers":
        needed += 72  # For operands,
        needed += 0 if problem.semiring else cells // hopper.THREADS  # and for one step's sums.
    elif problem.reads_sums:
        needed += 72
    elif len(problem.outputs) > 1 or problem.row % 8 or problem.out_block:
        needed += 24  # For a drain that does more than cast and store.
        needed += 48 * _reads_tiles(problem)  # Two pieces of each.
    if problem.promotes:  # One pass's partial sums, and the scales of its columns.
        width, side = (n, problem.sides[1]) if m % 64 == 0 else (m, problem.sides[0])
        width = hopper.promoted_columns(width)
        needed += width // 2 + (width // 4 - 24 if side.block and side.block[0] % 8 else 0)
    return needed


def _with_stages(problem: Problem, team: Team, device: Device) -> Iterator[MatmulPlan]:
    """A team's blocks, for each depth of a step and each way to fill it."""
    m, n, warpgroups, pingpong = team
    consumers, panel = math.prod(warpgroups), 128 // problem.itemsize  # Elements across a panel.
    least = next(k for k in (panel // 4, panel // 2, panel) if k >= min(problem.k, panel))
    if problem.reads or problem.itemsize == 4 or problem.ragged == "k":
        least = max(least, 32)  # Consumers rewrite such a stage, and each thread needs 16 bytes.
    by_threads = any(traffic.is_unaligned(problem, side) for side in problem.sides)
    by_threads &= not pingpong and not any(side.code or side.taps for side in problem.sides)
    needed, columns = _registers(problem, m, n), n if m % 64 == 0 else m
    for depth, fillers in itertools.product(
        (least, 2 * panel, 4 * panel), (1, 4 - consumers) if by_threads and consumers < 3 else (1,)
    ):
        budget, _ = hopper.register_budget(device, consumers, fillers, fillers > 1)
        if needed > budget or columns > hopper.widest_wgmma(device, consumers + fillers):
            continue
        block = MatmulPlan(
            tile=(m, n, depth), warpgroups=warpgroups, pingpong=pingpong, fillers=fillers
        )
        stage = sum(traffic.stage_bytes(problem, block))
        if depth > panel and (problem.k < 4 * depth or stage > 40 * 1024):
            continue
        is_small = fillers == consumers == 1 and m * n * problem.products <= 64 * 64
        for blocks_per_sm in (1, 3) if is_small and problem.batch > 1 else (1,):
            plan = block.replace(blocks_per_sm=blocks_per_sm)
            if (stages := _stages(problem, plan, device)) >= max(
                3 - (fillers > 1), 2 * problem.lefts
            ):
                yield plan.replace(stages=stages)


def _stages(problem: Problem, block: MatmulPlan, device: Device) -> int:
    stage = sum(traffic.stage_bytes(problem, block))
    piece, pieces = costs.drain_bytes(problem, block)
    # Fillers' threads load through L1, which has what shared memory leaves, so they take half.
    # Only `cp.async` of the larger operand gains from more stages than that.
    larger = problem.sides[problem.elements(1) > problem.elements(0)]
    waits = any(traffic.waits_for_rows(problem, side) for side in problem.sides)
    is_halved = block.fillers > 1 and (waits or not traffic.is_unaligned(problem, larger))
    parts = block.blocks_per_sm * (1 + is_halved)
    # Past four stages, a short walk gains more from a drain that never waits.
    wanted = pieces if problem.k * problem.folds <= 8 * block.tile[2] else min(pieces, 2)
    most, fewer = (
        hopper.stages_that_fit(device, stage, 1024 * min(block.blocks_per_sm, 2) + piece * n, parts)
        for n in (1, wanted)
    )
    unit = block.fillers * problem.lefts
    return min(max(min(4, most), fewer), _MAX_STAGES) // unit * unit
