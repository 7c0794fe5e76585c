"""A linear recurrence. Each thread takes its own channels through time, a tile at a step.

It is `h[t] = a[t] * h[t - 1] + b[t]`, or transposed, `h[t] = a[t + 1] * h[t + 1] + b[t]`. A
sequence may be cut into `runs` batches, which start from states that `summaries` helps to find.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.tile import Kernel, Levels, Tile

BATCH, TIME, CHANNEL = FRAME = tile.axes("batch time channel")
STATE = (BATCH, CHANNEL)

type Carry = tuple[jax.Array, jax.Array]  # The state, and what the first has been multiplied by.


def _advance(
    a: Tile, b: Tile, carry: Carry, transposed: bool, runs: int
) -> tuple[jax.Array, Carry]:
    (state, gain), results, (batch, time, _) = carry, {}, tile.coordinates(*FRAME)
    factors = jnp.where(a.mask(*FRAME), a.load(*FRAME).astype(jnp.float32), 1)
    factors = jnp.where((time == 0) & (batch % runs == 0), 0, factors)  # It may be anything.
    terms = b.load(*FRAME).astype(jnp.float32)
    for t in sorted(range(terms.shape[1]), reverse=transposed):
        factor, term = factors[:, t : t + 1], terms[:, t : t + 1]
        results[t] = state + term if transposed else factor * state + term
        state, gain = factor * results[t] if transposed else results[t], factor * gain
    return jnp.concatenate([results[t] for t in sorted(results)], axis=1), (state, gain)


def recurrence(levels: Levels, transposed: bool, runs: int) -> Kernel:
    @tile.kernel(levels, a=FRAME, b=FRAME, **{"start": STATE} if runs > 1 else {}, out=FRAME)
    def recurrence(a: Tile, b: Tile, out: Tile, **given: Tile) -> None:
        @tile.pipelined(a, b, out, carry=given["start"].load(*FRAME) if given else 0.0)
        def _(a: Tile, b: Tile, out: Tile, state: jax.Array) -> jax.Array:
            results, (state, _) = _advance(a, b, (state, state), transposed, runs)
            out.store(results, *FRAME)
            return state

    return recurrence


def summaries(levels: Levels, transposed: bool, runs: int) -> Kernel:
    """Each run takes a state `s` to `gains * s + ends`."""

    @tile.kernel(levels, a=FRAME, b=FRAME, ends=STATE, gains=STATE)
    def summaries(a: Tile, b: Tile, ends: Tile, gains: Tile) -> None:
        @tile.pipelined(a, b, carry=(0.0, 1.0))
        def last(a: Tile, b: Tile, carry: Carry) -> Carry:
            return _advance(a, b, carry, transposed, runs)[1]

        ends.store(last[0], *FRAME)
        gains.store(last[1], *FRAME)

    return summaries
