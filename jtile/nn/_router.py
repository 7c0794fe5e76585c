"""The router of a mixture of experts: its logits, and the choices and weights that follow."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

import jtile
from jtile.nn._linear import Linear

type Score = Literal["softmax", "sigmoid"]


def logits_of(layer: Any, inputs: jax.Array, out_sharding: Any) -> jax.Array:
    """`layer(inputs)`. Products of bfloat16 are exact in float32, so tensor cores can take them."""
    is_plain = type(layer) is Linear and layer.dot_general is jtile.dot_general and not layer.fp8
    if not is_plain or layer.dtype != jnp.float32 or not isinstance(layer.kernel[...], jax.Array):
        return layer(inputs, out_sharding)
    if not inputs.dtype == layer.kernel[...].dtype == jnp.bfloat16:
        return layer(inputs, out_sharding)
    logits = _wide_product(out_sharding, inputs, layer.kernel[...])
    return logits if layer.bias is None else logits + _row(layer.bias[...], logits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _wide_product(sharding: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jtile.matmul(x, kernel, out_dtype=jnp.float32, out_sharding=sharding)


@_wide_product.defjvp
def _narrow_tangent(sharding: Any, operands: Any, moves: Any) -> tuple[jax.Array, jax.Array]:
    """The gradients are bfloat16 anyway, and a float32 cotangent would have the inputs copied."""
    (x, kernel), dot = operands, functools.partial(jtile.matmul, out_sharding=sharding)
    moved = dot(moves[0], kernel) + dot(x, moves[1])
    return _wide_product(sharding, x, kernel), moved.astype(jnp.float32)


def _row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(vector.astype(like.dtype), like.ndim)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How logits become choices and weights. The fields are as for `MoE`."""

    top_k: int
    normalize: bool
    score: Score
    num_groups: int
    top_groups: int
    scale: float

    def scores(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits) if self.score == "softmax" else jax.nn.sigmoid(logits)

    def choices(self, logits: jax.Array, bias: jax.Array | None) -> jax.Array:
        """`[..., top_k]`: each token's experts, the best first."""
        merits = logits = lax.stop_gradient(logits)
        if bias is not None or self.top_groups < self.num_groups:
            merits = self.scores(logits) + (0 if bias is None else _row(bias, logits))
        if self.top_groups < self.num_groups:
            groups = merits.reshape(*logits.shape[:-1], self.num_groups, -1)
            best = jtile.top_k(groups, 1 if bias is None else min(2, groups.shape[-1]))[0].sum(-1)
            kept = masks(jtile.top_k(best, self.top_groups)[1], self.num_groups).any(-2)
            merits = jnp.where(kept[..., None], groups, -jnp.inf).reshape(logits.shape)
        return jtile.top_k(merits, self.top_k)[1]

    def weights(self, logits: jax.Array, choices: jax.Array) -> jax.Array:
        """`[..., top_k]`. Normalised scores are a softmax of logarithms, which cannot underflow."""
        values = logits if self.normalize else self.scores(logits)
        # Picked by a mask, because the derivative of a gather is a scatter.
        picked = jnp.where(masks(choices, logits.shape[-1]), values[..., None, :], 0).sum(-1)
        return self.scale * (self.shares(picked) if self.normalize else picked)

    def shares(self, logits: jax.Array) -> jax.Array:
        """The scores, scaled to sum to one."""
        return jtile.softmax(logits if self.score == "softmax" else jax.nn.log_sigmoid(logits))


def masks(choices: jax.Array, count: int) -> jax.Array:
    return jax.nn.one_hot(choices, count, dtype=bool)
