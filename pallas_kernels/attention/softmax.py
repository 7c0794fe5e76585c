"""The online softmax, which stays right however large the logits are.

Kernels work in base 2. A weight is `exp2(logit * factor - peak)`, where `factor` is the scale times
log2(e), and `peak` is the row's largest logit times the factor, rounded to float32. Hopper fuses
that multiply and subtract, so the product is not rounded though the peak was, and the row's largest
weight is 2 to the power of the peak's rounding error rather than 1. Dividing by the total cancels
this, provided that two things hold:

- The error is small enough for `exp2`. Below a peak of 2**28 it is at most 8. From there up, a row
  takes the next power of two as its factor, so that its peak is exact. That changes no weight:
  float32 values of that size are 32 apart, so any logit but the largest weighs nothing either way.
- The backward pass divides by the same total. It reads `peak + log2(total)`, which from a peak of
  2**12 up keeps fewer than 12 bits of the logarithm. So such a row writes its largest logit to an
  output of its own, and the backward pass subtracts that first.

Where a bias is added, the logits arrive already scaled and in base e, and `factor` is None.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space.algebra import Monoid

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
    """The state before any key. `sink` is a logit in base e that has a weight but no value.

    The largest logit starts as the lowest that stays finite times the factor. So every peak that
    a step subtracts is finite, even in a row that has seen no key.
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

    `factor` takes the logits to base 2. If it is None, the peak is in base e too, and is
    subtracted first, which is exact but costs one more instruction.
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
    """In two parts: the largest logit if it must be kept apart, else 0; and the rest, in base 2."""
    largest, peak, total = state
    rest = jnp.log(total) * LOG2E
    if factor is None:
        return jnp.where(total == 0, 0, peak), rest
    error = largest * _row_factor(factor, largest) - peak
    # Not for a row that saw no key, or whose peak is a sink's, far above every key.
    is_apart = (jnp.abs(peak) >= _LARGE) & (total != 0) & (error > -_LARGE)
    return jnp.where(is_apart, largest, 0), rest + jnp.where(is_apart, -error, peak)


def _merged(first: State, second: State) -> State:
    peak = jnp.maximum(first[0], second[0])
    a, b = jnp.exp(first[0] - peak), jnp.exp(second[0] - peak)
    return peak, a * first[1] + b * second[1], a * first[2] + b * second[2]


# Attention over some of a row's keys: their largest logit in base e, and relative to that the total
# of their weights and the weighted sum of their values. Merging two gives attention over both sets.
PARTIAL = Monoid("partial attention", _merged, (LOWEST, 0.0, 0.0))


def finished(partial: State, v_scale: Any = 1.0, sinks: Any = None) -> jax.Array:
    """The output for a `PARTIAL` over all of a row's keys, times `v_scale`."""
    peak, total, sums = partial
    whole = total if sinks is None else total + jnp.exp(sinks - peak)
    return sums * jnp.where(total == 0, 0, v_scale / whole)
