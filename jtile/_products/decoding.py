"""Plans for products that decode one side in registers, and how long each should take.

The decoded side gives wgmma its rows, so a few tokens cost only as many columns.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jtile._products import constants
from jtile._products.plans import MatmulPlan, Triple
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper

_TEAMS = ((1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (2, 2), (1, 4))  # Across the weights; along K.
_SLACK_BYTES = 6 * 1024  # Barriers, and the alignment of each buffer.
_MAX_STAGES = 8
_IN_FLIGHT_BYTES = 96 * 1024  # Of codes, for one SM. More only makes the first stage land later.
_DECODING_REGISTERS = 48  # Two chunks of values, and the words and scales they come from.
# Instructions that a thread takes to make two values, before scaling.
_INSTRUCTIONS = {"int4": 3, "int2": 3, "e2m1": 5, "nf4": 7, "int8": 6, "e4m3": 5, "e5m2": 5}


@dataclasses.dataclass(frozen=True)
class Constants:
    """Fitted to kernel times on an H100 SXM. Times are in µs, and rates are per µs."""

    launch: float = 1.98
    cluster: float = 0.62  # To launch clusters, and merge within them.
    kernel: float = 1.17  # A second pass.
    meet: float = 0.34  # For each further warpgroup's sums of a product, to merge them.
    memory: float = 2.87e6  # Bytes.
    intake: float = 81.3e3  # Bytes into one SM.
    tensor: float = 8.83e6  # One SM's 16-bit flops,
    narrow: float = 51.6  # and the columns that a left operand in registers costs them.
    issue: float = 107e3  # One SM's decoding instructions.
    chunk: float = 0.0032  # From one warpgroup's loads of 64 by 64 codes to their product,
    step: float = 0.02  # and between its steps.
    latency: float = 0.706  # Of a load.
    drain: float = 224e3  # Bytes from one SM.
    tile: float = 1.54  # Between two tiles.
    blend: float = 6.3  # How sharply the largest of several limits decides.


H100 = Constants()


def plans(problem: Problem, device: Device) -> Iterator[MatmulPlan]:
    side = problem.decoded
    assert side is not None
    weights, tokens = (problem.typical(axis) for axis in ("nm" if side else "mn"))
    # Along a contiguous axis, a tile starts on a whole panel.
    step = 64 if problem.sides[1 - side].minor == "kept" and tokens > 64 else 8
    widths = {round_up(cdiv(tokens, cdiv(tokens, most)), step) for most in (32, 64, 128, 192, 256)}
    for columns, rows, (across, deep), depth, together in itertools.product(
        sorted(widths), (64, 128), _TEAMS, (64, 128, 256), (1, 2)
    ):
        is_oversized = (rows * across > 64 and rows * across >= weights + rows) or (
            depth * deep > 64 and depth * deep >= problem.k + depth
        )
        if is_oversized or (deep > 1 and columns > 32) or (together > 1 and across * deep > 1):
            continue
        block = MatmulPlan(
            tile=(columns, rows, depth) if side else (rows, columns, depth),
            warpgroups=(1, across, deep) if side else (across, 1, deep),
            blocks_per_sm=together,
        )
        if _has_registers(problem, block, device) and (stages := _stages(problem, block, device)):
            yield from _launches(problem, block.replace(stages=stages), device)


def _sides(problem: Problem, extents: Triple) -> tuple[int, int]:
    """The extents along the decoded side and along the other."""
    return (extents[1], extents[0]) if problem.decoded else (extents[0], extents[1])


def _has_registers(problem: Problem, block: MatmulPlan, device: Device) -> bool:
    (rows, columns), consumers = _sides(problem, block.tile), math.prod(block.warpgroups)
    budget, _ = hopper.register_budget(device, consumers, 1, by_threads=False)
    if block.blocks_per_sm > 1:
        budget = device.registers // (block.blocks_per_sm * (consumers + 1) * hopper.THREADS)
    needed = hopper.registers_for(rows * columns * problem.products)
    needed += _DECODING_REGISTERS * rows // 64 * problem.itemsize // 2
    return needed <= budget and columns <= hopper.widest_wgmma(device, consumers + 1)


def _stages(problem: Problem, block: MatmulPlan, device: Device) -> int | None:
    (rows, columns), packed = _sides(problem, block._block), problem.sides[problem.decoded or 0]
    merging = rows * columns * problem.products * 4 * (block.warpgroups[2] - 1)
    draining = math.prod(block.warpgroups) * 64 * min(columns, 128) * sum(problem.outputs)
    other = _SLACK_BYTES + merging + draining
    room = hopper.stages_that_fit(device, _stage_bytes(problem, block), other, block.blocks_per_sm)
    codes = block.blocks_per_sm * rows * block._block[2] * packed.bits * packed.count // 8
    stages = min(_MAX_STAGES, room, max(3, _IN_FLIGHT_BYTES // codes))
    return stages if stages >= 3 or (stages == 2 and block._block[2] == rows == 64) else None


def _stage_bytes(problem: Problem, plan: MatmulPlan) -> int:
    (*extents, depth), total = plan._block, 0
    for side, extent in zip(problem.sides, extents, strict=True):
        row_bytes = depth * (side.bits or 8 * problem.itemsize) // 8
        if side.minor == "kept":  # Either way, panels may be wider than what they hold.
            total += side.count * row_bytes * round_up(extent, 64)
        else:
            total += side.count * max(row_bytes, 32) * extent
        if side.block:
            scales = cdiv(extent, side.block[0]) * cdiv(depth, side.block[1])
            total += side.count * max(128, scales) * side.scale_bytes
    return total


def _launches(problem: Problem, block: MatmulPlan, device: Device) -> Iterator[MatmulPlan]:
    rows, columns, depth = block._block
    tiles, steps = problem.tiles(rows, columns), cdiv(problem.k, depth)
    block = block.replace(snake=max(1, 2048 // columns))
    yield block
    if problem.ragged or tiles > 2 * device.sms * block.blocks_per_sm:
        return
    most = min(
        steps // 2,
        int(hopper.MAX_WORKSPACE_BYTES // (tiles * rows * columns * 4 * problem.products)),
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
        plan._block,
        plan.split_k * plan.cluster[2],
    )
    tiles = problem.tiles(*extents) * split
    waves = math.ceil(tiles / device.sms_for(plan.cluster[2]))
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
    drain += c.meet * (plan.warpgroups[2] - 1) * problem.products
    work = waves * steps * step + (waves - 1) * drain / together
    merge = c.kernel * (plan.split_k > 1) + c.cluster * (plan.cluster[2] > 1)
    merge += (split > 1) * waves * math.prod(extents) * problem.products * 8 / constants.H100.spill
    return c.launch + largest(work, problem.least_bytes / c.memory) + drain + merge
