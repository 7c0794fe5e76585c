"""The weights of `examples/llama` through Flax's own layers, for its benchmarks' peer."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples.llama.model import Block, Config, Llama

cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
_norm = nnx.RMSNorm.__call__


def _frequencies(size: int) -> tuple[float, ...]:
    return tuple(500000.0 ** -(n / size) for n in range(0, size, 2))


SHAPES = {  # Those of Llama 3.1 and 3.2.
    "8B": Config(128256, 32, 4096, 14336, 32, 8, _frequencies(128)),
    "1B": Config(128256, 16, 2048, 8192, 32, 8, _frequencies(64), is_tied=True),
}


def heads(c: Config, qkv: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """The queries and the keys, both rotated, and the values."""
    qk, v = jnp.split(qkv, [c.heads + c.kv_heads], 2)
    angles = positions[:, None, None] * jnp.array(c.frequencies)
    (a, b), cos, sin = jnp.split(qk, 2, -1), jnp.cos(angles), jnp.sin(angles)
    qk = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(qkv.dtype)
    return [*jnp.split(qk, [c.heads], 2), v]


def block(weights: Block, x: jax.Array, positions: jax.Array, attend: Any) -> jax.Array:
    c, mlp, tokens = weights.config, weights.mlp, x.shape[:2]
    qkv = _norm(weights.attention_norm, x) @ weights.qkv.kernel[...]
    attended = attend(*heads(c, qkv.reshape(*tokens, -1, c.head_size), positions))
    x += attended.reshape(*tokens, -1) @ weights.out.kernel[...]
    h = _norm(weights.mlp_norm, x)
    h = jax.nn.silu(h @ mlp.gate.kernel[...]) * (h @ mlp.up.kernel[...])
    return x + h @ mlp.down.kernel[...]


def logits(model: Llama, x: jax.Array) -> jax.Array:
    head = model.head_weights.T if model.config.is_tied else model.head_weights
    return jnp.float32(_norm(model.norm, x) @ head)


def loss(model: Llama, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    x, attend = model.embed(tokens), functools.partial(cudnn, is_causal=True)
    for weights in model.blocks:
        run = jax.checkpoint(functools.partial(block, attend=attend))
        x = run(weights, x, jnp.arange(tokens.shape[1]))
    return optax.softmax_cross_entropy_with_integer_labels(logits(model, x), labels).mean()
