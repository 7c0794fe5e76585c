"""The plans that a product could run by, fastest first according to `costs`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from jtile._backends import Backend
from jtile._products import costs, decoding
from jtile._products.plans import MatmulPlan, Triple
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper

_MAX_STAGES = 12
_BAND = 2048  # Columns. A wave of tiles is then about square.
_DEEP = 512  # From this K up, loads decide the time rather than drains.
_IN_FLIGHT_BYTES = 112 * 1024, 7 * 2**20  # For each SM, or if that is more for all together.
_TPU_DEPTH_BYTES = 16 * 1024  # Of K in one grid step, which keeps a block within VMEM.

type Team = tuple[int, int, Triple, bool]  # A warpgroup's m and n, the warpgroups, and ping-pong.


@functools.lru_cache(maxsize=512)
def candidates(problem: Problem, backend: Backend, device: Device) -> list[MatmulPlan]:
    if backend != "hopper":
        return _for_grid(problem)
    if problem.decoded is not None:
        plans = decoding.plans(problem, device)
        ranked = sorted(plans, key=lambda plan: decoding.microseconds(problem, plan, device))
        return ranked or [MatmulPlan(tile=(64, 64, 64), warpgroups=(1, 1, 1), stages=2)]
    blocks = (
        block for each in dict.fromkeys(_teams(problem)) for block in _blocks(problem, each, device)
    )
    plans = (plan for block in blocks for plan in _launches(problem, block, device))
    constants = costs.constants_for(problem)
    ranked = sorted(plans, key=lambda plan: costs.microseconds(problem, plan, device, constants))
    ranked = [paced for plan in ranked if (paced := _paced(problem, plan, device))]
    return ranked or [MatmulPlan(tile=(64, problem.out_block or 64, 128), warpgroups=(1, 1, 1))]


def _for_grid(problem: Problem) -> list[MatmulPlan]:
    split = cdiv(problem.k * problem.folds * problem.itemsize, _TPU_DEPTH_BYTES)
    split = 1 if problem.reads_sums else split
    m, n, k = (round_up(size, 128) for size in (problem.m, problem.n, problem.k))
    tiles = ((min(side, m), min(side, n), min(side, k)) for side in (256, 128, 512))
    return [
        MatmulPlan(tile=tile, warpgroups=(1, 1, 1), split_k=split) for tile in dict.fromkeys(tiles)
    ]


def _teams(problem: Problem) -> Iterator[Team]:
    """wgmma's rows come in 64s and its columns in 8s, and either may lie along either axis."""
    sizes = problem.typical("m"), problem.typical("n")
    # Such rows cost L2 twice the requests, so a tile's shape matters more than its alignment.
    is_loose = costs.straddles_lines(problem) and problem.k >= _DEEP
    threes = [(3, 1, 1)] * (is_loose or costs.scales_each_cell(problem)) + [(1, 3, 1)] * is_loose
    for rigid, rows, pair in itertools.product(
        (0, 1), (64, 128, 192), ((1, 1, 1), (2, 1, 1), (1, 2, 1), *threes)
    ):
        free = 1 - rigid
        if pair in threes and (rows > 64 or pair[free] > 1):
            continue
        if rows * pair[rigid] >= sizes[rigid] + rows or (rows > 64 and rows >= sizes[rigid] + 64):
            continue
        # Along an operand's contiguous axis, only whole panels load well.
        is_ruled = problem.sides[free].minor == "kept" and problem.itemsize == 2
        finest = 8 if rigid and problem.itemsize > 1 else 16  # Integer columns come in 16s.
        step, most = 64 if is_ruled else finest if rigid else 32, cdiv(sizes[free], pair[free])
        if is_ruled and is_loose and pair[free] == 1 and sizes[free] % 64:
            step = 16
        elif pair in threes:
            step = min(step, 16)  # Fewer registers leave fewer widths to choose from.
        whole = round_up(most, problem.out_block or (8 if most <= 8 else finest))
        for columns in sorted({min(width, whole) for width in range(step, 257, step)}):
            # Of tiles that come to the same number, the smallest will do.
            is_padded = (
                not problem.out_block
                and not problem.promotes
                and columns > step
                and cdiv(most, columns - step) == cdiv(most, columns)
            )
            is_thin = columns < min(whole, 32)
            if is_padded or is_thin or (pair[free] > 1 and columns % step):
                continue
            m, n = (columns, rows) if rigid else (rows, columns)
            if not _suits_scales(problem, m, n):
                continue
            yield m, n, pair, False
            is_tensor = problem.numerics.instruction == "wgmma"
            if is_tensor and pair[0] == 2 and rows * columns * problem.products >= 128 * 128:
                yield m, n, pair, True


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


