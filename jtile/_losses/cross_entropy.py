"""`linear_cross_entropy`."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._losses.operations import CrossEntropy
from jtile._losses.passes import Options
from jtile._products import calls, numerics
from jtile._reductions.launches import widened

_CALL = "linear_cross_entropy"


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    transpose_w: bool = False,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Literal["sum", "mean"] | None = None,
    label_smoothing: float = 0.0,
    logits_soft_cap: float | None = None,
    z_loss: float = 0.0,
    max_bytes: int | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """The cross-entropy of the logits `x @ w + bias`, holding only a chunk of them at a time.

    Args:
        x: `[..., h]`.
        w: `[h, v]`; with `transpose_w`, `[v, h]`, as a tied embedding is.
        labels: Integers `[...]`. A negative one is ignored, and one past the vocabulary gives NaN.
        transpose_w: See `w`.
        bias: `[v]`.
        weights: What the losses are multiplied by. They broadcast to the labels.
        reduction: None for each token's loss; "sum"; or "mean", which divides that by the weights
            of the labels that count, and is 0 if none does. With a reduction, the gradients take
            three products in all, and without one, four.
        label_smoothing: This share of each label is spread evenly over the vocabulary.
        logits_soft_cap: Logits become `cap * tanh(logits / cap)`.
        z_loss: This times the square of the log-sum-exp is added to each loss.
        max_bytes: The most for each device's temporaries. Less memory takes more time.
        backend: See `use_backend`.

    Returns:
        float32 losses shaped like `labels`, or their reduction.
    """
    given = {"x": x, "w": w, "labels": labels, "bias": bias, "weights": weights}
    given = {name: each for name, each in given.items() if each is not None}
    given = dict(zip(given, calls.plain(_CALL, *given.values()), strict=True))
    vocabulary = _check(given, bool(transpose_w))
    if reduction not in (None, "sum", "mean"):
        raise ValueError(f"{_CALL}: reduction is {reduction!r}; give None, 'sum' or 'mean'.")
    options = Options(
        vocabulary,
        bool(transpose_w),
        _number("label_smoothing", label_smoothing, most=1),
        None if logits_soft_cap is None else _number("logits_soft_cap", logits_soft_cap, 1e-9),
        _number("z_loss", z_loss),
        None if max_bytes is None else int(_number("max_bytes", max_bytes)),
        numerics.canonical_precision(_CALL, None),
    )
    return _loss(_backends.resolve(_CALL, backend), options, reduction, given)


def _number(name: str, n: Any, least: float = 0, most: float = math.inf) -> float:
    if not isinstance(n, numbers.Real) or not least <= float(n) <= most or math.isinf(n):
        raise ValueError(
            f"{_CALL}: {name} is {n!r}; give a finite number that is not traced, from {least} "
            + ("up." if math.isinf(most) else f"to {most}.")
        )
    return float(n)


def _check(given: dict[str, jax.Array], transpose_w: bool) -> int:
    """Gives the size of the vocabulary."""
    x, w, labels = (given[name] for name in ("x", "w", "labels"))
    if w.ndim != 2 or x.shape[-1:] != (w.shape[transpose_w],) or w.shape[not transpose_w] == 0:
        raise ValueError(
            f"{_CALL}: x has shape {x.shape} and w has shape {w.shape}; give [..., h] and [h, v], "
            "or with transpose_w=True, [v, h]."
        )
    if not all(jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize > 1 for a in (x, w)):
        raise TypeError(
            f"{_CALL}: x and w are {x.dtype} and {w.dtype}; give floats of 16 bits or more."
        )
    if labels.shape != x.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"{_CALL}: labels is {labels.dtype}{list(labels.shape)}; give an integer for each "
            f"token, {x.shape[:-1]}."
        )
    vocabulary = w.shape[not transpose_w]
    if "bias" in given and given["bias"].shape != (vocabulary,):
        raise ValueError(f"{_CALL}: bias has shape {given['bias'].shape}; give ({vocabulary},).")
    own = given["weights"].shape if "weights" in given else ()
    pairs = zip(own[::-1], labels.shape[::-1], strict=False)
    if len(own) > labels.ndim or any(n not in (1, size) for n, size in pairs):
        raise ValueError(
            f"{_CALL}: weights has shape {own}; give one that broadcasts to {labels.shape}."
        )
    return vocabulary


@_primitive.jit(static=3)
def _loss(backend: Backend | None, options: Options, reduction: Any, given: Any) -> jax.Array:
    dtype = jnp.result_type(given["x"], given["w"])
    wide, labels = widened(dtype), given["labels"]
    if jnp.iinfo(labels.dtype).max > 2**31:  # A label past the vocabulary must stay past it.
        labels = jnp.minimum(labels, 2**31 - 1)
    labels = labels.astype(jnp.int32)
    arrays = {"x": given["x"].astype(dtype), "w": given["w"].astype(dtype), "labels": labels}
    arrays |= {"bias": given["bias"].astype(wide)} if "bias" in given else {}
    weights = jnp.broadcast_to(jnp.asarray(given.get("weights", 1), wide), labels.shape)
    weights = jnp.where(labels < 0, 0, weights)
    if reduction == "mean":
        total = weights.sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    operation = CrossEntropy(options, labels.ndim, tuple(arrays), ("losses",), (wide,))
    # In float16, a gradient that is made before its cotangent is known would miss a loss's scale.
    if reduction and dtype != np.float16:
        return _total(backend, operation, arrays, weights)
    losses = (
        _primitive.apply(backend, operation, *(arrays[n] for n in operation.inputs))[0] * weights
    )
    return losses.sum() if reduction else losses


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total(backend: Backend | None, operation: CrossEntropy, arrays: Any, weights: Any) -> Any:
    (losses,) = _primitive.apply(backend, operation, *(arrays[name] for name in operation.inputs))
    return (losses * weights).sum()


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _(backend: Backend | None, operation: CrossEntropy, primals: Any, tangents: Any) -> Any:
    """The gradients are made at once, with the losses, so the logits are not computed again."""
    (arrays, weights), (moves, dweights) = primals, tangents
    moves = {n: x for n, x in moves.items() if n != "labels" and not isinstance(x, SymbolicZero)}
    given = {name: arrays[name] for name in operation.inputs} | {"coefficient": weights}
    outputs = {"losses": weights} | {f"d{name}": arrays[name] for name in moves}
    specs = [jax.typeof(x).sharding.spec for x in outputs.values()]
    is_explicit = jax.typeof(weights).sharding.mesh.explicit_axes
    losses, *gradients = _primitive.apply(
        backend,
        operation.giving(given, outputs),
        *given.values(),
        out_specs=specs if is_explicit else None,
    )
    pairs = list(zip(gradients, moves.values(), strict=True))
    pairs += [] if isinstance(dweights, SymbolicZero) else [(losses, dweights)]
    parts = [(a.astype(losses.dtype) * b.astype(losses.dtype)).sum() for a, b in pairs]
    return (losses * weights).sum(), sum(parts[1:], parts[0])
