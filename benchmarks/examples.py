"""The kernels in `examples/`, beside the same work in jitted JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from benchmarks.case import Case
from examples import column_sums, kmeans, rotary


def product_and_sums(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = jnp.matmul(a, b, preferred_element_type=jnp.float32)
    return y.astype(a.dtype), y.sum(0)


def rounded_first(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Faster for XLA, which then moves half the bytes, though the sums are of rounded values."""
    return (y := a @ b), y.sum(0, jnp.float32)


def projected(x: jax.Array, w: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    return rotary.rotated((x @ w).astype(jnp.float32), cos, sin).astype(x.dtype)


def nearest(x: jax.Array, centres: jax.Array) -> jax.Array:
    dots = jnp.matmul(x, centres.T, preferred_element_type=jnp.float32)
    return jnp.argmin(jnp.square(centres.astype(jnp.float32)).sum(1) - 2 * dots, axis=1)


def _whole_numbers(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Their distances are exact, so that both sides pick the same centre."""
    return tuple(jnp.round(4 * x) for x in arrays)


CASES = [
    *(
        Case(
            f"column sums {m}x{n}x{k}",
            ((m, k), (k, n)),
            2 * m * n * k,
            column_sums.product_and_sums,
            product_and_sums,
            1.0,
            {"jax rounded": lambda _, a, b: rounded_first(a, b)},
        )
        for m, n, k in ((8192, 4096, 4096), (8192, 3072, 768))
    ),
    Case(
        "rotary 8192x4096x4096",
        ((8192, 4096), (4096, 4096), (8192, 64), (8192, 64)),
        2 * 8192 * 4096 * 4096,
        rotary.project,
        projected,
        1.0,
        tolerance=2,
    ),
    Case(
        "k-means 262144 points, 1024 centres of 128",
        ((2**18, 128), (1024, 128)),
        2 * 2**18 * 1024 * 128,
        kmeans.assign,
        nearest,
        1.0,
        prepare={"": _whole_numbers},
    ),
]
