"""The matrix product, with any epilogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallas_kernels import tile
from pallas_kernels.tile import Axis, Groups, Kernel, Levels, Tile

type Axes = tuple[Axis, ...]


def gemm(
    levels: Levels,
    a: Axes,
    weights: Mapping[str, Axes],
    arguments: Mapping[str, Axes],
    outs: Mapping[str, Axes],
    epilogue: Callable[..., Any] | None = None,
    reads: Sequence[Sequence[Callable[..., Any]]] = ((), ()),
    groups: Mapping[str, Groups] | None = None,
    projection: tuple[Axes, Callable[..., Any]] | None = None,
    **summing: Any,
) -> Kernel:
    """`outs = epilogue(*(a @ b for b in weights), *arguments)`, for operands with any axes.

    `a` is read through the functions `reads[0]`, and the weights through `reads[1]`. `summing`
    has the accumulators' keywords. Packed operands and ragged axes ask nothing of the body, and a
    `projection` of `a` makes it a convolution.
    """

    @tile.kernel(levels, a=a, **weights, **arguments, **(groups or {}), **outs)
    def gemm(a: Tile, **rest: Tile) -> None:
        bs, args, results = ([rest[name] for name in names] for names in (weights, arguments, outs))
        a = a.project(*projection) if projection else a
        sums = [results[0].accumulator(a, b, **summing) for b in bs]

        @tile.pipelined(a.map(*reads[0]), *(b.map(*reads[1]) for b in bs))
        def step(a: Tile, *bs: Tile) -> None:
            for acc, b in zip(sums, bs, strict=True):
                acc.mma(a, b)

        sums[0].drain_into(results, epilogue, *sums[1:], *args)

    return gemm
