"""An elementwise function of operands with any axes, folded over the axes that an output lacks.

Reductions, softmax, the norms, pooling, resizing and all their derivatives are this kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallas_kernels import tile
from pallas_kernels.space.algebra import Monoid
from pallas_kernels.tile import Axis, Kernel, Levels, Tile

type Axes = tuple[Axis, ...]


@dataclasses.dataclass(frozen=True)
class Input:
    """With a `projection`, the arguments of `Tile.project`."""

    axes: Axes
    projection: tuple[Axes, Callable[..., Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """One of the function's values. With a `monoid`, it is folded in `dtype` and then drained.

    The epilogue then also takes the inputs named by `arguments`, which the function does not see.
    """

    outs: tuple[str, ...]
    axes: Axes
    monoid: Monoid | None = None
    dtype: Any = None
    epilogue: Callable[..., Any] | None = None
    arguments: tuple[str, ...] = ()


def mapreduce(
    levels: Levels,
    sizes: Mapping[Axis, int],
    frame: Axes,
    walked: Axes,
    inputs: Mapping[str, Input],
    results: Sequence[Result],
    function: Callable[..., Sequence[Any]],
    segments: Axis | None = None,
) -> Kernel:
    """`function(frame, tiles, values)` gives a value for each result, over the axes of `frame`.

    With `segments`, each index i of that batch axis folds only its own range of the first walked
    axis. The first operand is then a table, and the range is `ends[i, 0]` to `ends[i, 1]`.
    """
    operands = {name: each.axes for name, each in inputs.items()}
    inputs = {n: x for n, x in inputs.items() if not any(n in r.arguments for r in results)}
    operands |= {name: result.axes for result in results for name in result.outs}
    axes = {
        n: {*own, *(x.projection[0] if (x := inputs.get(n)) and x.projection else ())}
        for n, own in operands.items()
    }
    stored = [result.outs[0] for result in results if not result.monoid]
    moving = [name for name in (*inputs, *stored) if axes[name] & set(walked)]

    @tile.kernel(levels, sizes, **({"ends": tile.TABLE} if segments else {}), **operands)
    def mapreduce(**tiles: Any) -> None:
        if segments:
            start, stop = (tiles["ends"][tile.span(segments)[0], n] for n in range(2))
            tiles[moving[0]] = tiles[moving[0]].within(walked[0], start, stop)
        tiles |= {n: tiles[n].project(*x.projection) for n, x in inputs.items() if x.projection}
        fixed = {name: tiles[name].load(*frame) for name in inputs if name not in moving}
        reducers = {
            r: tiles[r.outs[0]].reducer(r.monoid, frame, dtype=r.dtype) for r in results if r.monoid
        }

        def step(*stages: Tile) -> None:
            here = tiles | dict(zip(moving, stages, strict=True))
            values = [fixed[n] if n in fixed else here[n].load(*frame) for n in inputs]
            for result, value in zip(
                results, function(frame, [here[n] for n in inputs], values), strict=True
            ):
                if result.monoid:
                    reducers[result].add(value)
                else:
                    here[result.outs[0]].store(value, *frame)

        tile.pipelined(*(tiles[name] for name in moving))(step) if moving else step()
        for result, reducer in reducers.items():
            outs, arguments = ([tiles[n] for n in each] for each in (result.outs, result.arguments))
            reducer.drain_into(outs, result.epilogue, *arguments)

    return mapreduce
