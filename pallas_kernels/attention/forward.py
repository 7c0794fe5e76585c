"""Attention, and its derivative in forward mode. `given` holds the operands of the options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.attention import softmax
from pallas_kernels.attention.axes import D, E, M, N
from pallas_kernels.attention.logits import Logits
from pallas_kernels.attention.options import Options
from pallas_kernels.tile import Kernel, Levels, Table, Tile


def forward(levels: Levels, options: Options, operands: Mapping[str, Any]) -> Kernel:
    """`out`, and if asked each query's log-sum-exp, in the two parts that `softmax` gives.

    The output `peak` has the row's largest logit where that is kept apart, and `lse` the rest.
    Without `v`, the values are the keys' first features.
    """

    @tile.kernel(levels, **operands)
    def attention(
        q: Tile, k: Tile, v: Tile | None = None, *,
        out: Tile, lse: Tile | None = None, peak: Tile | None = None, **given: Any,
    ) -> None:  # fmt: skip
        logits = Logits(options, given, levels, q, M, N)
        q, acc = q.resident(), tile.accumulator(M, E)
        # Only a product that reads a stage of its own, as it was fetched, can run a step late.
        late = v is not None and v.dtype == q.dtype and v.dtype.itemsize == 2
        start = softmax.start(logits.factor, logits.options.sink)

        @logits.walk(k, v, carry=start)
        def rows(k: Tile, v: Tile | None, state: softmax.State) -> softmax.State:
            k, scores = k.astype(q.dtype), tile.accumulator(M, N)
            scores.mma(q, k)
            v, columns = (v.astype(q.dtype), None) if v else (k, D)
            p, decay, state = softmax.step(logits(scores), logits.factor, state)
            acc.scale(decay)
            acc.mma(logits.dropped(p).astype(q.dtype), v, late=late, columns=columns)
            return state

        if lse and peak:
            for each, x in zip((peak, lse), softmax.log_sum_exp(logits.factor, rows), strict=True):
                store_rows(levels, each, x)
        inverse = jnp.where(rows[2] == 0, 0, logits.options.gain / rows[2])
        # A stage that holds both keys and values is large, and leaves no room for scratch.
        acc.drain_into(out, jnp.multiply, inverse, via=None if v else "straight")

    return attention


def store_rows(levels: Levels, out: Tile, column: jax.Array) -> None:
    """Where two workers share the values' features, both have the column. The first adds it."""
    if out.size(E) <= levels.tile.get(E, out.size(E)):
        out.store(column[:, 0])
    else:
        is_first = tile.coordinates(M, E)[1] == 0
        out.store(jnp.where(is_first, column, 0).sum(axis=1), add=True)


def tangent(levels: Levels, options: Options, operands: Mapping[str, Any]) -> Kernel:
    """`moved`, the change of the weighted values; and `drift`, that of each log-sum-exp.

    The tangent of the output is `moved - drift * out`. That of an option's array has `d` before
    its name.
    """

    @tile.kernel(levels, **operands)
    def attention_jvp(
        q: Tile, k: Tile, v: Tile, dq: Tile, dk: Tile, dv: Tile, lse: Tile, peak: Tile,
        has_peaks: Table, moved: Tile, drift: Tile, **given: Any,
    ) -> None:  # fmt: skip
        logits = Logits(options, given, levels, q, M, N)
        q, dq, acc = logits.valid(q).resident(), logits.valid(dq).resident(), tile.accumulator(M, E)

        @logits.walk(k, v, dk, dv, carry=0.0)
        def total(k: Tile, v: Tile, dk: Tile, dv: Tile, total: Any) -> Any:
            scores, moves = tile.accumulator(M, N), tile.accumulator(M, N)
            scores.mma(q, k)
            moves.mma(dq, k)
            moves.mma(q, dk)
            p, slope, readings = logits.weights(scores, lse.load(M, N), peak, has_peaks)
            ds = moves.value * (slope * logits.options.scale)
            for name, place, own in readings:
                if (move := given.get(f"d{name}")) is not None:
                    move = move[*place(*logits.cells())] if place else move.load(M, N)
                    ds += own * move.astype(jnp.float32)
            dp = jnp.where(p == 0, 0, p * ds)
            acc.mma(logits.dropped(p).astype(dv.dtype), dv)
            acc.mma(logits.dropped(dp).astype(v.dtype), v)
            return total + dp.sum(axis=1, keepdims=True)

        drift.store(total[:, 0])
        acc.drain_into(moved)

    return attention_jvp
