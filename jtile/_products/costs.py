"""A model of how long a product takes under a plan: waves of tiles, against bytes from memory.

Its constants were fitted to kernel times on an H100 SXM; docs/tuning.md says how.
"""

from __future__ import annotations

import dataclasses
import math

from jtile._products.plans import MatmulPlan
from jtile._products.problems import Problem, Side
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up


@dataclasses.dataclass(frozen=True)
class Constants:
    """Times are in microseconds, and rates are bytes, or flops, in one."""

    launch: float = 2.5  # Of a kernel, to its first product.
    tensor: float = 6.9e6  # One SM's 16-bit flops.
    power: float = 6.1e6  # The same, when every SM is at work.
    scalar: float = 0.36e6  # One SM's float32 flops.
    shared: float = 220e3  # From shared memory to the tensor cores.
    intake: float = 110e3  # From L2 to one SM.
    latency: float = 0.9  # Of a load from memory.
    step: float = 0.06  # The least that a step takes,
    copy: float = 0.03  # and each of its TMA copies.
    l2: float = 9e6
    misaligned: float = 1.7  # The cost of rows that do not start on a cache line.
    memory: float = 2.95e6
    threads: float = 11e3  # What one filler's threads bring in.
    tile: float = 0.25  # Between two tiles.
    drain: float = 110e3  # By TMA, from one SM.
    rows: float = 35e3  # By threads, a row at a time.
    scatter: float = 20e3  # Straight from registers.
    instruction: float = 190e3  # An epilogue's, on one SM.
    spill: float = 70e3  # Partial sums, to or from one SM.
    meet: float = 1.0  # A cluster's barrier, with its fences.
    kernel: float = 2.0  # A further, small kernel.
    pad: float = 2.4e6  # XLA's copies.
    cluster: float = 0.4  # More to launch clusters.
    blend: float = 8.0  # How sharply the largest of several limits decides.


H100 = Constants()


def is_unaligned(problem: Problem, side: Side) -> bool:
    """Whether TMA cannot address a side's rows, though they lie the right way."""
    return not _is_transposed(problem, side) and side.row * problem.itemsize % 16 != 0


def _is_transposed(problem: Problem, side: Side) -> bool:
    needs_k = problem.itemsize != 2 and problem.numerics.instruction == "wgmma"
    return side.minor == "batch" or (needs_k and side.minor != "k")


def _panels(problem: Problem, side: Side, extent: int, depth: int) -> tuple[int, int]:
    """The bytes of a stage of one operand, and its number of copies."""
    along_k = side.minor == "k" or _is_transposed(problem, side)
    rows, columns = (extent, depth) if along_k else (depth, extent)
    width = columns * problem.itemsize
    swizzle = next((s for s in (128, 64) if round_up(width, s) * 4 <= width * 5), 32)
    return round_up(rows * round_up(width, swizzle), 1024), cdiv(width, swizzle)


def stage_bytes(problem: Problem, plan: MatmulPlan) -> list[int]:
    """The bytes of one step's stages, on the M side and on the N side."""
    *extents, depth = plan.tile if plan.pingpong else plan.block
    return [
        s.count * _panels(problem, s, e, depth)[0]
        for s, e in zip(problem.sides, extents, strict=True)
    ]


