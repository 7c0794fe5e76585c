"""Convolution, pooling and resizing. Images are NHWC."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jtile
from benchmarks.case import Case, label, with_gradients

type Shape = tuple[int, ...]


def convolution(
    batch: int,
    side: int,
    c: int,
    n: int,
    floor: float | None = None,
    stride: int = 1,
    groups: int = 1,
    taps: int = 3,
) -> Case:
    options: Any = {
        "window_strides": (stride, stride),
        "padding": "SAME",
        "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
        "feature_group_count": groups,
    }
    return Case(
        f"{taps}x{taps} {batch}, {side}, {c}→{n}"
        + f" stride {stride}" * (stride > 1)
        + f" in {groups} groups" * (groups > 1),
        ((batch, side, side, c), (taps, taps, c // groups, n)),
        2 * batch * (side // stride) ** 2 * taps**2 * c * n / groups,
        functools.partial(jtile.conv_general_dilated, **options),
        functools.partial(lax.conv_general_dilated, **options),
        floor,
    )


def pool(name: str, shape: Shape, taps: int, stride: int) -> Case:
    def plain(x: jax.Array) -> jax.Array:
        sizes = (1, taps, taps, 1), (1, stride, stride, 1)
        if name == "max_pool":
            return lax.reduce_window(x, -jnp.inf, lax.max, *sizes, "SAME")
        sums = lax.reduce_window(x.astype(jnp.float32), 0.0, lax.add, *sizes, "SAME")
        return (sums / taps**2).astype(x.dtype)

    ours = functools.partial(
        getattr(jtile, name), window_shape=(taps, taps), strides=(stride, stride), padding="SAME"
    )
    return Case(
        f"{name} {taps}x{taps} stride {stride} {label(shape)}",
        (shape,),
        math.prod(shape),
        ours,
        plain,
    )


def resize(method: str, shape: Shape, side: int) -> Case:
    options: Any = {"shape": (shape[0], side, side, shape[3]), "method": method}
    ours, xla = (functools.partial(module.resize, **options) for module in (jtile, jax.image))
    return Case(
        f"{method} {label(shape)} to {side}", (shape,), math.prod(shape), ours, xla, tolerance=2
    )


def _trained(case: Case) -> Case:
    given = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes)
    return with_gradients(case, jax.eval_shape(case.xla, *given).shape)


CONVOLUTION = [
    convolution(128, 28, 128, 128, 0.88),
    convolution(16, 64, 512, 512, 0.88),
    convolution(128, 56, 128, 256, 0.88, stride=2),
    convolution(128, 56, 64, 64),
    convolution(128, 14, 1024, 256, taps=1),
    convolution(128, 28, 256, 256, groups=4),
    convolution(128, 56, 128, 128, groups=128),
    convolution(128, 224, 3, 64, stride=2, taps=7),
    _trained(convolution(128, 56, 128, 256, stride=2)),
    _trained(convolution(16, 64, 512, 512)),
    _trained(convolution(128, 28, 128, 128)),
]
_IMAGE = (64, 112, 112, 64)
IMAGES = [
    pool("max_pool", _IMAGE, 3, 2),
    _trained(pool("max_pool", _IMAGE, 3, 2)),
    pool("avg_pool", _IMAGE, 2, 2),
    _trained(pool("avg_pool", _IMAGE, 3, 2)),
    resize("nearest", (16, 64, 64, 256), 128),
    resize("linear", (16, 64, 64, 256), 128),
    resize("cubic", (16, 64, 64, 256), 128),
    resize("linear", (64, 512, 512, 3), 224),
]
