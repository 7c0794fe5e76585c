"""The matrix product, with any epilogue."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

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
    finish: Callable[..., Callable[[], None]] | None = None,
    accumulates: Literal["adding", "loading"] | None = None,
    frame: Axes | None = None,
    **summing: Any,
) -> Kernel:
    """`outs = epilogue(*(a @ b for b in weights), *arguments)`, for operands with any axes.

    With several `lefts`, there is one for each weight, and the products make one sum. An output
    that lacks an axis of the first gets its result summed along that axis.

    If the kernel `accumulates`, the product is added to its one output: by "adding" in memory, or
    by "loading" it first, which keeps the order of a split's sums. For what no epilogue can say,
    `finish(sums, weight, outs, arguments)` is called before the walk, and gives a function that
    writes the outputs after it. If none of those has both axes of the sums, `frame` names them.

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
        sums = [
            tile.accumulator(*frame, **summing) if frame else first.accumulator(xs[0], w, **summing)
            for w in ws[: len(ws) // len(xs)]
        ]
        ending = finish and finish(sums[0], ws[0], results, args)

        @tile.pipelined(*(x.map(*reads[0]) for x in xs), *(w.map(*reads[1]) for w in ws))
        def step(*stages: Tile) -> None:
            for number, w in enumerate(stages[len(xs) :]):
                sums[number % len(sums)].mma(stages[number % len(xs)], w)

        if ending:
            ending()
        elif accumulates == "loading":
            sums[0].drain_into(first, operator.add, first)
        else:
            totals = {
                x: x.reducer(SUM, first.axes) for x in results if len(x.axes) < len(first.axes)
            }
            destinations = [totals.get(x, x) for x in results]
            sums[0].drain_into(destinations, epilogue, *sums[1:], *args, add=bool(accumulates))
            for out, total in totals.items():
                total.drain_into(out)

    return gemm
