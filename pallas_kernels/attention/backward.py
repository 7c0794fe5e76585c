"""Attention's gradients. `given` holds the operands of the options.

All take `lse`, finite and in base 2, and `delta`: each query's dot product of `out` and `dout`.
wgmma contracts a float32 stage along its last axis only, so such kernels are given an operand a
second time, with `_again` after its name, for its other use.

But for `dq_sums` and tables' gradients, each block owns what it writes, so the bits never vary.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.attention.axes import D, E, M, N
from pallas_kernels.attention.logits import Logits
from pallas_kernels.attention.options import FAR, Options
from pallas_kernels.space import indices
from pallas_kernels.space.level import Scope
from pallas_kernels.tile import Kernel, Levels, Table, Tile

_FEW = 128  # Up to so many entries of a table are each summed over a tile before they are added to.


def _products(frame: Any, *pairs: tuple[Tile, Tile]) -> list[tile.Accumulator]:
    sums = [tile.accumulator(*frame) for _ in pairs]
    for acc, pair in zip(sums, pairs, strict=True):
        acc.mma(*pair)
    return sums


def queries(levels: Levels, options: Options, operands: Mapping[str, Any]) -> Kernel:
    """`dq`, by a walk over the keys; and the flat gradient of any table that a score reads."""

    @tile.kernel(levels, **operands)
    def attention_dq(
        q: Tile, k: Tile, v: Tile, dout: Tile, lse: Tile, delta: Tile, peak: Tile,
        has_peaks: Table, k_again: Tile | None = None, *, dq: Tile, **given: Any,
    ) -> None:  # fmt: skip
        logits = Logits(options, given, levels, q, M, N)
        q, dout = logits.valid(q).resident(), logits.valid(dout).resident()
        rows = lse.load(M, N), logits.valid(delta).load(M, N)
        acc = tile.accumulator(M, D)

        @logits.walk(k, v, k_again)
        def step(k: Tile, v: Tile, k_again: Tile | None) -> None:
            scores, dp = _products((M, N), (q, k), (dout, v))
            p, slope, readings = logits.weights(scores, rows[0], peak, has_peaks)
            ds = p * (logits.dropped(dp.value) - rows[1])
            for name, place, own in readings:
                if place and (out := given.get(f"d{name}")):
                    _scatter(out, given[name].shape, place, ds * own)
            acc.mma((ds * slope).astype(k.dtype), k_again or k)

        acc.drain_into(dq, lambda x: x * logits.options.scale)

    return attention_dq


def _scatter(out: Tile, shape: Sequence[int], place: Callable[..., Any], values: jax.Array) -> None:
    """Adds each cell's value to the entry that it read, of a table of that `shape`.

    Atomic adds to one address go one at a time. So if a tile can read only a few entries, a loop
    sums the cells of each and adds once. Otherwise each cell adds for itself.
    """

    def entry(at: Sequence[Any]) -> Any:
        return indices.ravel([jnp.clip(i, 0, n - 1) for i, n in zip(at, shape, strict=True)], shape)

    (flat,), cells = out.axes, place(*tile.coordinates(M, N))
    index = jnp.asarray(entry(cells), jnp.int32)

    def add_and_find_next(at: jax.Array) -> jax.Array:
        out.project((), lambda: {flat: at}).store(jnp.where(index == at, values, 0).sum(), add=True)
        return jnp.where(index > at, index, FAR).min()

    if math.prod(n for at, n in zip(cells, shape, strict=True) if jnp.ndim(at)) <= _FEW:
        lax.while_loop(lambda at: at < FAR, add_and_find_next, index.min())
        return
    axes = [axis for axis, extent in zip((M, N), index.shape, strict=True) if extent > 1]

    def project(*at: jax.Array) -> Any:
        cell = dict(zip(axes, at, strict=True))
        return {flat: entry(place(*(cell.get(axis, jnp.int32(0)) for axis in (M, N))))}

    lacking = [dim for dim, axis in enumerate((M, N)) if axis not in axes]
    out.project(axes, project).store(values.sum(lacking) if lacking else values, add=True)


def keys(levels: Levels, options: Options, operands: Mapping[str, Any]) -> Kernel:
    """`dk` and `dv`, or just one of them, by a walk over the queries of one or more heads.

    It may also add `dq`, yet to be scaled, to `dq_sums`, which saves `queries` its two products.
    """

    @tile.kernel(levels, **operands)
    def attention_dkv(
        q: Tile, k: Tile, v: Tile, dout: Tile, lse: Tile, delta: Tile, peak: Tile,
        has_peaks: Table, q_again: Tile | None = None, dout_again: Tile | None = None,
        dk: Tile | None = None, dv: Tile | None = None, dq_sums: Tile | None = None, **given: Any,
    ) -> None:  # fmt: skip
        logits = Logits(options, given, levels, q, N, M)
        k, v = logits.valid(k).resident(), logits.valid(v).resident() if dk else v
        k_sums, v_sums = dk and tile.accumulator(N, D), dv and tile.accumulator(N, E)
        walked_peak = peak if logits.factor is None else None  # Every step reads it, or few do.

        @logits.walk(q, dout, lse, delta, q_again, dout_again, walked_peak)
        def step(
            q: Tile, dout: Tile, lse: Tile, delta: Tile,
            q_again: Tile | None, dout_again: Tile | None, own_peak: Tile | None,
        ) -> None:  # fmt: skip
            scores, *dp = _products((N, M), (k, q), *[(v, dout)] * bool(dk))
            p, slope, _ = logits.weights(scores, lse.load(N, M), own_peak or peak, has_peaks)
            ds = [p * slope * (logits.dropped(x.value) - delta.load(N, M)) for x in dp]
            ds = [x.astype(q.dtype) for x in ds]
            if v_sums:
                v_sums.mma(logits.dropped(p).astype(q.dtype), dout_again or dout)
            if k_sums:
                k_sums.mma(ds[0], q_again or q)
            if dq_sums:
                dq_sums.add_product(tile.staged(ds[0], N, M), k)

        if dv and v_sums:
            v_sums.drain_into(dv)
        if dk and k_sums:
            k_sums.drain_into(dk, lambda x: x * logits.options.scale)

    return attention_dkv


def bias(levels: Levels, options: Options, operands: Mapping[str, Any]) -> Kernel:
    """`dbias`, by a walk over any axes that it lacks. It has queries, keys, or both."""
    frame = (M, N) if M in operands["dbias"] else (N, M)

    @tile.kernel(levels, **operands)
    def attention_dbias(
        q: Tile, k: Tile, v: Tile, dout: Tile, lse: Tile, delta: Tile, peak: Tile,
        has_peaks: Table, dbias: Tile, **given: Any,
    ) -> None:  # fmt: skip
        def step(q: Tile, k: Tile, v: Tile, dout: Tile, total: Any) -> Any:
            logits = Logits(options, given, levels, q, *frame)
            scores, dp = _products(frame, (q, k), (dout, v))
            p, _, (own, *_) = logits.weights(scores, lse.load(*frame), peak, has_peaks)
            ds = p * own.slope * (logits.dropped(dp.value) - delta.load(*frame))
            ds = jnp.where(p == 0, 0, ds)
            return total + (ds if len(dbias.axes) == 2 else ds.sum(axis=1, keepdims=True))

        if levels._of(Scope.WALK):
            total = tile.pipelined(q, k, v, dout, carry=0.0)(step)
        else:
            total = step(q.resident(), k.resident(), v.resident(), dout.resident(), 0.0)
        dbias.store(total if len(dbias.axes) == 2 else total[:, 0])

    return attention_dbias
