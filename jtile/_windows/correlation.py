"""The operation behind convolution and both of its gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._operands import MAX_AXIS
from jtile._operations import Apply, Operation, Signature
from jtile._products import numerics
from jtile._products.numerics import Numerics
from jtile._products.plans import MatmulPlan
from jtile._reductions import launches
from jtile._targets import Target
from jtile._windows import kernels, windows
from jtile._windows.windows import Window

type Role = Literal["x", "w", "y"]

_ROLES: tuple[Role, ...] = ("x", "w", "y")


@dataclasses.dataclass(frozen=True)
class Correlation(Operation):
    """The sum of `x * w * y` over every place and tap is linear in each. This `gives` its gradient
    for one of them, from the other two: for `y` that is the convolution.

    `x` is `[*batch, *sizes, groups * c]`, `w` is `[*taps, c, groups * n]` and `y` is
    `[*batch, *places, groups * n]`, with `batches` batch axes. `is_moved` says that the caller
    transposed them to that.
    """

    name: str
    gives: Role
    slides: tuple[Window, ...]
    groups: int
    batches: int
    dtype: Any
    precision: Any
    plan: MatmulPlan | None
    is_moved: bool

    def __post_init__(self) -> None:
        rank, batch = len(self.slides), tuple(range(self.batches))
        sizes, taps, places = (
            tuple(range(self.batches + n * rank, self.batches + (n + 1) * rank)) for n in range(3)
        )
        c, n, every = range(self.batches + 3 * rank, self.batches + 3 * rank + 3)
        labels = {
            "x": (*batch, *sizes, c if self.groups == 1 else every),
            "w": (*taps, c, n),
            "y": (*batch, *places, n),
        }
        whole = frozenset((*sizes, *taps, *places, *((c, n, every) if self.groups > 1 else ())))
        whole &= {label for own in labels.values() for label in own}
        signature = Signature(
            tuple(labels[role] for role in self._given), (labels[self.gives],), whole
        )
        vars(self).update(signature=signature, dtypes=(self.dtype,))

    @property
    def _given(self) -> list[Role]:
        return [role for role in _ROLES if role != self.gives]

    @property
    def is_planned(self) -> bool:
        return self.plan is not None

    def _geometry(self, arrays: Sequence[Any]) -> kernels.Geometry:
        shapes = {role: x.shape for role, x in zip(self._given, arrays, strict=True)}
        batch = (shapes.get("x") or shapes["y"])[: self.batches]
        c = shapes["w"][-2] if "w" in shapes else shapes["x"][-1] // self.groups
        n = (shapes.get("w") or shapes["y"])[-1] // self.groups
        return kernels.Geometry(batch, self.slides, self.groups, c, n)

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        return [self._geometry(arrays).shape(self.gives)]

    def _numerics(self, arrays: Sequence[Any]) -> Numerics | str:
        chosen = numerics.choose([x.dtype for x in arrays], self.dtype, self.precision)
        if isinstance(chosen, str) or self.gives != "w" or chosen.dtype.itemsize == 2:
            return chosen
        # wgmma contracts the rows of 16-bit stages only.
        return Numerics(np.dtype(np.float32), "registers")

    def unserved(self, *arrays: Any) -> str | None:
        if reason := launches.unserved(arrays, self.dtypes):
            return reason
        pixels = math.prod(self._geometry(arrays).batch) * max(
            windows.volume(self.slides, p) for p in ("size", "places")
        )
        if pixels > MAX_AXIS or any(slide.overflows for slide in self.slides):
            return "no kernel serves indices past int32"
        return chosen if isinstance(chosen := self._numerics(arrays), str) else None

    def outrun(self, *arrays: Any) -> str | None:
        geometry, chosen = self._geometry(arrays), self._numerics(arrays)
        if self.plan or isinstance(chosen, str):
            return None
        holes = windows.volume(self.slides, "stride" if self.gives == "x" else "divisor")
        reasons = {
            "cuDNN needs no transposes when channels are not last": self.is_moved,
            "cuDNN is faster on 32 bits": chosen.dtype.itemsize > 2,
            "cuDNN skips the holes of a dilated input": holes > 1,
            "cuDNN is faster on narrow groups": self.groups > 1
            and min(geometry.c, geometry.n) < 64,
        }
        return next((text for text, applies in reasons.items() if applies), None)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        geometry, slides = self._geometry(arrays), self.slides
        dtype = jnp.result_type(*arrays)
        pads = [
            (
                -s.offset,
                (s.places - 1) * s.stride
                + (s.taps - 1) * s.dilation
                + s.offset
                - (s.size - 1) * s.divisor,
            )
            for s in slides
        ]
        last = len(slides) + 1
        image, spatial = (0, last, *range(1, last)), range(len(slides))
        numbers = lax.ConvDimensionNumbers(image, (last, last - 1, *spatial), image)

        def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
            x = x.reshape(math.prod(geometry.batch), *x.shape[self.batches :])
            is_wider = self.gives == "y" and self.dtype.itemsize > dtype.itemsize
            y = lax.conv_general_dilated(
                x,
                w,
                [slide.stride for slide in slides],
                pads,
                [slide.divisor for slide in slides],
                [slide.dilation for slide in slides],
                numbers,
                self.groups,
                precision=self.precision,
                preferred_element_type=self.dtype if is_wider else None,
            )
            return y.reshape(geometry.shape("y"))

        if geometry.is_empty:
            return [jnp.zeros(geometry.shape(self.gives), self.dtype)]
        first, second = (x.astype(dtype) for x in arrays)
        if self.gives == "y":
            return [convolve(first, second).astype(self.dtype)]
        like = jax.ShapeDtypeStruct(geometry.shape(self.gives), dtype)
        linear = (
            (lambda x: convolve(x, first)) if self.gives == "x" else lambda w: convolve(first, w)
        )
        return [jax.linear_transpose(linear, like)(second)[0].astype(self.dtype)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        geometry, chosen = self._geometry(arrays), self._numerics(arrays)
        assert not isinstance(chosen, str)
        out = jax.ShapeDtypeStruct(geometry.shape(self.gives), self.dtype)
        if geometry.is_empty:
            return [jnp.zeros_like(out)]
        if self.is_moved:
            target.note("the operands and the result are transposed so that channels are last")
        given: dict[str, Any] = dict(zip(self._given, arrays, strict=True))
        if geometry.is_depthwise and not self.plan:
            return [kernels.by_threads(target, self.name, geometry, given, out)]
        return [kernels.by_product(target, self.name, geometry, given, out, chosen, self.plan)]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        mapped = {role for role, dim in zip(self._given, dims, strict=True) if dim is not None}
        if "w" in (self.gives, *mapped):
            return self.each_in_turn(apply, arrays, dims)
        arrays = [
            x if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(arrays, dims, strict=True)
        ]
        return apply(dataclasses.replace(self, batches=self.batches + 1), *arrays), [0]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        pairs = ((tangents[0], arrays[1]), (arrays[0], tangents[1])) * bool(
            jnp.issubdtype(self.dtype, jnp.inexact)
        )
        terms = [apply(self, a, b)[0] for a, b in pairs if a is not None and b is not None]
        return apply(self, *arrays), [sum(terms[1:], terms[0]) if terms else None]

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        if len(wanted) > 1:
            return super().transpose(apply, cotangents, arrays, wanted)
        known = dict(zip(self._given, arrays, strict=True)) | {self.gives: cotangents[0]}
        back = dataclasses.replace(
            self, gives=self._given[wanted[0]], dtype=arrays[wanted[0]].dtype, plan=None
        )
        return apply(back, *(known[role] for role in back._given))
