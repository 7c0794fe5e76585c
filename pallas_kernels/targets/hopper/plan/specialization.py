"""The warpgroups of a block and the blocks of a cluster: who does what, with how many registers."""

from __future__ import annotations

import dataclasses
import math

from pallas_kernels.space import device as devices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.device import Device
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.plan import resources


@dataclasses.dataclass(frozen=True)
class WarpSpecialization:
    """Consumer warpgroups run the body. Filler warpgroups, numbered after them, issue its copies.

    Attributes:
        cooperating: Cuts over consumers that read the same stages.
        alternating: Cuts over ping-pong consumers, which each have stages of their own.
        cluster: Cuts over the blocks of a cluster.
        fillers: The number of filler warpgroups.
        registers: Each thread's budget, as (consumer, filler); None where all can have the most.
        spare: A consumer's registers that neither its accumulators nor its work need.
    """

    cooperating: tuple[Digit, ...]
    alternating: tuple[Digit, ...]
    cluster: tuple[Digit, ...]
    fillers: int
    registers: tuple[int, int] | None
    spare: int

    @property
    def digits(self) -> tuple[Digit, ...]:
        return self.cooperating or self.alternating

    @property
    def consumers(self) -> int:
        return partitions.count(self.digits)

    @property
    def pingpong(self) -> int:
        """How many consumers alternate, each with tiles of its own."""
        return partitions.count(self.alternating)

    @property
    def readers(self) -> int:
        """How many consumers read one stage."""
        return partitions.count(self.cooperating)

    def readers_along(self, axis: Axis) -> int:
        """How many consumers' tiles lie side by side along one axis of a stage."""
        return partitions.count(digit for digit in self.cooperating if digit.axis == axis)

    @property
    def words_in_flight(self) -> int:
        if self.registers is None:
            return resources.words_in_flight()
        return resources.words_in_flight(self.registers[1])

    def __str__(self) -> str:
        kind = "ping-pong" if self.alternating else "cooperating"
        text = f"{self.consumers} {kind} consumers" if self.consumers > 1 else "1 consumer"
        text += f" and {self.fillers} to fill stages"
        return text + (
            ", with {} and {} registers".format(*self.registers) if self.registers else ""
        )

    def multicast(self, operand: ir.Operand) -> tuple[str, ...]:
        """The names of the cluster axes along which blocks need the same tile of `operand`."""
        return tuple(cluster_name(d) for d in self.cluster if d.axis not in (operand.axes or ()))


def cluster_name(digit: Digit) -> str:
    return f"cluster{digit.depth}_{digit.axis}"


def specialization_of(
    program: ir.Program, device: Device, staged: bool, by_threads: bool
) -> WarpSpecialization:
    """The roles for a program that has `staged` operands, some of them filled `by_threads`."""
    partition = program.partition
    _check_levels(program)
    warpgroups = tuple(digit for digit in partition.of(Scope.WARPGROUPS) if digit.count > 1)
    depths = [walk.digits[0].depth for walk in partition.walks]
    cooperating = tuple(d for d in warpgroups if all(d.depth < depth for depth in depths))
    alternating = tuple(digit for digit in warpgroups if digit not in cooperating)
    nested = any(
        isinstance(o, ir.Loop) for loop in program.all(ir.Loop) for o in loop.step.code.operations()
    )
    if alternating and (cooperating or nested or any(d.depth < max(depths) for d in alternating)):
        raise ValueError(
            f"{program.name}: list .warpgroups() before every walk, to share its steps; or for "
            "ping-pong after them all, with no walk inside another."
        )
    cluster = tuple(digit for digit in partition.of(Scope.CLUSTER) if digit.count > 1)
    if len(cluster) > 3 or any(d.depth < depth for d in cluster for depth in depths):
        raise ValueError(
            f"{program.name}: a cluster cuts at most three axes, above every walk; move its level."
        )
    fillers = max((walk.level.fillers for walk in partition.walks), default=1) if staged else 0
    consumers = partitions.count(warpgroups)
    if consumers + fillers > devices.MAX_WARPGROUPS:
        raise ValueError(
            f"{program.name}: {consumers} consumers and {fillers} fillers exceed the "
            f"{devices.MAX_WARPGROUPS} warpgroups of a block; use fewer."
        )
    products = program.all(ir.Mma)
    is_tight = any(p.accumulator.promotion or not isinstance(p.lhs, ir.View) for p in products)
    pools = (x.paging for x in program.operands if x.paging)  # A filler keeps each page's place.
    is_tight &= all(partition.tile[pool.pages.axis] <= 4 * pool.page for pool in pools)
    gathered = (v for loop in program.all(ir.Loop) for v in loop.staged)
    rows = (math.prod(v.tile.only(v.projection.axes).shape) for v in gathered if v.projection)
    needed = resources.registers_for(resources.live_cells(program.body))
    team = device, consumers, fillers, by_threads, is_tight
    budget, split = resources.register_budget(*team, consumers * max(rows, default=0))
    if needed > budget:  # Fillers can gather with fewer registers, but the sums must fit.
        budget, split = resources.register_budget(*team)
    if needed > budget:
        raise ValueError(
            f"{program.name}: a thread needs {needed} registers, and with {consumers} consumer "
            f"warpgroups the {device.kind} gives it {budget}; "
            "use a smaller tile or fewer warpgroups."
        )
    return WarpSpecialization(cooperating, alternating, cluster, fillers, split, budget - needed)


def _check_levels(program: ir.Program) -> None:
    walked: list[Axis] = [digit.axis for walk in program.partition.walks for digit in walk.digits]
    if len(set(walked)) != len(walked):
        raise NotImplementedError(
            f"{program.name}: the hopper backend walks each axis once; join the walks of {walked}."
        )
