"""The plans that a product could run by, fastest first according to `costs`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from jtile._backends import Backend
from jtile._products import blocks, costs, decoding, traffic
from jtile._products.plans import MatmulPlan
from jtile._products.problems import Problem
from pallas_kernels.space.device import MAX_CLUSTER, Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper

_BAND = 2048  # Columns. A wave of tiles is then about square.
_IN_FLIGHT_BYTES = 7 * 2**20  # Loads that keep memory busy.
_IN_FLIGHT_BYTES_PER_SM = 112 * 1024  # What an SM may have anyway.
_TPU_DEPTH_BYTES = 16 * 1024  # Of K in one grid step, which keeps a block within VMEM.


@functools.lru_cache(maxsize=512)
def candidates(problem: Problem, backend: Backend, device: Device) -> list[MatmulPlan]:
    if backend != "hopper":
        return _for_grid(problem)
    if problem.decoded is not None:
        plans = decoding.plans(problem, device)
        ranked = sorted(plans, key=lambda plan: decoding.microseconds(problem, plan, device))
        return ranked or [MatmulPlan(tile=(64, 64, 64), warpgroups=(1, 1, 1), stages=2)]
    plans = (plan for x in blocks.blocks(problem, device) for plan in _launches(problem, x, device))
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


def _clusters(
    problem: Problem, block: MatmulPlan, device: Device, counts: tuple[int, int], tiles: float
) -> Iterator[tuple[int, ...]]:
    """How many blocks may share their stages by multicast, down the output and across it.

    One matrix has `counts` tiles in those two directions, and the whole launch has `tiles`.
    """
    *extents, depth = block._block
    # Where L2 is the limit, larger clusters can pay for the SMs that they leave idle.
    is_worth = blocks.is_bound_by_l2(problem) and depth == 64 and not block.pingpong
    most = 5 if is_worth and math.prod(counts) >= device.sms // 2 else 2
    # Each block fetches an equal run of one copy's rows, of the operand on the other side.
    rows = [n if x.minor == "k" else depth for x, n in zip(problem.sides, extents, strict=True)]
    # Past pairs, only fours and whole rows of tiles are tried; a copy has at most 256 rows.
    sizes = (
        [
            size
            for size in range(1, 1 + min(count, most))
            if size <= 2 or (size in (4, count) and shared <= 256 and shared % size == 0)
        ]
        for count, shared in zip(counts, rows[::-1], strict=True)
    )
    for pair in itertools.product(*sizes):
        if min(pair) == 1 or (math.prod(pair) in (4, MAX_CLUSTER) and tiles <= device.sms):
            yield pair


def _paced(problem: Problem, plan: MatmulPlan, device: Device) -> MatmulPlan | None:
    """Limits the stages of a single wave of thin tiles, as when a few rows meet a matrix.

    With more loads in flight than memory needs, some SMs get ahead and the rest finish alone. The
    cost model does not see that, so this follows the ranking. A plan whose steps are so deep that
    too few would be left is dropped.
    """
    count = int(problem.tiles(*plan._block[:2])) * plan.split_k * plan.cluster[2]
    is_thin = problem.m <= 32 and plan._block[1] * problem.products <= 64 and plan.fillers == 1
    if not is_thin or problem.itemsize != 2 or problem.ragged or count > device.sms:
        return plan
    room = max(_IN_FLIGHT_BYTES_PER_SM, _IN_FLIGHT_BYTES // count)
    if (stages := room // sum(traffic.stage_bytes(problem, plan))) >= plan.stages:
        return plan
    return plan.replace(stages=stages) if stages > 4 else None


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
    is_one_step = steps * problem.folds == 1 and not (block.pingpong or problem.ragged)
    may_relaunch = is_one_step and block.fillers == 1 and 64 * 256 <= cells <= 128 * 256
    multicasts = block.fillers == block.blocks_per_sm == 1 and cells >= 128 * 64 and steps > 1
    pairs = _clusters(problem, block, device, (down, across), tiles) if multicasts else [(1, 1)]
    for along_m, along_n in pairs:
        cluster = along_m, along_n, 1
        snake = across if is_cached else max(1, _BAND // (columns * cluster[1]))
        plan, size = block.replace(cluster=cluster, snake=snake), math.prod(cluster)
        if block.blocks_per_sm == 1 or tiles > device.sms:
            yield plan
        # Persistent blocks drift apart over many waves. Blocks of one tile each start in order, so
        # neighbours finish each other's sectors while those are still in L2.
        if may_relaunch and tiles > 16 * device.sms:
            yield plan.replace(blocks_per_sm=0, stages=1)
        # The rest split K: to fill a last wave, across blocks, or within clusters.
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
