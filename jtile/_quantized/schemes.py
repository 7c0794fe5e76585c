"""What is static about a quantised array, and how its codes are laid out for the kernels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._quantized import formats
from jtile._quantized.formats import FORMATS, Block, BlockLike
from pallas_kernels.space import codes
from pallas_kernels.space.codes import Code

type Parts = tuple[Any, ...]  # The codes, scales, zero points and tensor scale.

# In the names of the leaves, so that no checkpoint opens as another layout, format or block.
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Scheme:
    """All that is static about a quantised array. `padding` codes fill up its last group."""

    format: str
    axis: int
    block: Block
    padding: int
    dtype: np.dtype
    has_zeros: bool = False

    @property
    def code(self) -> Code:
        return FORMATS[self.format].code

    def tensor_block(self, rank: int) -> Block:
        """What shares a tensor scale: a matrix, or all the axes from `axis` on."""
        return (None,) * min(rank, max(2, -self.axis))

    def __str__(self) -> str:
        block = "x".join(str(extent or "all") for extent in self.block)
        # Orbax skips a leaf that is None on either side, so zero points must show in the name.
        format = self.format + "_asymmetric" * self.has_zeros
        return f"v{VERSION}_{format}_axis{self.axis}_block{block}_pad{self.padding}"


def scheme_of(
    call: str, format: str, block: BlockLike, axis: int, shape: Sequence[int], dtype: Any
) -> Scheme:
    code, axis = formats.named(call, format).code, formats.from_the_end(call, axis, shape)
    extents = formats.block_of(call, format, block, axis, shape)
    return Scheme(format, axis, extents, -shape[axis] % code.group, require_floating(call, dtype))


def require_integers(call: str, format: str) -> None:
    if not FORMATS[format].code.is_integer:
        raise ValueError(f"{call}: {format} has no zero points; only int8, int4 and int2 do.")


def require_floating(call: str, dtype: Any) -> np.dtype:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise TypeError(
            f"{call}: a quantised array cannot stand for {dtype}; use bfloat16, float16 or float32."
        )
    return dtype


def pack(encoded: jax.Array, scheme: Scheme) -> jax.Array:
    """Stores one code for each element."""
    return _pack(whole_along(encoded, scheme.axis) if scheme.code.numbers else encoded, scheme)


@functools.partial(jax.jit, static_argnames="scheme")
def _pack(encoded: jax.Array, scheme: Scheme) -> jax.Array:
    code = scheme.code
    if scheme.padding:
        widths = [(0, 0)] * encoded.ndim
        widths[scheme.axis] = (0, scheme.padding)
        encoded = jnp.pad(encoded, widths, constant_values=code.numbers.index(0))
    return code.pack(encoded, scheme.axis).transpose(
        codes.stored_order(code, scheme.axis, encoded.ndim)
    )


def unpack(stored: jax.Array, scheme: Scheme, rank: int) -> jax.Array:
    """The inverse of `pack`."""
    code, axis = scheme.code, scheme.axis % rank
    if not code.numbers:
        return jnp.moveaxis(stored, -1, axis)
    unpacked = code.unpack(whole_along(stored, axis), axis)
    return lax.slice_in_dim(unpacked, 0, unpacked.shape[axis] - scheme.padding, axis=axis)


def whole_along(x: jax.Array, axis: int) -> jax.Array:
    """Gathers an axis that an explicit mesh splits, so that it can be padded and regrouped."""
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is None:
        return x
    spec = jax.P(*(None if dim == axis % x.ndim else n for dim, n in enumerate(sharding.spec)))
    placed: Any = sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return jax.reshard(x, placed.update(spec=spec))
