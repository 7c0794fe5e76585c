"""Whole decoding steps of `examples/llama`, with sampling, beside the same model in stock Flax.

The weights are random, and a sequence has 1024 keys. Times are by the wall clock.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tabulate
from absl import app, flags
from flax import nnx
from jax import lax

import jtile
import jtile.nn
from benchmarks import clock, gpus, stock, turns
from examples import generation
from examples.llama.model import Config, Llama

_KEYS, _TOP = 1024, 50
_FLOORS = {
    "8B": (5.7, 2.3),
    "1B": (1.25, 0.85),
}  # In bfloat16 and in int4, in ms, for one sequence.
_MODELS = flags.DEFINE_multi_enum("model", list(_FLOORS), list(_FLOORS), "Shapes to run.")
_BATCHES = flags.DEFINE_multi_integer("batch", [1, 32], "Numbers of sequences.")
_KERNELS = flags.DEFINE_integer("kernels", 0, "Also lists so many of a burst's longest kernels.")


def random_model(config: Config, is_int4: bool) -> Llama:
    """Every block starts as the same one, but has its own memory."""

    @nnx.jit
    def make() -> Llama:
        model = Llama(dataclasses.replace(config, layers=1), jnp.bfloat16, nnx.Rngs(0))
        options: Any = {"block": 128, "embeddings": config.is_tied}
        return jtile.nn.quantize(model, "int4", **options) if is_int4 else model

    model = make()
    copies = (jax.tree.map(jnp.copy, model.blocks[0]) for _ in range(config.layers))
    model.blocks, model.cache_shape = nnx.List(copies), (config.layers, *model.cache_shape[1:])
    return model


def ours(model: Llama, batch: int) -> clock.Call:
    """Each burst starts at the same length, so that its steps have 1024 keys on average."""
    state = generation.start(model, [[0]] * batch, _KEYS + generation.BURST)
    advance = generation.stepper(model, top_k=_TOP)
    first = np.full((batch, 1), _KEYS - generation.BURST // 2, np.int32)

    def burst(_: int) -> jax.Array:
        nonlocal state
        state, tokens = advance(state._replace(positions=first), generation.BURST)
        return tokens

    return burst


def _stock_step(model: Llama, carry: Any, key: jax.Array) -> Any:
    """The same weights through Flax's own layers, cuDNN's attention and `lax.top_k`."""
    (caches, tokens), updated = carry, []

    def attend(q: jax.Array, *new: jax.Array) -> jax.Array:
        pairs = zip(caches[len(updated)], new, strict=True)
        updated.append([old.at[:, -1:].set(x) for old, x in pairs])
        return stock.cudnn(q, *updated[-1])

    x = model.embed(tokens)
    for block in model.blocks:
        x = stock.block(block, x, jnp.array([_KEYS - 1]), attend)
    likely, places = lax.top_k(stock.logits(model, x), _TOP)
    chosen = jax.random.categorical(key, likely)[..., None]
    return (updated, jnp.take_along_axis(places, chosen, -1)[..., 0]), None


def theirs(model: Llama, batch: int) -> clock.Call:
    (weights, tree), (layers, *head) = jax.tree.flatten(model), model.cache_shape
    empty = functools.partial(jnp.zeros, (batch, _KEYS, *head), jnp.bfloat16)
    carry = [[empty(), empty()] for _ in range(layers)], jnp.zeros((batch, 1), jnp.int32)

    @functools.partial(jax.jit, donate_argnums=1)
    def steps(weights: Any, carry: Any) -> Any:
        keys = jax.random.split(jax.random.key(0), generation.BURST)
        return lax.scan(functools.partial(_stock_step, tree.unflatten(weights)), carry, keys)[0]

    def burst(_: int) -> jax.Array:
        nonlocal carry
        carry = steps(weights, carry)
        return carry[1]

    return burst


def _bytes(model: Llama, batch: int) -> int:
    """What a step must read: the cache, and all weights but an embedding that is only looked up."""
    weights = sum(x.nbytes for x in jax.tree.leaves(model))
    weights -= 0 if model.config.is_tied else model.embed.embedding[...].nbytes
    return weights + 4 * batch * _KEYS * int(np.prod(model.cache_shape))


def _rows(name: str, batch: int) -> list[dict[str, Any]]:
    config, floors, bandwidth = stock.SHAPES[name], _FLOORS[name], gpus.BANDWIDTHS[gpus.present()]
    with turns.compiling():
        models = {"bfloat16": random_model(config, False), "int4": random_model(config, True)}
        calls = {kind: ours(model, batch) for kind, model in models.items()}
        calls["stock"] = theirs(models["bfloat16"], batch)
        jax.block_until_ready([call(0) for call in calls.values()])
    with turns.timing():
        times = clock.race(calls, 3, 10, clock.on_the_wall)
        for kind in models if _KERNELS.value else ():
            clock.print_profile(f"{name} {kind}", calls[kind], _KERNELS.value)
    ms = {kind: us / 1e3 / generation.BURST for kind, us in times.items()}
    return [
        {
            "step": f"{name}, {kind}, batch {batch}",
            "jtile ms": ms[kind],
            "floor": floor if batch == 1 else None,
            "of the bandwidth": _bytes(model, batch) / ms[kind] * 1e3 / bandwidth,
            "stock bfloat16 ms": ms["stock"],
            "its share": _bytes(models["bfloat16"], batch) / ms["stock"] * 1e3 / bandwidth,
        }
        for (kind, model), floor in zip(models.items(), floors, strict=True)
    ]


def main(_: Sequence[str]) -> None:
    for name in _MODELS.value:
        for batch in _BATCHES.value:
            print(tabulate.tabulate(_rows(name, batch), "keys", "github", ".3f"), flush=True)


if __name__ == "__main__":
    app.run(main)
