"""What is done to a product's factors before the kernel, where it cannot take them as they are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jtile._operands import is_quantized
from jtile._operations import Labels
from jtile._products import numerics
from jtile._products.numerics import Numerics

_PROMOTION_STEP = 32  # What one wgmma contracts.


def stored_dtype(x: Any) -> np.dtype:
    return x._code.dtype if is_quantized(x) else x.dtype


def numerics_of(
    factors: Sequence[Any], labels: Sequence[Labels], out: Labels, result: np.dtype, precision: Any
) -> Numerics | str:
    """How a kernel multiplies `factors`, some of which may be quantised; or why none does."""
    if not any(map(is_quantized, factors)):
        return numerics.choose([x.dtype for x in factors], result, precision)
    if reason := numerics.unserved([result, *(x.dtype for x in factors)]):
        return reason
    stored = [stored_dtype(x) for x in factors]
    chosen = numerics.choose(stored, result, precision) if numerics.pair_up(stored) else ""
    is_direct = not isinstance(chosen, str) and chosen.dtype.itemsize == 1
    if is_direct and all(
        _suits_tensor_cores(x, own, out) for x, own in zip(factors, labels, strict=True)
    ):
        return chosen
    # The other side is decoded for this one, which is dequantised first if it must be.
    plain = factors[1] if not is_quantized(factors[1]) else factors[0]
    is_wide = jnp.issubdtype(plain.dtype, jnp.floating) and plain.dtype.itemsize > 1
    other = [x for x in factors if is_quantized(x)][-1].dtype
    dtype = plain.dtype if is_wide else other
    if dtype == np.float16 != other:  # The decoded values might not fit.
        dtype = np.dtype(np.float32)
    return numerics.choose([dtype], result, precision)


def _suits_tensor_cores(x: Any, labels: Labels, out: Labels) -> bool:
    """Whether its scales can be applied to sums that tensor cores make of its codes."""
    if not is_quantized(x):
        return True
    summed = [
        extent
        for extent, size, label in zip(x.block, x.shape, labels, strict=True)
        if label not in out and extent is not None and extent < size
    ]
    return x._zeros is None and all(extent % _PROMOTION_STEP == 0 for extent in summed)


def blocked_labels(x: Any, labels: Labels) -> Collection[int]:
    """The axes of a quantised factor that no reshape may join to others."""
    if not is_quantized(x):
        return ()
    blocked = {
        label for block in x._blocks for label, n in zip(labels, block, strict=True) if n != 1
    }
    return blocked | {labels[x.axis]}
