"""`softmax`, `rms_norm` and `layer_norm`."""

from __future__ import annotations

import dataclasses
import functools
import math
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
from jtile._reductions.launches import widened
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


@dataclasses.dataclass(frozen=True)
class _WithSum:
    """A norm of the sum of its first `terms` inputs, rounded to `dtype`; and that sum."""

    norm: _Norm
    terms: int
    dtype: Any

    def __call__(self, x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        if self.terms > 1:
            x, rest = (x + rest[0]).astype(self.dtype).astype(widened(self.dtype)), rest[1:]
        return [*self.norm(x, *rest), x]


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
        return _call("softmax", backend, _softmax, row, (x.dtype,), x)[0]
    (mask,) = calls.plain("softmax", where)
    _require_broadcasts("softmax", "where", mask, x, row)
    mask = mask.astype(bool).astype(jnp.int8)
    return _call("softmax", backend, _masked_softmax, row, (x.dtype,), x, mask)[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = -1,
    residual: ArrayLike | None = None,
    epsilon: float = 1e-6,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> Any:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale` along `axis`. See `layer_norm`."""
    return _norm("rms_norm", x, scale, None, axis, residual, epsilon, out_dtype, backend)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = -1,
    residual: ArrayLike | None = None,
    epsilon: float = 1e-6,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias` along `axis`.

    It is computed in float32, from centred values, so a large mean costs no accuracy.

    Args:
        x: `[..., features]`.
        scale: Anything that broadcasts to `x`, usually `[features]`.
        bias: The same.
        axis: The axis or axes to normalise along; None for all.
        residual: Shaped like `x`. The call then gives the norm of `x + residual`, and that sum.
        epsilon: A Python number.
        out_dtype: The result's dtype; by default that of `x`, or of the sum.
        backend: See `use_backend`.
    """
    return _norm("layer_norm", x, scale, bias, axis, residual, epsilon, out_dtype, backend)


def _floats(call: str, *operands: Any) -> list[jax.Array]:
    arrays = calls.plain(call, *operands)
    if odd := [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.complexfloating)]:
        raise TypeError(f"{call}: an operand is {odd[0]}; give real numbers.")
    return [x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32) for x in arrays]


def _require_broadcasts(call: str, name: str, given: jax.Array, x: jax.Array, row: Labels) -> None:
    pairs = zip(given.shape[::-1], x.shape[::-1], strict=False)
    if given.ndim > x.ndim or any(own not in (1, size) for own, size in pairs):
        own = tuple(n if dim in row else 1 for dim, n in enumerate(x.shape))[min(row, default=0) :]
        raise ValueError(
            f"{call}: x has shape {x.shape} and {name} has shape {given.shape}; "
            f"give one that broadcasts to x, such as {own}."
        )


def _norm(
    call: str,
    x: Any,
    scale: Any,
    bias: Any,
    axis: Any,
    residual: Any,
    epsilon: Any,
    dtype: Any,
    backend: Any,
) -> Any:
    given = {name: each for name, each in (("scale", scale), ("bias", bias)) if each is not None}
    x, *rest = _floats(call, x, *given.values())
    if not x.ndim:
        raise ValueError(f"{call}: x is a scalar; give it an axis to normalise along.")
    if not isinstance(epsilon, numbers.Real) or not float(epsilon) >= 0:
        raise ValueError(
            f"{call}: epsilon is {epsilon!r}; give a Python number that is not negative."
        )
    row = labels.dimensions(call, axis, x.ndim)
    for name, each in zip(given, rest, strict=True):
        _require_broadcasts(call, name, each, x, row)
    terms = [x] if residual is None else _floats(call, x, residual)
    if terms[-1].shape != x.shape:
        raise ValueError(
            f"{call}: residual has shape {terms[-1].shape}; give that of x, {x.shape}."
        )
    summed = jnp.result_type(*terms)
    dtype = jax.dtypes.canonicalize_dtype(summed if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{call}: out_dtype is {dtype}; give a floating dtype.")
    passes = 0 if call == "rms_norm" else 1 + (summed.itemsize > 2)
    norm = _Norm(math.prod(x.shape[dim] for dim in row), float(epsilon), passes, scale is not None)
    backend = _backends.resolve(call, backend)
    if residual is None:
        return _call(call, backend, norm, row, (dtype,), x, *rest)[0]
    return tuple(_added(call, backend, norm, row, (dtype, summed), *terms, *rest))


@functools.partial(jax.custom_jvp, nondiff_argnums=range(5))
def _added(call: str, backend: Any, norm: _Norm, row: Labels, dtypes: Any, *arrays: Any) -> Any:
    return _call(call, backend, _WithSum(norm, 2, dtypes[1]), row, dtypes, *arrays)


@_added.defjvp
def _(
    call: str, backend: Any, norm: _Norm, row: Labels, dtypes: Any, given: Any, moves: Any
) -> Any:
    """As a function of the sum: the backward pass keeps only that, and writes one gradient."""
    outs = _added(call, backend, norm, row, dtypes, *given)
    of_sum = functools.partial(_call, call, backend, _WithSum(norm, 1, dtypes[1]), row, dtypes)
    move = moves[0].astype(dtypes[1]) + moves[1].astype(dtypes[1])
    return outs, jax.jvp(of_sum, (outs[1], *given[2:]), (move, *moves[2:]))[1]


@_primitive.jit(static=5)
def _call(
    call: str,
    backend: Backend | None,
    function: Any,
    row: Labels,
    dtypes: tuple[Any, ...],
    x: jax.Array,
    *rest: jax.Array,
) -> Sequence[jax.Array]:
    every, inputs, operands = tuple(range(x.ndim)), [], []
    for each in rest:
        first = x.ndim - each.ndim
        spread = [dim for dim, size in enumerate(each.shape) if size != x.shape[first + dim]]
        inputs.append(tuple(first + dim for dim in range(each.ndim) if dim not in spread))
        operands.append(each.squeeze(spread))
    signature = Signature((every, *inputs), (every,) * len(dtypes), frozenset(row))
    formula = Formula(call, signature, dtypes, function, row, one_pass=_in_one_pass(function))
    return _primitive.apply(backend, formula, x, *operands)


def _in_one_pass(function: Any) -> Any:
    if isinstance(function, _WithSum):
        return dataclasses.replace(function, norm=_in_one_pass(function.norm))
    return _OnePassNorm(**vars(function)) if isinstance(function, _Norm) else None
