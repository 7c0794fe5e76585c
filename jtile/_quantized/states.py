"""The stored form of a quantised array, which owes nothing to any kernel.

Codes are bit patterns in row-major order, the first in a byte's low bits; a row ends on a whole
byte. Integers of fewer than 8 bits count up from their lowest value. Scales are bit patterns too,
in unsigned integers, since NumPy's files have no bfloat16 or fp8.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._quantized import formats, schemes
from jtile._quantized.formats import FORMATS
from jtile._quantized.schemes import VERSION, Parts, Scheme
from pallas_kernels.space.indices import cdiv

_SCALES = ("scales", "zero_points", "tensor_scale")


def to_state(scheme: Scheme, shape: Sequence[int], parts: Parts) -> dict[str, Any]:
    scales = {name: x for name, x in zip(_SCALES, parts[1:], strict=True) if x is not None}
    header = {
        "version": VERSION,
        "format": scheme.format,
        "shape": shape,
        "axis": scheme.axis,
        "block": formats.full(scheme.block, len(shape)),
        "dtype": scheme.dtype.name,
        "parts": {name: x.dtype.name for name, x in scales.items()},
    }
    # As bytes, the header is an array like the rest, which any checkpointer can hold.
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    patterns = {name: x.view(_unsigned(x.dtype)) for name, x in scales.items()}
    return {"header": text, "codes": _to_bytes(parts[0], scheme), **patterns}


def from_state(state: Mapping[str, Any]) -> tuple[Scheme, Parts]:
    try:
        header = json.loads(np.asarray(state["header"], np.uint8).tobytes())
        version = header["version"]
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            "from_state: this is not a result of QuantizedArray.to_state, or its header is "
            "damaged; restore all that to_state gave."
        ) from None
    if version != VERSION:
        raise ValueError(
            f"from_state: the array was stored in version {version} of the format, and "
            f"this jtile reads version {VERSION}; upgrade jtile."
        )
    described = (header[key] for key in ("format", "block", "axis", "shape", "dtype"))
    scheme, shape = schemes.scheme_of("from_state", *described), header["shape"]
    scheme = dataclasses.replace(scheme, has_zeros="zero_points" in header["parts"])
    arrays = {name: jnp.asarray(state[name]) for name in ("codes", *_SCALES) if name in state}
    found = {name: x.shape for name, x in arrays.items()}
    if found != (wanted := _shapes(scheme, shape)):
        raise ValueError(
            f"from_state: the header describes arrays of shapes {wanted}, and the state holds "
            f"{found}; restore all that to_state gave."
        )
    for name, dtype in {"codes": "uint8", **header["parts"]}.items():
        if arrays[name].dtype != _unsigned(dtype):
            raise TypeError(
                f"from_state: the {name} are {arrays[name].dtype}, and were stored as "
                f"{_unsigned(dtype)}; restore them without a cast."
            )
        arrays[name] = arrays[name].view(jnp.dtype(dtype))
    return scheme, (_from_bytes(arrays["codes"], scheme, shape[-1]), *map(arrays.get, _SCALES))


def _unsigned(dtype: Any) -> np.dtype:
    return np.dtype(f"u{jnp.dtype(dtype).itemsize}")


def _shapes(scheme: Scheme, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
    blocks = {"scales": scheme.block}
    if scheme.has_zeros:
        blocks["zero_points"] = scheme.block
    if FORMATS[scheme.format].has_tensor_scale:
        blocks["tensor_scale"] = scheme.tensor_block(len(shape))
    scales = {name: formats.scales_shape(shape, block) for name, block in blocks.items()}
    return {"codes": (*shape[:-1], cdiv(shape[-1] * scheme.code.bits, 8)), **scales}


@functools.partial(jax.jit, static_argnames="scheme")
def _to_bytes(stored: jax.Array, scheme: Scheme) -> jax.Array:
    patterns, bits = schemes.unpack(stored, scheme, stored.ndim), scheme.code.bits
    if bits == 8:
        return lax.bitcast_convert_type(patterns, jnp.uint8)
    (*rows, length), each = patterns.shape, 8 // bits
    patterns = schemes.whole_along(patterns, -1)
    patterns = jnp.pad(patterns, [(0, 0)] * len(rows) + [(0, -length % each)])
    patterns = patterns.reshape(*rows, cdiv(length, each), each)
    return (patterns << _shifts(bits, patterns.ndim)).sum(-1).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnames=("scheme", "length"))
def _from_bytes(stored: jax.Array, scheme: Scheme, length: int) -> jax.Array:
    code = scheme.code
    if code.bits == 8:
        return schemes.pack(lax.bitcast_convert_type(stored, code.dtype), scheme)
    wide = schemes.whole_along(stored, -1)[..., None].astype(jnp.int32)
    patterns = wide >> _shifts(code.bits, wide.ndim) & len(code.numbers) - 1
    return schemes.pack(lax.collapse(patterns, stored.ndim - 1)[..., :length], scheme)


def _shifts(bits: int, rank: int) -> np.ndarray:
    """Where each code lies in its byte, along the last axis."""
    return np.arange(0, 8, bits, dtype=np.int32).reshape(*[1] * (rank - 1), -1)