def microseconds(problem: Problem, plan: MatmulPlan, device: Device, c: Constants = H100) -> float:
    def largest(*limits: float) -> float:
        return sum(limit**c.blend for limit in limits) ** (1 / c.blend)

    size, sizes = problem.itemsize, (problem.m, problem.n)
    (rows, columns, depth), turns = plan.block, math.prod(plan.warpgroups) if plan.pingpong else 1
    counts = [
        round_up(cdiv(n, e), k)
        for n, e, k in zip(sizes, (rows, columns), plan.cluster, strict=False)
    ]
    split = plan.split_k * plan.cluster[2]
    tiles, steps = (
        problem.batch * math.prod(counts) * split,
        cdiv(cdiv(problem.k, depth), split) * problem.folds,
    )
    # Clusters must fit the chip's groups of SMs, which are not all multiples of four.
    sms = device.sms if math.prod(plan.cluster) <= 2 else device.sms * 10 // 11
    waves = tiles / sms if plan.stream_k else cdiv(tiles, sms)

    # One step: the tensor cores, their operands from shared memory, and the next stage from L2.
    rate = c.scalar if problem.numerics.instruction == "registers" else c.tensor * 2 / size
    flops = 2 * rows * columns * depth * problem.products
    held = plan.tile[1] if plan.tile[0] % 64 == 0 else plan.tile[0]
    operands = flops / 2 * size * (1 / 64 + 1 / held)
    stages, fetched, from_l2, copies, moved, copied = (
        stage_bytes(problem, plan),
        0.0,
        0.0,
        0,
        0.0,
        0.0,
    )
    by_threads = 0.0
    for side, stage, n, extent, sharers in zip(
        problem.sides, stages, sizes, (rows, columns), plan.cluster[1::-1], strict=True
    ):
        whole = side.count * side.copies * n * problem.k * problem.folds * size
        real = (
            side.count
            * min(extent // turns if n == problem.m else extent, n)
            * min(depth, problem.k)
            * size
            * turns
        )
        moved += whole
        if is_unaligned(problem, side) and plan.fillers > 1:
            by_threads += (stage + real) / 2
            from_l2 += real * c.misaligned
            continue
        is_copied = is_unaligned(problem, side) or _is_transposed(problem, side)
        copied += is_copied * (c.kernel + 2 * whole / c.pad)
        stretch = (
            1
            if is_copied or side.row * size % 128 == 0 or side.row * size < 128
            else c.misaligned ** (0.5 if side.row * size % 32 == 0 else 1)
        )
        fetched += stage * turns
        from_l2 += real * stretch / sharers
        copies += side.count * _panels(problem, side, extent, depth)[1] * turns
    together = plan.blocks_per_sm
    step = largest(
        flops / rate,
        (operands + 2 * problem.reads * fetched) / c.shared,
        fetched / c.intake,
        by_threads / (c.threads * plan.fillers),
        turns * c.latency / (max(plan.stages - 1.5, 1) * together),
        turns * c.step / together + copies * c.copy,
    )

    # One tile's drain, which taking turns or sharing the SM hides behind other tiles' steps.
    cells = min(rows, round_up(problem.m, 8)) * columns
    by_rows = c.drain if problem.row * min(problem.outputs) % 16 == 0 else c.rows
    way_out = by_rows if problem.row and plan.tile[0] % 64 == 0 else c.scatter
    drain = (
        c.tile / together
        + (
            cells * sum(problem.outputs) / way_out
            + rows * columns * problem.epilogue / c.instruction
        )
        / split
    )
    drain *= 1.4 if math.prod(plan.warpgroups) * together == 1 else 1
    hidden = turns > 1 or together > 1
    sums = rows * columns * problem.products * 4 / c.spill
    work = (
        waves * (largest(steps * step, drain) if hidden else steps * step + drain)
        + hidden * drain / turns
    )

    moved += problem.batch * problem.m * problem.n * sum(problem.outputs) + problem.argument_bytes
    all_steps = tiles * steps
    busy = largest(
        work,
        all_steps * flops / (device.sms * rate * c.power / c.tensor),
        moved / c.memory,
        all_steps * from_l2 / c.l2,
    )
    merge = 0.0
    if plan.stream_k:
        merge = c.kernel + c.meet + sums * (1 + cdiv(sms, tiles % sms or sms))
    elif split > 1:
        merge = (c.kernel if plan.split_k > 1 else c.meet) + 2 * sums * waves
    return c.launch + c.cluster * (math.prod(plan.cluster) > 1) + busy + merge + copied
