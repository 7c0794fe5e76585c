"""The matrix product, with any epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallas_kernels import tile
from pallas_kernels.space.algebra import SUM
from pallas_kernels.tile import Axis, Kernel, Levels, Tile

type Axes = tuple[Axis, ...]


def gemm(
    levels: Levels,
    lefts: Mapping[str, Axes],
    weights: Mapping[str, Axes],
    arguments: Mapping[str, Axes],
    outs: Mapping[str, Axes],
    epilogue: Callable[..., Any] | None = None,
    reads: Sequence[Sequence[Callable[..., Any]]] = ((), ()),
    tables: Mapping[str, Any] | None = None,
    projection: tuple[Axes, Callable[..., Any]] | None = None,
    **summing: Any,
) -> Kernel:
    """`outs = epilogue(*(a @ b for b in weights), *arguments)`, for operands with any axes.

    With several `lefts`, there is one for each weight, and the products make one sum. An output
    that lacks an axis of the first gets its result summed along that axis.

    The lefts are read through the functions `reads[0]`, and the weights through `reads[1]`.
    `summing` has the accumulators' keywords. Packed operands and ragged axes ask nothing of the
    body. A `projection` of the lefts, whose function takes the `tables` by name, makes it a
    convolution or gathers rows.
    """

    @tile.kernel(levels, **lefts, **weights, **arguments, **(tables or {}), **outs)
    def gemm(**given: Any) -> None:
        xs, ws, args, results = (
            [given[n] for n in each] for each in (lefts, weights, arguments, outs)
        )
        if projection:
            index = functools.partial(projection[1], **{name: given[name] for name in tables or ()})
            xs = [x.project(projection[0], index) for x in xs]
        first = results[0]
        sums = [first.accumulator(xs[0], w, **summing) for w in ws[: len(ws) // len(xs)]]
        totals = {x: x.reducer(SUM, first.axes) for x in results if len(x.axes) < len(first.axes)}

        @tile.pipelined(*(x.map(*reads[0]) for x in xs), *(w.map(*reads[1]) for w in ws))
        def step(*stages: Tile) -> None:
            for number, w in enumerate(stages[len(xs) :]):
                sums[number % len(sums)].mma(stages[number % len(xs)], w)

        sums[0].drain_into([totals.get(x, x) for x in results], epilogue, *sums[1:], *args)
        for out, total in totals.items():
            total.drain_into(out)

    return gemm
