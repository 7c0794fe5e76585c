"""A model of how long a product takes under a plan: waves of tiles, against bytes from memory."""

from __future__ import annotations

import math

from jtile._products import traffic
from jtile._products.constants import H100, STRADDLING, Constants
from jtile._products.plans import MatmulPlan
from jtile._products.problems import Problem
from jtile._products.traffic import LINE
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import cdiv
from pallas_kernels.targets import hopper

_SHORT_EPILOGUE = 4  # Instructions. After a longer one, deferring a drain saves nothing.
_MAX_DRIFT = 100  # The waves after which persistent blocks drift no further apart.


def constants_for(problem: Problem) -> Constants:
    return STRADDLING if traffic.straddles_lines(problem) else H100


def microseconds(problem: Problem, plan: MatmulPlan, device: Device, c: Constants) -> float:
    """A launch is as slow as the worst of its SMs' work, the chip's power, memory and L2."""
    run = _Run(problem, plan, device, c)
    loads = run.loads
    read = loads.memory + problem.argument_bytes
    busy = _largest(
        c.blend,
        run.work(),
        run.at_full_power(),
        (read + run.written()) / c.memory * (1 + c.idle * run.idle**2),
        run.tiles * run.steps * loads.lines / c.lines,
    )
    if plan.stages < 4 and plan.fillers == 1 and run.together == 1:
        busy *= c.shallow
    if max(plan.cluster[:2]) > 2:
        busy *= c.sharing
    return c.launch + c.cluster * (math.prod(plan.cluster) > 1) + busy + run.merge() + loads.padding


def drain_bytes(problem: Problem, plan: MatmulPlan) -> tuple[int, int]:
    """The scratch for one piece of each consumer's drain, and the pieces in a tile."""
    rows, columns = plan._wgmma
    width = hopper.piece_widths(columns, problem.outputs, transposed=not plan._is_upright)[0]
    scratch = math.prod(plan.warpgroups) * 64 * width * sum(problem.outputs)
    return scratch, rows // 64 * (columns // width)


def _largest(blend: float, *limits: float) -> float:
    """A soft maximum: limits that are close together each add a little."""
    return sum(limit**blend for limit in limits) ** (1 / blend)


