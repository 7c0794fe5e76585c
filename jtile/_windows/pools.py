"""`max_pool` and `avg_pool`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._operands import MAX_AXIS
from jtile._operations import Apply, Operation
from jtile._products import calls
from jtile._reductions.launches import widened
from jtile._targets import Target
from jtile._windows import windows
from jtile._windows.filters import Filtering
from jtile._windows.neighbours import Frame, Slides, Sliding
from jtile._windows.windows import Window
from pallas_kernels.mapreduce import Axes, Result
from pallas_kernels.space.algebra import ARGMAX, MAX, SUM
from pallas_kernels.tile import Tile

type Padding = str | Sequence[tuple[int, int]]


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    *,
    backend: Backend | None = None,
) -> jax.Array:
    """As Flax's: each window's largest value. Its gradient goes to the first that has it.

    Args:
        inputs: `[*batch, *spatial, features]`.
        window_shape: The window's size along each spatial axis.
        strides: How far it moves along each; by default 1.
        padding: "VALID", "SAME", or what is added before and after each spatial axis.
        backend: See `use_backend`.
    """
    (x,) = calls.plain("max_pool", inputs)
    slides = _slides("max_pool", x, window_shape, strides, padding)
    return _call(_backends.resolve("max_pool", backend), _Maximum("max_pool", slides, x.dtype), x)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    backend: Backend | None = None,
) -> jax.Array:
    """As Flax's: each window's mean, which counts the padding if `count_include_pad`.

    Integers become float32. The other arguments are as for `max_pool`.
    """
    (x,) = calls.plain("avg_pool", inputs)
    x = x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)
    slides = _slides("avg_pool", x, window_shape, strides, padding)
    operation = Filtering("avg_pool", slides, x.dtype, filter=_Mean(bool(count_include_pad)))
    return _call(_backends.resolve("avg_pool", backend), operation, x)


def _slides(call: str, x: jax.Array, shape: Any, strides: Any, padding: Any) -> Slides:
    rank = len(shape) if isinstance(shape, Sequence) else 0
    if not 0 < rank < x.ndim:
        raise ValueError(
            f"{call}: the inputs have shape {x.shape} and window_shape is {shape!r}; give "
            "[*batch, *spatial, features], and a size for each spatial axis."
        )
    taps, strides = (
        windows.counts(call, "window_shape", shape, rank),
        windows.counts(call, "strides", strides, rank),
    )
    sizes = x.shape[-1 - rank : -1]
    pads = windows.pads(call, padding, sizes, taps, strides)
    return *[None] * (x.ndim - rank - 1), *map(windows.slide, sizes, taps, strides, pads), None


@_primitive.jit(static=2)
def _call(backend: Backend | None, operation: Operation, x: jax.Array) -> jax.Array:
    return _primitive.apply(backend, operation, x)[0]


def _pooled(x: Any, identity: Any, combine: Any, slides: Slides) -> Any:
    shape, strides = ([getattr(s, part) if s else 1 for s in slides] for part in ("taps", "stride"))
    pads = [
        (-s.offset, (s.places - 1) * s.stride + s.taps + s.offset - s.size) if s else (0, 0)
        for s in slides
    ]
    return lax.reduce_window(x, identity, combine, shape, strides, pads)


@dataclasses.dataclass(frozen=True)
class _Mean:
    counts_padding: bool

    def weights(self, slide: Window, elements: np.ndarray) -> np.ndarray:
        counted = self.counts_padding | ((elements >= 0) & (elements < slide.size))
        return np.ones(elements.shape) / np.maximum(counted.sum(1, keepdims=True), 1)

    def __call__(self, x: jax.Array, slides: Slides) -> jax.Array:
        wide = widened(x.dtype)
        count = math.prod(slide.taps for slide in slides if slide)
        if not self.counts_padding:
            ones = jnp.ones([slide.size if slide else 1 for slide in slides], wide)
            count = jnp.maximum(_pooled(ones, np.zeros((), wide), lax.add, slides), 1)
        return (_pooled(x.astype(wide), np.zeros((), wide), lax.add, slides) / count).astype(
            x.dtype
        )


def _flat_indices(slides: Slides, shape: Sequence[int]) -> jax.Array:
    sizes = [slide.size if slide else 1 for slide in slides]
    return jnp.broadcast_to(jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(sizes), shape)


@dataclasses.dataclass(frozen=True)
class _Maximum(Sliding):
    """If it `finds_winners`, it also gives their flat indices along the spatial axes."""

    finds_winners: bool = False

    def _operands(self, source: tuple[int, ...], places: tuple[int, ...]) -> tuple[Any, Any]:
        return (source,), (self.dtype, *[jnp.dtype(jnp.int32)] * self.finds_winners)

    def unserved(self, *arrays: Any) -> str | None:
        if reason := super().unserved(*arrays):
            return reason
        is_huge = math.prod(slide.size for slide in self.slides if slide) > MAX_AXIS
        return "no kernel serves indices past int32" if is_huge else None

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (x,) = arrays
        if not self.finds_winners:
            return [_pooled(x, MAX._identities(x.dtype), lax.max, self.slides)]
        pair = x, _flat_indices(self.slides, x.shape)
        return list(_pooled(pair, ARGMAX._identities(x.dtype), ARGMAX.combine, self.slides))

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (x,), (shape, *_), wide = arrays, self.shapes(arrays), widened(self.dtype)
        frame, monoid = Frame(self.walked, x.shape), ARGMAX if self.finds_winners else MAX
        nothing = monoid._identities(wide)
        if 0 in (x.size, *shape):
            return [
                jnp.full(shape, *each)
                for each in zip(jax.tree.leaves(nothing), self.dtypes, strict=True)
            ]

        def function(axes: Axes, tiles: Sequence[Tile], values: list[jax.Array]) -> list[Any]:
            value, inside = values[0].astype(wide), tiles[0].mask(*axes)
            own = (value, frame.index(axes, of_element=True)) if self.finds_winners else value
            return [jax.tree.map(lambda part, none: jnp.where(inside, part, none), own, nothing)]

        dtypes: dict[str, Any] = dict(zip(("out", "winners"), self.dtypes, strict=False))
        result = Result(tuple(dtypes), frame.out.axes, monoid, wide)
        return [
            out.reshape(shape)
            for out in frame.launch(target, self.name, [frame.through(x)], result, dtypes, function)
        ]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        if tangents[0] is None:
            return apply(self, *arrays), [None] * len(self.dtypes)
        outs = apply(dataclasses.replace(self, finds_winners=True), *arrays)
        moved = apply(_Routing(self.name, self.slides, self.dtype), outs[1], *tangents)
        return outs[: len(self.dtypes)], [*moved, None][: len(self.dtypes)]


@dataclasses.dataclass(frozen=True)
class _Routing(Sliding):
    """Takes the winners and an array, and gives each place its winner's value."""

    def _operands(self, source: tuple[int, ...], places: tuple[int, ...]) -> tuple[Any, Any]:
        return (places, source), (self.dtype,)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (winners, x), (shape,) = arrays, self.shapes(arrays)
        first = next(dim for dim, slide in enumerate(self.slides) if slide)

        def flat(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:first], math.prod(x.shape[first:-1]), x.shape[-1])

        def picked(x: jax.Array) -> jax.Array:
            return jnp.take_along_axis(flat(x), flat(winners), -2, "fill", 0).reshape(winners.shape)

        return (
            list(jax.vjp(picked, jnp.zeros(shape, x.dtype))[1](x))
            if self.transposed
            else [picked(x)]
        )

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (winners, x), (shape,) = arrays, self.shapes(arrays)
        if 0 in (x.size, *shape):
            return [jnp.zeros(shape, self.dtype)]
        frame = Frame(self.walked, x.shape)

        def function(axes: Axes, _: Any, values: list[jax.Array]) -> list[jax.Array]:
            is_winner = values[0] == frame.index(axes, of_element=not self.transposed)
            return [jnp.where(is_winner, values[1].astype(jnp.float32), 0)]

        inputs = [(frame.through if self.transposed else frame.beside)(winners), frame.through(x)]
        result = Result(("out",), frame.out.axes, SUM, jnp.float32)
        return [
            frame.launch(target, self.name, inputs, result, {"out": self.dtype}, function)[
                0
            ].reshape(shape)
        ]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [None] if tangents[1] is None else apply(
            self, arrays[0], tangents[1]
        )

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        return apply(
            dataclasses.replace(self, transposed=not self.transposed), arrays[0], *cotangents
        )
