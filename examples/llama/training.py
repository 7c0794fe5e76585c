"""One step of training `model.Llama`: bfloat16 arithmetic, remat for each block, and AdamW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jtile
from examples import generation
from examples.llama.model import Llama

type State = tuple[Any, Any]  # A `Llama`, and the optimiser's moments.


def loss(model: Llama, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean over `labels`, `[batch, t]`. No array holds all the logits."""
    hidden = generation.hidden_states(model, tokens, wrap=jax.checkpoint)
    return jtile.linear_cross_entropy(
        hidden, model.head_weights, labels, transpose_w=model.config.is_tied, reduction="mean"
    )


def start(model: Any) -> State:
    return model, optax.adamw(0.0).init(model)  # The moments do not depend on the rate.


def step(
    state: State, tokens: jax.Array, labels: jax.Array, rate: Any, loss: Callable[..., Any] = loss
) -> tuple[State, jax.Array]:
    """The next state, and the loss before it. The benchmark passes stock Flax's `loss`."""
    model, moments = state
    narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), model)
    value, gradients = jax.value_and_grad(loss)(narrow, tokens, labels)
    gradients = jax.tree.map(lambda g, w: g.astype(w.dtype), gradients, model)
    updates, moments = optax.adamw(rate).update(gradients, moments, model)
    return (optax.apply_updates(model, updates), moments), value
