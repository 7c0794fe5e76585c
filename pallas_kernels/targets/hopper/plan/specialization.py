"""The warpgroups of a block and the blocks of a cluster: who does what, with how many registers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

from pallas_kernels.space import device as devices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.device import Device
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.targets import ir

THREADS = devices.LANES_PER_WARP * devices.WARPS_PER_WARPGROUP
_MAX_REGISTERS = 255
WORKING_REGISTERS = 32  # What a consumer needs beside its accumulators.


@dataclasses.dataclass(frozen=True)
class WarpSpecialization:
    """Consumer warpgroups run the body. Filler warpgroups, numbered after them, issue its copies.

    Attributes:
        cooperating: Cuts over consumers that read the same stages.
        alternating: Cuts over consumers that take turns, each on stages of its own.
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
        return partitions.count(self.alternating)

    @property
    def readers(self) -> int:
        """How many consumers read one stage."""
        return partitions.count(self.cooperating)

    @property
    def words_in_flight(self) -> int:
        """How many unaligned 16-byte words a filler's thread has the registers to load at once."""
        return max(1, ((self.registers[1] if self.registers else 104) - WORKING_REGISTERS) // 8)

    def multicast(self, operand: ir.Operand) -> tuple[str, ...]:
        """The names of the cluster axes along which blocks need the same tile of `operand`."""
        return tuple(cluster_name(d) for d in self.cluster if d.axis not in (operand.axes or ()))


def cluster_name(digit: Digit) -> str:
    return f"cluster{digit.depth}_{digit.axis}"


def specialization_of(
    program: ir.Program, device: Device, staged: bool, by_threads: bool
) -> WarpSpecialization:
    """The team for a program that has `staged` operands, some of them filled `by_threads`."""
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
            f"{program.name}: warpgroups must all stand beneath every walk, or all above walks "
            "that are not nested; move the warpgroups level."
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
    budget, split = register_budget(device, consumers, fillers, by_threads, is_tight)
    if (needed := _live_registers(program.body) + WORKING_REGISTERS) > budget:
        raise ValueError(
            f"{program.name}: a thread needs {needed} registers, and with {consumers} consumer "
            f"warpgroups the {device.kind} gives it {budget}; "
            "use a smaller tile or fewer warpgroups."
        )
    return WarpSpecialization(cooperating, alternating, cluster, fillers, split, budget - needed)


def _check_levels(program: ir.Program) -> None:
    if program.all(ir.Fold):
        raise NotImplementedError(
            f"{program.name}: on the hopper backend a reducer needs levels that say which thread "
            "holds which cell; add a lanes or a warps level."
        )
    walked: list[Axis] = [digit.axis for walk in program.partition.walks for digit in walk.digits]
    if len(set(walked)) != len(walked):
        raise NotImplementedError(
            f"{program.name}: the hopper backend walks each axis once; join the walks of {walked}."
        )


def widest_wgmma(device: Device, warpgroups: int) -> int:
    """The most columns of one instruction. ptxas fits each into the registers at launch."""
    return (_at_launch(device, warpgroups) - WORKING_REGISTERS) * 2


def _at_launch(device: Device, warpgroups: int) -> int:
    return device.registers // (THREADS * warpgroups) // 8 * 8


def register_budget(
    device: Device, consumers: int, fillers: int, by_threads: bool, is_tight: bool = False
) -> tuple[int, tuple[int, int] | None]:
    """A consumer thread's registers, and the split that gives it them.

    Consumers that keep tiles beside their sums are `is_tight`, and leave fillers the least.
    """
    warpgroups = consumers + fillers
    at_launch = _at_launch(device, warpgroups)
    if at_launch >= _MAX_REGISTERS or not fillers:
        return min(at_launch, _MAX_REGISTERS), None
    filler = min(at_launch - 8, 104) if by_threads else 40 if consumers <= 2 else 32
    filler = 24 if is_tight and consumers == 2 and not by_threads else filler
    consumer = min(248, (at_launch * warpgroups - filler * fillers) // consumers // 8 * 8)
    return consumer, (consumer, filler)


def _live_registers(code: ir.Code, outer: Collection[ir.Accumulator] = ()) -> int:
    """The most registers that accumulators hold at once: each lives from first use to last."""
    used = [
        {acc for operation in ir.operations(equation) for acc in ir.accumulators_used(operation)}
        for equation in code.equations
    ]
    most = 0
    for number, equation in enumerate(code.equations):
        live = set(outer) | set().union(*used[: number + 1]) & set().union(*used[number:])
        if isinstance(loop := next(ir.operations(equation), None), ir.Loop):
            across = set(outer) | live & set().union(*used[:number])
            most = max(most, _live_registers(loop.step.code, across))
        else:
            most = max(most, sum(math.prod(acc.tile.shape) for acc in live) // THREADS)
    return most
