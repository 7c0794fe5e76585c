"""GPT-2 in `jtile.nn` layers, with a paged cache."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jtile
import jtile.nn

PAGE = 16


@dataclasses.dataclass(frozen=True)
class Config:
    """The names are those of the checkpoint's `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float


class Cache(NamedTuple):
    """For each layer, pools of keys and of values; each sequence's pages; and its length."""

    pools: list[tuple[jax.Array, ...]]
    table: jax.Array
    lengths: jax.Array

    @classmethod
    def empty(cls, config: Config, batch: int, room: int, dtype: Any) -> Cache:
        pages = batch * -(-room // PAGE)
        shape = config.n_head, pages, PAGE, config.n_embd // config.n_head
        pools = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.n_layer)]
        return cls(pools, jnp.arange(pages).reshape(-1, batch).T, jnp.zeros(batch, jnp.int32))


class Block(nnx.Module):
    def __init__(self, config: Config, **layer: Any) -> None:
        width, self.heads = config.n_embd, config.n_head
        self.ln_1 = jtile.nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **layer)
        self.qkv = jtile.nn.Linear(width, 3 * width, **layer)
        self.out = jtile.nn.Linear(width, width, **layer)
        self.ln_2 = jtile.nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **layer)
        self.mlp = jtile.nn.MLP(width, 4 * width, activation=jax.nn.gelu, **layer)

    def __call__(self, x: jax.Array, attend: Any) -> jax.Array:
        q, k, v = jnp.split(self.qkv(self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1), 3, 2)
        x += self.out(attend(q, k, v).reshape(x.shape))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    def __init__(self, config: Config, dtype: Any, rngs: nnx.Rngs) -> None:
        layer: Any = {"param_dtype": dtype, "rngs": rngs}
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, **layer)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, **layer)
        self.h = nnx.List(Block(config, **layer) for _ in range(config.n_layer))
        self.ln_f = jtile.nn.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, **layer)

    def __call__(self, tokens: jax.Array, cache: Cache | None = None) -> tuple[jax.Array, Any]:
        """The logits after each of `tokens`, `[batch, t]`; and the cache, with them added."""
        positions, pools = jnp.arange(tokens.shape[1]), []
        positions = positions if cache is None else cache.lengths[:, None] + positions

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            if cache is None:
                return jtile.dot_product_attention(q, k, v, is_causal=True)
            at = (
                slice(None),
                jnp.take_along_axis(cache.table, positions // PAGE, 1),
                positions % PAGE,
            )
            pairs = zip(cache.pools[len(pools)], (k, v), strict=True)
            keys, values = (pool.at[at].set(new.transpose(2, 0, 1, 3)) for pool, new in pairs)
            pools.append((keys, values))
            return jtile.paged_attention(q, keys, values, cache.table, positions[:, -1] + 1)

        x = self.wte(tokens) + self.wpe(positions)
        for block in self.h:
            x = block(x, attend)
        logits = jtile.matmul(
            self.ln_f(x), self.wte.embedding[...], transpose_b=True, out_dtype=jnp.float32
        )
        return logits, cache and Cache(pools, cache.table, positions[:, -1] + 1)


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


@nnx.jit(donate_argnums=2)
def _next(model: GPT2, tokens: jax.Array, cache: Cache, key: jax.Array, heat: float) -> Any:
    logits, cache = model(tokens, cache)
    likely, candidates = jtile.top_k(logits[:, -1], 40)
    chosen = jtile.argmax(likely + heat * jax.random.gumbel(key, likely.shape), -1, keepdims=True)
    return jnp.take_along_axis(candidates, chosen, 1), cache


def generate(model: GPT2, config: Config, prompts: jax.Array, count: int, heat: float) -> jax.Array:
    """`count` more tokens for each prompt, drawn from the 40 likeliest at temperature `heat`."""
    room = prompts.shape[1] + count
    cache, tokens = Cache.empty(config, len(prompts), room, model.wte.embedding.dtype), [prompts]
    for key in jax.random.split(jax.random.key(0), count):
        following, cache = _next(model, tokens[-1], cache, key, heat)
        tokens.append(following)
    return jnp.concatenate(tokens, 1)
