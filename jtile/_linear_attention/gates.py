"""Makes the vectors that the chunked kernels take for each token, and takes their gradients back.

They are `[batch, value_heads, length]`. XLA clamps and transposes them; they are small.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile._reductions import recurrence
from jtile._reductions.launches import Launch
from jtile._targets import Target
from pallas_kernels.linear_attention.axes import CHUNK, D, M
from pallas_kernels.linear_attention.tokens import EPSILON
from pallas_kernels.mapreduce import Input, Result
from pallas_kernels.space.algebra import SUM
from pallas_kernels.space.axes import Space

_LOG2E = math.log2(math.e)
# Two to this power is zero in float32. A lower log, or -inf, would only cost a running sum digits.
_LEAST = -192


def vectors(
    target: Target, given: dict[str, jax.Array], scale: float, normalizes: bool
) -> dict[str, jax.Array]:
    """The fields of `Gates`."""
    g, beta = given["g"].astype(jnp.float32), given.get("beta")
    logs = _by_chunks(jnp.maximum(g * _LOG2E, _LEAST))
    before = recurrence.launch(target, jnp.ones_like(logs), logs, transposed=False)
    made = {"before": _joined(before, g), "after": _joined(before[:, -1:] - before, g)}
    q_norm, k_norm = (
        _inverse_norms(target, given[name], g.shape[2]) if normalizes else None for name in "qk"
    )
    made["q_scale"] = jnp.full_like(g, scale) if q_norm is None else scale * q_norm
    if beta is not None:
        made["strength"] = beta.astype(jnp.float32) * (1 if k_norm is None else k_norm)
    if k_norm is not None:
        made["strength" if beta is None else "k_scale"] = k_norm
    return {name: x.mT for name, x in made.items()}


def gradient(target: Target, g: jax.Array, dlog: jax.Array) -> jax.Array:
    """That of `g`, from that of its running sum. None of it passes a decay of zero."""
    is_kept = g.astype(jnp.float32) * _LOG2E > _LEAST
    factors, terms = _by_chunks(is_kept.astype(jnp.float32)), _by_chunks(dlog.mT)
    sums = recurrence.launch(target, factors, terms, transposed=True)
    return jnp.where(is_kept, _joined(sums, g), 0)


def _by_chunks(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % CHUNK), (0, 0))).reshape(-1, CHUNK, x.shape[2])


def _joined(chunks: jax.Array, like: jax.Array) -> jax.Array:
    return chunks.reshape(len(like), -1, like.shape[2])[:, : like.shape[1]]


def _inverse_norms(target: Target, x: jax.Array, heads: int) -> jax.Array:
    """One for each value head."""

    def squares(_: Any, __: Any, values: list[jax.Array]) -> list[jax.Array]:
        return [jnp.square(values[0].astype(jnp.float32))]

    rows = x.reshape(-1, x.shape[3])
    result = Result(("norms",), (M,), SUM, jnp.float32, lambda total: lax.rsqrt(total + EPSILON))
    sizes, inputs = Space(zip((M, D), rows.shape, strict=True)), [(rows, Input((M, D)))]
    (norms,) = Launch("norms", sizes, inputs, [result], {"norms": jnp.float32}).run(target, squares)
    return jnp.repeat(norms.reshape(x.shape[:3]), heads // x.shape[2], axis=2)
