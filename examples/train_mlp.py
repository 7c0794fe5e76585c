"""Trains one small Flax model twice, on stock layers and on jtile's, and prints both losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
import tabulate
from absl import app, flags
from flax import nnx

import jtile
import jtile.nn

_STEPS = flags.DEFINE_integer("steps", 100, "Training steps.")


class Model(nnx.Module):
    def __init__(self, linear: Any, rngs: nnx.Rngs) -> None:
        self.hidden = linear(32, 128, rngs=rngs)
        self.out = linear(128, 8, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(jax.nn.gelu(self.hidden(x)))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def train(linear: Any, steps: int) -> list[float]:
    """The loss at each step of fitting a fixed random function."""
    model = Model(linear, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    teacher = jax.random.normal(jax.random.key(1), (32, 8)) / 4
    batches = jax.random.normal(jax.random.key(2), (steps, 256, 32))
    return [float(train_step(model, optimizer, x, jnp.tanh(x @ teacher))) for x in batches]


def main(_: Sequence[str]) -> None:
    # Away from a GPU the default backend is XLA; interpreting shows the kernels at work.
    with jtile.use_backend(None if jax.default_backend() == "gpu" else "interpret"):
        losses = [train(linear, _STEPS.value) for linear in (nnx.Linear, jtile.nn.Linear)]
    rows = list(zip(range(_STEPS.value), *losses, strict=True))[::10]
    print(tabulate.tabulate(rows, ("step", "nnx.Linear", "jtile.nn.Linear"), floatfmt=".5f"))


if __name__ == "__main__":
    app.run(main)
