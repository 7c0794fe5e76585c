"""A mixture of experts that drops no token, and moves rows by gathers alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.typing import DTypeLike

import jtile
from jtile.nn._axes import spec_of, varying_alike
from jtile.nn._linear import Linear
from jtile.nn._mlp import are_alike

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Experts(nnx.Module):
    """One weight matrix for each expert: `kernel` is `[experts, in_features, out_features]`."""

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        *,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        kernel_init: Callable[..., Any],
        rngs: nnx.Rngs,
    ) -> None:
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def each(key: jax.Array) -> nnx.Param:  # One at a time, so that the fan-in is an expert's.
            return nnx.Param(kernel_init(key, (in_features, out_features), param_dtype))

        self.kernel = each(jax.random.split(rngs.params(), num_experts))
        self.in_features, self.out_features = in_features, out_features
        self.dtype = dtype
        self.promote_dtype = dtypes.promote_dtype


class MoE(nnx.Module):
    """Sends each token to `top_k` gated MLPs, and sums their outputs by the router's weights.

    Args:
        in_features: The size of the last axis of the input and of the output.
        hidden_features: The hidden size of one expert.
        num_experts: How many experts there are.
        top_k: How many of them each token visits.
        activation: Any elementwise JAX function, for the gate.
        normalize: Whether a token's weights are scaled to sum to one. Otherwise they are its
            probabilities among all the experts.
        dtype: What the experts compute in. The router always computes in float32.
        param_dtype: The dtype of the parameters.
        kernel_init: Initialises the router, and each matrix of each expert.
        precision: For the experts' products, as in `jtile.matmul`.
        rngs: For initialising the layers.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_experts: int,
        top_k: int = 2,
        activation: Callable[..., Any] = jax.nn.silu,
        normalize: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Callable[..., Any] = _LECUN_NORMAL,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not 1 <= top_k <= num_experts:
            raise ValueError(
                f"MoE: top_k is {top_k} and num_experts is {num_experts}; "
                "top_k must be from 1 to num_experts."
            )
        self.num_experts, self.top_k = num_experts, top_k
        self.activation, self.normalize, self.precision = activation, normalize, precision
        shared: Any = {"param_dtype": param_dtype, "kernel_init": kernel_init, "rngs": rngs}
        self.router = Linear(
            in_features,
            num_experts,
            use_bias=False,
            dtype=jnp.float32,
            precision="highest",
            **shared,
        )
        self.gate = Experts(num_experts, in_features, hidden_features, dtype=dtype, **shared)
        self.up = Experts(num_experts, in_features, hidden_features, dtype=dtype, **shared)
        self.down = Experts(num_experts, hidden_features, in_features, dtype=dtype, **shared)

    def __call__(
        self, inputs: jax.Array, out_sharding: Any = None, *, return_logits: bool = False
    ) -> Any:
        """`[..., in_features]`; with `return_logits`, also the router's `[..., num_experts]`."""
        if inputs.shape[-1:] != (self.up.in_features,):
            raise ValueError(
                f"MoE: the input has shape {inputs.shape}; its last axis must be in_features, "
                f"{self.up.in_features}."
            )
        spec = spec_of(inputs)
        by_token = None if spec is None else jax.P(*tuple(spec)[:-1], None)
        logits = self.router(inputs, by_token)
        x, kernels = inputs, []
        for layer in (self.gate, self.up, self.down):
            x, kernel = layer.promote_dtype((x, layer.kernel[...]), dtype=layer.dtype)
            kernels.append(kernel)
        mix = self._mix
        if by_token is not None:
            x = jax.reshard(x, by_token)
            if any(by_token):  # Each device sorts its own tokens, for all the experts.
                kernels = jax.reshard(kernels, jax.P())
                mix = jax.shard_map(mix, in_specs=(by_token, by_token, jax.P()), out_specs=by_token)
        outputs = mix(x, logits, kernels)
        outputs = outputs if out_sharding is None else jax.reshard(outputs, out_sharding)
        return (outputs, logits) if return_logits else outputs

    def balance_loss(self, logits: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """The load-balancing loss, which is 1 for an even load.

        It is `num_experts * sum(share * probability)`, of each expert's share of the choices and
        its mean probability. Tokens where `mask`, `[...]`, is false do not count.
        """
        counted = jnp.ones_like(logits, bool)
        if mask is not None:
            counted &= jnp.asarray(mask, bool)[..., None]
        logits, tokens = jnp.where(counted, logits, 0), range(logits.ndim - 1)

        def mean(x: jax.Array) -> jax.Array:
            count = jnp.maximum(counted.sum(tokens, x.dtype), 1)
            return jnp.where(counted, x, 0).sum(tokens) / count

        share = mean(self._choose(logits)[1].mean(-2, logits.dtype))
        return self.num_experts * (share * mean(jax.nn.softmax(logits))).sum()

    def _choose(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, as numbers `[..., top_k]` and as masks `[..., top_k, experts]`."""
        experts = lax.top_k(lax.stop_gradient(logits), self.top_k)[1]
        return experts, jax.nn.one_hot(experts, self.num_experts, dtype=bool)

    def _mix(self, inputs: jax.Array, logits: jax.Array, kernels: list[Any]) -> jax.Array:
        x, logits = inputs.reshape(-1, inputs.shape[-1]), logits.reshape(-1, self.num_experts)
        experts, chosen = self._choose(logits)
        # Picked by a mask, because the derivative of top_k's values is a scatter.
        scores = logits if self.normalize else jax.nn.softmax(logits)
        weights = jnp.where(chosen, scores[:, None], 0).sum(-1)  # [tokens, top_k]
        weights = jax.nn.softmax(weights) if self.normalize else weights
        order = _argsort(experts.ravel())
        inverse = _argsort(order)
        rows = _permute(jnp.repeat(x, self.top_k, 0), order, inverse)  # [tokens * top_k, in]
        rows = self._experts(rows, chosen.sum((0, 1), jnp.int32), *kernels)
        rows = _permute(rows, inverse, order).reshape(*weights.shape, x.shape[-1])
        return (rows * weights[..., None]).sum(1).astype(x.dtype).reshape(inputs.shape)

    def _experts(self, rows: jax.Array, sizes: jax.Array, gate: Any, up: Any, down: Any) -> Any:
        """The experts' MLPs, on rows that are sorted by expert."""
        keywords: Any = {"group_sizes": sizes, "precision": self.precision}
        dot = functools.partial(jtile.ragged_dot, **keywords)
        if are_alike(gate, up):
            hidden = jtile.gated_matmul(rows, gate, up, activation=self.activation, **keywords)
        else:
            hidden = self.activation(dot(rows, gate)) * dot(rows, up)
        return dot(hidden, down, out_sharding=spec_of(rows))


def _argsort(keys: jax.Array) -> jax.Array:
    """JAX 0.11 types the result of `jnp.argsort` as equal on all devices of a `shard_map`."""
    return lax.sort_key_val(*varying_alike(keys, lax.iota(jnp.int32, keys.size)))[1]


def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`rows[order]`, whose transpose is `rows[inverse]` and not a scatter.

    A permutation solves the system of its inverse. Of JAX's ways to name a transpose, only that
    of a linear solve also has forward mode, higher derivatives and `vmap`.
    """

    def take(indices: jax.Array, x: jax.Array) -> jax.Array:
        return x.at[indices].get(
            mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        )

    return lax.custom_linear_solve(
        functools.partial(take, inverse),
        rows,
        solve=lambda _, x: take(order, x),
        transpose_solve=lambda _, x: take(inverse, x),
    )
