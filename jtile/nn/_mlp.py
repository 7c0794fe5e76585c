"""Feed-forward blocks whose activations run inside the product's kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

import jtile
from jtile.nn._linear import Linear


class MLP(nnx.Module):
    """`down(activation(up(x)))`, in two kernels. `up` and `down` are `Linear` layers.

    Args:
        in_features: The size of the input's last axis.
        hidden_features: The size between the layers.
        out_features: The size of the output's last axis; by default, `in_features`.
        activation: Any elementwise JAX function.
        rngs: For initialising the layers.
        linear: Keywords for both layers, such as `use_bias`, `dtype`, `param_dtype` and `fp8`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Callable[..., Any] = jax.nn.gelu,
        rngs: nnx.Rngs,
        **linear: Any,
    ) -> None:
        self.activation = activation
        self.up = Linear(in_features, hidden_features, rngs=rngs, **linear)
        self.down = Linear(hidden_features, out_features or in_features, rngs=rngs, **linear)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _placed(self.down, _activated(self.up, inputs, self.activation), out_sharding)


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, in two kernels: SwiGLU by default.

    The arguments are those of `MLP`, but `use_bias` is off by default. With biases or `fp8=True`,
    `gate` and `up` are a kernel each.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Callable[..., Any] = jax.nn.silu,
        rngs: nnx.Rngs,
        **linear: Any,
    ) -> None:
        linear.setdefault("use_bias", False)
        self.activation = activation
        self.gate = Linear(in_features, hidden_features, rngs=rngs, **linear)
        self.up = Linear(in_features, hidden_features, rngs=rngs, **linear)
        self.down = Linear(hidden_features, out_features or in_features, rngs=rngs, **linear)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        gate, up = self.gate, self.up
        if _can_fuse(gate, up):
            hidden = jtile.gated_matmul(
                *up.promote_dtype((inputs, gate.kernel[...], up.kernel[...]), dtype=up.dtype),
                activation=self.activation,
                out_dtype=up.preferred_element_type,
                precision=up.precision,
            )
        else:
            hidden = _activated(gate, inputs, self.activation) * up(inputs)
        return _placed(self.down, hidden, out_sharding)


def _activated(layer: Any, inputs: jax.Array, activation: Callable[..., Any]) -> jax.Array:
    """Users may have put any module in a layer's place, such as one with an adapter."""
    return (
        layer(inputs, activation=activation) if type(layer) is Linear else activation(layer(inputs))
    )


def _placed(layer: Any, inputs: jax.Array, out_sharding: Any) -> jax.Array:
    return layer(inputs) if out_sharding is None else layer(inputs, out_sharding=out_sharding)


def _can_fuse(gate: Any, up: Any) -> bool:
    """Whether `gated_matmul` computes what calling both layers would."""
    are_plain = all(
        type(x) is Linear and x.bias is None and x.dot_general is jtile.dot_general and not x.fp8
        for x in (gate, up)
    )
    settings = operator.attrgetter("dtype", "preferred_element_type", "precision", "promote_dtype")
    return (
        are_plain and settings(gate) == settings(up) and are_alike(gate.kernel[...], up.kernel[...])
    )


def are_alike(gate: Any, up: Any) -> bool:
    """Whether one kernel can read both: they are plain, or quantised in the same way."""
    return jax.tree.structure(gate) == jax.tree.structure(up) and gate.dtype == up.dtype
