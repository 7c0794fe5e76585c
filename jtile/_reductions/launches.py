"""Plans `mapreduce` and launches it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile import _operands
from jtile._products import numerics
from jtile._reductions import spreads
from jtile._targets import Target
from pallas_kernels.mapreduce import Axes, Input, Result, mapreduce
from pallas_kernels.space.axes import Axis, Space


def unserved(arrays: Sequence[Any], dtypes: Sequence[Any] = ()) -> str | None:
    return _operands.unserved(arrays) or numerics.unserved([*(x.dtype for x in arrays), *dtypes])


def widened(dtype: Any) -> np.dtype:
    """What floats are computed in."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if is_narrow else dtype)


@dataclasses.dataclass(frozen=True)
class Launch:
    """`sizes` has the axes that the function is mapped over, the contiguous one last."""

    name: str
    sizes: Space
    inputs: Sequence[tuple[jax.Array, Input]]
    results: Sequence[Result]
    dtypes: Mapping[str, Any]  # Of each output.
    held: Axis | None = None

    @property
    def problem(self) -> spreads.Problem:
        minor, sizes = self.sizes.axes[-1], self.sizes

        def axes(each: Input) -> Axes:
            return (*each.axes, *(each.projection[0] if each.projection else ()))

        large = {axis for axis in sizes if sizes[axis] > 1}
        full = [x for x, each in self.inputs if large <= set(axes(each))]
        widths = [x.dtype.itemsize for x in full or [x for x, _ in self.inputs]]
        widths += [np.dtype(self.dtypes[r.outs[0]]).itemsize for r in self.results if not r.monoid]
        is_projected = any(e.projection and minor in e.projection[0] for _, e in self.inputs)
        return spreads.Problem(
            sizes,
            frozenset(a for r in self.results for a in sizes if a not in r.axes and r.monoid),
            self.held,
            max(widths),
            len(full),
            not is_projected,
        )

    def run(self, target: Target, function: Callable[..., Sequence[Any]]) -> list[jax.Array]:
        choice = spreads.choose(self.problem, target)
        inputs = {f"x{number}": each for number, (_, each) in enumerate(self.inputs)}
        named = {axis for each in (*inputs.values(), *self.results) for axis in each.axes}
        stated = {axis: size for axis, size in self.sizes.items() if axis not in named}
        kernel = mapreduce(
            choice.levels, stated, choice.frame, choice.walked, inputs, self.results, function
        )
        outs = {
            name: jax.ShapeDtypeStruct(self.sizes.only(result.axes).shape, self.dtypes[name])
            for result in self.results
            for name in result.outs
        }
        kernel = dataclasses.replace(kernel, name=self.name)
        return target.launch(kernel, [x for x, _ in self.inputs], **outs)
