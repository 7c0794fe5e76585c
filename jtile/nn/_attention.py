"""Flax's attention on jtile's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax

import jtile

_BATCHED = {"segment_ids": 1, "query_seq_lengths": 0, "key_value_seq_lengths": 0}  # Other axes.
_OPTIONS = {*_BATCHED, "local_window_size", "mask_mod", "score_mod", "logits_soft_cap", "sinks"}


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    deterministic_gradients: bool = False,
    **options: Any,
) -> Any:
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
    batch = query.shape[:-3]

    def flat(x: Any, rank: int = 3) -> Any:
        """With one batch axis before its last `rank`. A bias or a mask may still broadcast."""
        if x is None or len(batch) < 2 or (rank == 3 and x.ndim < 4):
            return x
        own = x.shape[x.ndim - rank :]
        if rank == 3 and x.size > 0 and all(n == 1 for n in x.shape[:-3]):
            return x.reshape(1, *own)
        return lax.collapse(jnp.broadcast_to(x, (*batch, *own)), 0, len(batch))

    for name in _BATCHED.keys() & options.keys():
        options[name] = jax.tree.map(functools.partial(flat, rank=_BATCHED[name]), options[name])
    if dropout_rate and not deterministic:
        if dropout_rng is not None and broadcast_dropout:
            dropout_rng = dropout_rng[None, None]
        options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
    is_given = precision is not None
    with jax.default_matmul_precision(_name_of(precision)) if is_given else nullcontext():
        out = jtile.dot_product_attention(
            *map(flat, promote_dtype((query, key, value), dtype=dtype)),
            bias=flat(bias),
            mask=flat(mask.astype(bool)) if hasattr(mask, "astype") else mask,
            is_causal=is_causal,
            deterministic=deterministic_gradients,
            **options,
        )
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[bool(batch) :]), out)


def _name_of(precision: Any) -> str:
    """A name that `jax.default_matmul_precision` takes, for one that is at least as precise."""
    if isinstance(precision, lax.DotAlgorithm):
        return "highest"
    if isinstance(precision, tuple | list):
        return max(map(lax.Precision, precision), key=lambda each: each.value).name.lower()
    name = precision if isinstance(precision, str) else precision.name
    is_preset = name in lax.DotAlgorithmPreset.__members__ and name != "DEFAULT"
    return name if is_preset else lax.Precision(name.lower()).name.lower()


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, with its arguments and parameters, on jtile's kernels."""

    __init__: Any = functools.partialmethod(
        nnx.MultiHeadAttention.__init__,
        attention_fn=dot_product_attention,
        qkv_dot_general=jtile.dot_general,
        out_dot_general=jtile.dot_general,
    )

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Beside Flax's arguments, it takes the masks and scores of `jtile.dot_product_attention`.

        Those are `segment_ids`, the two kinds of lengths, `local_window_size`, `mask_mod`,
        `score_mod`, `logits_soft_cap` and `sinks`.
        """
        options = {name: keywords.pop(name) for name in _OPTIONS & keywords.keys()}
        if not options:
            return super().__call__(*inputs, **keywords)
        decodes = self.decode if keywords.get("decode") is None else keywords["decode"]
        if decodes and (counted := sorted(options.keys() - {"logits_soft_cap", "sinks"})):
            raise ValueError(
                f"MultiHeadAttention: {counted[0]} needs each query's position, which decode=True "
                "does not pass on; give a mask over the cache instead."
            )
        bound = object.__new__(type(self))  # It shares this layer's variables.
        vars(bound).update(vars(self), attention_fn=functools.partial(self.attention_fn, **options))
        return nnx.MultiHeadAttention.__call__(bound, *inputs, **keywords)
