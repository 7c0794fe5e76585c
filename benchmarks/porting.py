"""One model's training step, moved from stock Flax to jtile a part at a time.

It is the Llama example's step on 4 layers of Llama-3.2-1B's shape, with float32 weights and 4x2048
tokens. Times are by the wall clock.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
import tabulate
from absl import app, flags
from flax import nnx

from benchmarks import clock, stock, turns
from examples import generation
from examples.llama import training
from examples.llama.model import Config, Llama

_KERNELS = flags.DEFINE_integer("kernels", 0, "Also lists so many of each step's longest kernels.")


def _with_cudnn(model: Llama, tokens: jax.Array, wrap: Any) -> jax.Array:
    positions, attend = jnp.arange(tokens.shape[1]), functools.partial(stock.cudnn, is_causal=True)
    return model(
        tokens, positions, lambda _, qkv: attend(*stock.heads(model.config, qkv, positions)), wrap
    )


def _with_logits(
    hidden_states: Callable[..., jax.Array], model: Llama, tokens: jax.Array, labels: jax.Array
) -> jax.Array:
    logits = jnp.float32(hidden_states(model, tokens, wrap=jax.checkpoint) @ model.head_weights.T)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


STAGES = {  # Each keeps the changes before it: its loss, and whether its layers use fp8.
    "stock Flax with cuDNN": (stock.loss, False),
    "the layers": (functools.partial(_with_logits, _with_cudnn), False),
    "the attention": (functools.partial(_with_logits, generation.hidden_states), False),
    "the loss": (training.loss, False),
    "fp8": (training.loss, True),
}


def stages(config: Config, length: int) -> tuple[dict[str, clock.Call], dict[str, Any]]:
    """Each stage's step, and its sizes in memory. They share one state, and their rate is zero."""

    def start(fp8: bool) -> training.State:
        return training.start(Llama(dataclasses.replace(config, fp8=fp8), jnp.float32, nnx.Rngs(0)))

    state = jax.jit(lambda: jax.tree.leaves(start(False)))()
    tokens = jax.random.randint(jax.random.key(1), (2, 4, length), 0, config.vocabulary)

    def compiled(loss: Callable[..., jax.Array], fp8: bool) -> Any:
        tree = jax.tree.structure(jax.eval_shape(lambda: start(fp8)))

        def step(leaves: list[jax.Array], tokens: jax.Array, rate: float) -> Any:
            after, value = training.step(tree.unflatten(leaves), tokens[0], tokens[1], rate, loss)
            return jax.tree.leaves(after), value

        return jax.jit(step, donate_argnums=0).lower(state, tokens, 0.0).compile()

    def run(step: Any, _: int) -> jax.Array:
        nonlocal state
        state, value = step(state, tokens, 0.0)
        return value

    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = dict(zip(STAGES, pool.map(lambda x: compiled(*x), STAGES.values()), strict=True))
    calls: dict[str, clock.Call] = {name: functools.partial(run, x) for name, x in steps.items()}
    return calls, {name: step.memory_analysis() for name, step in steps.items()}


def main(_: Sequence[str]) -> None:
    if jax.default_backend() != "gpu":
        raise app.UsageError("The benchmarks need a Hopper GPU.")
    with turns.compiling():
        steps, sizes = stages(dataclasses.replace(stock.SHAPES["1B"], layers=4), 2048)
    with turns.timing():
        losses = [float(step(0)) for step in steps.values()]
        if not max(losses) < 1.01 * min(losses):
            raise ArithmeticError(f"The stages' losses differ: {losses}.")
        times = clock.race(steps, 5, 8, clock.on_the_wall)
        for name, step in steps.items() if _KERNELS.value else ():
            clock.print_profile(name, step, _KERNELS.value)
    first = next(iter(times.values()))
    rows = [(x, us / 1e3, first / us, sizes[x].temp_size_in_bytes / 1e9) for x, us in times.items()]
    print(tabulate.tabulate(rows, ("stage", "ms", "over stock", "GB"), "github", floatfmt=".3f"))


if __name__ == "__main__":
    app.run(main)
