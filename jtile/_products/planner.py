"""The plans that a product could run by, fastest first according to `costs`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from jtile._backends import Backend
from jtile._products import costs
from jtile._products.plans import MatmulPlan, Triple
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets.hopper import layout, team

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_MAX_STAGES = 12
_TPU_DEPTH_BYTES = 16 * 1024  # Of K in one grid step, which keeps a block within VMEM.


@functools.lru_cache(maxsize=512)
def candidates(problem: Problem, backend: Backend, device: Device) -> list[MatmulPlan]:
    if backend != "hopper":
        return _for_grid(problem)
    plans = (
        plan for block in _blocks(problem, device) for plan in _launches(problem, block, device)
    )
    return sorted(plans, key=lambda plan: costs.microseconds(problem, plan, device))


def _for_grid(problem: Problem) -> list[MatmulPlan]:
    split = cdiv(problem.k * problem.folds * problem.itemsize, _TPU_DEPTH_BYTES)
    sizes = (problem.m, problem.n, problem.k)
    tiles = (tuple(min(side, round_up(size, 128)) for size in sizes) for side in (256, 128, 512))
    return [
        MatmulPlan(tile=tile, warpgroups=(1, 1, 1), split_k=split) for tile in dict.fromkeys(tiles)
    ]


def _teams(problem: Problem) -> Iterator[tuple[int, int, Triple, bool]]:
    """A warpgroup's rows and columns, the warpgroups, and whether they take turns."""
    m, n = problem.m, problem.n
    widths = sorted({min(width, round_up(n, 8 if n <= 8 else 16)) for width in _WIDTHS})
    for rows, width, pair in itertools.product((64, 128, 256), widths, (1, 2)):
        if rows * pair < 2 * max(m, 64) and (rows < 256 or problem.numerics.instruction != "wgmma"):
            yield rows, width, (pair, 1, 1), False
            if pair > 1 and rows * width >= 64 * 128:
                yield rows, width, (pair, 1, 1), True
        if pair > 1 and rows < 2 * max(m, 64) and width % 64 == 0 and width < n:
            yield rows, width, (1, pair, 1), False
    if m <= 56:  # Too few rows for wgmma: the accumulator is held transposed.
        for width, pair in ((64, 1), (128, 1), (64, 2), (128, 2)):
            if width * pair < 2 * max(n, 64):
                yield round_up(m, 8), width, (1, pair, 1), False


def _blocks(problem: Problem, device: Device) -> Iterator[MatmulPlan]:
    """What one block could be. Each has as many stages as fit."""
    line = 128 // problem.itemsize
    shallow = next(depth for depth in (line // 4, line // 2, line) if depth >= min(problem.k, line))
    in_place = any(costs.is_unaligned(problem, side) for side in problem.sides)
    for (rows, columns, warpgroups, turns), depth in itertools.product(
        _teams(problem), (shallow, 2 * line)
    ):
        consumers = math.prod(warpgroups)
        for fillers in (1, 4 - consumers) if in_place and not turns else (1,):
            budget, _ = team.register_budget(device, consumers, fillers, fillers > 1)
            spare = (
                72
                if problem.numerics.instruction == "registers"
                else 24 * (len(problem.outputs) > 1 or problem.row % 8 != 0)
            )
            if (
                rows * columns * problem.products // team.THREADS + team.WORKING_REGISTERS + spare
                > budget
            ):
                continue
            if columns > team.widest_wgmma(device, consumers + fillers):
                continue
            block = MatmulPlan(
                tile=(rows, columns, depth), warpgroups=warpgroups, pingpong=turns, fillers=fillers
            )
            stage = sum(costs.stage_bytes(problem, block))
            if depth > line and (problem.k < 4 * depth or stage > 40 * 1024):
                continue
            is_small = (
                fillers == 1 and consumers == 1 and rows * columns * problem.products <= 64 * 64
            )
            for together in (1, 3) if is_small else (1,):
                drains = (
                    consumers * 64 * min(columns * sum(problem.outputs), 128 * len(problem.outputs))
                )
                # Threads load through L1, which has what shared memory leaves.
                room = (
                    (device.shared_bytes // together - 1024) // (1 + (fillers > 1))
                    - drains * 2
                    - 1024
                )
                stages = (
                    min(_MAX_STAGES, (room + drains * (room < 4 * stage)) // stage)
                    // fillers
                    * fillers
                )
                if stages >= 3 - (fillers > 1):
                    yield block.replace(stages=stages, blocks_per_sm=together)


def _launches(problem: Problem, block: MatmulPlan, device: Device) -> Iterator[MatmulPlan]:
    """The ways to spread a block's tiles over the device."""
    rows, columns, depth = block.block
    across, down = cdiv(problem.n, columns), cdiv(problem.m, rows)
    tiles, steps = problem.batch * down * across, cdiv(problem.k, depth) * problem.folds
    if block.blocks_per_sm > 1:
        yield from [block] * (tiles > device.sms)
        return
    multicasts = block.fillers == 1 and rows * columns * problem.products >= 128 * 64
    clusters = [
        (1, 1, 1),
        *[(2, 1, 1)] * (multicasts and down > 1),
        *[(1, 2, 1)] * (multicasts and across > 1),
    ]
    for cluster in clusters:
        plan = block.replace(cluster=cluster, snake=max(1, 2048 // (columns * cluster[1])))
        yield plan
        if (
            block.pingpong
            or steps < 8
            or problem.numerics.instruction != "wgmma"
            and tiles > device.sms
        ):
            continue
        used = problem.batch * round_up(down, cluster[0]) * round_up(across, cluster[1])
        if device.sms < used < 6 * device.sms and used % device.sms and math.prod(block.tile[:2]) * problem.products <= 128 * 160:
            yield plan.replace(stream_k=True)
        most = min(
            cdiv(problem.k, depth) // 2,
            layout.MAX_WORKSPACE_BYTES // (used * rows * columns * problem.products * 4),
        )
        for split in {
            min(most, device.sms * waves // used) for waves in (1, 2, 3) if used < device.sms
        } - {0, 1}:
            yield plan.replace(split_k=split)
        for split in (2, 4, 8):
            if split * math.prod(cluster) <= 8 and split <= most and used * split <= device.sms:
                yield plan.replace(cluster=(*cluster[:2], split))
