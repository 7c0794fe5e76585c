"""Attention of a few queries to one piece of a paged sequence."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.attention import softmax
from pallas_kernels.attention.axes import B, D, E, H, M, N
from pallas_kernels.attention.forward import store_rows
from pallas_kernels.space import indices
from pallas_kernels.tile import Kernel, Levels, Table, Tile

(P,) = tile.axes("p")  # The pieces of all the sequences, one after another.


def paged(
    levels: Levels, heads: int, scale: float, soft_cap: float | None, given: Collection[str]
) -> Kernel:
    """For each piece, its largest logit, and relative to that its weights' total and `out`.

    Row m of `q` is token `m // heads` of the last few. `bounds[b]` has the range of a sequence's
    pieces, its length, where its first piece starts, and the keys in a piece.

    `given` names the options. With "left", a window, the bounds also have how many earlier keys
    that shows, and the first that any query sees. With "k_scale", each head's multiplies its
    logits. Without "v", the values are the keys' first features.
    """

    @tile.kernel(
        levels,
        pieces=tile.Groups(P, by=B),
        table=tile.Pages(N, by=B),
        bounds=tile.TABLE,
        **{"k_scale": tile.TABLE} if "k_scale" in given else {},
        q=(B, H, M, D),
        k=(H, N, D),
        **{"v": (H, N, E)} if "v" in given else {},
        out=(P, H, M, E),
        peak=(P, H, M),
        total=(P, H, M),
    )
    def paged_attention(
        pieces: Table, table: Table, bounds: Table, k_scale: Table | None = None, *,
        q: Tile, k: Tile, v: Tile | None = None, out: Tile, peak: Tile, total: Tile,
    ) -> None:  # fmt: skip
        first_piece, length, first_key, keys = (bounds[tile.span(B)[0], n] for n in (0, 2, 3, 4))
        start = first_key + (tile.span(P)[0] - first_piece) * keys
        oldest = length - q.size(M) // heads
        factor = scale if k_scale is None else scale * k_scale[tile.span(H)[0]]
        left = bounds[tile.span(B)[0], 5] if "left" in given else None
        if left is not None:  # What lies before the window need not be a number.
            at = indices.maximum(start, bounds[tile.span(B)[0], 6])
            start, keys = at, start + keys - at
        is_exact = k.dtype == jnp.float32  # Tensor cores cannot read such values in place.
        acc = tile.accumulator(M, E, instruction="registers" if is_exact else "wgmma")
        q, stop = q.resident(), indices.minimum(start + keys, length)

        def logits(k: Tile, keys: Tile) -> jax.Array:
            scores = tile.accumulator(M, N)
            scores.mma(q, keys)
            s = scores.value * factor
            s = jnp.tanh(s * (1 / soft_cap)) * soft_cap if soft_cap else s

            def masked() -> Any:
                row, column = tile.coordinates(M, N)
                behind = oldest + lax.div(row, heads) - column
                seen = k.mask(M, N) & (behind >= 0)
                return jnp.where(seen if left is None else seen & (behind <= left), s, -jnp.inf)

            low, _ = tile.span(N)
            is_clear = (low + s.shape[1] <= indices.minimum(stop, oldest + 1)) & (low >= start)
            is_clear &= left is None or low >= length - 1 - left
            return lax.cond(is_clear, lambda: s, masked)

        @tile.pipelined(k.within(N, start, stop), v, carry=(softmax.LOWEST, 0.0))
        def rows(k: Tile, v: Tile | None, before: tuple[Any, Any]) -> tuple[Any, Any]:
            keys = k.astype(q.dtype)

            def weights() -> list[jax.Array]:
                p, _, (_, peak, total) = softmax.step(logits(k, keys), None, (before[0], *before))
                return [p.astype(q.dtype), peak, total]

            p, peak, total = tile.once(weights, E)
            values, columns = (v.astype(q.dtype), None) if v else (keys, D)
            acc.scale(jnp.exp2((before[0] - peak) * softmax.LOG2E))
            if len(p) % 64:  # The weights are then wgmma's right operand.
                p = tile.staged(p.T, N, M)
            elif is_exact:
                p = tile.staged(p, M, N)
            acc.mma(p, values, columns=columns)
            return peak, total

        store_rows(levels, peak, rows[0])
        store_rows(levels, total, rows[1])
        # Without values there is no room for scratch, and a few rows leave sooner without it.
        acc.drain_into(out, via=None if v and q.size(M) > 16 else "straight")

    return paged_attention
