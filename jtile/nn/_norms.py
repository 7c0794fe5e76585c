"""Flax's norms on jtile's kernels, so checkpoints are the same."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jtile


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm`, whose variance is always taken of centred values.

    With a `mask`, an `axis_name`, or axes other than the last, Flax's own code runs.
    """

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not _is_served(self, x, mask):
            return super().__call__(x, mask=mask)
        return _normalised(jtile.layer_norm, self, x, self.scale, self.bias)


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm`. It leaves to Flax's own code what `LayerNorm` does."""

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        if not _is_served(self, x, mask):
            return super().__call__(x, mask)
        return _normalised(jtile.rms_norm, self, x, self.scale)


def _is_served(layer: Any, x: jax.Array, mask: Any) -> bool:
    axes = (np.atleast_1d(each).tolist() for each in (layer.reduction_axes, layer.feature_axes))
    is_last = all(each in ([-1], [jnp.ndim(x) - 1]) for each in axes)
    return is_last and mask is None and layer.axis_name is None and not jnp.iscomplexobj(x)


def _normalised(norm: Any, layer: Any, x: jax.Array, *parameters: Any) -> jax.Array:
    given = (x, *(None if each is None else each[...] for each in parameters))
    promoted = layer.promote_dtype(given, dtype=layer.dtype)
    # The kernel widens x itself, so a cast that loses nothing need not be a pass over memory.
    is_wider = jnp.promote_types(jnp.result_type(x), promoted[0].dtype) == promoted[0].dtype
    x = x if is_wider and jnp.issubdtype(jnp.result_type(x), jnp.floating) else promoted[0]
    return norm(x, *promoted[1:], epsilon=layer.epsilon, out_dtype=promoted[0].dtype)
