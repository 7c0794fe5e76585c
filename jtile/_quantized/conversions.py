"""`quantize` and `dequantize`, and quantised arrays from values made elsewhere. All plain JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile._quantized import formats
from jtile._quantized.array import QuantizedArray, Scheme, require_floating
from jtile._quantized.formats import FORMATS, Block, BlockLike
from pallas_kernels.space import codes


def quantize(
    x: ArrayLike,
    format: str,
    *,
    block: BlockLike = None,
    axis: int = -2,
    zero_point: bool = False,
) -> QuantizedArray:
    """Rounds `x` to the nearest codes of a format, scaled to the largest magnitude in each block.

    No gradient flows to `x`. A block that holds an infinity or a NaN comes back as NaN.

    Args:
        x: A floating array.
        format: "int8", "int4", "int2", "nf4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4" or "nvfp4".
        block: How many elements along `axis` share a scale: None for all of them, or for the block
            that the format defines. A tuple gives the extents along the last axes, so that
            `(None, None)` is one scale for each matrix.
        axis: The axis that products will contract: -2 for weights `[k, n]`, -1 for activations.
        zero_point: For the int formats: fits each block's own range, and not one around zero.
    """
    if isinstance(x, QuantizedArray):
        raise TypeError("quantize: the array is already quantised; dequantize it first.")
    x = jnp.asarray(x)
    scheme = scheme_of("quantize", format, block, axis, x.shape, x.dtype)
    if zero_point:
        _require_integers("quantize", format)
    return _locally(x, scheme, bool(zero_point))


def dequantize(q: QuantizedArray, dtype: DTypeLike | None = None) -> jax.Array:
    """The array that `q` stands for, computed in float32 and rounded to `dtype` or `q.dtype`."""
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"dequantize: got a {type(q).__name__}; give a jtile.QuantizedArray.")
    q = q if dtype is None else q.astype(dtype)
    sharding = jax.typeof(q._codes).sharding
    if not sharding.mesh.explicit_axes:
        return _dequantize(q)
    spec = jax.P(*(sharding.spec[q._order.index(dim)] for dim in range(q.ndim)))
    return _automatically(_dequantize, q, sharding.update(spec=spec))


def scheme_of(
    call: str, format: str, block: BlockLike, axis: int, shape: Sequence[int], dtype: Any
) -> Scheme:
    code, axis = formats.named(call, format).code, formats.from_the_end(call, axis, shape)
    extents = formats.block_of(call, format, block, axis, shape)
    return Scheme(format, axis, extents, -shape[axis] % code.group, require_floating(call, dtype))


def _require_integers(call: str, format: str) -> None:
    if not FORMATS[format].code.is_integer:
        raise ValueError(f"{call}: {format} has no zero points; only int8, int4 and int2 do.")


def _locally(x: jax.Array, scheme: Scheme, zero_point: bool) -> QuantizedArray:
    """`encode`, sharded as `x` is on an explicit mesh."""
    make = functools.partial(encode, scheme=scheme, zero_point=zero_point)
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return make(x)
    return _automatically(make, x, abstract(x.shape, scheme, zero_point).shardings(sharding))


@functools.lru_cache(maxsize=256)
def abstract(shape: tuple[int, ...], scheme: Scheme, zero_point: bool = False) -> QuantizedArray:
    """The type of what `quantize` gives."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return encode.eval_shape(jax.ShapeDtypeStruct(shape, scheme.dtype), scheme, zero_point)


def _automatically(function: Callable[[Any], Any], argument: Any, shardings: Any) -> Any:
    """Blocks need not line up with shards, so XLA is left to work out what must move."""
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    run: Any = jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)
    return run(argument)


def _per_block(reduce: Callable[..., jax.Array], x: jax.Array, block: Block) -> jax.Array:
    """Reduces each block together with a zero."""
    counts, pairs = formats.scales_shape(x.shape, block), []
    for count, extent, size in zip(counts, formats.full(block, x.ndim), x.shape, strict=True):
        pairs.append((count, extent if count > 1 else size * count))
    x = jnp.pad(x, [(0, a * b - size) for (a, b), size in zip(pairs, x.shape, strict=True)])
    return reduce(x.reshape(sum(pairs, ())), axis=range(1, 2 * x.ndim, 2), initial=0)


