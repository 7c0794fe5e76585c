"""A linear layer's three products in fp8, with scales taken from the operands as they arrive."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jtile
from jtile.nn._axes import joined, spec_of, varying_alike


def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **keywords: Any) -> jax.Array:
    """`x @ kernel + bias`. The keywords are `jtile.matmul`'s, for the forward product."""
    # Under `shard_map`, the transposes of these casts sum the gradients across devices.
    operands = varying_alike(jnp.asarray(x), kernel, bias)
    types = tuple(None if x is None else (x.dtype, spec_of(x)) for x in operands)
    return _linear(tuple(keywords.items()), types, *operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(keywords: Any, types: Any, x: Any, kernel: Any, bias: Any) -> jax.Array:
    x, kernel = _quantize(x, "fp8_e4m3", -1), _quantize(kernel, "fp8_e4m3", -2)
    return jtile.matmul(x, kernel, bias=bias, **dict(keywords))


def _forward(keywords: Any, types: Any, x: Any, kernel: Any, bias: Any) -> tuple[jax.Array, Any]:
    # The input is kept in fp8, scaled by column: the weight gradient contracts its rows.
    kept = _quantize(joined(x, x.ndim - 1, 1), "fp8_e4m3", -2)
    return _linear(keywords, types, x, kernel, bias), (kept, kernel)


def _backward(keywords: Any, types: Any, residuals: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, kernel = residuals

    def product(a: Any, b: Any, like: Any, **transpose: Any) -> jax.Array:
        dtype, spec = like
        return jtile.matmul(
            a, b, out_dtype=dtype, out_sharding=spec, precision="highest", **transpose
        )

    by_row = _quantize(dy, "fp8_e5m2", -1)
    by_column = _quantize(joined(dy, dy.ndim - 1, 1), "fp8_e5m2", -2)
    dx = product(by_row, _quantize(kernel, "fp8_e4m3", -1), types[0], transpose_b=True)
    dkernel = product(x, by_column, types[1], transpose_a=True)
    if types[2] is None:
        return dx, dkernel, None
    dtype, spec = types[2]
    dbias = dy.sum(range(dy.ndim - 1), jnp.float32).astype(dtype)
    return dx, dkernel, dbias if spec is None else jax.reshard(dbias, spec)


_linear.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _quantize(x: jax.Array, format: str, axis: int) -> jtile.QuantizedArray:
    return jtile.quantize(x, format, axis=axis)


@_quantize.defjvp
def _refuse(*_: Any) -> Any:
    """Only a second derivative comes here, and `jtile.quantize` would make it zero."""
    raise NotImplementedError("Linear: fp8=True has no second derivative; use fp8=False for it.")
