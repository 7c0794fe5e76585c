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

# The residual stream, as two terms. The next norm's kernel adds them, which saves a launch.
type Stream = tuple[jax.Array, jax.Array]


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
    fp8: Any = False  # For training the blocks' products: True or "block", as in `jtile.nn.Linear`.

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


class Block(nnx.Module):
    def __init__(self, config: Config, **layer: Any) -> None:
        c, self.config = config, config
        linear = functools.partial(jtile.nn.Linear, use_bias=False, fp8=c.fp8, **layer)
        norm = functools.partial(jtile.nn.RMSNorm, epsilon=c.epsilon, **layer)
        self.attention_norm, self.mlp_norm = norm(c.width), norm(c.width)
        self.qkv = linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_size)
        self.out = linear(c.heads * c.head_size, c.width)
        self.mlp = jtile.nn.GatedMLP(c.width, c.hidden, fp8=c.fp8, **layer)
        if c.has_qk_norm:  # A row for each head of the queries, and then of the keys.
            self.qk_scale = nnx.Param(jnp.ones((c.heads + c.kv_heads, c.head_size)))

    def __call__(self, x: Stream, attend: Any) -> Stream:
        c, tokens = self.config, x[0].shape[:2]
        normed, total = self.attention_norm(x[0], residual=x[1])
        qkv = self.qkv(normed).reshape(*tokens, -1, c.head_size)
        if c.has_qk_norm:
            qk, v = jnp.split(qkv, [c.heads + c.kv_heads], axis=2)
            qkv = jnp.concatenate([jtile.rms_norm(qk, self.qk_scale[...], epsilon=c.epsilon), v], 2)
        attended = self.out(attend(qkv).reshape(*tokens, -1))  # With rotary positions.
        normed, total = self.mlp_norm(attended, residual=total)
        return self.mlp(normed), total


class Llama(nnx.Module):
    def __init__(self, config: Config, dtype: Any, rngs: nnx.Rngs) -> None:
        c, layer = config, {"param_dtype": dtype, "rngs": rngs}
        self.config, self.dtype, self.frequencies = config, dtype, c.frequencies
        self.cache_shape = c.layers, c.kv_heads, c.head_size
        self.embed = nnx.Embed(c.vocabulary, c.width, **layer)
        self.embed.dtype = None  # It then follows its weights, as the other layers do.
        self.blocks = nnx.List(Block(c, **layer) for _ in range(c.layers))
        self.norm = jtile.nn.RMSNorm(c.width, epsilon=c.epsilon, **layer)
        if not c.is_tied:
            self.head = jtile.nn.Linear(c.width, c.vocabulary, use_bias=False, **layer)

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: generation.Attend, wrap: Any = None
    ) -> jax.Array:
        """`attend` applies the positions. `wrap` transforms each block, such as by remat."""
        sharding = jax.typeof(tokens).sharding  # On an explicit mesh, a gather must be told.
        embedded = self.embed(tokens, out_sharding=sharding if any(sharding.spec) else None)
        x = embedded, jnp.zeros_like(embedded)
        for number, block in enumerate(self.blocks):
            run = functools.partial(block, attend=functools.partial(attend, number))
            x = (wrap(run) if wrap else run)(x)
        return self.norm(x[0], residual=x[1])[0]

    @property
    def head_weights(self) -> Any:
        """`[width, vocabulary]`, or if they are tied its transpose."""
        return self.embed.embedding[...] if self.config.is_tied else self.head.kernel[...]

    def logits(self, x: jax.Array) -> jax.Array:
        is_tied = self.config.is_tied
        return jtile.matmul(x, self.head_weights, transpose_b=is_tied, out_dtype=jnp.float32)
