"""The layer of Mamba-2 and of Nemotron-H."""

from __future__ import annotations

import math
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


class Mamba2(_mixer.Mixer):
    """A projection, a short causal convolution, `jtile.linear_attention`, and a gated norm.

    Args:
        in_features: The size of the last axis of the input and of the output.
        num_heads: How many heads there are.
        head_dim: The size of each.
        state_size: The size of B and C, which are the keys and the queries.
        num_groups: How many B and C there are. Each group of heads is also normalised by itself.
        conv_size: How many tokens the convolution sees.
        use_conv_bias: Whether it has a bias.
        dt_limit: The least and the most of a step.
        epsilon: Of the gated norm.
        decode: Whether calls go on from the cache, and update it. See `init_cache`.
        param_dtype: The dtype of the parameters. `A_log`, `dt_bias` and `D` are always float32.
        rngs: For initialising the parameters.
        linear: Keywords for the projections, such as `dtype`. The kernels need 16 bits.
    """

    def __init__(
        self,
        in_features: int,
        *,
        num_heads: int,
        head_dim: int = 64,
        state_size: int = 128,
        num_groups: int = 1,
        conv_size: int = 4,
        use_conv_bias: bool = True,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        epsilon: float = 1e-5,
        decode: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
        **linear: Any,
    ) -> None:
        super().__init__(num_groups, num_heads, (state_size, head_dim), decode, rngs)
        if np.shape(dt_limit) != (2,) or not dt_limit[0] <= dt_limit[1]:
            raise ValueError(f"Mamba2: dt_limit is {dt_limit!r}; give (least, most).")
        own, inner = num_heads // num_groups, num_heads * head_dim
        # Of a group's z, x, B, C and dt.
        self._widths = own * head_dim, own * head_dim, state_size, state_size, own
        self.dt_limit, self.epsilon = tuple(dt_limit), epsilon
        linear = {"use_bias": False, "param_dtype": param_dtype, "rngs": rngs, **linear}
        self.in_proj = Linear(in_features, num_groups * sum(self._widths), **linear)
        mixed = num_groups * sum(self._widths[1:4])
        self.conv = _mixer.CausalConv(conv_size, mixed, use_conv_bias, param_dtype, rngs)
        self.D = nnx.Param(jnp.ones(num_heads, jnp.float32))
        self.norm_scale = nnx.Param(jnp.ones(inner, param_dtype))
        self.out_proj = Linear(inner, in_features, **linear)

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
        gate, *mixed, own = self._widths
        projected = _mixer.grouped(self.in_proj(inputs), self._groups)
        z, xbc, dt = _mixer.split(projected, (gate, sum(mixed), own))
        x, keys, queries = _mixer.split(call.convolve(self.conv, xbc), mixed)
        x = _mixer.heads(x, self._state_shape[1]).astype(jnp.float32)
        steps = jnp.clip(self._steps(dt), *self.dt_limit)
        values, g = (x * steps[..., None]).astype(z.dtype), self._log_decays(steps)
        out = call.recur(jtile.linear_attention, g, q=queries, k=keys, v=values, scale=1.0)
        out = out.astype(jnp.float32) + self.D[...][None, None, :, None] * x
        out = _mixer.heads(out, gate) * jax.nn.silu(z.astype(jnp.float32))
        out = _mixer.flat(_mixer.normalised(out, self.epsilon)) * self.norm_scale[...][None, None]
        return self.out_proj(out.astype(z.dtype), out_sharding=out_sharding)

    def load_checkpoint(self, tensors: Mapping[str, ArrayLike]) -> None:
        """Sets the parameters from one layer's tensors in Mamba-2 or Nemotron-H, by their names."""
        widths = {"in_proj": self._widths, "conv1d": self._widths[1:4]}
        own = {name: np.asarray(x) for name, x in tensors.items()}
        for name in own:
            if (module := name.partition(".")[0]) in widths:
                own[name] = self._by_groups(own[name], widths[module])
        self._load(own)
