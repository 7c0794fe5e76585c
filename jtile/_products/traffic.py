"""What a product's plan loads: its stages, how they are filled, and the bytes that this moves."""

from __future__ import annotations

import dataclasses
import math

from jtile._products.constants import Constants
from jtile._products.plans import MatmulPlan
from jtile._products.problems import Problem, Side
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper

LINE = 128  # Bytes of a cache line.


def is_unaligned(problem: Problem, side: Side) -> bool:
    """Whether TMA cannot address a side's rows, though they lie the right way."""
    return (
        not _is_transposed(problem, side)
        and side.row * problem.itemsize % hopper.TMA_ALIGNMENT != 0
    )


def waits_for_rows(problem: Problem, side: Side) -> bool:
    """Whether `cp.async` cannot address them either, so that threads must load and shift them."""
    return is_unaligned(problem, side) and side.row * problem.itemsize % hopper.COPY_ALIGNMENT != 0


def straddles_lines(problem: Problem) -> bool:
    """Whether it is a plain 16-bit product, and an operand's rows begin inside cache lines."""
    is_plain = problem.itemsize == 2 and problem.numerics.instruction == "wgmma"
    is_plain &= not problem.ragged and not any(side.taps for side in problem.sides)
    return is_plain and any(side.row * 2 % LINE for side in problem.sides)


def _is_transposed(problem: Problem, side: Side) -> bool:
    needs_k = problem.itemsize != 2 and problem.numerics.instruction == "wgmma"
    return side.minor == "batch" or (needs_k and side.minor != "k")


def _panels(problem: Problem, side: Side, extent: int, depth: int) -> tuple[int, int, int]:
    """One operand's stage: its rows, its panels, and their bytes across."""
    rows, columns = (
        (extent, depth) if side.minor == "k" or _is_transposed(problem, side) else (depth, extent)
    )
    swizzle = hopper.swizzle_for(columns * problem.itemsize)
    return rows, cdiv(columns * problem.itemsize, swizzle), swizzle


def stage_bytes(problem: Problem, plan: MatmulPlan) -> list[int]:
    """The bytes of one step's stages, on the M side and on the N side."""
    *extents, depth = plan.tile if plan.pingpong else plan._block
    return [
        s.count * math.prod(_panels(problem, s, e, depth))
        for s, e in zip(problem.sides, extents, strict=True)
    ]


@dataclasses.dataclass
class Traffic:
    """What one block loads in a step, and then what the whole product reads and copies."""

    staged: float = 0  # Bytes.
    copies: int = 0  # By TMA.
    words: int = 0  # By each of a filler's threads, which shifts them into place.
    runs: float = 0  # By `cp.async`.
    requests: float = 0  # That the SM makes,
    lines: float = 0  # and the lines that L2 serves for them.
    memory: float = 0  # Bytes.
    padding: float = 0  # The time of XLA's copies.


def traffic_of(problem: Problem, plan: MatmulPlan, c: Constants) -> Traffic:
    traffic = Traffic()
    for number in (0, 1):
        _add_side(traffic, problem, plan, c, number)
    return traffic


def _add_side(
    traffic: Traffic, problem: Problem, plan: MatmulPlan, c: Constants, number: int
) -> None:
    """Adds the operands on the M side, which is `number` 0, or those on the N side."""
    side, size, other = problem.sides[number], (problem.m, problem.n)[number], 1 - number
    extent, depth = (plan.tile if plan.pingpong else plan._block)[number], plan._block[2]
    rows, panels, swizzle = _panels(problem, side, extent, depth)
    count, stage = side.count * (1 + plan.pingpong), rows * panels * swizzle
    whole, pitch = problem.elements(number) * problem.itemsize, side.row * problem.itemsize
    traffic.staged += count * stage

    # Who fills the stage: a filler's threads, `cp.async`, or TMA, from a padded copy if need be.
    zeros = 0.0
    if waits_for_rows(problem, side) and plan.fillers > 1:
        traffic.words += count * panels * cdiv(rows * swizzle, hopper.WORD_BYTES * hopper.THREADS)
        traffic.memory += whole * c.overfetch
    elif is_unaligned(problem, side) and plan.fillers > 1:
        traffic.runs += count * stage / math.gcd(pitch, hopper.TMA_ALIGNMENT)
    else:
        if is_unaligned(problem, side) or _is_transposed(problem, side):
            traffic.padding += c.kernel + 2 * whole / c.pad
            pitch = min(LINE, round_up(pitch, hopper.TMA_ALIGNMENT))  # The copy's.
        else:
            traffic.copies += count * panels
        zeros = _zero_fill(problem, side, size, extent, depth, pitch, c)

    # What it asks of L2. The blocks that get a stage by multicast each ask for a part.
    is_along_k = rows == extent and side.minor == "k"
    stride = (depth if is_along_k else extent) * problem.itemsize
    straddles = max(0, swizzle - math.gcd(pitch, stride, LINE)) / LINE  # Of the panels' rows.
    inside = size / round_up(size, extent) * min(1, problem.k / depth)  # The rest is not fetched.
    sharers = 1 if side.taps else plan.cluster[other]
    per_row = (
        c.narrow if pitch <= hopper.SECTOR_BYTES else panels * (1 + straddles * inside) + c.row
    )
    traffic.requests += count * rows * (per_row + zeros) / sharers
    traffic.lines += count * rows * panels * (1 + c.split_line * straddles) * inside / sharers

    # What comes from memory: the operand, and some of it again.
    readers = max(1, problem.count("mn"[other], plan._block[other] * sharers))
    again = c.apart if is_along_k and plan.interleaved and plan.split_k > 1 else c.straddle
    traffic.memory += whole * (1 + again * straddles / panels + c.reread * (1 - 1 / readers))


def _zero_fill(
    problem: Problem, side: Side, size: int, extent: int, depth: int, pitch: int, c: Constants
) -> float:
    """The requests that cells past an operand's edges add to a row of its stage, on average."""
    _, panels, swizzle = _panels(problem, side, extent, depth)
    axes = (size, extent), (problem.k, depth)
    (height, rows), (width, columns) = axes if side.minor == "k" else axes[::-1]
    below = c.outside * panels * (1 - height / round_up(height, rows))
    # Only the last tile along the operand's rows reaches past their ends.
    beside = c.outside * (-width % columns * problem.itemsize // swizzle)
    if width * problem.itemsize % swizzle:
        beside += c.clipped + c.half_sector * (pitch % hopper.SECTOR_BYTES != 0) * swizzle / LINE
    return below + beside / cdiv(width, columns)
