"""The gradients of the keys, the queries and the gates, for every chunk at once.

The walks have stored each chunk's first state and the gradient of its last, so chunks do not
depend on each other. The `errors` are what was written: for linear attention, the values. All is a
sum over a key head's value heads and their features, which a block walks.

Queries read the state, and so do the delta rule's keys. For a reader r whose read has the
cotangent c (`dout`, or `-dv`), with y for the errors and w for the strengths:

    pairs = between * (c @ y.T)                         # Of each read and each earlier write.
    dr    = exp(before) * (c @ state.T) + (pairs * w) @ k
    dwk   = exp(after) * (y @ dstate.T) + pairs.T @ r   # Of w * k, summed over the readers.

A token's running log scales its reads up and its write down, so its gradient is `r . dr` less
`w * k . dwk`. The last token's also scales the whole state at the end of the chunk.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.linear_attention.axes import CHUNK, B, C, D, M, N
from pallas_kernels.linear_attention.gates import Gates, along
from pallas_kernels.linear_attention.tokens import EPSILON
from pallas_kernels.space import indices
from pallas_kernels.tile import Kernel, Levels, Tile


def gradients(levels: Levels, normalizes: bool, operands: Mapping[str, Any]) -> Kernel:
    """Gives `dq` and `dk`, and adds to `dlog` and any `dstrength`. Only the delta rule takes `dv`.

    `dlog` is the gradient of the running sum of the gates within a chunk.
    """

    @tile.kernel(levels, {N: CHUNK}, **operands)
    def chunks_gradients(
        *, q: Tile, k: Tile, errors: Tile, dout: Tile, states: Tile, dstates: Tile,
        dq: Tile, dk: Tile, dlog: Tile, dv: Tile | None = None, dstrength: Tile | None = None,
        **vectors: Tile,
    ) -> None:  # fmt: skip
        q, k, (first, stop) = q.resident(), k.resident(), tile.span(M)
        chunk = {C: tile.span(B)[0] * indices.cdiv(q.size(M), CHUNK) + first // CHUNK}
        both = states.at(chunk), dstates.at(chunk)

        @tile.pipelined(
            errors, dout, dv, *both, Gates(**vectors), dlog, dstrength, carry=(0.0, 0.0)
        )
        def totals(
            y: Tile, dout: Tile, dv: Tile | None, state: Tile, dstate: Tile, gates: Gates,
            dlog: Tile, dstrength: Tile | None, totals: tuple[jax.Array, jax.Array],
        ) -> tuple[jax.Array, jax.Array]:  # fmt: skip
            # Reads and writes must round each pair's gradient alike, or its two parts in `dlog`
            # would not cancel. So writes take only the mantissa of a strength, which may be zero.
            def unit(axis: tile.Axis) -> Any:
                return _mantissa(along(gates.strength, axis, (M, N)))

            def read(cotangent: Tile, scale: Tile | None, is_key: bool) -> tuple[jax.Array, Tile]:
                """The gradient of the vectors that read, and that of each (read, write) pair."""
                sign, pairs = -1 if is_key else 1, tile.accumulator(M, N)
                pairs.mma(cotangent, y.renamed(M, N))
                decay = sign * along(scale, M, (M, N)) * gates.between(strictly=is_key)
                pairs = decay * pairs.value
                written = (pairs * along(gates.strength, N, (M, N))).astype(k.dtype)
                staged = tile.staged((pairs * unit(N)).astype(k.dtype), M, N)
                own = tile.accumulator(M, D)
                own.mma(cotangent, state)
                own.scale(sign * gates.reads(scale, M, (M, D)))
                own.mma(written, k.renamed(M, N))
                return own.value, staged

            own, pairs = read(dout, gates.q_scale, is_key=False)
            dq, dk, log, readers = totals[0] + own, totals[1], _dots(q, own), [(pairs, q)]
            if dv:
                own, pairs = read(dv, gates.k_scale, is_key=True)
                dk, log, readers = dk + own, log + _dots(k, own), [*readers, (pairs, k)]

            writes, strength = tile.accumulator(M, D), along(gates.strength, M, (M, D)) / unit(M)
            kept = (state.load().astype(jnp.float32) * dstate.load()).sum(keepdims=True)
            writes.mma(y, dstate)
            writes.scale(unit(M) * jnp.exp2(gates.after.load(M, D)))
            end = gates.whole() * kept + (strength * _dots(k, writes.value)).sum(keepdims=True)
            for pairs, reader in readers:
                writes.mma(pairs.renamed(M, N), reader.renamed(M, N))
            own = writes.value
            dots, is_last = _dots(k, own), tile.coordinates(M, D)[0] == stop - 1
            dlog.store(log - strength * dots + jnp.where(is_last, end, 0), M, D, add=True)
            if dstrength:
                dstrength.store(dots / unit(M), M, D, add=True)
            return dq, dk + strength * own

        for x, out, total in zip((q, k), (dq, dk), totals, strict=True):
            out.store(_across(x, total) if normalizes else total)

    return chunks_gradients


def _dots(x: Tile, gradient: jax.Array) -> jax.Array:
    return (x.load(M, D) * gradient).sum(axis=1, keepdims=True)


def _across(x: Tile, gradient: jax.Array) -> jax.Array:
    """Without its part along each row of `x`, which dividing by the norm takes away."""
    rows = x.load(M, D).astype(jnp.float32)
    dots, squares = ((rows * other).sum(axis=1, keepdims=True) for other in (gradient, rows))
    return gradient - rows * (dots / (squares + EPSILON))


def _mantissa(x: Any) -> Any:
    """From 1 to 2, and a power of two apart from `|x|` unless that is zero."""
    if isinstance(x, float):
        return 1.0
    bits = lax.bitcast_convert_type(x, jnp.int32) & 0x007FFFFF | 0x3F800000
    return lax.bitcast_convert_type(bits, jnp.float32)