class _Run:
    """One product under one plan. Its methods give times in microseconds, or bytes."""

    def __init__(self, problem: Problem, plan: MatmulPlan, device: Device, c: Constants) -> None:
        self.problem, self.plan, self.device, self.c = problem, plan, device, c
        (rows, columns, depth), cluster = plan._block, math.prod(plan.cluster)
        self.cells, self.consumers = rows * columns, math.prod(plan.warpgroups)
        self.turns, self.together = 1 + plan.pingpong, plan.blocks_per_sm or 1
        self.wgmma_rows, self.wgmma_columns = plan._wgmma
        self.is_tensor = problem.numerics.instruction == "wgmma"

        self.split = plan.split_k * plan.cluster[2]
        self.across = problem.count("n", columns * plan.cluster[1])
        clusters = problem.count("m", rows * plan.cluster[0]) * self.across
        self.tiles = problem.batch * problem.groups * clusters * cluster * plan.split_k
        self.steps = max(1, problem.count("k", depth * self.split)) * problem.folds
        self.sms = device.sms_for(cluster)
        share = self.tiles / self.sms
        self.waves = share * c.stream if plan.stream_k else math.ceil(share)
        self.idle = 0 if plan.stream_k else 1 - self.tiles / self.waves / device.sms  # Of the SMs.

        # In one step: the arithmetic, the bytes that it reads from shared memory, and the loads.
        self.flops = 2 * self.cells * depth * problem.products
        self.operands = self.flops / 2 * problem.itemsize * (1 / 64 + 1 / self.wgmma_columns)
        self.loads = traffic.traffic_of(problem, plan, c)

        self.row = problem.row * min(problem.outputs)  # Bytes of the output's rows.
        self.scratch, self.pieces = drain_bytes(problem, plan)
        ring = int(plan.stages * self.loads.staged / self.turns)
        self.slots = hopper.stages_that_fit(device, self.scratch, ring, self.together)
        # How a tile leaves, if not by TMA: straight from registers, or in rows that threads write.
        self.is_direct = not self.row or (not plan._is_upright and max(problem.outputs) != 2)
        self.is_in_rows = self.row % hopper.SECTOR_BYTES != 0 and (
            self.row % hopper.TMA_ALIGNMENT != 0 or self.slots >= self.pieces
        )

    def rate(self) -> float:
        """The flops that one SM does in a microsecond."""
        problem, tile, c = self.problem, self.plan.tile, self.c
        if not self.is_tensor:  # Loads take issue slots too: so many for each row and column.
            slots = 1 + (8 if problem.semiring else 32) / tile[0] + 8 / tile[1]
            is_cut = self.plan.warpgroups[1 if self.plan._is_upright else 0] > 1
            addressing = c.addressing if is_cut else 1
            return c.scalar / slots * min(1, self.consumers * self.together / 2) / addressing
        rate = c.tensor * 2 / problem.itemsize
        if not problem.promotes:
            return rate
        rate *= min(1, self.consumers / 2)  # A warpgroup scales while another multiplies.
        if all(side.block and side.block[0] == 1 for side in problem.sides):
            # With a scale for each row of both sides, as in a weights' gradient, every pass waits
            # and every warp loads its columns' scales.
            width = hopper.promoted_columns(self.wgmma_columns)
            rate /= 1 + c.promotion / width + c.scales / self.wgmma_rows
        return rate

    def filling(self) -> float:
        """For one filler's threads to load a stage."""
        plan, loads, c = self.plan, self.loads, self.c
        time = c.batch * cdiv(loads.words, hopper.words_in_flight()) + c.word * loads.words
        time += loads.runs / c.async_runs
        time *= 1 + c.small_l1 * (plan.stages * loads.staged / self.device.shared_bytes) ** 2
        has_one_stage = plan.fillers > 1 and plan.stages == plan.fillers
        return time + c.handover * has_one_stage

    def step(self) -> float:
        """The tensor cores, their operands from shared memory, and the next stage from L2."""
        plan, loads, c = self.plan, self.loads, self.c
        time = _largest(
            c.blend,
            self.flops / self.rate(),
            (self.operands + 2 * self.problem.reads * loads.staged) / c.shared,
            loads.staged / c.intake * (c.multicast if plan.cluster[:2] != (1, 1) else 1),
            loads.requests / c.requests,
            self.filling() / plan.fillers,
            # The consumers hold a stage and a half, on average, and the rest are in flight.
            self.turns * c.latency / (max(plan.stages - 1.5, 1) * self.together),
            self.turns * c.step / self.together + loads.copies * c.copy,
        )
        return time * (c.starved if plan.stages == 2 and self.steps > 2 else 1)

    def drain(self) -> float:
        """Of one tile, with the gap before the next."""
        problem, plan, c = self.problem, self.plan, self.c
        rate = c.scatter if self.is_direct else c.by_threads if self.is_in_rows else c.drain
        cell = sum(problem.outputs) / rate + problem.epilogue / c.instruction
        cell += problem.argument_bytes / problem.cells / c.arguments
        copies = self.turns * self.pieces * len(problem.outputs)
        time = (self.cells * cell + copies * c.piece) / self.split
        time += c.tile / self.together if plan.blocks_per_sm else c.relaunch
        return time * (c.alone if self.consumers * self.together == 1 or plan.pingpong else 1)

    def deferred(self) -> float:
        """What a drain saves by keeping pieces in spare registers until the next tile."""
        problem, plan, c = self.problem, self.plan, self.c
        is_plain = self.is_tensor and not (problem.promotes or problem.out_block or plan._splits_k)
        if (
            not is_plain
            or self.is_direct
            or self.row % hopper.SECTOR_BYTES
            or problem.epilogue > _SHORT_EPILOGUE
        ):
            return 0
        team = self.consumers, plan.fillers, plan.fillers > 1
        budget, _ = hopper.register_budget(self.device, *team)
        spare = budget - hopper.registers_for(math.prod(plan.tile[:2]) * problem.products)
        fit = hopper.deferrable_pieces(spare, self.scratch // self.consumers, len(problem.outputs))
        # Sent closer together than every other step, pieces still fill the queues.
        count = min(self.pieces, fit, cdiv(problem.k, plan._block[2]) * problem.folds // 2)
        sending = self.cells * sum(problem.outputs) / c.drain + self.pieces * c.piece
        return sending * c.deferred * count / self.pieces

    def work(self) -> float:
        """All of one SM's tiles. Taking turns, or sharing the SM, hides drains behind steps."""
        walk, drain = self.steps * self.step(), self.drain()
        if self.plan.pingpong or self.together > 1:
            return self.waves * _largest(self.c.overlap, walk, drain) + drain / self.turns
        return self.waves * (walk + drain) - (self.waves - 1) * self.deferred()

    def at_full_power(self) -> float:
        """The time that the product's energy takes at the chip's power limit."""
        c, energy = self.c, self.flops
        if self.is_tensor:
            moving = c.energy * self.operands + c.fetch * self.loads.lines
            energy += moving * cdiv(2, self.problem.itemsize)
            energy *= 1 if self.plan._is_upright else c.sideways
        power = self.device.sms * self.rate() * c.power / c.tensor
        return self.tiles * self.steps * energy / power

    def written(self) -> float:
        """The outputs' bytes, and as many more as their partly written sectors cost."""
        plan, c, cell = self.plan, self.c, sum(self.problem.outputs)
        run = min(plan.tile[1] * cell, LINE * (min(self.slots, 4) if self.is_in_rows else 1))
        run *= plan.warpgroups[1] ** 0.3  # Fitted: neighbours often finish each other's sectors.
        cuts = (
            (1 - math.gcd(self.row, hopper.SECTOR_BYTES) / hopper.SECTOR_BYTES)
            * c.sector
            / run
            * (self.across > 1)
        )
        if plan.blocks_per_sm:
            cuts *= 1 + c.drift * min(self.tiles / self.sms, _MAX_DRIFT)
        return self.problem.cells * cell * (1 + cuts)

    def merge(self) -> float:
        """Of the partial sums, where K is split."""
        c, sums = self.c, self.cells * self.problem.products * 4 / self.c.spill
        if self.plan.stream_k:
            sharers = math.ceil(self.sms / (self.tiles % self.sms or self.sms))
            return c.kernel + c.meet + sums * (1 + sharers)
        if self.split == 1:
            return 0
        start = c.kernel + c.each_split * self.plan.split_k if self.plan.split_k > 1 else c.meet
        return start + 2 * sums * self.waves
