"""Linear filters that act along each axis apart: averaging and resizing."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jtile._operations import Apply
from jtile._targets import Target
from jtile._windows.neighbours import Frame, Slides, Sliding
from jtile._windows.windows import Window
from pallas_kernels.mapreduce import Input, Result
from pallas_kernels.space.algebra import SUM
from pallas_kernels.targets import evaluator


class Filter(Protocol):
    def weights(self, slide: Window, elements: np.ndarray) -> np.ndarray:
        """By place and tap, given which element each is."""
        ...

    def __call__(self, x: jax.Array, slides: Slides) -> jax.Array:
        """The plain-JAX definition."""
        ...


def _elements(slide: Window) -> np.ndarray:
    firsts = (slide.stride * np.arange(slide.places) + slide.offset) // slide.divisor
    return firsts[:, None] + np.arange(slide.taps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filtering(Sliding):
    filter: Filter

    def _weights(self, slide: Window) -> np.ndarray:
        elements = _elements(slide)
        weights = self.filter.weights(slide, elements)
        if not self.transposed:
            return weights
        places = _elements(slide.covering).clip(0, slide.places - 1)  # The rest read zeros.
        taps = np.arange(slide.size)[:, None] - elements[places, 0]
        return np.where((taps >= 0) & (taps < slide.taps), weights[places, taps % slide.taps], 0)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        def forward(x: jax.Array) -> jax.Array:
            return self.filter(x, self.slides)

        if not self.transposed:
            return [forward(arrays[0])]
        like = jax.ShapeDtypeStruct(self.shapes(arrays)[0], self.dtype)
        return list(jax.vjp(forward, jnp.zeros_like(like))[1](*arrays))

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (x,), (shape,) = arrays, self.shapes(arrays)
        if 0 in (x.size, *shape):
            return [jnp.zeros(shape, self.dtype)]
        frame, tables = Frame(self.walked, x.shape), [self._weights(s) for s in self.slides if s]
        inputs, factor = [frame.through(x)], 1.0
        for table, axes in zip(tables, zip(frame.places, frame.taps, strict=True), strict=True):
            if np.ptp(table):
                inputs.append((jnp.asarray(table, jnp.float32), Input(axes)))
            else:
                factor *= table.item(0)
        # A weight of zero must not meet an infinity. Past the edge there is none.
        inside = (evaluator.inside(_elements(slide), (0, slide.size)) for slide in frame.slides)
        has_zeros = not all(table[own].all() for table, own in zip(tables, inside, strict=True))
        copies = factor == len(inputs) == math.prod(table.shape[1] for table in tables) == 1

        def function(_: Any, __: Any, values: list[jax.Array]) -> list[jax.Array]:
            value, *weights = values
            if not weights:
                return [value]
            weight = functools.reduce(operator.mul, weights)
            term = weight * value.astype(jnp.float32)
            return [jnp.where(weight == 0, 0, term) if has_zeros else term]

        result = Result(
            ("out",), frame.out.axes, None if copies else SUM, jnp.float32, lambda s: s * factor
        )
        return [
            frame.launch(target, self.name, inputs, result, {"out": self.dtype}, function)[
                0
            ].reshape(shape)
        ]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [None] if tangents[0] is None else apply(self, *tangents)

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        return apply(dataclasses.replace(self, transposed=not self.transposed), *cotangents)
