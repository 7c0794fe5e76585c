"""Writes text with any decoder, from a paged cache, without the GPU ever waiting for the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import jtile

PAGE = 64
BURST = 16  # Steps in one call, so that the host's work is small beside the GPU's.

type Attend = Callable[[int, jax.Array], jax.Array]  # Of a layer, and its heads of q, k and v.
# `model(tokens, positions, attend)` gives hidden states, and `model.logits` takes those. Its
# `cache_shape` is its layers, its key heads and their size. It computes in its `dtype`, and has
# the `frequencies` of any rotary positions.
type Model = Any


class State(NamedTuple):
    """Each layer's keys and values; each sequence's pages, last tokens and their positions."""

    pools: list[Any]
    table: jax.Array
    tokens: jax.Array
    positions: jax.Array
    key: jax.Array


def start(model: Model, prompts: Sequence[Sequence[int]], count: int, seed: int = 0) -> State:
    """Prompts are padded on the left, where negative positions keep tokens out of the cache."""
    (layers, heads, size), longest = model.cache_shape, max(map(len, prompts))
    pages = -(-(longest + count) // PAGE)
    shape = heads, len(prompts) * pages, PAGE, size
    return State(
        [(jnp.zeros(shape, model.dtype), jnp.zeros(shape, model.dtype)) for _ in range(layers)],
        jnp.arange(len(prompts) * pages).reshape(-1, pages),
        jnp.array([[0] * (longest - len(each)) + list(each) for each in prompts]),
        jnp.array([range(len(each) - longest, len(each)) for each in prompts]),
        jax.random.key(seed),
    )


def step(model: Model, state: State, **sampling: Any) -> State:
    """Adds the state's tokens to the cache, and draws one more for each sequence."""
    pools, table, lengths = list(state.pools), state.table, state.positions[:, -1] + 1

    def attend(layer: int, qkv: jax.Array) -> jax.Array:
        q, (keys, values) = jtile.write_qkv(
            pools[layer], qkv, table, state.positions, frequencies=model.frequencies
        )
        pools[layer] = keys, values
        return jtile.paged_attention(q, keys, values, table, lengths)

    key, own = jax.random.split(state.key)
    logits = model.logits(model(state.tokens, state.positions, attend)[:, -1:])
    return State(pools, table, jtile.sample(own, logits, **sampling), lengths[:, None], key)


def stepper(model: Model, **sampling: Any) -> Callable[[State, int], tuple[State, jax.Array]]:
    """A function that takes `count` steps and gives their tokens. For the prompts, that is 1."""
    weights, tree = jax.tree.flatten(model)  # A flat list is far quicker to pass than a module.

    # With a traced count, the host would wait for the loop's condition at every step.
    @functools.partial(jax.jit, donate_argnums=1, static_argnums=3)
    def burst(weights: list[jax.Array], pools: Any, state: State, count: int) -> Any:
        def one(state: State, _: None) -> tuple[State, jax.Array]:
            state = step(tree.unflatten(weights), state, **sampling)
            return state, state.tokens

        state = state._replace(pools=pools)
        if count == 1:  # The prompts' step changes the state's shapes, so it cannot be scanned.
            return one(state, None)
        state, tokens = lax.scan(one, state, length=count)
        return state, tokens[..., 0].T

    # The pools are passed apart, since only they are donated.
    return lambda state, count: burst(weights, state.pools, state._replace(pools=[]), count)


def generate(
    model: Model, prompts: Sequence[Sequence[int]], count: int, seed: int = 0, **sampling: Any
) -> Iterator[np.ndarray]:
    """Yields `count` tokens for each prompt, a few at a time. `sampling` is for `jtile.sample`."""
    bursts = math.ceil((count - 1) / BURST)
    size = math.ceil((count - 1) / max(bursts, 1))  # Bursts of one size compile once.
    advance, state = stepper(model, **sampling), start(model, prompts, 1 + bursts * size, seed)
    state, tokens = advance(state, 1)
    for _ in range(bursts):
        state, following = advance(state, size)  # This runs while we wait for `tokens`.
        yield np.asarray(tokens)
        tokens = following
    spare = 1 + bursts * size - count
    yield np.asarray(tokens)[:, : tokens.shape[1] - spare]


@nnx.jit
def logits(model: Model, tokens: jax.Array) -> jax.Array:
    """Those after each of `tokens`, `[batch, t]`, with no cache."""
    return model.logits(hidden_states(model, tokens))


def hidden_states(model: Model, tokens: jax.Array, **options: Any) -> jax.Array:
    positions, kv_heads = jnp.arange(tokens.shape[1]), model.cache_shape[1]

    def attend(_: int, qkv: jax.Array) -> jax.Array:
        q, k, v = jnp.split(qkv, [qkv.shape[2] - n * kv_heads for n in (2, 1)], axis=2)
        # XLA fuses its own rotation with the slices, which a kernel would need copied first.
        rope = functools.partial(jtile.rope, frequencies=model.frequencies, backend="xla")
        q, k = rope(q, positions), rope(k, positions)
        return jtile.dot_product_attention(q, k, v, is_causal=True)

    return model(tokens, positions, attend, **options)