def _spread(scales: jax.Array, block: Block, shape: Sequence[int]) -> jax.Array:
    """Repeats each scale over its block, but not along axes where it broadcasts."""
    for dim, extent in enumerate(formats.full(block, len(shape))):
        if extent is not None and extent > 1 and scales.shape[dim] > 1:
            scales = lax.slice_in_dim(jnp.repeat(scales, extent, dim), 0, shape[dim], axis=dim)
    return scales


def _whole(scheme: Scheme, rank: int) -> Block:
    return (None,) * min(rank, max(2, -scheme.axis))


@functools.partial(jax.jit, static_argnames=("scheme", "zero_point"))
def encode(x: jax.Array, scheme: Scheme, zero_point: bool) -> QuantizedArray:
    format, block = FORMATS[scheme.format], scheme.block
    code, x = format.code, lax.stop_gradient(x).astype(jnp.float32)
    # Kernels multiply narrow codes by their scales in bfloat16, which is then exact to match.
    is_narrow = code.bits < 8 and scheme.dtype == jnp.bfloat16
    dtype = format.scale or (jnp.bfloat16 if is_narrow else jnp.float32)
    tensor = zeros = None
    peak = _per_block(jnp.max, jnp.abs(x), block)
    if format.has_tensor_scale:
        largest = _per_block(jnp.max, peak, _whole(scheme, x.ndim))
        tensor = code.scale_for(largest / codes.E4M3.largest, jnp.float32)
        x, peak = x / tensor, peak / tensor
    if zero_point:
        low, high = (_per_block(reduce, x, block) for reduce in (jnp.min, jnp.max))
        peak = (high / 2 - low / 2) * (code.largest / (code.largest + 0.5))
    scales = code.scale_for(peak, dtype)
    step = codes.factor(scales)
    step = jnp.where(step == 0, 1, step)  # An fp8 scale that rounded to zero.
    x = x / _spread(step, block, x.shape)
    if zero_point:
        shift = jnp.clip(jnp.round(-low / step), 0, 2 * code.largest + 1) - code.largest - 1
        x, zeros = jnp.round(x) + _spread(shift, block, x.shape), shift.astype(dtype)
    scales = jnp.where(jnp.isfinite(peak), scales, scales if dtype == codes.EXPONENT else jnp.nan)
    return QuantizedArray(scheme, pack(code.encode(x), scheme), scales, zeros, tensor)


@functools.partial(jax.jit, static_argnames="scheme")
def pack(encoded: jax.Array, scheme: Scheme) -> jax.Array:
    code = FORMATS[scheme.format].code
    if scheme.padding:
        widths = [(0, 0)] * encoded.ndim
        widths[scheme.axis] = (0, scheme.padding)
        encoded = jnp.pad(encoded, widths, constant_values=code.numbers.index(0))
    return code.pack(encoded, scheme.axis).transpose(
        codes.stored_order(code, scheme.axis, encoded.ndim)
    )


@jax.jit
def _dequantize(q: QuantizedArray) -> jax.Array:
    x = q.values
    if q.zero_points is not None:
        x -= _spread(q.zero_points, q.block, q.shape)
    x *= _spread(q.scales, q.block, q.shape)
    return (x if q.tensor_scale is None else x * q.tensor_scale).astype(q.dtype)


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
) -> QuantizedArray:
    call, values, scales = "from_values", jnp.asarray(values), jnp.asarray(scales)
    format, is_wide = formats.named(call, name), scales.dtype.itemsize > 1
    if dtype is None:
        dtype = scales.dtype if is_wide and not format.scale else jnp.bfloat16
    if not scales.ndim and block is None and not format.block:
        block = (None,) * min(values.ndim, 2)
    scheme = scheme_of(call, name, block, axis, values.shape, dtype)
    if zeros is not None:
        _require_integers(call, name)
    if (tensor is not None) > format.has_tensor_scale:
        raise ValueError(f"{call}: {name} has no tensor_scale; multiply it into the scales.")
    if signed is None:
        signed = zeros is None and not jnp.issubdtype(values.dtype, jnp.unsignedinteger)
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
        tensor = _shaped("tensor_scale", tensor, values.shape, _whole(scheme, values.ndim))
    stored = pack(_as_codes(values, name, offset), scheme)
    return QuantizedArray(scheme, stored, scales, zeros, tensor)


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
