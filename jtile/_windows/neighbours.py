"""What pooling and resizing share: each result comes from neighbouring elements along some axes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile import _primitive
from jtile._operands import MAX_AXIS
from jtile._operations import Apply, Operation, Signature
from jtile._reductions import launches
from jtile._reductions.launches import Launch
from jtile._targets import Target
from jtile._windows.kernels import numbered
from jtile._windows.windows import Window
from pallas_kernels import tile
from pallas_kernels.mapreduce import Axes, Input, Result
from pallas_kernels.space.axes import Axis, Space

type Slides = tuple[Window | None, ...]  # For each axis of an array.


@dataclasses.dataclass(frozen=True)
class Sliding(Operation):
    """Takes an array with `slides` to one of their places; or if `transposed`, back."""

    name: str
    slides: Slides
    dtype: Any
    transposed: bool = False

    def __post_init__(self) -> None:
        rank = len(self.slides)
        sizes = tuple(range(rank))
        places = tuple(dim + rank * bool(slide) for dim, slide in enumerate(self.slides))
        whole = frozenset(set(sizes) ^ set(places))
        source, result = (places, sizes) if self.transposed else (sizes, places)
        inputs, dtypes = self._operands(source, places)
        vars(self).update(
            signature=Signature(inputs, (result,) * len(dtypes), whole), dtypes=dtypes
        )

    def _operands(self, source: tuple[int, ...], places: tuple[int, ...]) -> tuple[Any, Any]:
        """The inputs' labels, and the outputs' dtypes."""
        return (source,), (self.dtype,)

    @property
    def walked(self) -> Slides:
        """The windows that the kernel reads through."""
        return tuple(s and (s.covering if self.transposed else s) for s in self.slides)

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        pairs = zip(self.walked, arrays[-1].shape, strict=True)
        return [tuple(slide.places if slide else size for slide, size in pairs)] * len(self.dtypes)

    def unserved(self, *arrays: Any) -> str | None:
        if reason := launches.unserved(arrays):
            return reason
        is_huge = max(Frame(self.walked, arrays[-1].shape).stored.shape, default=0) > MAX_AXIS
        is_huge |= any(s.overflows for s in self.walked if s)
        return "no kernel serves indices past int32" if is_huge else None

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        batched = dataclasses.replace(self, slides=(None, *self.slides))
        return apply(batched, *_primitive.batches_first(arrays, dims)), [0] * len(self.dtypes)


class Frame:
    """The kernel's axes for an array of `shape`. Runs of axes with no windows are joined."""

    def __init__(self, slides: Slides, shape: Sequence[int]) -> None:
        self.slides = [slide for slide in slides if slide]
        self.elements, self.places, self.taps = (
            numbered(n, len(self.slides)) for n in ("x", "place", "tap")
        )
        stored, out, own = {}, {}, zip(self.slides, self.elements, self.places, strict=True)
        for slide, run in itertools.groupby(
            zip(slides, shape, strict=True), lambda pair: bool(pair[0])
        ):
            if slide:
                for _, (each, element, place) in zip(run, own, strict=False):
                    stored[element], out[place] = each.size, each.places
            elif (size := math.prod(size for _, size in run)) != 1:
                axis = Axis(f"along{len(out)}")
                stored[axis] = out[axis] = size
        self.stored, self.out = Space(stored), Space(out)

    def _element(self, *coordinates: jax.Array) -> dict[Axis, Any]:
        each = zip(self.slides, coordinates, coordinates[len(self.slides) :], strict=False)
        return dict(zip(self.elements, (slide.first(p) + t for slide, p, t in each), strict=True))

    def through(self, x: jax.Array) -> tuple[jax.Array, Input]:
        """An input that is read through the windows."""
        projection = (*self.places, *self.taps), self._element
        return x.reshape(self.stored.shape), Input(self.stored.axes, projection)

    def beside(self, x: jax.Array) -> tuple[jax.Array, Input]:
        """An input that is shaped as the result."""
        return x.reshape(self.out.shape), Input(self.out.axes)

    def index(self, frame: Axes, of_element: bool) -> jax.Array:
        """In a kernel: the flat spatial index of the element that is read, or of the place."""
        here = dict(zip(frame, tile.coordinates(*frame), strict=True))
        at = [
            here[a] if a in here else tile.span(a)[0]
            for a in (*self.places, *self.taps * of_element)
        ]
        index, at = 0, self._element(*at).values() if of_element else at
        for slide, each in zip(self.slides, at, strict=True):
            index = index * (slide.size if of_element else slide.places) + each
        return jnp.asarray(index)

    def launch(
        self,
        target: Target,
        name: str,
        inputs: Sequence[Any],
        result: Result,
        dtypes: Mapping[str, Any],
        function: Callable[..., Any],
    ) -> list[jax.Array]:
        taps = {axis: slide.taps for axis, slide in zip(self.taps, self.slides, strict=True)}
        return Launch(name, Space({**taps, **self.out}), inputs, [result], dtypes).run(
            target, function
        )
