"""`moe`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _elementwise, _operands, _primitive
from jtile._backends import Backend
from jtile._elementwise import Elementwise
from jtile._experts.operations import Experts
from jtile._operands import is_quantized
from jtile._operations import own_arithmetic
from jtile._products import calls, numerics
from jtile._products.calls import Factor
from jtile._products.matmul import matmul

_MATRICES = ("w_gate", "w_up", "w_down")


def moe(
    x: ArrayLike,
    choices: ArrayLike,
    weights: ArrayLike,
    w_gate: Factor,
    w_up: Factor,
    w_down: Factor,
    *,
    activation: Callable[..., Any] = jax.nn.silu,
    glu: Callable[..., Any] | None = None,
    b_gate: ArrayLike | None = None,
    b_up: ArrayLike | None = None,
    b_down: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Each token's weighted sum of the gated MLPs of the experts that it chose.

    An expert computes `(activation(x @ w_gate + b_gate) * (x @ w_up + b_up)) @ w_down + b_down`.
    No token is dropped, and the kernels give the same bits on every run.

    Args:
        x: `[..., h]`, the tokens.
        choices: `[..., k]`, integers. A choice outside `[0, e)` adds nothing, whatever its token
            and its weight hold, so give padding -1.
        weights: `[..., k]`, what each choice's result is multiplied by.
        w_gate: `[e, h, i]`. Any of the three matrices may be a `QuantizedArray`.
        w_up: `[e, h, i]`.
        w_down: `[e, i, h]`.
        activation: Any elementwise JAX function. It sees the sums in float32.
        glu: Any elementwise function of both branches, in place of `activation(gate) * up`.
        b_gate: `[e, i]`.
        b_up: `[e, i]`.
        b_down: `[e, h]`.
        precision: As in `matmul`.
        backend: See `use_backend`.

    Returns:
        `[..., h]`, in the dtype to which `x` and the matrices promote, and sharded as the tokens.
    """
    plain = {"x": x, "choices": choices, "weights": weights}
    biases = {"b_gate": b_gate, "b_up": b_up, "b_down": b_down}
    plain |= {name: bias for name, bias in biases.items() if bias is not None}
    given = plain | dict(zip(_MATRICES, (w_gate, w_up, w_down), strict=True))
    given = {name: _array(name, x) for name, x in given.items()}
    _check(given)
    if not callable(function := activation if glu is None else glu):
        raise TypeError(f"moe: {function!r} is not a function; give one such as jax.nn.silu.")
    if glu is not None and activation is not jax.nn.silu:
        raise TypeError("moe: glu takes the place of activation; give just one of them.")
    dtype, backend = _dtype(given), _backends.resolve("moe", backend)
    place = _elementwise.Place.of(list(map(jax.typeof, jax.tree.leaves(given))))
    try:
        with own_arithmetic():
            traced, closure = _elementwise.trace(
                "moe",
                glu or (lambda gate, up: activation(gate) * up),
                [jnp.promote_types(dtype, jnp.float32)] * 2,
                place,
            )
    except TypeError as error:
        raise TypeError(
            f"moe: {'glu(gate, up)' if glu else 'activation(gate)'} failed on traced scalars; give "
            "a function of one value as activation, or one of both branches as glu."
        ) from error
    if backend != "xla":
        traced.require_supported("moe")
    given |= {f"scalar{number}": scalar for number, scalar in enumerate(closure)}
    with own_arithmetic():
        return _moe(backend, traced, calls.hashable(precision), tuple(given), *given.values())


def _array(name: str, x: Any) -> Any:
    if isinstance(x, list | tuple | dict | None):
        raise TypeError(f"moe: {name} is a {type(x).__name__}; give an array.")
    if is_quantized(x) and name not in _MATRICES:
        raise TypeError(
            f"moe: {name} is a QuantizedArray, as only the matrices may be; dequantize it."
        )
    return x if is_quantized(x) else jnp.asarray(x)


