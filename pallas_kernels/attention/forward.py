"""Attention, and its derivative in forward mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.attention import softmax
from pallas_kernels.attention.logits import E, Logits, M, N, Rules
from pallas_kernels.tile import Kernel, Levels, Tile


def forward(levels: Levels, rules: Rules, operands: Mapping[str, Any], late: bool) -> Kernel:
    """`out`, and if asked each query's log-sum-exp, in the two parts that `softmax` gives.

    The output `peak` has the row's largest logit where that is kept apart, and `lse` the rest.
    """

    @tile.kernel(levels, **operands)
    def attention(q: Tile, k: Tile, v: Tile, out: Tile, **given: Any) -> None:
        logits = Logits(rules, given, levels, q, M, N)
        q, acc = q.resident(), tile.accumulator(M, E)
        sink = given["sinks"].load() if "sinks" in given else None

        @tile.pipelined(logits.visible(k), v, carry=softmax.start(logits.factor, sink))
        def rows(k: Tile, v: Tile, state: softmax.State) -> softmax.State:
            scores = tile.accumulator(M, N)
            scores.mma(q, k)
            p, decay, state = softmax.step(logits(scores.value)[0], logits.factor, state)
            acc.scale(decay)
            acc.mma(logits.dropped(p).astype(v.dtype), v, late=late)
            return state

        if "lse" in given:
            peak, lse = softmax.log_sum_exp(logits.factor, rows)
            given["peak"].store(peak[:, 0])
            given["lse"].store(lse[:, 0])
        inverse = jnp.where(rows[2] == 0, 0, 1 / rows[2])  # While the last product runs.
        out.store(acc.value * inverse)

    return attention


def tangent(levels: Levels, rules: Rules, operands: Mapping[str, Any]) -> Kernel:
    """`moved`, the change of the weighted values; and `drift`, that of each log-sum-exp.

    The tangent of the output is `moved - drift * out`.
    """

    @tile.kernel(levels, **operands)
    def attention_jvp(
        q: Tile, k: Tile, v: Tile, dq: Tile, dk: Tile, dv: Tile, lse: Tile, **given: Any
    ) -> None:
        logits = Logits(rules, given, levels, q, M, N)
        q, dq, acc = logits.valid(q).resident(), logits.valid(dq).resident(), tile.accumulator(M, E)

        @tile.pipelined(logits.visible(k), v, dk, dv, carry=0.0)
        def total(k: Tile, v: Tile, dk: Tile, dv: Tile, total: Any) -> Any:
            scores, moves = tile.accumulator(M, N), tile.accumulator(M, N)
            scores.mma(q, k)
            moves.mma(dq, k)
            moves.mma(q, dk)
            p, slope = logits.weights(scores.value, lse.load(M, N))
            ds = moves.value * (slope * logits.scale)
            ds += given["dbias"].load(M, N).astype(jnp.float32) if "dbias" in given else 0
            dp = jnp.where(p == 0, 0, p * ds)
            acc.mma(logits.dropped(p).astype(dv.dtype), dv)
            acc.mma(logits.dropped(dp).astype(v.dtype), v)
            return total + dp.sum(axis=1, keepdims=True)

        given["drift"].store(total[:, 0])
        acc.drain_into(given["moved"])

    return attention_jvp
