"""What the plan of every kernel has, however its operands reach its registers."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.device import Device
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout.tiles import TileLayouts
from pallas_kernels.targets.hopper.plan import resources, survey
from pallas_kernels.targets.hopper.plan.resources import Buffer, SharedMemory
from pallas_kernels.targets.hopper.plan.stages import Storage


class KernelPlan:
    """Every decision about one kernel. Making it refuses all that the device cannot run.

    Attributes:
        schedule: Which block takes which tiles.
        storage: How each operand lies in global memory.
        tiles: The layouts of tiles in registers.
        survey: What the body does with those.
        splits: For each drain that a second pass merges from registers, the cuts that it merges.
        fast_math: Whether exponentials and divisions may be approximate.
        shared: Everything in a block's shared memory. A subclass sets it.
        scratch_words: The part of that in which one tile's conversions are made.
    """

    shared: SharedMemory
    scratch_words: int

    def __init__(
        self,
        device: Device,
        schedule: Schedule,
        storage: Mapping[ir.Operand, Storage],
        tiles: TileLayouts,
    ) -> None:
        self.program, self.device = tiles.program, device
        self.schedule, self.storage, self.tiles = schedule, storage, tiles
        straight = [d for d in self.program.all(ir.Drain) if d.epilogue.code not in tiles.pieces]
        self.splits = {d.epilogue.code: split for d in straight if (split := self._split(d))}
        self.survey = survey.survey(tiles)
        self.fast_math = _allows_fast_math(self.program)

    def _split(self, drain: ir.Drain) -> tuple[Digit, ...]:
        partition, out = self.program.partition, drain.outs[0].operand
        share, ragged = self.program.share(drain), partition.ragged_digit
        split = () if drain.adds else tuple(d for d in share.digits if d not in partition.layout)
        is_streamed = (
            self.schedule.shared_tiles and Scope.BLOCKS in share.partial and not drain.adds
        )
        has_arguments, fault = len(drain.sources) > len(drain.accumulators), None
        if drain.in_turns or drain.via not in (None, "straight"):
            fault = "it cannot go through scratch; drop via and 'in_turns'"
        elif any(out.operand.packing for out in drain.outs):
            fault = "it cannot be quantised; drain a product's accumulator, over two axes"
        elif is_streamed or (split and any(out.projection for out in drain.outs)):
            fault = "a second pass cannot merge it over shared steps or projected; drop that split"
        elif split and ragged and (ragged.axis not in drain.outs[0].axes or has_arguments):
            fault = (
                "a second pass merges it, which knows no groups; give it the ragged axis and no "
                "epilogue, or walk the axes that it lacks"
            )
        if fault:
            raise NotImplementedError(
                f"{self.program.name}: {out.name} is written straight from registers, so {fault}."
            )
        return split

    def workspace(self, drain: ir.Drain) -> tuple[int, ...]:
        """The shape that holds each accumulator's partial results for a drain in `splits`."""
        return partitions.count(self.splits[drain.epilogue.code]), *drain.outs[0].operand.shape

    @property
    def workspace_bytes(self) -> int:
        return sum(
            math.prod(self.workspace(drain)) * acc.dtype.itemsize
            for drain in self.program.all(ir.Drain)
            if drain.epilogue.code in self.splits
            for acc in drain.accumulators
        )

    @property
    def shared_bytes(self) -> int:
        return resources.shared_bytes(self.shared)

    @property
    def copies(self) -> list[str]:
        """The copies that are made of operands that TMA or wgmma cannot read in place."""
        return [stored.copy for stored in self.storage.values() if stored.copy]

    def thread_buffers(self, copies: int, words: int) -> dict[Any, Buffer]:
        """The shared memory of reductions and conversions, for so many sets of threads."""
        threads, buffers = self.tiles.threads, {}
        if self.survey.exchanged:  # Two buffers for the block, and two for its cluster.
            count = 4 if threads.count > threads.per_block else 2
            buffers["exchange"] = Buffer(
                "reductions", (copies, count, self.survey.exchanged, threads.per_block)
            )
        if words:
            buffers["scratch"] = Buffer("conversions", (copies, threads.tiles_per_block * words))
        return buffers

    def require_room(self) -> None:
        name, device = self.program.name, self.device
        if self.shared_bytes > device.shared_bytes:
            raise resources.SharedMemoryError(
                f"{name}: a block needs {self.shared_bytes} bytes of shared memory, and the "
                f"{device.kind} has {device.shared_bytes}; use fewer stages or smaller tiles."
            )
        written = sum(math.prod(out.shape) * out.dtype.itemsize for out in self.program.outputs)
        sizes = (self.program.partition.sizes.only(x.tile.axes) for x in self.program.accumulators)
        summed = max((math.prod(each.shape) for each in sizes), default=0)  # Stored or not.
        most = max(resources.MAX_WORKSPACE_BYTES, written // 8, summed // 4)
        if self.workspace_bytes > most:
            raise ValueError(
                f"{name}: merging needs a workspace of {self.workspace_bytes} bytes, and the most "
                f"is {most}; split less."
            )

    def decisions(self) -> Iterator[str]:
        """The plan in words, a line for each decision."""
        sizes = collections.Counter[str]()
        for each in self.shared.values():
            sizes[each.purpose] += each.bytes
        if sizes:
            yield "shared memory holds: " + ", ".join(f"{k} {n}" for k, n in sizes.items())
        for drain in self.program.all(ir.Drain):
            if drain.epilogue.code not in self.tiles.pieces:
                split = self.splits.get(drain.epilogue.code)
                merge = f", by a second pass over {partitions.count(split)} parts" if split else ""
                names = ", ".join(out.operand.name for out in drain.outs)
                yield f"{names}: stored straight from registers{merge}"
        counts = collections.Counter(map(str, self.survey.conversions))
        yield f"layout conversions: {counts.total() or 'none'}"
        yield from (f"  {text}" + f", {n} times" * (n > 1) for text, n in counts.items())
        yield f"fast math: {'on' if self.fast_math else 'off'}"


def _allows_fast_math(program: ir.Program) -> bool:
    """Whether every tile that is written is too narrow to show approximate functions.

    One that is added to varies in its last bits anyway. Small outputs beside 8-bit codes are their
    scales, and do not count.
    """
    drains = [drain for drain in program.all(ir.Drain) if not drain.adds] or program.all(ir.Drain)
    outs = [out for drain in drains for out in drain.outs]
    tiles = [out for out in outs if len(out.tile) > 1] or outs
    sizes = {out.operand: math.prod(out.operand.shape) for out in tiles}
    codes = max((n for x, n in sizes.items() if x.dtype.itemsize == 1), default=0)
    return all(x.dtype.itemsize < 4 for x, n in sizes.items() if 64 * n >= codes)
