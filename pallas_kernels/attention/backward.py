"""Attention's gradients. But for `dq_sums`, each block owns what it writes, so the bits never vary.

All take `lse`, finite and in base 2, and `delta`: each query's dot product of `out` and `dout`.
wgmma contracts a float32 stage along its last axis only, so such kernels are given an operand a
second time, with `_again` after its name, for its other use.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.attention.logits import D, E, Logits, M, N, Rules
from pallas_kernels.space.level import Scope
from pallas_kernels.tile import Kernel, Levels, Tile


def _products(frame: Any, *pairs: tuple[Tile, Tile]) -> list[tile.Accumulator]:
    sums = [tile.accumulator(*frame) for _ in pairs]
    for acc, pair in zip(sums, pairs, strict=True):
        acc.mma(*pair)
    return sums


def queries(levels: Levels, rules: Rules, operands: Mapping[str, Any]) -> Kernel:
    """`dq`, by a walk over the keys."""

    @tile.kernel(levels, **operands)
    def attention_dq(
        q: Tile, k: Tile, v: Tile, dout: Tile, lse: Tile, delta: Tile, dq: Tile, **given: Any
    ) -> None:
        logits = Logits(rules, given, levels, q, M, N)
        q, dout = logits.valid(q).resident(), logits.valid(dout).resident()
        rows = lse.load(M, N), logits.valid(delta).load(M, N)
        acc = tile.accumulator(M, D)

        @tile.pipelined(logits.visible(k), v, *[given[n] for n in given if n == "k_again"])
        def step(k: Tile, v: Tile, k_again: Tile | None = None) -> None:
            scores, dp = _products((M, N), (q, k), (dout, v))
            p, slope = logits.weights(scores.value, rows[0])
            ds = p * slope * (logits.dropped(dp.value) - rows[1])
            acc.mma(ds.astype(k.dtype), k_again or k)

        acc.drain_into(dq, lambda x: x * logits.scale)

    return attention_dq


def keys(levels: Levels, rules: Rules, operands: Mapping[str, Any]) -> Kernel:
    """`dk` and `dv`, or just one of them, by a walk over the queries of all of a key's heads.

    It may also add `dq`, yet to be scaled, to `dq_sums`, which saves `queries` its two products.
    """

    @tile.kernel(levels, **operands)
    def attention_dkv(
        q: Tile, k: Tile, v: Tile, dout: Tile, lse: Tile, delta: Tile, **given: Any
    ) -> None:
        logits = Logits(rules, given, levels, q, N, M)
        k = logits.valid(k).resident()
        v = logits.valid(v).resident() if "dk" in given else v
        dk, dv = (
            tile.accumulator(N, x) if name in given else None for name, x in (("dk", D), ("dv", E))
        )
        again = {name: x for name, x in given.items() if name.endswith("_again")}

        @tile.pipelined(logits.visible(q), dout, lse, delta, *again.values())
        def step(q: Tile, dout: Tile, lse: Tile, delta: Tile, *others: Tile) -> None:
            second = dict(zip(again, others, strict=True))
            scores, *dp = _products((N, M), (k, q), *[(v, dout)] * (dk is not None))
            p, slope = logits.weights(scores.value, lse.load(N, M))
            ds = None
            if dk:
                ds = (p * slope * (logits.dropped(dp[0].value) - delta.load(N, M))).astype(q.dtype)
            if dv:
                dv.mma(logits.dropped(p).astype(q.dtype), second.get("dout_again", dout))
            if dk and ds is not None:
                dk.mma(ds, second.get("q_again", q))
                if "dq_sums" in given:
                    given["dq_sums"].add_product(tile.staged(ds, N, M), k)

        if dv:
            dv.drain_into(given["dv"])
        if dk:
            dk.drain_into(given["dk"], lambda x: x * logits.scale)

    return attention_dkv


def bias(levels: Levels, rules: Rules, operands: Mapping[str, Any]) -> Kernel:
    """`dbias`, by a walk over any axes that it lacks. It has queries, keys, or both."""
    frame = (M, N) if M in operands["dbias"] else (N, M)

    @tile.kernel(levels, **operands)
    def attention_dbias(
        q: Tile, k: Tile, v: Tile, dout: Tile, lse: Tile, delta: Tile, dbias: Tile, **given: Any
    ) -> None:
        def step(q: Tile, k: Tile, v: Tile, dout: Tile, total: Any) -> Any:
            logits = Logits(rules, given, levels, q, *frame)
            scores, dp = _products(frame, (q, k), (dout, v))
            p, _ = logits.weights(scores.value, lse.load(*frame))
            ds = jnp.where(p == 0, 0, p * (logits.dropped(dp.value) - delta.load(*frame)))
            return total + (ds if len(dbias.axes) == 2 else ds.sum(axis=1, keepdims=True))

        if levels._of(Scope.WALK):
            total = tile.pipelined(q, k, v, dout, carry=0.0)(step)
        else:
            total = step(q.resident(), k.resident(), v.resident(), dout.resident(), 0.0)
        dbias.store(total if len(dbias.axes) == 2 else total[:, 0])

    return attention_dbias
