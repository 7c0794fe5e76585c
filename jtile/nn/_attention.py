"""Flax's attention on jtile's kernels."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import jtile


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    is_causal: bool = False,
    deterministic_gradients: bool = False,
    **options: Any,
) -> jax.Array:
    """The `attention_fn=` of Flax's attention layers, NNX or Linen. It takes any batch axes.

    As in Flax, `deterministic` turns dropout off; `deterministic_gradients` is what
    `jtile.dot_product_attention` means by that word. `options` go there too. Bind either with
    `functools.partial`.
    """
    if module is not None:
        raise NotImplementedError(
            "jtile.nn.dot_product_attention: the kernel never holds the weights, so it cannot sow "
            "them; use Flax's own attention_fn for that call."
        )
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    batch = query.shape[:-3]

    def flat(x: Any) -> Any:
        if x is None or x.ndim < 4 or len(batch) < 2:
            return x
        if x.size > 0 and all(n == 1 for n in x.shape[:-3]):
            return x.reshape(1, *x.shape[-3:])
        return lax.collapse(jnp.broadcast_to(x, (*batch, *x.shape[-3:])), 0, len(batch))

    if dropout_rate and not deterministic:
        if dropout_rng is not None and broadcast_dropout:
            dropout_rng = dropout_rng[None, None]
        options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
    is_exact = precision in ("highest", "float32", lax.Precision.HIGHEST)
    with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
        out = jtile.dot_product_attention(
            *(flat(x.astype(dtype)) for x in (query, key, value)),
            bias=flat(bias),
            mask=None if mask is None else flat(mask.astype(bool)),
            is_causal=is_causal,
            deterministic=deterministic_gradients,
            **options,
        )
    return out.reshape(*batch, *out.shape[-3:])


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, with its arguments and parameters, on jtile's kernels."""

    __init__: Any = functools.partialmethod(
        nnx.MultiHeadAttention.__init__,
        attention_fn=dot_product_attention,
        qkv_dot_general=jtile.dot_general,
        out_dot_general=jtile.dot_general,
    )
