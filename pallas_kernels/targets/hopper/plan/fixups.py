"""Which stages consumers must change after they land, because TMA cannot do all that is asked."""

from __future__ import annotations

import dataclasses
from typing import Literal

from pallas_kernels.space.axes import Axis
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.plan.stages import Panels


@dataclasses.dataclass(frozen=True)
class Fixup:
    """A change to one stage, in place.

    Attributes:
        bounded: The axes along which cells outside the run-time bounds become zero.
        method: Whole rows, or a vector's cells, are cleared unread. Other stages are rewritten.
        is_always: Whether every step needs it, or only those that a bound cuts through.
    """

    bounded: tuple[Axis, ...]
    method: Literal["clear rows", "clear cells", "rewrite"]
    is_always: bool

    def __str__(self) -> str:
        when = "at every step" if self.is_always else "where a bound cuts through it"
        verb = self.method if self.method == "rewrite" else f"{self.method} of"
        return f"consumers {verb} it in shared memory, {when}"


def fixup_of(program: ir.Program, view: ir.View, panels: Panels | None) -> Fixup | None:
    """What a fetched view needs, if anything. A vector has no `panels`."""
    if panels is None:
        return Fixup(tuple(view.bounds), "clear cells", False) if view.bounds else None
    bounded = _bounded(program, view)
    if panels.is_gathered:  # Rows outside their bounds arrive as zeros.
        bounded = tuple(axis for axis in bounded if axis == panels.axes[1])
    is_always = bool(view.reads) or panels.tf32 == "by_consumers"
    if not bounded and not is_always:
        return None
    only_rows = bounded == panels.axes[:1] and not is_always
    return Fixup(bounded, "clear rows" if only_rows else "rewrite", is_always)


def _bounded(program: ir.Program, view: ir.View) -> tuple[Axis, ...]:
    """The axes of those of a view's bounds that its stage must show."""
    uses = [operation for operation, read in program.reads if read.stage is view.stage]
    products = [operation for operation in uses if isinstance(operation, ir.Mma)]
    is_decoded = any(mma.decoded and mma.decoded.stage is view.stage for mma in products)
    if view.operand.packing and (is_decoded or not products):
        return ()  # They are applied in registers.
    # Another group's rows may stay, if they reach only sums that the drain will clip.
    seen = {read.accumulator for read in program.all(ir.Read)}
    is_clipped = products == uses and all(
        view.grouped in mma.accumulator.tile and mma.accumulator not in seen for mma in products
    )
    return tuple(axis for axis in view.bounds if not (is_clipped and axis == view.grouped))
