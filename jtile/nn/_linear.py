"""Flax's own linear layers with jtile's products as their defaults, so checkpoints are the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jtile
from jtile.nn import _fp8
from jtile.nn._promotion import extended


class Linear(nnx.Linear):
    """`nnx.Linear`, with the bias added inside the kernel.

    With `fp8=True` or `fp8="block"` its forward and backward products are in fp8, with a scale for
    each row or for each block of 128; its parameters stay the same. The other arguments are those
    of `nnx.Linear`.
    """

    fp8: _fp8.Recipe

    def __init__(
        self, in_features: int, out_features: int, *, fp8: _fp8.Recipe = False, **linear: Any
    ) -> None:
        if linear.setdefault("dot_general", jtile.dot_general) is not jtile.dot_general and fp8:
            raise ValueError("Linear: fp8 brings its own products; leave out dot_general.")
        super().__init__(in_features, out_features, **linear)
        self.fp8, self.promote_dtype = _fp8.checked("Linear", fp8), extended(self.promote_dtype)

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        activation: Callable[..., Any] | None = None,
    ) -> jax.Array:
        """`activation(inputs @ kernel + bias)`, in one kernel. In fp8, XLA does the activation."""
        held = self.kernel.get_value() if isinstance(self.kernel, nnx.Param) else self.kernel
        if isinstance(held, jtile.QuantizedArray):
            raise TypeError("Linear: the kernel is quantised; wrap it in jtile.nn.QuantizedKernel.")
        if self.dot_general is not jtile.dot_general:
            outputs = super().__call__(inputs, out_sharding)
            return activation(outputs) if activation else outputs
        bias = None if self.bias is None else self.bias[...]
        inputs, kernel, bias = self.promote_dtype(
            (inputs, self.kernel[...], bias), dtype=self.dtype
        )
        dtype = self.preferred_element_type
        if dtype is not None and bias is not None:  # Flax adds the bias to a product of that dtype.
            dtype = jnp.promote_types(dtype, bias.dtype)
        keywords: Any = {
            "out_dtype": dtype,
            "precision": self.precision,
            "out_sharding": out_sharding,
        }
        if self.fp8:
            outputs = _fp8.Network(self.fp8, **keywords)(inputs, [(kernel, bias)])
            return activation(outputs) if activation else outputs
        return jtile.matmul(inputs, kernel, bias=bias, activation=activation, **keywords)


class LinearGeneral(nnx.LinearGeneral):
    """`nnx.LinearGeneral` on `jtile.dot_general`."""

    __init__: Any = functools.partialmethod(
        nnx.LinearGeneral.__init__, dot_general=jtile.dot_general
    )


class Einsum(nnx.Einsum):
    """`nnx.Einsum` on `jtile.einsum`."""

    __init__: Any = functools.partialmethod(nnx.Einsum.__init__, einsum_op=jtile.einsum)


class Conv(nnx.Conv):
    """`nnx.Conv` on `jtile.conv_general_dilated`."""

    __init__: Any = functools.partialmethod(
        nnx.Conv.__init__, conv_general_dilated=jtile.conv_general_dilated
    )
