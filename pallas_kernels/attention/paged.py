"""Attention of a few queries to one piece of a paged sequence."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.attention.logits import LOG2E, B, D, E, H, M, N, Rules, online_softmax
from pallas_kernels.space import indices
from pallas_kernels.tile import Kernel, Levels, Table, Tile

(P,) = tile.axes("p")  # The pieces of all the sequences, one after another.


def paged(levels: Levels, rules: Rules, heads: int) -> Kernel:
    """For each piece, its own normalised output and its log-sum-exp in base 2.

    Row m of `q` is token `m // heads` of the last few. `bounds[b]` has a sequence's length, its
    first piece, where that starts, and the keys in a piece. `scales[h]` multiplies the logits.
    """

    @tile.kernel(
        levels,
        pieces=tile.Groups(P, by=B),
        table=tile.Pages(N, by=B),
        bounds=tile.TABLE,
        scales=tile.TABLE,
        q=(B, H, M, D),
        k=(H, N, D),
        v=(H, N, E),
        out=(P, H, M, E),
        lse=(P, H, M),
    )
    def paged_attention(
        pieces: Table, table: Table, bounds: Table, scales: Table,
        q: Tile, k: Tile, v: Tile, out: Tile, lse: Tile,
    ) -> None:  # fmt: skip
        length, first_piece, first_key, keys = (bounds[tile.span(B)[0], n] for n in range(4))
        start = first_key + (tile.span(P)[0] - first_piece) * keys
        oldest, scale = length - q.size(M) // heads, scales[tile.span(H)[0]]
        if rules.left is not None:  # What lies before the window need not be a number.
            start, keys = (at := indices.maximum(start, oldest - rules.left)), start + keys - at
        is_exact = v.dtype == jnp.float32  # Tensor cores cannot read such values in place.
        acc = tile.accumulator(M, E, instruction="registers" if is_exact else "wgmma")
        q, stop = q.resident(), indices.minimum(start + keys, length)

        @tile.pipelined(k.within(N, start, stop), v, carry=(-jnp.inf, 0.0))
        def softmax(k: Tile, v: Tile, state: Any) -> Any:
            scores = tile.accumulator(M, N)
            scores.mma(q, k.astype(q.dtype))
            values, s = v.astype(q.dtype), scores.value * scale
            s = jnp.tanh(s * (1 / rules.soft_cap)) * rules.soft_cap if rules.soft_cap else s

            def masked() -> Any:
                rows, columns = tile.coordinates(M, N)
                behind = oldest + lax.div(rows, heads) - columns
                seen = k.mask(M, N) & (behind >= 0)
                return jnp.where(
                    seen if rules.left is None else seen & (behind <= rules.left), s, -jnp.inf
                )

            low, _ = tile.span(N)
            is_clear = (low + s.shape[1] <= indices.minimum(stop, oldest + 1)) & (low >= start)
            is_clear &= rules.left is None or low >= length - 1 - rules.left
            p, decay, state = online_softmax(lax.cond(is_clear, lambda: s, masked), LOG2E, state)
            acc.scale(decay)
            acc.mma(tile.staged(p, M, N) if is_exact else p.astype(q.dtype), values)
            return state

        peak, total = softmax
        lse.store((peak + jnp.log(total) * LOG2E)[:, 0])
        out.store(acc.value * jnp.where(total == 0, 0, 1 / total))

    return paged_attention


def merge(levels: Levels, has_sinks: bool) -> Kernel:
    """Merges each sequence's pieces in order and any sink of each row, and applies its scale."""

    @tile.kernel(
        levels,
        pieces=tile.TABLE,
        bounds=tile.TABLE,
        scales=M,
        parts=(P, M, E),
        lse=(P, M),
        **({"sinks": M} if has_sinks else {}),
        out=(B, M, E),
    )
    def paged_merge(
        pieces: Table, bounds: Table, scales: Tile, parts: Tile, lse: Tile, out: Tile, **given: Tile
    ) -> None:
        batch, _ = tile.span(B)
        first = bounds[batch, 1]

        @tile.pipelined(
            parts.within(P, first, first + pieces[batch]), lse, carry=(-jnp.inf, 0.0, 0.0)
        )
        def merged(part: Tile, lse: Tile, state: Any) -> Any:
            weight, decay, rest = online_softmax(lse.load(M, E), 1.0, state[:2])
            return *rest, state[2] * decay + weight * part.load()

        peak, total, sums = merged
        whole = total + jnp.exp2(given["sinks"].load(M, E) * LOG2E - peak) if has_sinks else total
        out.store(sums * jnp.where(total == 0, 0, scales.load(M, E) / whole))

    return paged_merge
