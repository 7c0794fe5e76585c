"""GPT-2 in `jtile.nn` layers."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jtile
import jtile.nn
from examples import generation


@dataclasses.dataclass(frozen=True)
class Config:
    """The names are those of the checkpoint's `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float


class Block(nnx.Module):
    def __init__(self, config: Config, **layer: Any) -> None:
        width, self.heads = config.n_embd, config.n_head
        self.ln_1 = jtile.nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **layer)
        self.qkv = jtile.nn.Linear(width, 3 * width, **layer)
        self.out = jtile.nn.Linear(width, width, **layer)
        self.ln_2 = jtile.nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **layer)
        self.mlp = jtile.nn.MLP(width, 4 * width, activation=jax.nn.gelu, **layer)

    def __call__(self, x: jax.Array, attend: Any) -> jax.Array:
        qkv = self.qkv(self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        x += self.out(attend(qkv).reshape(x.shape))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    def __init__(self, config: Config, dtype: Any, rngs: nnx.Rngs) -> None:
        layer: Any = {"param_dtype": dtype, "rngs": rngs}
        self.cache_shape = config.n_layer, config.n_head, config.n_embd // config.n_head
        self.dtype, self.frequencies = dtype, ()
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, **layer)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, **layer)
        self.h = nnx.List(Block(config, **layer) for _ in range(config.n_layer))
        self.ln_f = jtile.nn.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, **layer)

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: generation.Attend
    ) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.maximum(positions, 0))
        for number, block in enumerate(self.h):
            x = block(x, functools.partial(attend, number))
        return x

    def logits(self, x: jax.Array) -> jax.Array:
        table = self.wte.embedding[...]
        return jtile.matmul(self.ln_f(x), table, transpose_b=True, out_dtype=jnp.float32)


_RENAMED = {
    r"\.(kernel|scale|embedding)$": ".weight",
    r"\.qkv\.": ".attn.c_attn.",
    r"\.out\.": ".attn.c_proj.",
    r"\.up\.": ".c_fc.",
    r"\.down\.": ".c_proj.",
}


def stored_name(path: tuple[Any, ...]) -> str:
    """What the checkpoint calls the parameter at a path of the model."""
    name = ".".join(map(str, path))
    for ours, theirs in _RENAMED.items():
        name = re.sub(ours, theirs, name)
    return name


def load(config: Config, weights: Mapping[str, Any], dtype: Any) -> GPT2:
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT2(config, dtype, nnx.Rngs(0))))
    for path, parameter in nnx.to_flat_state(state):
        parameter.set_value(jnp.asarray(weights[stored_name(path)], dtype))
    return nnx.merge(graph, state)
