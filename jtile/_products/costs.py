"""A model of how long a product takes under a plan: waves of tiles, against bytes from memory."""

from __future__ import annotations

import dataclasses
import math

from jtile._products.plans import MatmulPlan
from jtile._products.problems import Problem, Side
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.targets import hopper

_LINE = 128  # Bytes of a cache line.


@dataclasses.dataclass(frozen=True)
class Constants:
    """Fitted to kernel times on an H100 SXM. Times are in µs, and rates are per µs."""

    launch: float = 1.43  # Of a kernel, to its first product.
    cluster: float = 0.682  # More to launch clusters.
    kernel: float = 1.91  # A further, small kernel.
    tensor: float = 7.53e6  # One SM's 16-bit flops,
    power: float = 13e6  # and the same within its share of the chip's power.
    energy: float = 25  # The 16-bit flops whose power one byte from shared memory takes.
    fetch: float = 4500  # The same for a line from L2.
    sideways: float = 1.07  # The extra power of a tile whose rows lie along wgmma's columns.
    promotion: float = 72  # The columns whose product takes as long as scaling a pass's sums,
    scales: float = 32  # and the rows whose product takes as long as loading the columns' scales.
    scalar: float = 435e3  # One SM's float32 flops.
    addressing: float = 1.04  # Their cost where a warpgroup's columns start at a run-time place.
    shared: float = 226e3  # Bytes from shared memory to the tensor cores.
    intake: float = 162e3  # Bytes into one SM,
    requests: float = 886  # and the cache lines that it can ask for.
    row: float = 0.103  # What each new row adds to those requests,
    narrow: float = 3.43  # and what one that is much shorter than a line costs.
    multicast: float = 1.61  # How much slower bytes arrive by multicast.
    threads: float = 11.5e3  # Bytes that one filler's threads bring in.
    segment: float = 36.7  # The bytes that each row of a panel costs them.
    uneven: float = 1.2  # The cost of such a panel whose rows are no multiple of 16.
    copying: float = 6000  # The runs of 4 or 8 bytes that one filler can start with `cp.async`.
    starved: float = 1.6  # The cost to fillers of having only two stages.
    latency: float = 0.652  # Of a load.
    step: float = 0.0287  # The least that a step takes,
    copy: float = 0.00969  # and each of its TMA copies.
    lines: float = 160e3  # That L2 serves to all SMs.
    memory: float = 3.09e6  # Bytes.
    straddle: float = 0.182  # The extra memory traffic of a line that two steps share,
    overfetch: float = 0.301  # the same for rows that threads load,
    sector: float = 181  # and the bytes that writing part of a sector costs.
    pad: float = 2.98e6  # Bytes of XLA's copies.
    tile: float = 0.00546  # Between two tiles.
    piece: float = 0.0459  # For each piece of a drain.
    drain: float = 50.1e3  # Bytes by TMA, from one SM;
    rows: float = 31.8e3  # by threads;
    scatter: float = 18.4e3  # and straight from registers.
    alone: float = 1.29  # How much slower one warpgroup drains than two.
    deferred: float = 0.57  # What is saved of a piece that leaves during the next tile.
    instruction: float = 253e3  # An epilogue's, on one SM.
    arguments: float = 30e3  # Bytes that an epilogue loads, on one SM.
    spill: float = 24.3e3  # Bytes of partial sums, to or from one SM.
    meet: float = 0.0756  # A merge's barrier or counter.
    shallow: float = 1.04  # The cost of a ring too short to ride out a slow load.
    crowded: float = 1.015  # The cost of more than two blocks waiting for a stage that they share.
    stream: float = 1.2  # The cost of blocks being out of step in stream-K.
    blend: float = 4.41  # How sharply the largest of several limits decides.


H100 = Constants()
# Fitted apart, to the products that `straddles_lines` picks out. There L2 is the usual limit.
STRADDLING = Constants(
    cluster=0.59, kernel=2.22, intake=175e3, requests=825, multicast=1.42, threads=15.1e3,
    lines=133e3, rows=36e3, shallow=1.07, sideways=1.0,
)  # fmt: skip


def constants_for(problem: Problem) -> Constants:
    return STRADDLING if straddles_lines(problem) else H100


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
    return is_plain and any(side.row * 2 % _LINE for side in problem.sides)


def scales_each_cell(problem: Problem) -> bool:
    """Whether both sides have a scale for each row of a block, as a weights' gradient does."""
    return problem.promotes and all(side.block and side.block[0] == 1 for side in problem.sides)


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


