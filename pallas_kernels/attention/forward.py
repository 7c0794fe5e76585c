"""Attention, and its derivative in forward mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.attention.logits import E, Logits, M, N, Rules
from pallas_kernels.attention.softmax import LARGE, LOG2E, exponent, online_softmax
from pallas_kernels.tile import Kernel, Levels, Tile


def forward(levels: Levels, rules: Rules, operands: Mapping[str, Any], late: bool) -> Kernel:
    """`out`, and each query's log-sum-exp in two parts: `peak`, and the rest in base 2 as `lse`.

    `peak` is the largest logit as `Logits` gives it. Without a bias it is zero, unless `LARGE`.
    """

    @tile.kernel(levels, **operands)
    def attention(
        q: Tile, k: Tile, v: Tile, out: Tile, lse: Tile, peak: Tile, **given: Any
    ) -> None:
        logits = Logits(rules, given, levels, q, M, N)
        q, acc = q.resident(), tile.accumulator(M, E)
        factor, unit = logits.factor, 1 if logits.factor is None else LOG2E
        sink = given["sinks"].load() * unit if "sinks" in given else -jnp.inf

        @tile.pipelined(logits.visible(k), v, carry=(-jnp.inf, (sink, float("sinks" in given))))
        def softmax(k: Tile, v: Tile, carry: Any) -> Any:
            scores = tile.accumulator(M, N)
            scores.mma(q, k)
            s, _ = logits(scores.value)
            largest = jnp.maximum(carry[0], s.max(axis=1, keepdims=True))
            p, decay, state = online_softmax(s, largest, factor, carry[1])
            acc.scale(decay)
            acc.mma(logits.dropped(p).astype(v.dtype), v, late=late)
            return largest, state

        largest, (shift, total) = softmax
        is_apart = (largest > -jnp.inf) & (factor is None or jnp.abs(largest) >= LARGE / factor)
        rest = jnp.where(is_apart, -exponent(largest, factor, shift), shift * (LOG2E / unit))
        peak.store(jnp.where(is_apart, largest, 0)[:, 0])
        lse.store((rest + jnp.log(total) * LOG2E)[:, 0])
        out.store(acc.value * jnp.where(total == 0, 0, 1 / total))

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
