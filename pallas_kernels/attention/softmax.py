"""The online softmax, which stays right however large the logits are.

A weight is `exp2(logit * factor - peak)`: one fused multiply-add and one exponential. The product
is then exact, but `peak`, the row's largest such product, has been rounded to float32. So the
largest weight is 2 to the power of that rounding error, and not 1. Dividing by the total cancels
this, provided that two things hold:

- The error is small enough for `exp2`. From `_COARSE` up it would not be, so such a row takes a
  power of two as its factor, and its peak is exact. Its weights are the same either way: there, a
  logit that is not the largest is so much smaller that it counts for nothing.
- The backward pass divides by the same total. From `LARGE` up, the peak would round away the
  total's logarithm if the two were added. So the largest logit is stored apart, and the backward
  pass takes it off first.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

LOG2E = math.log2(math.e)  # Kernels keep logits in base 2.
LARGE = 2.0**12
_COARSE = 2.0**28
_FRACTION = 2**23 - 1  # The bits of a float32 that are neither sign nor exponent.

type State = tuple[Any, Any]  # Each row's peak, and its total of weights.


def _row_factor(factor: Any, peak: jax.Array) -> jax.Array:
    """The factor for rows with this peak: the positive `factor`, or the next power of two."""
    if isinstance(factor, float):
        power = 2.0 ** math.ceil(math.log2(factor))
    else:
        bits = lax.bitcast_convert_type(factor, jnp.int32)
        power = lax.bitcast_convert_type((bits + _FRACTION) & ~_FRACTION, jnp.float32)
    return jnp.where(jnp.abs(peak) < _COARSE, factor, power)


def exponent(logits: jax.Array, factor: Any, peak: jax.Array) -> jax.Array:
    """The base-2 logarithm of each weight, relative to a finite peak."""
    if factor is None:
        return (logits - peak) * LOG2E
    return logits * _row_factor(factor, peak) - peak


def online_softmax(
    logits: jax.Array, largest: jax.Array, factor: Any, state: State
) -> tuple[jax.Array, jax.Array, State]:
    """One step's unnormalised weights, what earlier ones must be scaled by, and the new state.

    `largest` has each row's largest logit, and the state starts at (-inf, 0). `factor` takes the
    logits to base 2. If it is None, the logits and the peak are natural, and the peak is taken
    off first, which is exact but costs one more instruction.
    """
    peak, total = state
    if factor is not None:
        largest *= _row_factor(factor, largest * factor)
    new_peak = jnp.maximum(peak, largest)
    shift = jnp.where(new_peak == -jnp.inf, 0, new_peak)  # A row that has seen no key yet.
    weights = jnp.exp2(exponent(logits, factor, shift))
    decay = jnp.exp2((peak - shift) * (LOG2E if factor is None else 1))
    return weights, decay, (new_peak, total * decay + weights.sum(axis=1, keepdims=True))
