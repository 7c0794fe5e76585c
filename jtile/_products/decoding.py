"""Plans for products that decode one side in registers, and how long each should take.

The decoded side gives wgmma its rows, so a few tokens cost only as many columns.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jtile._products import costs
from jtile._products.plans import MatmulPlan, Triple
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets.hopper import layout, team

_MAX_STAGES = 8
_DECODING_REGISTERS = 48  # Two chunks of values, and the words and scales they come from.
# Instructions that a thread takes to make two values, before scaling.
_INSTRUCTIONS = {"int4": 3, "int2": 3, "e2m1": 5, "nf4": 7, "int8": 6, "e4m3": 5, "e5m2": 5}


@dataclasses.dataclass(frozen=True)
class Constants:
    """Fitted to kernel times on an H100 SXM. Times are in µs, and rates are per µs."""

    launch: float = 2.22
    cluster: float = 0.415  # To launch clusters, and merge within them.
    kernel: float = 1.2  # A second pass.
    meet: float = 0.18  # A merge across warpgroups.
    memory: float = 2.92e6  # Bytes.
    intake: float = 84.6e3  # Bytes into one SM.
    tensor: float = 8.96e6  # One SM's 16-bit flops,
    narrow: float = 50.9  # and the columns that a left operand in registers costs them.
    issue: float = 109e3  # One SM's decoding instructions.
    chunk: float = 0.0085  # From one warpgroup's loads of 64 by 64 codes to their product,
    step: float = 0.0316  # and between its steps.
    latency: float = 0.766  # Of a load.
    drain: float = 128e3  # Bytes from one SM.
    tile: float = 1.51  # Between two tiles.
    blend: float = 5.8  # How sharply the largest of several limits decides.


H100 = Constants()


def plans(problem: Problem, device: Device) -> Iterator[MatmulPlan]:
    side = problem.decoded
    assert side is not None
    sizes, packed = (problem.typical("m"), problem.typical("n")), problem.sides[side]

    def oriented(rows: int, columns: int, depth: int) -> Triple:
        return (columns, rows, depth) if side else (rows, columns, depth)

    # Along a contiguous axis, tiles start at multiples of 16 bytes; codes lie in groups of 64.
    step = 64 if problem.sides[1 - side].minor == "kept" and sizes[1 - side] > 64 else 8
    widths = {
        round_up(cdiv(sizes[1 - side], cdiv(sizes[1 - side], most)), step)
        for most in (32, 64, 128, 192, 256)
    }
    teams = ((1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (2, 2), (1, 4))
    for columns, rows, (across, deep), depth, together in itertools.product(
        sorted(widths), (64, 128), teams, (64, 128, 256), (1, 2)
    ):
        consumers, cells = across * deep, rows * columns * problem.products
        budget, _ = team.register_budget(device, consumers, 1, by_threads=False)
        if together > 1:
            budget = device.registers // (together * (consumers + 1) * team.THREADS)
        needed = cells // team.THREADS + team.WORKING_REGISTERS
        needed += _DECODING_REGISTERS * rows // 64 * problem.itemsize // 2
        if (
            needed > budget
            or (together > 1 and consumers > 1)
            or columns > team.widest_wgmma(device, consumers + 1)
            or rows * across >= sizes[side] + rows + 64 * (rows == 64) - 64 + (across == 1) * rows
            or depth * deep >= problem.k + depth + 64 * (depth * deep == 64)
            or (deep > 1 and columns > 32)
        ):
            continue
        block = MatmulPlan(
            tile=oriented(rows, columns, depth),
            warpgroups=oriented(across, 1, deep),
            blocks_per_sm=together,
        )
        room = device.shared_bytes // together - 4096 - cells * 4 * across * (deep - 1)
        room -= consumers * 64 * min(columns, 128) * sum(problem.outputs)
        stages = min(_MAX_STAGES, room // _stage_bytes(problem, block))
        if stages < 3 or (packed.minor == "kept" and rows * across * packed.bits < 128):
            continue
        yield from _launches(problem, block.replace(stages=stages), device)


def _stage_bytes(problem: Problem, plan: MatmulPlan) -> int:
    (*extents, depth), total = plan.block, 0
    for side, extent in zip(problem.sides, extents, strict=True):
        scales = 8 * extent * cdiv(depth, side.block[1]) if side.block else 0
        scales = 4 * extent * depth // side.block[0] if side.block and side.block[0] > 1 else scales
        total += side.count * (
            round_up(extent, 64 if side.minor == "kept" else 8)
            * max(depth * (side.bits or 8 * problem.itemsize) // 8, 32)
            + scales
        )
    return total


def _launches(problem: Problem, block: MatmulPlan, device: Device) -> Iterator[MatmulPlan]:
    rows, columns, depth = block.block
    tiles, steps = problem.tiles(rows, columns), cdiv(problem.k, depth)
    block = block.replace(snake=max(1, 2048 // columns))
    yield block
    if problem.ragged or tiles > 2 * device.sms * block.blocks_per_sm:
        return
    most = min(
        steps // 2,
        int(layout.MAX_WORKSPACE_BYTES // (tiles * rows * columns * 4 * problem.products)),
    )
    for split in (split for split in (2, 4) if split <= most):
        yield block.replace(cluster=(1, 1, split))
    slots = device.sms * block.blocks_per_sm
    for split in sorted({min(most, int(slots * waves // tiles)) for waves in (1, 2, 4)} - {0, 1}):
        yield block.replace(split_k=split)


def microseconds(problem: Problem, plan: MatmulPlan, device: Device, c: Constants = H100) -> float:
    def largest(*limits: float) -> float:
        return sum(limit**c.blend for limit in limits) ** (1 / c.blend)

    side = problem.decoded
    assert side is not None
    packed, (*extents, depth), split = (
        problem.sides[side],
        plan.block,
        plan.split_k * plan.cluster[2],
    )
    tiles = problem.tiles(*extents) * split
    waves = math.ceil(tiles / (device.sms if plan.cluster[2] <= 2 else device.sms * 10 // 11))
    together = min(plan.blocks_per_sm, waves)
    steps = cdiv(cdiv(problem.k, depth), split) * problem.folds
    codes, columns = extents[side] * depth * packed.count, extents[1 - side]
    tensor = 2 * codes * (columns + c.narrow) * problem.itemsize / 2 / c.tensor
    issue = (
        codes
        / 2
        * (_INSTRUCTIONS[packed.code] + bool(packed.block))
        * problem.itemsize
        / 2
        / c.issue
    )
    # A warpgroup decodes and multiplies in turn; only others can fill its gaps.
    consumers = math.prod(plan.warpgroups)
    own = (tensor + issue + codes / 4096 * c.chunk) / consumers + c.step
    step = largest(
        tensor,
        issue,
        own / together,
        _stage_bytes(problem, plan) / c.intake,
        c.latency / (plan.stages - 1) / together,
    )
    drain = math.prod(extents) * sum(problem.outputs) / c.drain + c.tile
    drain += c.meet * (plan.warpgroups[2] > 1)
    work = waves * steps * step + (waves - 1) * drain / together
    merge = c.kernel * (plan.split_k > 1) + c.cluster * (plan.cluster[2] > 1)
    merge += (split > 1) * waves * math.prod(extents) * problem.products * 8 / costs.H100.spill
    return c.launch + largest(work, problem.least_bytes / c.memory) + drain + merge
