"""The plain-JAX definition. It works by chunks, like the kernels, so it is usable on any device."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.linear_attention.axes import CHUNK
from pallas_kernels.linear_attention.tokens import EPSILON


def chunked(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array | None = None,
    start: jax.Array | None = None,
    *,
    scale: float,
    normalizes: bool,
) -> tuple[jax.Array, jax.Array]:
    """The outputs and the last state. Products round their operands to the dtype of `v`."""
    (batch, length, heads, dv), dk = v.shape, q.shape[3]
    wide = jnp.promote_types(v.dtype, jnp.float32)
    size = min(CHUNK, max(length, 1)) if isinstance(length, int) else CHUNK
    count = (length + size - 1) // size

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (x.astype(v.dtype) for x in (a, b))
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=wide)

    def by_chunks(x: jax.Array) -> jax.Array:
        """[chunks, batch, heads, tokens, features]."""
        x = jnp.pad(x, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
        return x.reshape(batch, count, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    @jax.checkpoint
    def step(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        q, k, y, g, beta = jax.tree.map(lambda x: x.astype(wide), chunk)
        if normalizes:
            q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPSILON) for x in (q, k))
        q, k = (jnp.repeat(x, heads // x.shape[1], axis=1) for x in (q, k))
        # Each pair's decay is summed by itself: a difference of running sums fails where g is -inf.
        is_later = jnp.tri(size, k=-1, dtype=bool)
        between = jnp.tril(jnp.exp(jnp.where(is_later, g, 0).cumsum(-2)))
        before = jnp.exp(g.cumsum(-2))
        if beta is not None:
            lower = jnp.where(is_later, beta * between * product(k, k.mT), 0)
            y = beta * (y - before * product(k, state))
            y = lax.linalg.triangular_solve(
                lower, y, left_side=True, lower=True, unit_diagonal=True
            )
        out = before * product(q, state) + product(between * product(q, k.mT), y)
        state = before[..., -1:, :] * state + product(k.mT, between[..., -1:, :].mT * y)
        return state, (scale * out).astype(v.dtype)

    chunks = jax.tree.map(
        by_chunks, (q, k, v, g[..., None], None if beta is None else beta[..., None])
    )
    start = jnp.zeros_like(v, wide, (batch, heads, dk, dv)) if start is None else start
    end, out = lax.scan(step, start, chunks)
    out = out.transpose(1, 0, 3, 2, 4).reshape(batch, count * size, heads, dv)
    return out[:, :length], end
