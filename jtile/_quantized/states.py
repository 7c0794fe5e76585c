"""The stored form of a quantised array, which owes nothing to any kernel.

Codes are bit patterns in row-major order, the first in a byte's low bits; a row ends on a whole
byte. Integers of fewer than 8 bits count up from their lowest value.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._quantized import conversions
from jtile._quantized.array import VERSION, QuantizedArray
from jtile._quantized.formats import FORMATS

_SCALES = ("scales", "zero_points", "tensor_scale")


def to_state(q: QuantizedArray) -> dict[str, Any]:
    header = {
        "version": VERSION,
        "format": q.format,
        "shape": q.shape,
        "axis": q.axis,
        "block": q.block,
        "dtype": q.dtype.name,
    }
    scales = {name: x for name, x in zip(_SCALES, q._parts[1:], strict=True) if x is not None}
    # As bytes, the header is an array like the rest, which any checkpointer can hold.
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return {"header": text, "codes": _to_bytes(q), **scales}


@jax.jit
def _to_bytes(q: QuantizedArray) -> jax.Array:
    patterns, each = q._unpacked(), 8 // q._code.bits
    if each == 1:
        return lax.bitcast_convert_type(patterns, jnp.uint8)
    patterns = jnp.pad(patterns, [(0, 0)] * (q.ndim - 1) + [(0, -q.shape[-1] % each)])
    patterns = patterns.reshape(*q.shape[:-1], patterns.shape[-1] // each, each)
    return (patterns << q._code.bits * jnp.arange(each)).sum(-1).astype(jnp.uint8)


def from_state(state: Mapping[str, Any]) -> QuantizedArray:
    if not isinstance(state, Mapping) or not {"header", "codes", "scales"} <= state.keys():
        raise ValueError("from_state: this is not a result of QuantizedArray.to_state; pass one.")
    header = json.loads(np.asarray(state["header"]).tobytes())
    if header["version"] != VERSION:
        raise ValueError(
            f"from_state: the array was stored in version {header['version']} of the format, and "
            f"this jtile reads version {VERSION}; upgrade jtile."
        )
    described = (header[key] for key in ("format", "block", "axis", "shape", "dtype"))
    scheme, shape = conversions.scheme_of("from_state", *described), header["shape"]
    code, stored = FORMATS[scheme.format].code, jnp.asarray(state["codes"])
    if code.numbers:
        shifts = code.bits * jnp.arange(8 // code.bits)
        patterns = stored[..., None].astype(jnp.int32) >> shifts & len(code.numbers) - 1
        encoded = lax.collapse(patterns, len(shape) - 1)[..., : shape[-1]]
    else:
        encoded = lax.bitcast_convert_type(stored, code.dtype)
    scales = (jnp.asarray(state[name]) if name in state else None for name in _SCALES)
    return QuantizedArray(scheme, conversions.pack(encoded, scheme), *scales)
