"""Feed-forward blocks whose activations run inside the product's kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jtile
from jtile.nn import _fp8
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
        up, down = self.up, self.down
        if _share_fp8(self.activation, up, down):
            return _in_fp8(inputs, self.activation, out_sharding, up, down)
        if not _can_chain(up, down):
            return _placed(down, _activated(up, inputs, self.activation), out_sharding)
        x, kernel, bias = _promoted(up, inputs)
        keywords = _then(down, x.dtype, out_sharding)
        return jtile.matmul(x, kernel, bias=bias, activation=self.activation, **keywords)


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, in two kernels: SwiGLU by default.

    The arguments are those of `MLP`, but `use_bias` is off by default. With biases or in fp8,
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
        if _share_fp8(glu := gated_by(self.activation), gate, up, self.down):
            return _in_fp8(inputs, glu, out_sharding, gate, up, self.down)
        if not _can_fuse(gate, up):
            hidden = _activated(gate, inputs, self.activation) * up(inputs)
            return _placed(self.down, hidden, out_sharding)
        factors = up.promote_dtype((inputs, gate.kernel[...], up.kernel[...]), dtype=up.dtype)
        gated = functools.partial(jtile.gated_matmul, *factors, activation=self.activation)
        if _can_chain(up, self.down):
            return gated(**_then(self.down, factors[0].dtype, out_sharding))
        hidden = gated(out_dtype=up.preferred_element_type, precision=up.precision)
        return _placed(self.down, hidden, out_sharding)


def gated_by(activation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda gate, up: activation(gate) * up


def _share_fp8(activation: Callable[..., Any], *layers: Any) -> bool:
    """Whether the layers can run as one network in fp8."""
    if not all(type(x) is Linear and x.fp8 and x.preferred_element_type is None for x in layers):
        return False
    kinds = [(x.fp8, _settings(x), x.kernel[...].dtype) for x in layers]
    return all(kind == kinds[0] for kind in kinds) and _fp8.can_fuse(activation, len(layers) - 1)


def _in_fp8(inputs: jax.Array, activation: Any, out_sharding: Any, *layers: Linear) -> jax.Array:
    network = _fp8.Network(layers[0].fp8, activation, layers[0].precision, None, out_sharding)
    promoted = [_promoted(layer, inputs) for layer in layers]
    return network(promoted[0][0], [(kernel, bias) for _, kernel, bias in promoted])


def _promoted(layer: Linear, inputs: Any) -> tuple[Any, ...]:
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, layer.kernel[...], bias), dtype=layer.dtype)


def _then(layer: Linear, dtype: Any, out_sharding: Any) -> dict[str, Any]:
    """The keywords that add a layer to a product whose result has that `dtype`."""
    _, kernel, bias = _promoted(layer, jnp.zeros((), dtype))
    keywords = {"precision": layer.precision, "out_sharding": out_sharding}
    return {"then": kernel, "then_bias": bias, **keywords}


def _activated(layer: Any, inputs: jax.Array, activation: Callable[..., Any]) -> jax.Array:
    """Users may have put any module in a layer's place, such as one with an adapter."""
    return (
        layer(inputs, activation=activation) if type(layer) is Linear else activation(layer(inputs))
    )


def _placed(layer: Any, inputs: jax.Array, out_sharding: Any) -> jax.Array:
    return layer(inputs) if out_sharding is None else layer(inputs, out_sharding=out_sharding)


def _are_plain(*layers: Any) -> bool:
    return all(
        type(x) is Linear and x.dot_general is jtile.dot_general and not x.fp8 for x in layers
    )


_settings = operator.attrgetter("dtype", "preferred_element_type", "precision", "promote_dtype")


def _can_fuse(gate: Any, up: Any) -> bool:
    """Whether `gated_matmul` computes what calling both layers would."""
    if not _are_plain(gate, up) or gate.bias is not None or up.bias is not None:
        return False
    kinds = [(jax.tree.structure(x.kernel[...]), x.kernel[...].dtype) for x in (gate, up)]
    return _settings(gate) == _settings(up) and kinds[0] == kinds[1]


def _can_chain(up: Any, down: Any) -> bool:
    """Whether a product with `then=` computes what calling one layer after the other would."""
    if not _are_plain(up, down) or up.preferred_element_type is not None:
        return False
    return _settings(up) == _settings(down) and up.kernel[...].dtype == down.kernel[...].dtype
