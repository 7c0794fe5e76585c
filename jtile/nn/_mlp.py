"""Feed-forward blocks whose activations run inside the product's kernel."""

from __future__ import annotations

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
        return self.down(self.up(inputs, activation=self.activation), out_sharding)


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, in two kernels: SwiGLU by default. It has no biases.

    The arguments are those of `MLP`. With `fp8=True`, `gate` and `up` are a kernel each.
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
        if linear.setdefault("use_bias", False):
            raise ValueError("GatedMLP: gated_matmul adds no bias; leave out use_bias.")
        self.activation = activation
        self.gate = Linear(in_features, hidden_features, rngs=rngs, **linear)
        self.up = Linear(in_features, hidden_features, rngs=rngs, **linear)
        self.down = Linear(hidden_features, out_features or in_features, rngs=rngs, **linear)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        gate, up = self.gate, self.up
        kernels = gate.kernel[...], up.kernel[...]
        if gate.fp8 or up.fp8 or not are_alike(*kernels):
            return self.down(gate(inputs, activation=self.activation) * up(inputs), out_sharding)
        operands = up.promote_dtype((inputs, *kernels), dtype=up.dtype)
        hidden = jtile.gated_matmul(
            *operands,
            activation=self.activation,
            out_dtype=up.preferred_element_type,
            precision=up.precision,
        )
        return self.down(hidden, out_sharding)


def are_alike(gate: Any, up: Any) -> bool:
    """Whether one kernel can read both: they are plain, or quantised in the same way."""
    return jax.tree.structure(gate) == jax.tree.structure(up)
