"""Attention in plain JAX. Long sequences go a chunk of queries at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile._attention import ranges
from pallas_kernels.attention.logits import Rules, survives

_CHUNK = 1024


def attention(
    rules: Rules, precision: Any, arrays: Mapping[str, jax.Array], letters: Mapping[str, str]
) -> tuple[jax.Array, ...]:
    """The output, and the `lse` and `peak` of the biased kernel, from arrays named as there."""
    arrays, length = dict(arrays), arrays["q"].shape[1]
    for name, side, letter in (("q", "q", "t"), ("k", "kv", "s"), ("v", "kv", "s")):
        x = arrays[name]  # Padding need not hold numbers.
        if f"{side}_lengths" in arrays:
            valid = ranges.below(arrays[f"{side}_lengths"], x.shape[1])
            x = jnp.where(valid[:, :, None, None], x, 0)
        if letter in (own := letters.get("mask", "")):
            valid = arrays["mask"].any([n for n, y in enumerate(own) if y not in ("b", letter)])
            x = jnp.where(jnp.atleast_2d(valid)[:, :, None, None], x, 0)
        arrays[name] = x
    chunk = functools.partial(_chunk, rules, precision, letters)
    if not isinstance(length, int) or length <= _CHUNK:
        return chunk(arrays, jnp.arange(length, dtype=jnp.int32))

    @jax.checkpoint
    def some(rows: jax.Array) -> tuple[jax.Array, ...]:
        own = {
            name: jnp.take(x, rows, letters[name].index("t"), mode="clip")
            if "t" in letters[name]
            else x
            for name, x in arrays.items()
        }
        return chunk(own, rows)

    rows = jnp.arange(length + -length % _CHUNK, dtype=jnp.int32).reshape(-1, _CHUNK)
    out, *rest = lax.map(some, rows)
    rest = [lax.collapse(jnp.moveaxis(x, 0, 2), 2)[..., :length] for x in rest]
    return lax.collapse(jnp.moveaxis(out, 0, 1), 1, 3)[:, :length], *rest


def _chunk(
    rules: Rules,
    precision: Any,
    letters: Mapping[str, str],
    arrays: Mapping[str, Any],
    rows: jax.Array,
) -> tuple[jax.Array, ...]:
    def spread(name: str) -> jax.Array:
        return jnp.expand_dims(
            arrays[name], [n for n, x in enumerate("bhts") if x not in letters[name]]
        )

    q, k, v = (arrays[name] for name in "qkv")
    scale, left, right = (
        spread(name) if name in arrays else getattr(rules, name)
        for name in ("scale", "left", "right")
    )
    (b, t, heads, d), (_, s, groups, e) = q.shape, v.shape
    wide, each = jnp.promote_types(q.dtype, jnp.float32), heads // groups
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=wide)
    logits = product("btgrd,bsgd->bgrts", q.reshape(b, t, groups, each, d), k)
    logits = logits.reshape(b, heads, t, s) * jnp.asarray(scale, wide)
    logits = rules.soft_cap * jnp.tanh(logits / rules.soft_cap) if rules.soft_cap else logits
    logits = logits + spread("bias").astype(wide) if "bias" in arrays else logits
    rows, columns = rows[None, None, :, None], jnp.arange(s, dtype=jnp.int32)[None, None, None]
    seen = [spread("mask")] if "mask" in arrays else []
    seen += [] if left is None else [columns >= rows - left]
    seen += [] if right is None else [columns - right <= rows]
    seen += [
        at < spread(n) for at, n in ((rows, "q_lengths"), (columns, "kv_lengths")) if n in arrays
    ]
    seen += [spread("q_segments") == spread("kv_segments")] if "q_segments" in arrays else []
    for condition in seen:
        logits = jnp.where(condition, logits, -jnp.inf)
    weights, *rest = softmax(
        logits, spread("sinks").astype(wide) if "sinks" in arrays else -jnp.inf
    )
    if rate := rules.dropout:
        weights = jnp.where(survives(spread("seeds"), rows, columns, rate), weights / (1 - rate), 0)
    out = product("bgrts,bsge->btgre", weights.astype(v.dtype).reshape(b, groups, each, t, s), v)
    return out.reshape(b, t, heads, e).astype(q.dtype), *(
        x[..., 0].astype(jnp.float32) for x in rest
    )


def softmax(logits: jax.Array, sink: Any) -> tuple[jax.Array, ...]:
    """Weights along the last axis, zero if all are masked; their base-2 log-total; the peak."""
    peak = lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True, initial=-jnp.inf), sink))
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    # A compiler may fuse this with the scaling, and skip the rounding that the peak has had.
    below = logits - shift
    weights = jnp.exp(below - lax.stop_gradient(jnp.where(logits == shift, below, 0)))
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink - shift)
    safe = jnp.where(total == 0, 1, total)
    return weights / safe, jnp.where(total == 0, -jnp.inf, jnp.log2(safe)), shift
