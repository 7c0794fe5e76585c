"""Tropical products, softmax, the norms, reductions and recurrences."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jtile
from benchmarks.case import Case, Function, label, with_gradients

type Shape = tuple[int, ...]


def min_plus(side: int, dtype: Any, floor: float | None) -> Case:
    return Case(
        f"min-plus {side}x{side}x{side} {jnp.dtype(dtype)}",
        ((side, side),) * 2,
        2 * side**3,
        functools.partial(jtile.matmul, semiring=jtile.MIN_PLUS),
        lambda a, b: (a[:, :, None] + b).min(1),
        floor,
        dtype=dtype,
    )


def _in_float32(function: Function) -> Function:
    return lambda *xs: function(*(x.astype(jnp.float32) for x in xs)).astype(xs[0].dtype)


def softmax(shape: Shape, floor: float | None = None, axis: int = -1) -> Case:
    return Case(
        f"softmax {label(shape)}" + f" along {axis}" * (axis != -1),
        (shape,),
        math.prod(shape),
        functools.partial(jtile.softmax, axis=axis),
        _in_float32(functools.partial(jax.nn.softmax, axis=axis)),
        floor,
        {"torch": lambda torch, x: torch.softmax(x, axis)},
    )


def norm(name: str, shape: Shape, floor: float | None = None) -> Case:
    """XLA's entry takes both moments in one pass, as Flax does."""

    def plain(x: jax.Array, scale: jax.Array, *bias: jax.Array) -> jax.Array:
        mean = x.mean(-1, keepdims=True) if bias else 0
        variance = (x * x).mean(-1, keepdims=True) - mean**2
        return sum(bias, (x - mean) * lax.rsqrt(variance + 1e-6) * scale)

    shapes = shape, *[shape[-1:]] * (1 + (name == "layer_norm"))
    return Case(
        f"{name} {label(shape)}",
        shapes,
        math.prod(shape),
        getattr(jtile, name),
        _in_float32(plain),
        floor,
    )


def one_array(name: str, shape: Shape, ours: Function, xla: Function) -> Case:
    return Case(f"{name} {label(shape)}", (shape,), math.prod(shape), ours, xla)


def total(shape: Shape, axis: int | None) -> Case:
    ours = functools.partial(jtile.reduce, monoid=jtile.SUM, axis=axis)
    return one_array(f"sum along {axis} of", shape, ours, functools.partial(jnp.sum, axis=axis))


def argmax(shape: Shape) -> Case:
    return one_array("argmax", shape, *(functools.partial(m.argmax, axis=-1) for m in (jtile, jnp)))


def top_k(shape: Shape, k: int) -> Case:
    return one_array(f"top {k} of", shape, *(functools.partial(m.top_k, k=k) for m in (jtile, lax)))


def sampling(rows: int, draws: bool) -> Case:
    """The top 50 of a vocabulary, or a draw from them. torch's time is for its `topk` alone."""
    shape, key = (rows, 128256), functools.partial(jax.random.key, 0)

    def plain(x: jax.Array) -> jax.Array:
        """With the same uniform numbers and order of tokens as ours, so it can be checked."""
        likely, tokens = lax.top_k(x, 50)
        weights, share = jax.nn.softmax(likely), jax.random.uniform(key(), (rows, 1))
        starts = jnp.where(tokens[:, None] < tokens[..., None], weights[:, None], 0).sum(-1)
        return jnp.where(starts <= share, tokens, 0).max(-1)

    return Case(
        f"{'a sample from the ' * draws}top 50 of {label(shape)} float32",
        (shape,),
        math.prod(shape),
        lambda x: jtile.sample(key(), x, top_k=50) if draws else jtile.top_k(x, 50),
        plain if draws else functools.partial(lax.top_k, k=50),
        2.0 if draws else 1.0,
        {"torch": lambda torch, x: torch.topk(x, 50).values},
        dtype=jnp.float32,
    )


def recurrence(shape: Shape, floor: float | None = None) -> Case:
    def scan(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), axis=1)[
            1
        ]

    return Case(
        f"linear_recurrence {label(shape)}",
        (shape, shape),
        2 * math.prod(shape),
        functools.partial(jtile.linear_recurrence, axis=1),
        scan,
        floor,
        tolerance=4,  # XLA's entry rounds to bfloat16 at every level.
        prepare={"": lambda a, b: (jax.nn.sigmoid(a), b)},
    )


_ROWS = (32768, 4096)
SEMIRINGS = [min_plus(4096, jnp.float32, 6.0), min_plus(2048, jnp.int32, None)]
NORMS = [
    softmax(_ROWS, 0.98),
    softmax((4096, 131072), 1.5),
    softmax((2**20, 64)),
    softmax((8, 2**22)),
    softmax((8192, 50257)),
    softmax((64, 1024, 1024), axis=1),
    with_gradients(softmax(_ROWS), _ROWS),
    *(norm(name, _ROWS, 0.98) for name in ("rms_norm", "layer_norm")),
    *(with_gradients(norm(name, _ROWS), _ROWS, 0.98) for name in ("rms_norm", "layer_norm")),
    with_gradients(norm("layer_norm", (8192, 16384)), (8192, 16384)),
    with_gradients(norm("layer_norm", (65536, 768)), (65536, 768)),
]
REDUCTIONS = [
    total(_ROWS, 1),
    total(_ROWS, 0),
    total((4, 2**25), 1),
    total((2**22, 32), 1),
    argmax(_ROWS),
    argmax((64, 131072)),
    top_k((32768, 256), 8),
    top_k((4096, 4096), 8),
    top_k((64, 131072), 50),
    recurrence((8, 8192, 2048), 2),
    recurrence((1, 2**20, 16)),
]
SAMPLING = [sampling(rows, draws) for draws in (True, False) for rows in (1, 32)]
