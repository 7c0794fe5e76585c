"""Quantising and `dequantize`, in plain JAX."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jtile._quantized import formats
from jtile._quantized.array import QuantizedArray
from jtile._quantized.formats import FORMATS, Block
from jtile._quantized.schemes import Scheme, pack
from pallas_kernels.space import codes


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


def locally(x: jax.Array, scheme: Scheme, zero_point: bool) -> QuantizedArray:
    """`encode`, sharded as `x` is. Under `jit`, automatic axes are left to XLA."""
    make = functools.partial(encode, scheme=scheme, zero_point=zero_point)
    sharding = jax.typeof(x).sharding
    if not isinstance(x, jax.core.Tracer) and isinstance(x.sharding, NamedSharding):
        sharding = x.sharding
    if sharding.mesh.explicit_axes:
        return _automatically(make, x, abstract(x.shape, scheme, zero_point).shardings(sharding))
    q = make(x)
    is_placed = isinstance(sharding.mesh, Mesh) and not isinstance(q._codes, jax.core.Tracer)
    return jax.device_put(q, q.shardings(sharding)) if is_placed else q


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


def peaks(x: jax.Array, block: Block) -> jax.Array:
    return _per_block(jnp.max, jnp.abs(x.astype(jnp.float32)), block)


def _spread(scales: jax.Array, block: Block, shape: Sequence[int]) -> jax.Array:
    """Repeats each scale over its block, but not along axes where it broadcasts."""
    for dim, extent in enumerate(formats.full(block, len(shape))):
        if extent is not None and extent > 1 and scales.shape[dim] > 1:
            scales = lax.slice_in_dim(jnp.repeat(scales, extent, dim), 0, shape[dim], axis=dim)
    return scales


@functools.partial(jax.jit, static_argnames=("scheme", "zero_point"))
def encode(x: jax.Array, scheme: Scheme, zero_point: bool, peak: Any = None) -> QuantizedArray:
    """`peak` has the blocks' largest magnitudes, if `x` holds only a part of each."""
    format, block = FORMATS[scheme.format], scheme.block
    code, x = format.code, lax.stop_gradient(x).astype(jnp.float32)
    # Kernels multiply narrow codes by their scales in bfloat16, which is then exact to match.
    is_narrow = code.bits < 8 and scheme.dtype == jnp.bfloat16
    dtype = format.scale or (jnp.bfloat16 if is_narrow else jnp.float32)
    tensor = zeros = low = None
    peak = peaks(x, block) if peak is None else peak
    if format.has_tensor_scale:
        finite = jnp.where(jnp.isfinite(peak), peak, 0)  # One bad block must not spoil the rest.
        largest = _per_block(jnp.max, finite, scheme.tensor_block(x.ndim))
        tensor = code.scale_for(largest / codes.E4M3.largest, jnp.float32)
        x, peak = x / tensor, peak / tensor
    if zero_point:
        low, high = (_per_block(reduce, x, block) for reduce in (jnp.min, jnp.max))
        peak = (high / 2 - low / 2) * (code.largest / (code.largest + 0.5))
    # On a GPU, XLA would drop a rounding to a narrow float that it sees widened again.
    scales = lax.optimization_barrier(code.scale_for(peak, dtype))
    step = codes.factor(scales)
    step = jnp.where(step == 0, 1, step)  # An fp8 scale that rounded to zero.
    x = x / _spread(step, block, x.shape)
    if low is not None:
        shift = jnp.clip(jnp.round(-low / step), 0, 2 * code.largest + 1) - code.largest - 1
        x, zeros = jnp.round(x) + _spread(shift, block, x.shape), shift.astype(dtype)
    scales = jnp.where(jnp.isfinite(peak), scales, scales if dtype == codes.EXPONENT else jnp.nan)
    scheme = dataclasses.replace(scheme, has_zeros=zero_point)
    numbers = lax.optimization_barrier(pack(code.encode(x), scheme))
    return QuantizedArray(scheme, numbers, scales, zeros, tensor)


@jax.jit
def _dequantize(q: QuantizedArray) -> jax.Array:
    x = q.values
    if q.zero_points is not None:
        x -= _spread(q.zero_points, q.block, q.shape)
    x *= _spread(q.scales, q.block, q.shape)
    return (x if q.tensor_scale is None else x * q.tensor_scale).astype(q.dtype)
