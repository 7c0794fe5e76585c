"""Which of a tile's pieces are kept back, to leave during the next tile's walk."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import THREADS, WGMMA_ROWS
from pallas_kernels.targets.hopper.plan import rings
from pallas_kernels.targets.hopper.plan.specialization import WarpSpecialization
from pallas_kernels.targets.hopper.plan.store_plan import StorePlan

_MAX_INTERVAL = 4
_MOST = 64  # Registers for pieces. With more, ptxas spills where the drain's two paths meet.
_MOST_PIECES = 16  # ptxas also holds each one's address, and with more it spills those.
_RESERVE = 8  # Registers for where an output's pieces go,
_FURTHER = 16  # and for the results of each output after the first.


@dataclasses.dataclass(frozen=True)
class Deferral:
    """The last `pieces` of a drain to `outs`, which leave one every `interval` steps."""

    store: StorePlan
    outs: tuple[ir.Operand, ...]
    pieces: range
    interval: int

    def __str__(self) -> str:
        return f"{len(self.pieces)} pieces leave during the next tile, {self.interval} steps apart"


def deferrable_pieces(spare: int, piece_bytes: int, outputs: int) -> int:
    """How many pieces a warpgroup can keep, whose threads have `spare` registers."""
    registers = min(max(0, spare - _RESERVE - _FURTHER * (outputs - 1)), _MOST)
    return min(registers * 4 * THREADS // piece_bytes, _MOST_PIECES)


def deferral_of(
    program: ir.Program,
    schedule: Schedule,
    roles: WarpSpecialization,
    store_plans: Mapping[ir.Code, StorePlan],
) -> Deferral | None:
    """There is one if the body is a streaming loop and then a drain by TMA that nothing hides."""
    direct = program.body.own_operations()
    match [operation for operation in direct if isinstance(operation, ir.Loop | ir.Drain)]:
        case [ir.Loop() as loop, ir.Drain() as drain] if (
            rings.only_multiplies(loop) and len(program.all(ir.Drain)) == 1
        ):
            store = store_plans.get(drain.epilogue.code)
            outs = tuple(out.operand for out in drain.outs)
        case _:
            return None
    is_hidden = roles.pingpong > 1 or schedule.workers > schedule.resident
    if (
        store is None
        or is_hidden
        or schedule.workers == schedule.tiles
        or store.merging
        or drain.adds
        or drain.via
        or drain.given_back
        or program.share(drain).idle
        or any(out.packing for out in outs)
        or any(not route.by_tma or route.splits_sectors for route in store.routes)
    ):
        return None
    piece = WGMMA_ROWS * store.width * sum(out.dtype.itemsize for out in outs)
    steps, total = program.partition.walks[loop.walk].length, len(store.corners)
    if not (count := min(total, steps, deferrable_pieces(roles.spare, piece, len(outs)))):
        return None
    return Deferral(store, outs, range(total - count, total), min(_MAX_INTERVAL, steps // count))
