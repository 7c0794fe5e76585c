"""`resize`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._products import calls
from jtile._windows.filters import Filtering
from jtile._windows.neighbours import Slides
from jtile._windows.windows import Window, as_size
from pallas_kernels.space import indices


def _keys(d: np.ndarray) -> np.ndarray:
    """Keys's cubic convolution, with a = -1/2."""
    return np.where(d < 1, np.polyval([1.5, -2.5, 0, 1], d), np.polyval([-0.5, 2.5, -4, 2], d))


def _lanczos(radius: int, d: np.ndarray) -> np.ndarray:
    return np.sinc(d) * np.sinc(d / radius)


# Each method's radius, and its weight at a distance within that.
_CURVES: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "linear": (1, lambda d: 1 - d),
    "cubic": (2, _keys),
    "lanczos3": (3, functools.partial(_lanczos, 3)),
    "lanczos5": (5, functools.partial(_lanczos, 5)),
}


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | jax.image.ResizeMethod,
    antialias: bool = True,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    *,
    backend: Backend | None = None,
) -> jax.Array:
    """As `jax.image.resize`, in one pass, with float32 weights and sums whatever `precision` is.

    Args:
        image: An array of any rank.
        shape: The result's shape. Every axis whose size differs is resized.
        method: "nearest", "linear", "cubic", "lanczos3", "lanczos5", or JAX's other names for them.
            JAX's other methods, "area" and "cubic-pytorch", are left to XLA.
        antialias: Whether the filter widens when an axis shrinks.
        precision: For the xla backend.
        backend: See `use_backend`.
    """
    (image,) = calls.plain("resize", image)
    try:
        named = jax.image.ResizeMethod.from_string(method) if isinstance(method, str) else method
        name = jax.image.ResizeMethod(named).name.lower().replace("_", "-")
    except ValueError:
        known = tuple(each.name.lower().replace("_", "-") for each in jax.image.ResizeMethod)
        raise ValueError(f"resize: method is {method!r}; choose from {known}.") from None
    try:
        sizes = tuple(map(as_size, shape))
    except TypeError:
        sizes = (-1,)
    if (
        len(sizes) != image.ndim
        or any(n < 0 for n in sizes)
        or (0 not in sizes and 0 in image.shape)
    ):
        raise ValueError(
            f"resize: the image has shape {image.shape} and shape is {shape!r}; give a size for "
            "each axis, and an image with elements to take."
        )
    if name != "nearest" and not jnp.issubdtype(image.dtype, jnp.inexact):
        image = image.astype(jnp.float32)
    filter = _Resizing(name, bool(antialias), calls.hashable(precision))
    return _call(_backends.resolve("resize", backend), filter, sizes, image)


@_primitive.jit(static=3)
def _call(
    backend: Backend | None, filter: _Resizing, shape: tuple[int, ...], x: jax.Array
) -> jax.Array:
    if shape == x.shape or 0 in shape:
        return x if shape == x.shape else jnp.zeros(shape, x.dtype)
    slides = tuple(
        filter.slide(a, b) if a != b else None for a, b in zip(x.shape, shape, strict=True)
    )
    return _primitive.apply(backend, _Resize("resize", slides, x.dtype, filter=filter), x)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Resize(Filtering):
    def unserved(self, *arrays: Any) -> str | None:
        assert isinstance(self.filter, _Resizing)
        if not self.filter.has_kernel:
            return f"no kernel serves the method {self.filter.method!r}"
        return super().unserved(*arrays)


@dataclasses.dataclass(frozen=True)
class _Resizing:
    """Place p of n has its centre at `(p + 1/2) * size / n - 1/2` among the elements."""

    method: str
    antialias: bool
    precision: Any

    @property
    def has_kernel(self) -> bool:
        return self.method == "nearest" or self.method in _CURVES

    def slide(self, size: int, places: int) -> Window:
        if not (self.has_kernel and indices.is_static(size, places)):  # Only XLA will run.
            return Window(size, places, 1, 1, 0)
        old, new = (n // math.gcd(size, places) for n in (size, places))
        if self.method == "nearest":
            return Window(size, places, 1, 2 * old, old, divisor=2 * new)
        reach = 2 * _CURVES[self.method][0] * (max(old, new) if self.antialias else new)
        return Window(
            size, places, indices.cdiv(reach, new), 2 * old, old + new - reach, divisor=2 * new
        )

    def weights(self, slide: Window, elements: np.ndarray) -> np.ndarray:
        if self.method == "nearest":
            return np.ones(elements.shape)
        (radius, curve), ratio = _CURVES[self.method], slide.size / slide.places
        centres = (np.arange(slide.places)[:, None] + 0.5) * ratio - 0.5
        distances = np.abs(elements - centres) / (max(ratio, 1) if self.antialias else 1)
        counts = (distances < radius) & (elements >= 0) & (elements < slide.size)
        weights = np.where(counts, curve(distances), 0)
        return weights / weights.sum(1, keepdims=True)

    def __call__(self, x: jax.Array, slides: Slides) -> jax.Array:
        shape = [
            slide.places if slide else size for slide, size in zip(slides, x.shape, strict=True)
        ]
        return jax.image.resize(x, shape, self.method, self.antialias, self.precision)
