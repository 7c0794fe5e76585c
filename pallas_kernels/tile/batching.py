"""Gives any kernel one more batch axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_kernels.space.axes import Axis
from pallas_kernels.tile import places
from pallas_kernels.tile.kernels import Kernel


def batched(kernel: Kernel, mapped: Sequence[bool]) -> tuple[Kernel, Axis]:
    """The kernel with a new first axis on the operands that are `mapped`; and that axis."""
    axis = Axis(f"vmap{len(kernel.levels.tile)}")
    pairs = list(zip(kernel.operands, mapped, strict=True))
    operands = tuple(
        (name, (axis, *axes) if new and axes is not None else axes) for (name, axes), new in pairs
    )

    def body(**windows: Any) -> None:
        for name in (name for (name, axes), new in pairs if new and axes is None):
            table = windows[name]
            windows[name] = dataclasses.replace(
                table, _prefix=(*table._prefix, places.span(axis)[0])
            )
        return kernel.body(**windows)

    levels = kernel.levels._with_batch(axis)
    return dataclasses.replace(kernel, body=body, levels=levels, operands=operands), axis
