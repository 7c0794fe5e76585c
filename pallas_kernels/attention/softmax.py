"""The online softmax, which stays right however large the logits are.

A weight is `exp2(logit * factor - peak)`: one fused multiply-add and one exponential. The product
is then exact, but `peak`, the row's largest such product, has been rounded to float32. So the
largest weight is 2 to the power of that rounding error, and not 1. Dividing by the total cancels
this, provided that two things hold:

- The error is small enough for `exp2`. From `_COARSE` up it would not be, so such a row takes a
  power of two as its factor, and its peak is exact. Its weights are the same either way: there, a
  logit that is not the largest is so much smaller that it counts for nothing.
- The backward pass divides by the same total. From `_LARGE` up, the peak would round away the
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
_LARGE = 2.0**12
_COARSE = 2.0**28
_FRACTION = 2**23 - 1  # The bits of a float32 that are neither sign nor exponent.
LOWEST = float(jnp.finfo(jnp.float32).min)

type State = tuple[Any, Any, Any]  # Each row's largest logit, its peak, and its total of weights.


def _power_above(factor: Any) -> Any:
    """The least power of two that is no less than a positive factor."""
    if isinstance(factor, float):
        return 2.0 ** math.ceil(math.log2(factor))
    bits = lax.bitcast_convert_type(factor, jnp.int32)
    return lax.bitcast_convert_type((bits + _FRACTION) & ~_FRACTION, jnp.float32)


def _row_factor(factor: Any, largest: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(largest) < _COARSE / factor, factor, _power_above(factor))


def start(factor: Any = None, sink: Any = None) -> State:
    """The state before any key. `sink` is a natural logit that has a weight but no value.

    The largest logit starts finite, and so is every later peak: no step has to test for -inf.
    """
    lowest = LOWEST
    if factor is not None:
        maximum = max if isinstance(factor, float) else jnp.maximum
        lowest /= maximum(_power_above(factor), 1.0)
    if sink is None:
        return lowest, -jnp.inf, 0.0
    return lowest, sink if factor is None else sink * LOG2E, 1.0


def step(logits: jax.Array, factor: Any, state: State) -> tuple[jax.Array, jax.Array, State]:
    """One tile's unnormalised weights, what earlier ones must be scaled by, and the new state.

    `factor` takes the logits to base 2. If it is None, the logits and the peak are natural, and
    the peak is taken off first, which is exact but costs one more instruction.
    """
    largest, old_peak, total = state
    largest = jnp.maximum(largest, logits.max(axis=1, keepdims=True))
    if factor is None:
        peak = jnp.maximum(old_peak, largest)
        weights, decay = (jnp.exp2((x - peak) * LOG2E) for x in (logits, old_peak))
    else:
        factor = _row_factor(factor, largest)
        peak = jnp.maximum(old_peak, largest * factor)
        weights, decay = jnp.exp2(logits * factor - peak), jnp.exp2(old_peak - peak)
    return weights, decay, (largest, peak, total * decay + weights.sum(axis=1, keepdims=True))


def log_sum_exp(factor: Any, state: State) -> tuple[jax.Array, jax.Array]:
    """In two parts: a logit that is stored apart, or else zero; and the rest, in base 2."""
    largest, peak, total = state
    rest = jnp.log(total) * LOG2E
    if factor is None:
        return jnp.where(total == 0, 0, peak), rest
    error = largest * _row_factor(factor, largest) - peak
    # Not for a row that saw no key, or whose keys count for nothing beside its sink.
    is_apart = (jnp.abs(peak) >= _LARGE) & (total != 0) & (error > -_LARGE)
    return jnp.where(is_apart, largest, 0), rest + jnp.where(is_apart, -error, peak)
