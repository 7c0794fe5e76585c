"""The linear-attention layer of Qwen3-Next and Qwen3.5."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import jtile
from jtile.nn import _mixer
from jtile.nn._linear import Linear


class GatedDeltaNet(_mixer.Mixer):
    """Projections, a short causal convolution, `jtile.gated_delta_rule`, and a gated norm.

    Args:
        in_features: The size of the last axis of the input and of the output.
        num_heads: How many heads of queries and keys there are.
        num_value_heads: A multiple of that; by default the same.
        key_dim: The size of a head's queries and keys.
        value_dim: The size of a head's values.
        conv_size: How many tokens the convolution sees.
        epsilon: Of the gated norm.
        decode: Whether calls go on from the cache, and update it. See `init_cache`.
        param_dtype: The dtype of the parameters. `A_log` and `dt_bias` are always float32.
        rngs: For initialising the parameters.
        linear: Keywords for the projections, such as `dtype`. The kernels need 16 bits.
    """

    def __init__(
        self,
        in_features: int,
        *,
        num_heads: int,
        num_value_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        conv_size: int = 4,
        epsilon: float = 1e-6,
        decode: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
        **linear: Any,
    ) -> None:
        heads = num_heads if num_value_heads is None else num_value_heads
        super().__init__(num_heads, heads, (key_dim, value_dim), decode, rngs)
        self._widths = key_dim, key_dim, heads // num_heads * value_dim  # Of a group's q, k and v.
        mixed, values = num_heads * sum(self._widths), heads * value_dim
        linear = {"use_bias": False, "param_dtype": param_dtype, "rngs": rngs, **linear}
        self.in_proj_qkvz = Linear(in_features, mixed + values, **linear)
        self.in_proj_ba = Linear(in_features, 2 * heads, **linear)
        self.conv = _mixer.CausalConv(conv_size, mixed, False, param_dtype, rngs)
        self.norm_scale, self.epsilon = nnx.Param(jnp.ones(value_dim, param_dtype)), epsilon
        self.out_proj = Linear(values, in_features, **linear)

    def __call__(
        self,
        inputs: jax.Array,
        *,
        segment_ids: ArrayLike | None = None,
        decode: bool | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        """On `[batch, length, features]`. Nothing passes from one segment to the next."""
        call = self._begin(inputs, segment_ids, decode)
        qkvz = _mixer.grouped(self.in_proj_qkvz(inputs), self._groups)
        b, a = jnp.split(_mixer.grouped(self.in_proj_ba(inputs), self._groups), 2, axis=-1)
        qkv, z = _mixer.split(qkvz, (sum(self._widths), self._widths[2]))
        q, k, v = _mixer.split(call.convolve(self.conv, qkv), self._widths)
        v, z = (_mixer.heads(x, self._state_shape[1]) for x in (v, z))
        g, beta = self._log_decays(self._steps(a)), jax.nn.sigmoid(_mixer.flat(b))
        out = call.recur(jtile.gated_delta_rule, g, q=q, k=k, v=v, beta=beta, normalize_qk=True)
        scale = self.norm_scale[...][None, None, None]
        out = _mixer.normalised(out, self.epsilon) * scale * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj(_mixer.flat(out.astype(v.dtype)), out_sharding=out_sharding)

    def load_checkpoint(self, tensors: Mapping[str, ArrayLike]) -> None:
        """Sets the parameters from one layer's tensors in Qwen3-Next or Qwen3.5, by their names."""
        own = {name: np.asarray(x) for name, x in tensors.items()}
        for name in {"in_proj_qkv.weight", "conv1d.weight"} & own.keys():
            own[name] = self._by_groups(own[name], self._widths)
        for parts in (("qkv", "z"), ("b", "a")):  # Qwen3.5 keeps these apart.
            if own.keys() >= set(names := [f"in_proj_{part}.weight" for part in parts]):
                own[f"in_proj_{''.join(parts)}.weight"] = self._side_by_side(*map(own.pop, names))
        self._load(own)
