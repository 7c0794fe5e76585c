"""Writes text with any decoder, from a paged cache, without the GPU ever waiting for the host."""

from __future__ import annotations

import functools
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

type Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]  # Of a layer, q, k and v.
# `model(tokens, positions, attend)` gives hidden states, and `model.logits` takes those. Its
# `cache_shape` is its layers, its key heads and their size, and it computes in its `dtype`.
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

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        pools[layer] = keys, values = jtile.write_pages(
            pools[layer], (k, v), table, state.positions
        )
        return jtile.paged_attention(q, keys, values, table, lengths)

    key, own = jax.random.split(state.key)
    logits = model.logits(model(state.tokens, state.positions, attend)[:, -1:])
    return State(pools, table, jtile.sample(own, logits, **sampling), lengths[:, None], key)


def stepper(model: Model, **sampling: Any) -> Callable[[State, int], tuple[State, jax.Array]]:
    """A function that takes the prompts' step, or else up to `BURST`, and gives their tokens."""
    weights, tree = jax.tree.flatten(model)  # A flat list is far quicker to pass than a module.

    @functools.partial(jax.jit, donate_argnums=1)
    def burst(weights: list[jax.Array], pools: Any, state: State, count: jax.Array) -> Any:
        advance = functools.partial(step, tree.unflatten(weights), **sampling)
        state = state._replace(pools=pools)
        if state.tokens.shape[1] > 1:  # The prompts.
            state = advance(state)
            return state, state.tokens

        def one(number: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state = advance(carry[0])
            return state, carry[1].at[:, number].set(state.tokens[:, 0])

        return lax.fori_loop(0, count, one, (state, jnp.zeros((len(state.tokens), BURST), int)))

    return lambda state, count: burst(weights, state.pools, state._replace(pools=[]), count)


def generate(
    model: Model, prompts: Sequence[Sequence[int]], count: int, seed: int = 0, **sampling: Any
) -> Iterator[np.ndarray]:
    """Yields `count` tokens for each prompt, a few at a time. `sampling` is for `jtile.sample`."""
    advance, state, queued = stepper(model, **sampling), start(model, prompts, count, seed), []
    done = 0
    while done < count or queued:
        if done < count:
            size = min(BURST, count - done) if done else 1
            state, tokens = advance(state, size)
            queued, done = [*queued, (tokens, size)], done + size
        if len(queued) > 1 or done == count:  # The next call runs while we wait for these.
            tokens, size = queued.pop(0)
            yield np.asarray(tokens)[:, :size]


@nnx.jit
def logits(model: Model, tokens: jax.Array) -> jax.Array:
    """Those after each of `tokens`, `[batch, t]`, with no cache."""

    return model.logits(model(tokens, jnp.arange(tokens.shape[1]), causal))


def causal(_: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jtile.dot_product_attention(q, k, v, is_causal=True)
