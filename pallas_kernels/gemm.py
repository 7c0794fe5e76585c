"""The matrix product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pallas_kernels import tile
from pallas_kernels.tile import Axis, Kernel, Levels, Tile

type Axes = tuple[Axis, ...]


def gemm(
    levels: Levels,
    axes: tuple[Axes, Axes, Axes],
    instruction: Any = "wgmma",
    reads: tuple[Callable[..., Any] | None, ...] = (None, None),
) -> Kernel:
    """`out = a @ b`, for operands with any `axes`, each read through its function in `reads`."""

    @tile.kernel(levels, a=axes[0], b=axes[1], out=axes[2])
    def gemm(a: Tile, b: Tile, out: Tile) -> None:
        a, b = (side.map(read) if read else side for side, read in zip((a, b), reads, strict=True))
        acc = out.accumulator(a, b, instruction)

        @tile.pipelined(a, b)
        def step(a: Tile, b: Tile) -> None:
            acc.mma(a, b)

        acc.drain_into(out)

    return gemm
