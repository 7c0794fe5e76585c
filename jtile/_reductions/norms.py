"""`softmax`, `rms_norm` and `layer_norm`."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._operations import Labels, Signature
from jtile._products import calls
from jtile._reductions import labels
from jtile._reductions.formulas import Formula
from jtile._reductions.totals import total, typical
from pallas_kernels.space.algebra import MAX


def _softmax(x: jax.Array) -> list[jax.Array]:
    weights = jnp.exp(x - total(lax.stop_gradient(x), MAX))
    return [weights * (1 / total(weights))]


def _masked_softmax(x: jax.Array, mask: jax.Array) -> list[jax.Array]:
    peak = total(jnp.where(mask != 0, lax.stop_gradient(x), -jnp.inf), MAX)
    weights = jnp.exp(jnp.where(mask != 0, x - peak, -jnp.inf))
    sums = total(weights)
    return [jnp.where(mask != 0, weights * (1 / jnp.where(sums == 0, 1, sums)), 0)]


@dataclasses.dataclass(frozen=True)
class _Norm:
    """Of rows of `size` elements. It takes `x`, and then a scale and a bias if it has them."""

    size: Any
    epsilon: float
    passes: int  # How many times the mean is taken off.
    has_scale: bool

    def __call__(self, x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        share = 1 / jnp.asarray(self.size, x.dtype)
        if self.passes > 1:  # A large mean is itself rounded by more than a small spread.
            x -= total(lax.stop_gradient(x)) * share
        if self.passes:
            x -= total(x) * share
        x *= lax.rsqrt(total(x * x) * share + self.epsilon)
        return self._biased(self._scaled(x, rest), rest)

    def _scaled(self, x: jax.Array, rest: Sequence[jax.Array]) -> jax.Array:
        return x * rest[0].astype(x.dtype) if self.has_scale else x

    def _biased(self, x: jax.Array, rest: Sequence[jax.Array]) -> list[jax.Array]:
        return [x + rest[-1].astype(x.dtype) if len(rest) > self.has_scale else x]


class _OnePassNorm(_Norm):
    """Takes both moments at once, about a typical element so that they do not cancel."""

    def __call__(self, x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        share = 1 / jnp.asarray(self.size, x.dtype)
        if self.passes:
            x -= typical(x)
            mean = total(x) * share
            variance = jnp.maximum(total(x * x) * share - mean * mean, 0)
            x, inverse = x - mean, lax.rsqrt(variance + self.epsilon)
        else:  # The outer mean is of a constant. Its transpose sums the row ahead of the inverse.
            inverse = total(lax.rsqrt(total(x * x) * share + self.epsilon)) * share
        return self._biased(x * self._scaled(inverse, rest), rest)


def softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    backend: Backend | None = None,
) -> jax.Array:
    """As `jax.nn.softmax`, computed in float32 and rounded once.

    Args:
        x: Floats, or integers, which become float32.
        axis: The axis or axes along which the result sums to 1; None for all.
        where: Booleans that broadcast to `x`. Where they are False, the result is zero.
        backend: See `use_backend`.
    """
    (x,) = _floats("softmax", x)
    row = labels.dimensions("softmax", axis, x.ndim)
    backend = _backends.resolve("softmax", backend)
    if where is None:
        return _call("softmax", backend, _softmax, row, x.dtype, x)
    (mask,) = calls.plain("softmax", where)
    _require_broadcasts("softmax", "where", mask, x)
    return _call(
        "softmax", backend, _masked_softmax, row, x.dtype, x, mask.astype(bool).astype(jnp.int8)
    )


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale` along the last axis. See `layer_norm`."""
    return _norm("rms_norm", x, scale, None, epsilon, out_dtype, backend)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias` along the last axis.

    It is computed in float32, from centred values, so a large mean costs no accuracy.

    Args:
        x: `[..., features]`.
        scale: Anything that broadcasts to `x`, usually `[features]`.
        bias: The same.
        epsilon: A Python number.
        out_dtype: The result's dtype; by default that of `x`.
        backend: See `use_backend`.
    """
    return _norm("layer_norm", x, scale, bias, epsilon, out_dtype, backend)


def _floats(call: str, *operands: Any) -> list[jax.Array]:
    arrays = calls.plain(call, *operands)
    if odd := [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.complexfloating)]:
        raise TypeError(f"{call}: an operand is {odd[0]}; give real numbers.")
    return [x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32) for x in arrays]


def _require_broadcasts(call: str, name: str, given: jax.Array, x: jax.Array) -> None:
    pairs = zip(given.shape[::-1], x.shape[::-1], strict=False)
    if given.ndim > x.ndim or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"{call}: x has shape {x.shape} and {name} has shape {given.shape}; "
            f"give one that broadcasts to x, such as {x.shape[-1:]}."
        )


def _norm(
    call: str, x: Any, scale: Any, bias: Any, epsilon: Any, dtype: Any, backend: Any
) -> jax.Array:
    given = {name: each for name, each in (("scale", scale), ("bias", bias)) if each is not None}
    x, *rest = _floats(call, x, *given.values())
    if not x.ndim:
        raise ValueError(f"{call}: x is a scalar; give it an axis to normalise along.")
    if not isinstance(epsilon, numbers.Real) or not float(epsilon) >= 0:
        raise ValueError(
            f"{call}: epsilon is {epsilon!r}; give a Python number that is not negative."
        )
    for name, each in zip(given, rest, strict=True):
        _require_broadcasts(call, name, each, x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{call}: out_dtype is {dtype}; give a floating dtype.")
    passes = 0 if call == "rms_norm" else 1 + (x.dtype.itemsize > 2)
    function = _Norm(x.shape[-1], float(epsilon), passes, scale is not None)
    return _call(call, _backends.resolve(call, backend), function, (x.ndim - 1,), dtype, x, *rest)


@_primitive.jit(static=5)
def _call(
    call: str,
    backend: Backend | None,
    function: Any,
    row: Labels,
    dtype: Any,
    x: jax.Array,
    *rest: jax.Array,
) -> jax.Array:
    every, inputs, operands = tuple(range(x.ndim)), [], []
    for each in rest:
        first = x.ndim - each.ndim
        spread = [dim for dim, size in enumerate(each.shape) if size != x.shape[first + dim]]
        inputs.append(tuple(first + dim for dim in range(each.ndim) if dim not in spread))
        operands.append(each.squeeze(spread))
    signature = Signature((every, *inputs), (every,), frozenset(row))
    one_pass = _OnePassNorm(**vars(function)) if isinstance(function, _Norm) else None
    formula = Formula(call, signature, (dtype,), function, row, one_pass=one_pass)
    return _primitive.apply(backend, formula, x, *operands)[0]
