"""A mixture of experts that drops no token: a router, and `jtile.moe`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.typing import DTypeLike

import jtile
from jtile.nn import _fp8, _fp8_experts, _router
from jtile.nn._axes import spec_of
from jtile.nn._linear import Linear
from jtile.nn._mlp import GatedMLP, gated_by
from jtile.nn._promotion import extended

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Experts(nnx.Module):
    """A linear layer for each expert: `kernel` is `[experts, in_features, out_features]`."""

    bias: nnx.Param | None

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = False,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        kernel_init: Callable[..., Any],
        rngs: nnx.Rngs,
    ) -> None:
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def each(key: jax.Array) -> nnx.Param:  # One at a time, so that the fan-in is an expert's.
            return nnx.Param(kernel_init(key, (in_features, out_features), param_dtype))

        self.kernel = each(jax.random.split(rngs.params(), num_experts))
        shape = num_experts, out_features
        self.bias = nnx.Param(jnp.zeros(shape, param_dtype)) if use_bias else nnx.data(None)
        self.in_features, self.out_features = in_features, out_features
        self.dtype = dtype
        self.promote_dtype = extended(dtypes.promote_dtype)


class MoE(nnx.Module):
    """Sends each token to `top_k` gated MLPs, and sums their outputs by the router's weights.

    Args:
        in_features: The size of the last axis of the input and of the output.
        hidden_features: The hidden size of one expert.
        num_experts: How many experts there are.
        top_k: How many of them each token visits.
        activation: Any elementwise JAX function, for the gate.
        glu: Any elementwise function of both branches, in place of `activation(gate) * up`.
        use_bias: Whether the router and each expert's three layers have biases.
        score: What makes the experts' scores of the logits: "softmax" or "sigmoid".
        normalize: Whether a token's weights are scaled to sum to one. Otherwise they are the scores
            of its experts.
        scale: What the weights are then multiplied by.
        use_selection_bias: Whether there is a `selection_bias`, which is added to the scores to
            choose experts but not to weigh them. It is an `nnx.Variable` that gets no gradient.
        num_groups: The experts form this many equal groups of neighbours,
        top_groups: and a token chooses only within its best so many. A group ranks by its best
            score, or with a selection bias by the sum of its best two.
        shared_features: The hidden size of `shared`, a `GatedMLP` that every token visits, if any.
        dtype: What the experts compute in. The router's logits are always float32.
        param_dtype: The dtype of the parameters.
        kernel_init: Initialises the router, and each matrix of each expert.
        precision: For the experts' products, as in `jtile.matmul`.
        fp8: As for `Linear`. The tokens are then sorted and gathered by XLA, and the weights'
            gradients are products in `dtype`.
        rngs: For initialising the layers.
    """

    selection_bias: nnx.Variable[jax.Array] | None
    shared: Any
    score: _router.Score
    fp8: _fp8.Recipe

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_experts: int,
        top_k: int = 2,
        activation: Callable[..., Any] = jax.nn.silu,
        glu: Callable[..., Any] | None = None,
        use_bias: bool = False,
        score: _router.Score = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        use_selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        shared_features: int = 0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Callable[..., Any] = _LECUN_NORMAL,
        precision: lax.PrecisionLike = None,
        fp8: _fp8.Recipe = False,
        rngs: nnx.Rngs,
    ) -> None:
        _check(num_experts, top_k, score, num_groups, top_groups)
        if glu and shared_features:
            raise ValueError(
                "MoE: a shared expert is a GatedMLP, which takes no glu; leave out "
                "shared_features, and then set the layer's `shared` to a module of your own."
            )
        self.num_experts, self.top_k = num_experts, top_k
        self.activation, self.glu, self.precision = activation, glu, precision
        self.score, self.normalize, self.scale = score, normalize, scale
        self.num_groups, self.top_groups = num_groups, top_groups
        self.fp8 = _fp8.checked("MoE", fp8)
        layer: Any = {"param_dtype": param_dtype, "kernel_init": kernel_init, "rngs": rngs}
        layer["use_bias"] = use_bias
        self.router = Linear(
            in_features, num_experts, dtype=jnp.float32, precision="highest", **layer
        )
        self.gate = Experts(num_experts, in_features, hidden_features, dtype=dtype, **layer)
        self.up = Experts(num_experts, in_features, hidden_features, dtype=dtype, **layer)
        self.down = Experts(num_experts, hidden_features, in_features, dtype=dtype, **layer)
        self.selection_bias = nnx.data(
            nnx.Variable(jnp.zeros(num_experts, jnp.float32)) if use_selection_bias else None
        )
        layer |= {"activation": activation, "dtype": dtype, "precision": precision, "fp8": fp8}
        self.shared = nnx.data(
            GatedMLP(in_features, shared_features, **layer) if shared_features else None
        )

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        return_logits: bool = False,
        mask: jax.Array | None = None,
    ) -> Any:
        """`[..., in_features]`; with `return_logits`, also the router's `[..., num_experts]`.

        Tokens where `mask`, `[...]`, is false are padding: they visit no expert, and give zeros.
        """
        if inputs.shape[-1:] != (self.up.in_features,):
            raise ValueError(
                f"MoE: the input has shape {inputs.shape}; its last axis must be in_features, "
                f"{self.up.in_features}."
            )
        spec, is_real = spec_of(inputs), _per_token(mask, inputs)
        inputs = inputs if mask is None else jnp.where(is_real, inputs, 0)
        by_token = None if spec is None else jax.P(*tuple(spec)[:-1], None)
        logits = _router.logits_of(self.router, inputs, by_token)
        x, arrays = inputs, {}
        for name, layer in (("gate", self.gate), ("up", self.up), ("down", self.down)):
            x, arrays[f"w_{name}"] = layer.promote_dtype((x, layer.kernel[...]), dtype=layer.dtype)
            arrays[f"b_{name}"] = None if layer.bias is None else layer.bias[...]
        choices = self._choices(logits)
        keywords: Any = {"activation": self.activation, "glu": self.glu, **arrays}
        weights = self._rule.weights(logits, choices)
        choices = choices if mask is None else jnp.where(is_real, choices, -1)
        if not self.fp8 or any(isinstance(w, jtile.QuantizedArray) for w in arrays.values()):
            outputs = jtile.moe(x, choices, weights, precision=self.precision, **keywords)
        else:
            network = _fp8.Network(self.fp8, self.glu or gated_by(self.activation), self.precision)
            layers = [(arrays[f"w_{name}"], arrays[f"b_{name}"]) for name in ("gate", "up", "down")]
            outputs = _fp8_experts.moe(network, x, choices, weights, layers)
        if self.shared is not None:
            outputs += self.shared(inputs) if spec is None else self.shared(inputs, by_token)
            outputs = outputs if mask is None else jnp.where(is_real, outputs, 0)
        outputs = outputs if out_sharding is None else jax.reshard(outputs, out_sharding)
        return (outputs, logits) if return_logits else outputs

    def loads(self, logits: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """`[num_experts]`: how many tokens chose each, of those where `mask`, `[...]`, is true."""
        if logits.shape[-1:] != (self.num_experts,):
            raise ValueError(
                f"MoE: the logits have shape {logits.shape}; give [..., {self.num_experts}], the "
                "second result of a call with return_logits=True."
            )
        chosen = _router.masks(self._choices(logits), self.num_experts)
        if mask is not None:
            chosen &= _per_token(mask, logits)[..., None]
        return chosen.sum(range(logits.ndim), jnp.int32)

    def balance_loss(self, logits: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """The load-balancing loss, which is 1 for an even load.

        It is `num_experts * sum(share * probability)`, of each expert's share of the choices and
        its mean normalised score. Tokens where `mask`, `[...]`, is false do not count.
        """
        counted, loads = jnp.ones_like(logits, bool), self.loads(logits, mask)
        if mask is not None:
            counted &= jnp.asarray(mask, bool)[..., None]
        logits, tokens = jnp.where(counted, logits, 0), range(logits.ndim - 1)
        count = jnp.maximum(counted.sum(tokens, logits.dtype), 1)
        share = loads.astype(logits.dtype) / (count * self.top_k)
        probability = jnp.where(counted, self._rule.shares(logits), 0).sum(tokens) / count
        return self.num_experts * (share * probability).sum()

    @property
    def _rule(self) -> _router.Rule:
        return _router.Rule(
            self.top_k, self.normalize, self.score, self.num_groups, self.top_groups, self.scale
        )

    def _choices(self, logits: jax.Array) -> jax.Array:
        bias = None if self.selection_bias is None else self.selection_bias[...]
        return self._rule.choices(logits, bias)


def _per_token(mask: Any, x: jax.Array) -> Any:
    """A mask of the tokens of `x`, with an axis for their features."""
    if mask is None:
        return True
    pairs = zip(jnp.shape(mask)[::-1], x.shape[-2::-1], strict=False)
    if jnp.ndim(mask) >= x.ndim or any(n not in (1, size) for n, size in pairs):
        raise ValueError(
            f"MoE: mask has shape {jnp.shape(mask)}; give one for each token, {x.shape[:-1]}."
        )
    return lax.broadcast_to_rank(jnp.asarray(mask, bool), x.ndim - 1)[..., None]


def _check(experts: int, top_k: int, score: str, groups: int, top_groups: int) -> None:
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"MoE: score is {score!r}; give 'softmax' or 'sigmoid'.")
    if not 1 <= top_groups <= groups or experts % groups:
        raise ValueError(
            f"MoE: top_groups is {top_groups}, num_groups is {groups} and num_experts is "
            f"{experts}; num_groups must divide num_experts, and be top_groups or more."
        )
    if not 1 <= top_k <= experts // groups * top_groups:
        among = "num_experts" if top_groups == groups else "the experts in top_groups groups"
        raise ValueError(
            f"MoE: top_k is {top_k} and num_experts is {experts}; top_k must be from 1 to {among}."
        )
