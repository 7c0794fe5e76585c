"""The one count of what a block needs of an SM: shared memory and registers.

A plan lists its shared memory as the values below. Its size is their sum, and the emitter allocates
from the same list. Planners that choose among levels estimate with the same functions.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.device import Device
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import MAX_REGISTERS, THREADS

MAX_WORKSPACE_BYTES = 64 * 2**20  # Of global memory, for partial results.
WORKING_REGISTERS = 32  # What a consumer needs beside its accumulators.
_LOADING_REGISTERS = 104  # The most that a filler gets, if its threads copy the stages.
_ALIGNMENT = 1024  # Of each buffer in shared memory.
_BARRIER_BYTES = 8


class SharedMemoryError(ValueError):
    """A block needs more shared memory than the device has."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in shared memory, and what `explain` calls it."""

    purpose: str
    shape: tuple[int, ...]
    dtype: np.dtype = dataclasses.field(default_factory=lambda: np.dtype(np.int32))
    swizzle: int | None = None

    @property
    def bytes(self) -> int:
        return indices.round_up(math.prod(self.shape) * self.dtype.itemsize, _ALIGNMENT)


@dataclasses.dataclass(frozen=True)
class Barriers:
    """`count` barriers that each await `arrivals`, from every block `across` some cluster axes."""

    count: int = 1
    arrivals: int = 1
    across: tuple[str, ...] = ()
    purpose: str = "barriers"

    @property
    def bytes(self) -> int:
        return self.count * _BARRIER_BYTES


type SharedMemory = Mapping[Any, Buffer | Barriers]


def shared_bytes(shared: SharedMemory) -> int:
    return sum(each.bytes for each in shared.values())


def stages_that_fit(device: Device, stage: int, other: int, blocks_per_sm: int = 1) -> int:
    """How many stages, or other slots, of `stage` bytes fit in a block beside `other` bytes."""
    return (device.shared_bytes // blocks_per_sm - other) // stage


def registers_at_launch(device: Device, warpgroups: int) -> int:
    """Each thread's, when an SM holds that many warpgroups."""
    return device.registers // (THREADS * warpgroups) // 8 * 8


def widest_wgmma(device: Device, warpgroups: int) -> int:
    """The most columns of one instruction. ptxas fits each into the registers at launch."""
    return (registers_at_launch(device, warpgroups) - WORKING_REGISTERS) * 2


def register_budget(
    device: Device,
    consumers: int,
    fillers: int,
    by_threads: bool,
    is_tight: bool = False,
    rows: int = 0,
) -> tuple[int, tuple[int, int] | None]:
    """A consumer thread's registers, and the split between consumers and fillers that gives them.

    Fillers that copy `by_threads` need more, as do those that gather many `rows`. Consumers that
    keep tiles beside their sums are `is_tight`, and leave fillers the least.
    """
    warpgroups = consumers + fillers
    at_launch = registers_at_launch(device, warpgroups)
    if at_launch >= MAX_REGISTERS or not fillers:
        return min(at_launch, MAX_REGISTERS), None
    filler = min(at_launch - 8, _LOADING_REGISTERS) if by_threads else 40 if consumers <= 2 else 32
    filler = max(filler, 56) if rows > 2 * THREADS and consumers <= 2 else filler
    filler = 24 if is_tight and consumers == 2 and not by_threads else filler
    consumer = min(248, (at_launch * warpgroups - filler * fillers) // consumers // 8 * 8)
    return consumer, (consumer, filler)


def words_in_flight(registers: int = _LOADING_REGISTERS) -> int:
    """How many unaligned 16-byte words a filler's thread has the registers to load at once."""
    return max(1, (registers - WORKING_REGISTERS) // 8)


def registers_for(cells: int) -> int:
    """What a consumer's thread needs, if its warpgroup holds so many cells of sums."""
    return cells // THREADS + WORKING_REGISTERS


def live_cells(code: ir.Code, outer: Collection[ir.Accumulator] = ()) -> int:
    """The most cells that accumulators hold at once. Each lives from its first use to its last."""
    used = [
        {acc for operation in ir.operations(equation) for acc in ir.accumulators_used(operation)}
        for equation in code.equations
    ]
    most = 0
    for number, equation in enumerate(code.equations):
        if not used[number]:
            continue
        live = set(outer) | set().union(*used[: number + 1]) & set().union(*used[number:])
        if isinstance(loop := next(ir.operations(equation), None), ir.Loop):
            across = set(outer) | live & set().union(*used[:number])
            most = max(most, live_cells(loop.step.code, across))
        else:
            most = max(most, sum(math.prod(acc.tile.shape) for acc in live))
    return most


def promoted_columns(columns: int) -> int:
    """How many of a tile's columns have their partial sums promoted at a time.

    Past 192, there are not the registers for both a partial sum and the total.
    """
    return columns // 2 if columns > 192 and columns % 32 == 0 else columns
