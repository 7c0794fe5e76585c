"""`conv_general_dilated`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile import _primitive
from jtile._backends import Backend
from jtile._products import calls
from jtile._products.plans import MatmulPlan
from jtile._windows import windows
from jtile._windows.correlation import Correlation

_CALL = "conv_general_dilated"


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """As `lax.conv_general_dilated`. It is fastest with channels last: NHWC and HWIO.

    It is a product of pixels (m) by channels in (k) by channels out (n), which `plan` may cut up.
    For `backend`, see `use_backend`.
    """
    lhs, rhs = calls.plain(_CALL, lhs, rhs)
    options = calls.Options(_CALL, preferred_element_type, precision, plan, backend, out_sharding)
    shapes = f"{_CALL}: lhs has shape {lhs.shape} and rhs has shape {rhs.shape}"
    if lhs.ndim != rhs.ndim or lhs.ndim < 2:
        raise ValueError(f"{shapes}; give each two axes beside the same spatial ones.")
    try:
        numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_CALL}: {error}") from None
    (batch, channels, *sizes), (features, inputs, *taps) = (
        [x.shape[dim] for dim in spec] for x, spec in zip((lhs, rhs), numbers, strict=False)
    )
    strides, divisors, dilations = (
        windows.counts(_CALL, *each, len(sizes))
        for each in (
            ("window_strides", window_strides),
            ("lhs_dilation", lhs_dilation),
            ("rhs_dilation", rhs_dilation),
        )
    )
    groups = windows.counts(
        _CALL,
        "(feature_group_count, batch_group_count)",
        (feature_group_count, batch_group_count),
        2,
    )
    if (
        channels != inputs * groups[0]
        or features % max(groups)
        or batch % groups[1]
        or min(groups) > 1
    ):
        raise ValueError(
            f"{shapes}; with {groups[0]} feature groups and {groups[1]} batch groups, lhs needs "
            f"{inputs * groups[0]} features, not {channels}. Only one count may be above 1. It "
            f"must divide the {features} features out, and batch groups the batch of {batch}."
        )
    if isinstance(padding, str) and max(divisors, default=1) > 1:
        raise ValueError(
            f"{_CALL}: with lhs_dilation, padding {padding!r} is ambiguous; give pairs of integers."
        )
    spans = [max(0, (n - 1) * dilation + 1) for n, dilation in zip(taps, dilations, strict=True)]
    pads = windows.pads(_CALL, padding, sizes, spans, strides)
    slides = tuple(map(windows.slide, sizes, taps, strides, pads, dilations, divisors))
    return _call(options, numbers, slides, groups, lhs, rhs)


@_primitive.jit(static=4)
def _call(
    options: calls.Options,
    numbers: Any,
    slides: Any,
    groups: tuple[int, ...],
    lhs: jax.Array,
    rhs: jax.Array,
) -> jax.Array:
    lhs_order, out_order = ((spec[0], *spec[2:], spec[1]) for spec in numbers[::2])
    x, w = lhs.transpose(lhs_order), rhs.transpose((*numbers[1][2:], *numbers[1][1::-1]))
    if groups[1] > 1:  # Each part of the batch becomes a group of features.
        x = jnp.moveaxis(x.reshape(groups[1], x.shape[0] // groups[1], *x.shape[1:]), 0, -2)
        x = x.reshape(*x.shape[:-2], math.prod(x.shape[-2:]))
    if sharding := options.out_sharding:
        spec = (*getattr(sharding, "spec", sharding), *[None] * x.ndim)
        options = dataclasses.replace(
            options, out_sharding=jax.P(*(spec[dim] for dim in out_order))
        )
    is_moved = groups[1] > 1 or {lhs_order, out_order} != {tuple(range(x.ndim))}
    dtype, precision = options.result_dtype(x, w), options.canonical_precision()
    operation = Correlation(
        _CALL, "y", slides, max(groups), 1, dtype, precision, options.plan, is_moved
    )
    out = options.apply(operation, *(each.astype(jnp.result_type(x, w)) for each in (x, w)))
    return out.transpose([out_order.index(dim) for dim in range(x.ndim)])
