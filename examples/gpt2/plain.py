"""GPT-2's forward pass in plain JAX, straight from the checkpoint's arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from examples.gpt2.model import Config


@functools.partial(jax.jit, static_argnums=0)
def logits(config: Config, weights: Mapping[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for h in (f"h.{layer}" for layer in range(config.n_layer)):
        qkv = jnp.split(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3, -1)
        q, k, v = (each.reshape(*tokens.shape, config.n_head, -1) for each in qkv)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(f"{h}.attn.c_proj", attended.reshape(x.shape))
        x += dense(f"{h}.mlp.c_proj", jax.nn.gelu(dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T