def _blocks(problem: Problem, members: Team, device: Device) -> Iterator[MatmulPlan]:
    """What a block of such warpgroups could be. Each has as many stages as fit."""
    m, n, warpgroups, turns = members
    line, consumers, cells = (
        128 // problem.itemsize,
        math.prod(warpgroups),
        m * n * problem.products,
    )
    shallow = next(depth for depth in (line // 4, line // 2, line) if depth >= min(problem.k, line))
    # Consumers may rewrite the stage: a word to each.
    if problem.reads or problem.itemsize == 4 or problem.ragged == "k":
        shallow = max(shallow, 32)
    in_place = any(costs.is_unaligned(problem, side) for side in problem.sides)
    in_place &= not turns and not any(side.code or side.taps for side in problem.sides)
    needed = hopper.registers_for(cells)
    if problem.numerics.instruction == "registers":
        needed += 72 + (
            0 if problem.semiring else cells // hopper.THREADS
        )  # Operands; a step's sums.
    elif problem.reads_sums:  # In wgmma's own layout, a row's folds take only shuffles.
        needed += 72 if m % 64 == 0 and n >= min(problem.n, 128) else 256
    elif len(problem.outputs) > 1 or problem.row % 8 or problem.out_block:
        needed += 24
        if len(problem.outputs) > 1 and problem.argument_bytes >= problem.cells:
            needed += 48  # Two pieces of each tile that the epilogue reads.
    if problem.promotes:  # One pass's partial sums, and the scales of its columns.
        width, side = (n, problem.sides[1]) if m % 64 == 0 else (m, problem.sides[0])
        width = hopper.promoted_columns(width)
        needed += width // 2 + (width // 4 if side.block and side.block[0] % 8 else 0)
        needed -= 12 * (consumers > 2)  # No product runs on, so its loop needs fewer than most.
    for depth, fillers in itertools.product(
        (shallow, 2 * line, 4 * line), (1, 4 - consumers)[: 1 + in_place]
    ):
        budget, _ = hopper.register_budget(device, consumers, fillers, fillers > 1)
        if needed > budget or (n if m % 64 == 0 else m) > hopper.widest_wgmma(
            device, consumers + fillers
        ):
            continue
        block = MatmulPlan(
            tile=(m, n, depth), warpgroups=warpgroups, pingpong=turns, fillers=fillers
        )
        stage, (piece, pieces) = (
            sum(costs.stage_bytes(problem, block)),
            costs.drain_bytes(problem, block),
        )
        if depth > line and (problem.k < 4 * depth or stage > 40 * 1024):
            continue
        for together in (
            (1, 3) if fillers == consumers == 1 and cells <= 64 * 64 and problem.batch > 1 else (1,)
        ):
            # Threads load through L1, which has what shared memory leaves.
            shares, other = together * (1 + (fillers > 1)), 1024 * min(together, 2)
            # Past four stages, a short walk gains more from a drain that never waits.
            wanted = pieces if problem.k * problem.folds <= 8 * depth else min(pieces, 2)
            most, fewer = (
                hopper.stages_that_fit(device, stage, other + piece * n, shares)
                for n in (1, wanted)
            )
            stages = max(min(4, most), fewer)
            stages = min(stages, _MAX_STAGES) // fillers * fillers
            if stages >= 3 - (fillers > 1):
                yield block.replace(stages=stages, blocks_per_sm=together)


def _spanning(problem: Problem, block: MatmulPlan, device: Device) -> Iterator[tuple[int, int]]:
    """Clusters that span a short side of the output, and so fetch the long side's rows once."""
    *extents, depth = block._block
    counts = cdiv(problem.m, extents[0]), cdiv(problem.n, extents[1])
    is_worth = costs.straddles_lines(problem) and problem.k >= _DEEP and depth == 64
    if not is_worth or block.pingpong or math.prod(counts) < device.sms // 2:
        return
    for short, long in ((0, 1), (1, 0)):
        # Each block fetches an equal run of one copy's rows.
        rows = extents[long] if problem.sides[long].minor == "k" else depth
        if 3 <= counts[short] <= 5 and rows <= 256 and rows % counts[short] == 0:
            yield (1, counts[1]) if short else (counts[0], 1)


def _paced(problem: Problem, plan: MatmulPlan, device: Device) -> MatmulPlan | None:
    """For one wave of thin tiles with few rows: fewer stages, or None if that leaves too few.

    With more loads in flight than memory needs, some SMs get ahead and the rest finish alone.
    """
    blocks = problem.tiles(*plan._block[:2]) * plan.split_k * plan.cluster[2]
    is_thin = problem.m <= 32 and plan._block[1] * problem.products <= 64
    if not is_thin or problem.itemsize != 2 or problem.ragged or blocks > device.sms:
        return plan
    room = max(_IN_FLIGHT_BYTES[0], _IN_FLIGHT_BYTES[1] // int(blocks))
    stages = room // sum(costs.stage_bytes(problem, plan))
    if stages >= plan.stages or plan.fillers > 1:
        return plan
    return (
        plan.replace(stages=min(plan.stages, max(stages, 4)))
        if stages > 4 or plan.tile[2] <= 64
        else None
    )


def _launches(problem: Problem, block: MatmulPlan, device: Device) -> Iterator[MatmulPlan]:
    """The ways to spread a block's tiles over the device."""
    rows, columns, _ = block._block
    down, across, steps = (
        cdiv(problem.typical(a), n) for a, n in zip("mnk", block._block, strict=True)
    )
    tiles, cells = problem.tiles(rows, columns), rows * columns * problem.products
    is_large = (
        min(problem.typical("m"), problem.typical("n")) > 512
        and tiles > 8 * device.sms
        and steps > 2
    )
    if (
        is_large
        and cells < 128 * 128
        and not problem.promotes
        and problem.numerics.instruction == "wgmma"
    ):
        return  # Such small tiles are never best for a large product.
    # When all of one operand stays in L2, whole rows of tiles write the output best.
    is_cached = problem.n * problem.k * problem.folds * problem.itemsize <= 4 * 2**20
    multicasts = block.fillers == block.blocks_per_sm == 1 and cells >= 128 * 64 and steps > 1
    pairs = itertools.product(*(range(1, 1 + min(n, 1 + multicasts)) for n in (down, across)))
    for along in (*pairs, *(_spanning(problem, block, device) if multicasts else ())):
        cluster = (*along, 1)
        if along == (2, 2) and tiles > device.sms:
            continue
        snake = across if is_cached else max(1, _BAND // (columns * cluster[1]))
        plan, size = block.replace(cluster=cluster, snake=snake), math.prod(cluster)
        if block.blocks_per_sm == 1 or tiles > device.sms:
            yield plan
        used = (
            problem.batch
            * problem.groups
            * round_up(down, cluster[0])
            * round_up(across, cluster[1])
        )
        if (
            block.pingpong
            or block.blocks_per_sm > 1
            or steps * problem.folds < 8
            or problem.ragged in ("m", "n")
            or problem.reads_sums
        ):
            continue
        if (
            device.sms < used < 4 * device.sms
            and used % device.sms
            and cells <= 128 * 256
            and not problem.ragged
        ):
            yield plan.replace(stream_k=True)
        most = min(steps // 2, hopper.MAX_WORKSPACE_BYTES // (used * cells * 4))
        for split in sorted({min(most, device.sms * waves // used) for waves in (1, 2)} - {0, 1}):
            yield plan.replace(split_k=split, interleaved=True)
        for split in (2, 4):
            if split * size <= 4 and split <= most and used * split <= device.sms:
                yield plan.replace(cluster=(*cluster[:2], split), interleaved=True)
