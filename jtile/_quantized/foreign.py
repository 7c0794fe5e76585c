"""Checks and packs values that were quantised elsewhere."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile._quantized import formats
from jtile._quantized.formats import FORMATS, Block, BlockLike
from jtile._quantized.schemes import Parts, Scheme, pack, require_integers, scheme_of
from pallas_kernels.space import codes


def from_values(
    values: ArrayLike,
    scales: ArrayLike,
    name: str,
    block: BlockLike,
    axis: int,
    zeros: ArrayLike | None,
    tensor: ArrayLike | None,
    signed: bool | None,
    dtype: DTypeLike | None,
) -> tuple[Scheme, Parts]:
    """See `QuantizedArray.from_values`."""
    call, values, scales = "from_values", jnp.asarray(values), jnp.asarray(scales)
    format, is_wide = formats.named(call, name), scales.dtype.itemsize > 1
    if dtype is None:
        dtype = scales.dtype if is_wide and not format.scale else jnp.bfloat16
    if not scales.ndim and block is None and not format.block:
        block = (None,) * min(values.ndim, 2)
    scheme = scheme_of(call, name, block, axis, values.shape, dtype)
    if zeros is not None:
        require_integers(call, name)
        scheme = dataclasses.replace(scheme, has_zeros=True)
    if (tensor is not None) > format.has_tensor_scale:
        raise ValueError(f"{call}: {name} has no tensor_scale; multiply it into the scales.")
    if signed is None:
        signed = not jnp.issubdtype(
            values.dtype, jnp.unsignedinteger if zeros is None else jnp.integer
        )
    offset = 0 if signed or not format.code.is_integer else int(format.code.largest) + 1
    if offset and zeros is None:
        raise ValueError(f"{call}: unsigned values need zero_points; for symmetric ones, {offset}.")
    scales = _shaped("scales", _as_scales(scales, format), values.shape, scheme.block)
    if zeros is not None:
        zeros = _shaped("zero_points", jnp.asarray(zeros), values.shape, scheme.block)
        is_whole = jnp.issubdtype(zeros.dtype, jnp.integer)  # Exact in any scale's dtype.
        zeros = (zeros.astype(jnp.float32) - offset).astype(scales.dtype if is_whole else "float32")
    if format.has_tensor_scale:
        tensor = jnp.asarray(1 if tensor is None else tensor, jnp.float32)
        tensor = _shaped("tensor_scale", tensor, values.shape, scheme.tensor_block(values.ndim))
    stored = pack(_as_codes(values, name, offset), scheme)
    return scheme, (stored, scales, zeros, tensor)


def _shaped(name: str, x: jax.Array, shape: Sequence[int], block: Block) -> jax.Array:
    """`x` with one element for each block. Leading axes of extent 1 may be left out."""
    wanted = formats.scales_shape(shape, block)
    if x.ndim and (1,) * (len(wanted) - x.ndim) + x.shape != wanted:
        raise ValueError(
            f"from_values: {name} has shape {x.shape}, but values of shape {tuple(shape)} in "
            f"blocks of {formats.full(block, len(shape))} need {wanted}; check block= and axis=."
        )
    return jnp.broadcast_to(x, wanted)


def _require(condition: jax.Array, complaint: str) -> None:
    """Checks data, where it is not traced."""
    if not isinstance(condition, jax.core.Tracer) and not condition.all():
        raise ValueError(f"from_values: {complaint}.")


def _as_scales(scales: jax.Array, format: formats.Format) -> jax.Array:
    if format.scale == scales.dtype:
        return scales
    if not jnp.issubdtype(scales.dtype, jnp.floating):
        raise TypeError(f"from_values: the scales are {scales.dtype}; give floats.")
    if format.scale is None:
        return scales if scales.dtype.itemsize == 2 else scales.astype(jnp.float32)
    if format.scale == codes.EXPONENT:
        stored = lax.bitcast_convert_type(scales.astype(jnp.float8_e8m0fnu), codes.EXPONENT)
        kind = "powers of two"
    else:
        stored, kind = scales.astype(format.scale), "float8_e4m3fn numbers"
    exact = (codes.factor(stored) == scales.astype(jnp.float32)) | jnp.isnan(scales)
    _require(exact, f"this format's scales are {kind}, and some of these are not; round them")
    return stored


def _as_codes(values: jax.Array, name: str, offset: int) -> jax.Array:
    code, is_integer = FORMATS[name].code, jnp.issubdtype(values.dtype, jnp.integer)
    if values.dtype == code.dtype and not code.numbers and not offset:
        return values
    are_patterns = is_integer and code.numbers and not code.is_integer
    numbers = values.astype(jnp.float32) - offset
    encoded = values.astype(jnp.int32) if are_patterns else code.encode(numbers)
    exact = (encoded >> code.bits == 0) if are_patterns else code.decode(encoded) == numbers
    low, high = (
        (0, 2**code.bits - 1)
        if offset or are_patterns
        else (-code.largest - code.is_integer, code.largest)
    )
    _require(
        exact,
        f"some values are no codes of {name}, which here run from {low:g} to {high:g}; "
        "give one unpacked code for each element" + ", and check signed=" * code.is_integer,
    )
    return encoded
