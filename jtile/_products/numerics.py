"""Which instruction, on operands of which dtype, gives a product the accuracy asked for."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.targets.ir import Instruction

_FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
_INTEGERS = tuple(
    map(np.dtype, (jnp.int8, jnp.uint8, jnp.int16, jnp.uint16, jnp.int32, jnp.uint32))
)
_FP8 = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
_BF16, _F16, _F32 = _FLOATS

PROMOTION = 128  # How many fp8 products tensor cores sum at a time, above the default precision.


@dataclasses.dataclass(frozen=True)
class Numerics:
    dtype: np.dtype
    instruction: Instruction
    promotes: bool = False


_PRESETS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: Numerics(_BF16, "wgmma"),
    lax.DotAlgorithmPreset.F16_F16_F32: Numerics(_F16, "wgmma"),
    lax.DotAlgorithmPreset.TF32_TF32_F32: Numerics(_F32, "wgmma"),
    lax.DotAlgorithmPreset.F32_F32_F32: Numerics(_F32, "registers"),
}
# The precisions at which fp8 is multiplied as it is, and whether its sums then move to float32.
_FP8_PROMOTES: dict[Any, bool] = {
    **dict.fromkeys(itertools.product(lax.Precision, repeat=2), True),
    (lax.Precision.DEFAULT, lax.Precision.DEFAULT): False,
    lax.DotAlgorithmPreset.DEFAULT: False,
    lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32: True,
    lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM: False,
    lax.DotAlgorithmPreset.ANY_F8_ANY_F8_ANY: True,
    lax.DotAlgorithmPreset.ANY_F8_ANY_F8_ANY_FAST_ACCUM: False,
}


def canonical_precision(call: str, precision: Any) -> Any:
    """What `lax` makes of `precision`, `jax.default_matmul_precision` included."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        jaxpr = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(vector)
    except ValueError as error:
        raise ValueError(f"{call}: {error}") from None
    return jaxpr.eqns[-1].params["precision"] or (lax.Precision.DEFAULT,) * 2


def unserved(dtypes: Sequence[np.dtype]) -> str | None:
    return next(
        (f"no kernel serves {t}" for t in dtypes if t not in (*_FLOATS, *_FP8, *_INTEGERS)), None
    )


def pair_up(dtypes: Sequence[np.dtype]) -> bool:
    """Whether tensor cores multiply these 8-bit dtypes with each other."""
    return set(dtypes) <= set(_FP8) or set(dtypes) == {np.dtype(np.int8)}


def choose(operands: Sequence[np.dtype], result: np.dtype, precision: Any) -> Numerics | str:
    """How kernels multiply these dtypes, or why they do not."""
    if reason := unserved([*operands, result]):
        return reason
    if set(operands) <= set(_FP8) and result not in _INTEGERS and precision in _FP8_PROMOTES:
        return Numerics(operands[0], "wgmma", _FP8_PROMOTES[precision])
    operands = [
        _BF16 if t in _FP8 and _F16 not in operands else _F16 if t in _FP8 else t for t in operands
    ]
    with jax.numpy_dtype_promotion("standard"):
        dtype = np.dtype(jnp.result_type(*operands))
    if dtype in _INTEGERS and dtype.itemsize == 1:
        return Numerics(dtype, "wgmma")
    if dtype not in _FLOATS:
        return Numerics(np.dtype(jnp.int32) if result in _INTEGERS else _F32, "registers")
    if result in _INTEGERS:
        return f"no kernel sums {dtype} into {result}"
    if precision in _PRESETS:
        return _PRESETS[precision]
    if not isinstance(precision, tuple) or isinstance(precision, lax.DotAlgorithm):
        return (
            Numerics(dtype, "wgmma")
            if precision == lax.DotAlgorithmPreset.DEFAULT
            else (f"no kernel serves the algorithm {precision}")
        )
    exact = dtype == _F32 and lax.Precision.HIGHEST in precision
    return Numerics(dtype, "registers" if exact else "wgmma")
