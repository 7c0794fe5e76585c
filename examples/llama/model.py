"""The decoder of Llama, which is also SmolLM2's; with norms on queries and keys, Qwen3's."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jtile
import jtile.nn
from examples import generation


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    frequencies: tuple[float, ...]  # Of the rotary positions: one for each two features of a head.
    epsilon: float = 1e-5
    is_tied: bool = False
    has_qk_norm: bool = False

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


class Block(nnx.Module):
    def __init__(self, config: Config, **layer: Any) -> None:
        c, self.config = config, config
        linear = functools.partial(jtile.nn.Linear, use_bias=False, **layer)
        norm = functools.partial(jtile.nn.RMSNorm, epsilon=c.epsilon, **layer)
        self.attention_norm, self.mlp_norm = norm(c.width), norm(c.width)
        self.qkv = linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_size)
        self.out = linear(c.heads * c.head_size, c.width)
        self.gate, self.up = linear(c.width, c.hidden), linear(c.width, c.hidden)
        self.down = linear(c.hidden, c.width)
        if c.has_qk_norm:  # A row for each head of the queries, and then of the keys.
            self.qk_scale = nnx.Param(jnp.ones((c.heads + c.kv_heads, c.head_size)))

    def __call__(self, x: jax.Array, positions: jax.Array, attend: Any) -> jax.Array:
        c, tokens = self.config, x.shape[:2]
        qkv = self.qkv(self.attention_norm(x)).reshape(*tokens, -1, c.head_size)
        qk, v = jnp.split(qkv, [c.heads + c.kv_heads], axis=2)
        if c.has_qk_norm:
            qk = jtile.rms_norm(qk, self.qk_scale[...], epsilon=c.epsilon)
        q, k = jnp.split(jtile.rope(qk, positions, frequencies=c.frequencies), [c.heads], axis=2)
        # A bias may have the result's whole shape, so the products add the residuals themselves.
        x = jtile.matmul(attend(q, k, v).reshape(*tokens, -1), self.out.kernel[...], bias=x)
        gate, up = self.gate.kernel[...], self.up.kernel[...]
        hidden = jtile.gated_matmul(self.mlp_norm(x), gate, up, activation=jax.nn.silu)
        return jtile.matmul(hidden, self.down.kernel[...], bias=x)


class Llama(nnx.Module):
    def __init__(self, config: Config, dtype: Any, rngs: nnx.Rngs) -> None:
        c, layer = config, {"param_dtype": dtype, "rngs": rngs}
        self.config, self.dtype = config, dtype
        self.cache_shape = c.layers, c.kv_heads, c.head_size
        self.embed = nnx.Embed(c.vocabulary, c.width, **layer)
        self.blocks = nnx.List(Block(c, **layer) for _ in range(c.layers))
        self.norm = jtile.nn.RMSNorm(c.width, epsilon=c.epsilon, **layer)
        if not c.is_tied:
            self.head = jtile.nn.Linear(c.width, c.vocabulary, use_bias=False, **layer)

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: generation.Attend
    ) -> jax.Array:
        x = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            x = block(x, positions, functools.partial(attend, number))
        return x

    def logits(self, x: jax.Array) -> jax.Array:
        is_tied = self.config.is_tied
        head = self.embed.embedding[...] if is_tied else self.head.kernel[...]
        return jtile.matmul(self.norm(x), head, transpose_b=is_tied, out_dtype=jnp.float32)