def drain_bytes(problem: Problem, plan: MatmulPlan) -> tuple[int, int]:
    """The scratch for one piece of each consumer's drain, and the pieces in a tile."""
    rows, columns = plan.tile[:2] if plan.tile[0] % 64 == 0 else plan.tile[1::-1]
    width = hopper.piece_widths(columns, problem.outputs, transposed=plan.tile[0] % 64 != 0)[0]
    return math.prod(plan.warpgroups) * 64 * width * sum(problem.outputs), rows // 64 * (
        columns // width
    )


def _deferred_share(problem: Problem, plan: MatmulPlan, device: Device) -> float:
    """The share of a tile's pieces that spare registers can keep until the next tile."""
    if problem.numerics.instruction != "wgmma" or problem.promotes or problem.out_block:
        return 0
    consumers, (scratch, pieces) = math.prod(plan.warpgroups), drain_bytes(problem, plan)
    budget, _ = hopper.register_budget(device, consumers, plan.fillers, plan.fillers > 1)
    needed = hopper.registers_for(math.prod(plan.tile[:2]) * problem.products)
    steps = cdiv(problem.k, plan._block[2]) * problem.folds
    # Sent closer together than every other step, pieces still fill the queues.
    return (
        min(
            pieces,
            steps // 2,
            hopper.deferrable_pieces(budget - needed, scratch // consumers, len(problem.outputs)),
        )
        / pieces
    )


@dataclasses.dataclass
class _Traffic:
    """What one block's step loads, and what the whole product reads and copies."""

    staged: float = 0  # Bytes, by TMA.
    by_threads: float = 0
    runs: float = 0  # By `cp.async`.
    lines: float = 0
    requests: float = 0
    copies: int = 0
    memory: float = 0
    padding: float = 0  # Time.


def _traffic(problem: Problem, plan: MatmulPlan, c: Constants) -> _Traffic:
    traffic, size = _Traffic(), problem.itemsize
    (*extents, depth), turns = plan.tile if plan.pingpong else plan._block, 1 + plan.pingpong
    sharing = plan.cluster[1], plan.cluster[0]
    for number, (side, extent, sharers) in enumerate(
        zip(problem.sides, extents, sharing, strict=True)
    ):
        n, sharers = (problem.m, problem.n)[number], 1 if side.taps else sharers
        rows, panels, swizzle = _panels(problem, side, extent, depth)
        count, stage, row = side.count * turns, rows * panels * swizzle, side.row * size
        whole = problem.elements(number) * size
        inside = n / round_up(n, extent) * min(1, problem.k / depth)  # The rest is never fetched.
        if waits_for_rows(problem, side) and plan.fillers > 1:
            loaded = count * (stage + rows * panels * c.segment) * (1 + inside) / 2
            traffic.by_threads += loaded * (c.uneven if rows % 16 else 1)
            traffic.memory += whole * c.overfetch
        elif is_unaligned(problem, side) and plan.fillers > 1:
            traffic.runs += count * stage / math.gcd(row, hopper.TMA_ALIGNMENT)
        elif is_unaligned(problem, side) or _is_transposed(problem, side):
            traffic.padding += c.kernel + 2 * whole / c.pad
            row = _LINE
        else:
            traffic.copies += count * panels
        step = (depth if rows == extent and side.minor == "k" else extent) * size
        straddles = max(0, swizzle - math.gcd(row, step, _LINE)) / _LINE
        traffic.staged += count * stage
        traffic.lines += count * rows * panels * (1 + straddles) * inside / sharers
        per_row = c.narrow if row <= 32 else panels * (1 + straddles * inside) + c.row
        traffic.requests += count * rows * per_row / sharers
        traffic.memory += whole * (1 + c.straddle * straddles / panels)
    return traffic


def microseconds(problem: Problem, plan: MatmulPlan, device: Device, c: Constants) -> float:
    def largest(*limits: float) -> float:
        return sum(limit**c.blend for limit in limits) ** (1 / c.blend)

    (rows, columns, depth), turns, together = plan._block, 1 + plan.pingpong, plan.blocks_per_sm
    split, cluster = plan.split_k * plan.cluster[2], math.prod(plan.cluster)
    down, across = (
        problem.count("m", rows * plan.cluster[0]),
        problem.count("n", columns * plan.cluster[1]),
    )
    tiles = problem.batch * problem.groups * down * across * cluster * plan.split_k
    steps = max(1, problem.count("k", depth * split)) * problem.folds
    # Clusters must fit the chip's groups of SMs, which are not all multiples of four.
    sms = device.sms_for(cluster)
    waves = tiles / sms * c.stream if plan.stream_k else math.ceil(tiles / sms)

    # One step: the tensor cores, their operands from shared memory, and the next stage from L2.
    traffic, is_upright = _traffic(problem, plan, c), plan.tile[0] % 64 == 0
    flops = 2 * rows * columns * depth * problem.products
    operands = flops / 2 * problem.itemsize * (1 / 64 + 1 / plan.tile[is_upright])
    rate = c.tensor * 2 / problem.itemsize
    is_tensor = problem.numerics.instruction == "wgmma"
    if not is_tensor:  # Loads take issue slots too.
        rate = (
            c.scalar
            / (1 + (8 if problem.semiring else 32) / plan.tile[0] + 8 / plan.tile[1])
            * min(1, math.prod(plan.warpgroups) * together / 2)
            / c.addressing ** (plan.warpgroups[is_upright] > 1)
        )
    elif problem.promotes:  # A warpgroup scales while another multiplies.
        rate *= min(1, math.prod(plan.warpgroups) / 2)
        if scales_each_cell(problem):  # Every pass waits, and every warp loads its columns' scales.
            width = hopper.promoted_columns(plan.tile[is_upright])
            rate /= 1 + c.promotion / width + c.scales / plan.tile[not is_upright]
    filling = traffic.by_threads / c.threads + c.latency * bool(traffic.by_threads)
    filling += traffic.runs / c.copying
    step = largest(
        flops / rate,
        (operands + 2 * problem.reads * traffic.staged) / c.shared,
        traffic.staged / c.intake * (c.multicast if plan.cluster[:2] != (1, 1) else 1),
        traffic.requests / c.requests,
        filling / plan.fillers * (c.starved if plan.stages == 2 else 1),
        turns * c.latency / (max(plan.stages - 1.5, 1) * together),
        turns * c.step / together + traffic.copies * c.copy,
    )

    # One tile's drain, which taking turns or sharing the SM hides behind other tiles' steps.
    cell, row = sum(problem.outputs), problem.row * min(problem.outputs)
    piece, pieces = drain_bytes(problem, plan)
    slots = hopper.stages_that_fit(
        device, piece, int(plan.stages * traffic.staged / turns), together
    )
    wide = row % 32 != 0 and (row % 16 != 0 or slots >= pieces)
    is_direct = not problem.row or (not is_upright and max(problem.outputs) != 2)
    drain = (
        rows
        * columns
        * (
            cell / (c.scatter if is_direct else c.rows if wide else c.drain)
            + problem.epilogue / c.instruction
            + problem.argument_bytes / problem.cells / c.arguments
        )
    )
    drain = (drain + turns * pieces * c.piece) / split + c.tile / together
    drain *= c.alone if math.prod(plan.warpgroups) * together == 1 or plan.pingpong else 1
    is_hidden = plan.pingpong or together > 1
    work = (
        waves * (largest(steps * step, drain) if is_hidden else steps * step + drain)
        + is_hidden * drain / turns
    )
    if not (
        is_hidden or is_direct or row % 32 or split > 1 or plan.stream_k or problem.epilogue > 4
    ):
        sending = rows * columns * cell / c.drain + pieces * c.piece
        work -= (waves - 1) * sending * c.deferred * _deferred_share(problem, plan, device)

    run = min(plan.tile[1] * cell, _LINE * (min(slots, 4) if wide else 1))  # Bytes in one go.
    run *= plan.warpgroups[1] ** 0.3  # Warpgroups side by side often finish each other's sectors.
    cuts = (1 - math.gcd(row, 32) / 32) * c.sector / run * (across > 1)
    written = problem.cells * cell * (1 + cuts)
    busy = largest(
        work,
        tiles
        * steps
        * (
            flops
            + (c.energy * operands + c.fetch * traffic.lines)
            * is_tensor
            * cdiv(2, problem.itemsize)
        )
        * (c.sideways if is_tensor and not is_upright else 1)
        / (device.sms * rate * c.power / c.tensor),
        (traffic.memory + written + problem.argument_bytes) / c.memory,
        tiles * steps * traffic.lines / c.lines,
    )
    busy *= c.shallow if plan.stages < 4 and plan.fillers == together == 1 else 1
    busy *= c.crowded if max(plan.cluster[:2]) > 2 else 1
    sums, merge = rows * columns * problem.products * 4 / c.spill, 0.0
    if plan.stream_k:
        merge = c.kernel + c.meet + sums * (1 + math.ceil(sms / (tiles % sms or sms)))
    elif split > 1:
        merge = (c.kernel if plan.split_k > 1 else c.meet) + 2 * sums * waves
    return c.launch + c.cluster * (cluster > 1) + busy + merge + traffic.padding
