"""Flax's norms on jtile's kernels, so checkpoints are the same."""

from __future__ import annotations

import functools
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

    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> Any:
        """With a `residual`, it gives the norm of `x + residual`, and that sum."""
        if not _is_served(self, x, mask):
            return _by_flax(functools.partial(super().__call__, mask=mask), x, residual)
        return _normalised(jtile.layer_norm, self, x, residual, self.scale, self.bias)


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm`. It takes `residual`, and leaves to Flax's own code, as `LayerNorm` does."""

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, *, residual: jax.Array | None = None
    ) -> Any:
        if not _is_served(self, x, mask):
            return _by_flax(functools.partial(super().__call__, mask=mask), x, residual)
        return _normalised(jtile.rms_norm, self, x, residual, self.scale)


def _by_flax(norm: Any, x: jax.Array, residual: jax.Array | None) -> Any:
    return norm(x) if residual is None else (norm(total := x + residual), total)


def _is_served(layer: Any, x: jax.Array, mask: Any) -> bool:
    axes = (np.atleast_1d(each).tolist() for each in (layer.reduction_axes, layer.feature_axes))
    is_last = all(each in ([-1], [jnp.ndim(x) - 1]) for each in axes)
    return is_last and mask is None and layer.axis_name is None and not jnp.iscomplexobj(x)


def _normalised(norm: Any, layer: Any, x: jax.Array, residual: Any, *parameters: Any) -> Any:
    given = (x, *(None if each is None else each[...] for each in parameters))
    promoted = layer.promote_dtype(given, dtype=layer.dtype)
    # The kernel widens x itself, so a cast that loses nothing need not be a pass over memory.
    is_wider = jnp.promote_types(jnp.result_type(x), promoted[0].dtype) == promoted[0].dtype
    is_kept = residual is not None or (
        is_wider and jnp.issubdtype(jnp.result_type(x), jnp.floating)
    )
    options = {"residual": residual, "epsilon": layer.epsilon, "out_dtype": promoted[0].dtype}
    return norm(x if is_kept else promoted[0], *promoted[1:], **options)