def _dtype(given: Mapping[str, Any]) -> Any:
    dtype = calls.result_type(given["x"], *(given[name] for name in _MATRICES))
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise TypeError(
            f"moe: x and the matrices promote to {dtype}; give x a float dtype of 16 bits or more, "
            "and make narrow matrices with jtile.quantize."
        )
    return dtype


def _check(given: Mapping[str, Any]) -> None:
    x, choices, w_gate = given["x"], given["choices"], given["w_gate"]
    if not jnp.issubdtype(choices.dtype, jnp.integer):
        raise TypeError(
            f"moe: choices is {choices.dtype}; give the experts' numbers, and then their weights."
        )
    if not x.ndim or choices.ndim != x.ndim or w_gate.ndim != 3:
        raise ValueError(
            f"moe: x, choices and w_gate have shapes {x.shape}, {choices.shape} and "
            f"{w_gate.shape}; give [..., h], [..., k] and [e, h, i]."
        )
    (*tokens, h), (e, features, i) = x.shape, w_gate.shape
    if features != h:
        raise ValueError(
            f"moe: w_gate has shape {w_gate.shape}, and x has {h} features; give [e, {h}, i]. "
            "Matrices from PyTorch need their last two axes swapped."
        )
    shapes = dict.fromkeys(("choices", "weights"), ("..., k", (*tokens, choices.shape[-1])))
    shapes |= dict.fromkeys(("w_gate", "w_up"), ("e, h, i", (e, h, i)))
    shapes |= dict.fromkeys(("b_gate", "b_up"), ("e, i", (e, i)))
    shapes |= {"w_down": ("e, i, h", (e, i, h)), "b_down": ("e, h", (e, h))}
    for name, (letters, shape) in shapes.items():
        if name in given and given[name].shape != shape:
            raise ValueError(
                f"moe: {name} has shape {given[name].shape}; for x of {x.shape} and w_gate of "
                f"{w_gate.shape} it must be [{letters}], {shape}."
            )


@_primitive.jit(static=4)
def _moe(
    backend: Backend | None, glu: Elementwise, precision: Any, names: tuple[str, ...], *arrays: Any
) -> jax.Array:
    given = dict(zip(names, arrays, strict=True))
    dtype, experts, b_down = _dtype(given), given["w_down"].shape[0], given.pop("b_down", None)
    given |= {name: given[name].astype(dtype) for name in ("x", *_MATRICES)}
    wide, choices = jnp.promote_types(dtype, jnp.float32), given["choices"]
    given |= {
        name: given[name].astype(wide) for name in given if name.startswith(("weights", "b_"))
    }
    if jnp.iinfo(choices.dtype).max > jnp.iinfo(jnp.int32).max:
        choices = jnp.where(choices < 0, experts, jnp.minimum(choices, experts))
    given["choices"] = choices = choices.astype(jnp.int32)
    canonical = numerics.canonical_precision("moe", precision)
    operation = Experts(glu, canonical, choices.ndim - 1, tuple(given), ("out",), (dtype,))
    spec = jax.P(*tuple(_operands.spec_of(jax.typeof(given["x"])))[: choices.ndim - 1], None)
    is_explicit = bool(jax.typeof(given["x"]).sharding.mesh.explicit_axes)
    (out,) = _primitive.apply(backend, operation, *given.values(), out_specs=[spec] * is_explicit)
    if b_down is None:
        return out
    # Each token's weight for every expert, times their biases.
    chosen = jax.nn.one_hot(choices, experts, dtype=bool)
    dense = jnp.where(chosen, given["weights"][..., None], 0).sum(-2).astype(dtype)
    keywords: Any = {"precision": precision, "backend": backend}
    keywords |= {"out_sharding": spec} if is_explicit else {}
    biased = matmul(dense, b_down.astype(dtype), bias=out, **keywords)
    return jnp.where(chosen.any((-2, -1))[..., None], biased, 0)
