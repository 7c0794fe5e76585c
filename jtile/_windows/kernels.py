"""Convolution's kernels: the GEMM over a projected input, or for depthwise, a fold over taps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile._products.kernels import launch_planned
from jtile._products.numerics import PROMOTION, Numerics
from jtile._products.plans import K, M, MatmulPlan, N
from jtile._products.problems import Problem, Side
from jtile._reductions.launches import Launch
from jtile._targets import Target
from jtile._windows.windows import Window, volume
from pallas_kernels.gemm import gemm
from pallas_kernels.mapreduce import Input, Result
from pallas_kernels.space import indices
from pallas_kernels.space.algebra import SUM
from pallas_kernels.space.axes import Axis, Space, axes
from pallas_kernels.tile import Kernel

BATCH, GROUP, TAP = axes("batch group tap")


def numbered(name: str, count: int) -> tuple[Axis, ...]:
    return tuple(Axis(f"{name}{number}") for number in range(count))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A convolution whose `groups` each take `c` channels to `n`."""

    batch: tuple[int, ...]
    slides: tuple[Window, ...]
    groups: int
    c: int
    n: int

    def shape(self, role: str) -> tuple[int, ...]:
        if role == "w":
            return *(s.taps for s in self.slides), self.c, self.groups * self.n
        if role == "x":
            return *self.batch, *(s.size for s in self.slides), self.groups * self.c
        return *self.batch, *(s.places for s in self.slides), self.groups * self.n

    @property
    def is_empty(self) -> bool:
        return any(0 in self.shape(role) for role in "xwy")

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.c * self.n <= 4

    def facing(self, given: Mapping[str, Any]) -> tuple[Any, Sequence[Window]]:
        """The image that is read through windows, and those windows."""
        if "x" in given:
            return given["x"], self.slides
        return given["y"], [slide.inverse for slide in self.slides]


def by_product(
    target: Target,
    name: str,
    geometry: Geometry,
    given: Mapping[str, Any],
    out: Any,
    chosen: Numerics,
    plan: MatmulPlan | None,
) -> jax.Array:
    """Pixels are M, and taps are walked with K. For the weights' gradient, pixels are K."""
    for role in (role for role, x in given.items() if x.dtype != chosen.dtype):
        target.note(f"{role} is converted to {chosen.dtype}")
    given = {role: x.astype(chosen.dtype) for role, x in given.items()}
    (image, slides), groups, batch = (
        geometry.facing(given),
        geometry.groups,
        math.prod(geometry.batch),
    )
    taps, pixels = volume(slides, "taps"), batch * volume(slides, "places")
    spatial, read = numbered("x", len(slides)), image.shape[-1] // groups

    def element(pixel: jax.Array, tap: jax.Array) -> dict[Axis, Any]:
        number, *places = indices.unravel(pixel, (batch, *(s.places for s in slides)))
        own = indices.unravel(tap, [s.taps for s in slides])
        return {
            BATCH: number,
            **dict(zip(spatial, map(Window.exact, slides, places, own), strict=True)),
        }

    weights = (taps, geometry.c, groups, geometry.n)
    if "w" in given:
        kept = out.shape[-1] // groups
        other, other_axes = (
            given["w"].reshape(weights),
            (TAP, K, GROUP, N) if "x" in given else (TAP, N, GROUP, K),
        )
        rows, channel, out_axes, shape = M, K, (M, GROUP, N), (pixels, groups, kept)
        sizes, batches, contracted = (groups, pixels, kept, read, taps), (GROUP,), (TAP,)
    else:
        kept, other, other_axes = geometry.n, given["y"].reshape(pixels, groups, -1), (K, GROUP, N)
        rows, channel, out_axes, shape = K, M, (TAP, M, GROUP, N), weights
        sizes, batches, contracted = (groups * taps, read, kept, pixels, 1), (GROUP, TAP), ()
    reads = max(1, taps * volume(slides, "places") // volume(slides, "size"))
    sides = (
        Side(1, sizes[0], "k" if channel == K else "kept", read, taps=reads),
        Side(1, groups, "k" if other_axes[-1] == K else "kept", other.shape[-1]),
    )
    problem = Problem(*sizes, chosen, sides, (out.dtype.itemsize,), kept, 0, 0, False)

    def kernel(plan: MatmulPlan) -> Kernel:
        return gemm(
            plan._levels(batches, contracted, target.device),
            {"a": (BATCH, *spatial, GROUP, channel)},
            {"b": other_axes},
            {},
            {"out": out_axes},
            projection=((rows, TAP), element),
            instruction=chosen.instruction,
            promote_every=min(plan.tile[2], PROMOTION) if chosen.promotes else None,
        )

    inputs = [image.reshape(batch, *(s.size for s in slides), groups, read), other]
    outs = {"out": jax.ShapeDtypeStruct(shape, out.dtype)}
    return launch_planned(target, name, problem, plan, kernel, inputs, outs)[0].reshape(out.shape)


def by_threads(
    target: Target, name: str, geometry: Geometry, given: Mapping[str, Any], out: Any
) -> jax.Array:
    (image, slides), rank = geometry.facing(given), len(geometry.slides)
    spatial, places, taps = (numbered(each, rank) for each in ("x", "place", "tap"))
    # A channel axis of size 1 is left out, so that threads lie along the groups.
    c, n = ((axis,) * (size > 1) for axis, size in ((K, geometry.c), (N, geometry.n)))
    sizes = {axis: s.taps for axis, s in zip(taps, slides, strict=True)} | {
        BATCH: math.prod(geometry.batch)
    }
    sizes |= {axis: s.places for axis, s in zip(places, slides, strict=True)} | {
        GROUP: geometry.groups
    }
    sizes |= dict.fromkeys(c, geometry.c) | dict.fromkeys(n, geometry.n)
    every = Space(sizes | {axis: s.size for axis, s in zip(spatial, slides, strict=True)})
    near, far = (c, n) if "x" in given else (n, c)
    weights, pixels = (*taps, *c, GROUP, *n), (BATCH, *places, GROUP, *far)
    other, other_axes, out_axes = (
        (given["w"], weights, pixels) if "w" in given else (given["y"], pixels, weights)
    )

    def element(*coordinates: jax.Array) -> dict[Axis, Any]:
        return dict(
            zip(
                spatial,
                map(Window.exact, slides, coordinates[:rank], coordinates[rank:]),
                strict=True,
            )
        )

    stored, dtype = (
        (BATCH, *spatial, GROUP, *near),
        jnp.int32 if out.dtype.kind in "iu" else jnp.float32,
    )
    inputs = [
        (image.reshape(every.only(stored).shape), Input(stored, ((*places, *taps), element))),
        (other.reshape(every.only(other_axes).shape), Input(other_axes)),
    ]
    launch = Launch(
        name, Space(sizes), inputs, [Result(("out",), out_axes, SUM, dtype)], {"out": out.dtype}
    )
    return launch.run(target, lambda _, __, xs: [xs[0].astype(dtype) * xs[1].astype(dtype)])[
        0
    ].reshape(out.shape)
