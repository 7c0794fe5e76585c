"""A program's plan for the chip: its team, rings, drain buffers and shared memory.

All that can be refused about a kernel's resources is refused here, before anything is emitted.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np
from jax.extend import core

from pallas_kernels.space import indices, shares
from pallas_kernels.space.axes import Space
from pallas_kernels.space.device import Device
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper import storage as storages
from pallas_kernels.targets.hopper.storage import Panels, Storage
from pallas_kernels.targets.hopper.team import Team, team_of

_ALIGNMENT = 1024  # Of each allocation in shared memory.
_BARRIER_BYTES = 8
_MAX_BARRIERS = 32  # In one group: a thread tracks their phases in one register.
_WGMMA_DEPTH = 32  # Bytes along the contracted axis in one instruction.


@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    """Stages that are filled and released together, in `depth` slots that run on across tiles.

    Consumers wait for a slot just before equation `first`, and are done with it after `last`.
    """

    stages: tuple[ir.Stage, ...]
    depth: int
    first: core.JaxprEqn
    last: core.JaxprEqn
    multicast: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Piece:
    """The 64-row scratch through which the `number`th output of a drain leaves by TMA."""

    number: int
    width: int
    dtype: np.dtype

    @property
    def swizzle(self) -> int:
        return self.width * self.dtype.itemsize


class Layout:
    def __init__(self, program: ir.Program, device: Device) -> None:
        self.program, self.device = program, device
        self.team: Team = team_of(program, device)
        self.schedule = Schedule(program.partition, device.sms)
        self.frames = {acc: storages.frame_of(program, acc) for acc in program.accumulators}
        read = {view.stage for op in program.body.operations() for view in ir.views_read(op)}
        fetched = [fetch.view for fetch in program.all(ir.Fetch)]
        fetched += [view for loop in program.all(ir.Loop) for view in loop.staged]
        self.views = {view.stage: view for view in fetched if view.stage and view.stage in read}
        self.storage: Mapping[ir.Operand, Storage] = {
            operand: storages.storage_of(
                program, operand, [v for v in self.views.values() if v.operand == operand]
            )
            for operand in program.operands
            if operand.axes is not None
        }
        self.panels: Mapping[ir.Stage, Panels] = {
            stage: storages.panels_of(program, self.team, view, self.storage[view.operand])
            for stage, view in self.views.items()
        }
        self.rings = tuple(self._rings())
        self._check_products()
        self._check_shares()
        self.pieces = tuple(
            dict.fromkeys(
                p for drain in program.all(ir.Drain) for p in self.pieces_of(drain)[1] if p
            )
        )
        self.piece_slots = self._piece_slots()

    def _rings(self) -> Iterator[Ring]:
        program = self.program
        for fetch in program.all(ir.Fetch):
            yield from self._group(program.body, (fetch.view,), self.team.turns)
        for loop in program.all(ir.Loop):
            depth = program.partition.walks[loop.walk].level.stages
            if depth * self.team.turns > _MAX_BARRIERS:
                raise ValueError(
                    f"{program.name}: {depth} stages for {self.team.turns} turns need more than "
                    f"{_MAX_BARRIERS} barriers; use fewer stages."
                )
            yield from self._group(loop.step.code, loop.staged, depth)

    def _group(self, code: ir.Code, views: tuple[ir.View, ...], depth: int) -> Iterator[Ring]:
        """Stages share barriers when nothing but products lies between their first and last uses."""
        uses: dict[ir.Stage, list[tuple[int, int]]] = {
            v.stage: [] for v in views if v.stage in self.views
        }
        segment = 0
        for number, equation in enumerate(code.equations):
            operations = list(ir.operations(equation))
            segment += any(not isinstance(operation, ir.Mma) for operation in operations)
            for view in (view for operation in operations for view in ir.views_read(operation)):
                if view.stage in uses:
                    uses[view.stage].append((segment, number))
        groups: dict[tuple[int, int], list[ir.Stage]] = {}
        for stage, used in uses.items():
            groups.setdefault((used[0][0], used[-1][0]), []).append(stage)
        for _, stages in sorted(groups.items()):
            numbers = [number for stage in stages for _, number in uses[stage]]
            multicast = {
                name for s in stages for name in self.team.multicast(self.views[s].operand)
            }
            first, last = code.equations[min(numbers)], code.equations[max(numbers)]
            yield Ring(tuple(stages), depth, first, last, tuple(sorted(multicast)))

    def rings_of(self, views: tuple[ir.View, ...]) -> list[Ring]:
        stages = {view.stage for view in views}
        return [ring for ring in self.rings if ring.stages[0] in stages]

    def copies_of(self, ring: Ring) -> int:
        """How many TMA copies fill one slot."""
        return sum(p.count * (p.rows // p.box_rows) for p in (self.panels[s] for s in ring.stages))

    def _check_products(self) -> None:
        for mma in self.program.all(ir.Mma):
            depth, dtype = mma.rhs.tile[mma.axis], mma.rhs.operand.dtype
            multiple = _WGMMA_DEPTH // dtype.itemsize
            if depth % multiple:
                raise ValueError(
                    f"{self.program.name}: a product contracts {depth} elements of {mma.axis}; for "
                    f"{dtype} give it a leaf extent that is a multiple of {multiple}."
                )
            swapped = self.frames[mma.accumulator] != mma.accumulator.tile
            is_wgmma = mma.accumulator.instruction == "wgmma"
            if not isinstance(mma.lhs, ir.View) and (
                swapped or not is_wgmma or dtype.itemsize == 4
            ):
                raise NotImplementedError(
                    f"{self.program.name}: a left operand in registers needs wgmma, an 8- or 16-bit "
                    f"dtype and a multiple of 64 rows; got {dtype} into [{mma.accumulator.tile}]."
                )

    def _check_shares(self) -> None:
        for out in self.program.outputs:
            if (share := shares.share(self.program.partition, out.axes or ())).partial:
                raise NotImplementedError(
                    f"{self.program.name}: the levels leave {out.name} {share}, which the hopper "
                    f"backend does not merge; distribute only axes that {out.name} has."
                )

    def frame_of(self, drain: ir.Drain) -> Space:
        """The orientation in which registers hold what a drain writes."""
        frames = {self.frames[acc] for acc in drain.accumulators} or {drain.outs[0].tile}
        if len(frames) > 1:
            raise ValueError(
                f"{self.program.name}: one drain takes accumulators of {frames}; "
                "open them over the same axes in the same order."
            )
        return frames.pop()

    def pieces_of(self, drain: ir.Drain) -> tuple[int, list[Piece | None]]:
        """The width of a drain's pieces, and each output's scratch: None if it is stored directly."""
        frame = self.frame_of(drain)
        if len(frame) != 2:
            return 0, [None] * len(drain.outs)
        minor, widest = frame.axes[1], max(out.operand.dtype.itemsize for out in drain.outs)
        widths = [storages.SWIZZLES[0] // widest >> halved for halved in range(5)]
        width = next((w for w in widths if frame[minor] % w == 0), storages.ATOM)

        def piece(number: int, out: ir.View) -> Piece | None:
            storage, dtype = self.storage[out.operand], out.operand.dtype
            reachable = storage.is_aligned and storage.extents.axes[-1] == minor
            reachable &= out.offsets.get(minor, 0) * dtype.itemsize % storages.TMA_ALIGNMENT == 0
            fits = width * dtype.itemsize in storages.SWIZZLES
            return Piece(number, width, dtype) if reachable and fits else None

        return width, [piece(number, out) for number, out in enumerate(drain.outs)]

    @functools.cached_property
    def _fixed_bytes(self) -> int:
        stages = (
            self.panels[stage].bytes * ring.depth for ring in self.rings for stage in ring.stages
        )
        barriers = 1 + sum(ring.depth * (self.team.turns + 1) for ring in self.rings)
        return sum(indices.round_up(n, _ALIGNMENT) for n in stages) + barriers * _BARRIER_BYTES

    @property
    def _slot_bytes(self) -> int:
        return (
            self.team.consumers * storages.WGMMA_ROWS * sum(piece.swizzle for piece in self.pieces)
        )

    def _piece_slots(self) -> int:
        """As many slots as fit, up to a whole tile's: then a drain never waits for a copy."""
        spare = self.device.shared_bytes - self._fixed_bytes
        if spare < self._slot_bytes:
            raise ValueError(
                f"{self.program.name}: a block needs {self._fixed_bytes + self._slot_bytes} bytes of "
                f"shared memory, and the {self.device.kind} has {self.device.shared_bytes}; "
                "use fewer stages or smaller tiles."
            )
        if not self.pieces:
            return 0
        cut = [
            (self.frame_of(drain), *self.pieces_of(drain)) for drain in self.program.all(ir.Drain)
        ]
        wanted = max(
            frame.shape[0] // storages.WGMMA_ROWS * (frame.shape[1] // width)
            for frame, width, pieces in cut
            if any(pieces)
        )
        return max(1, min(wanted, spare // self._slot_bytes))

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + self.piece_slots * self._slot_bytes

    @property
    def copies(self) -> list[str]:
        """The copies that are made of operands that TMA or wgmma cannot read in place."""
        return [storage.copy for storage in self.storage.values() if storage.copy]
