"""The delta rule's triangular system, solved for every chunk at once.

Token m writes its error `y[m] = v[m] - Sᵀ k[m]`, and by then the state S has the writes of the
chunk's earlier tokens. So `(I + L) y = v - S₀ᵀ k`, where `L[m, n]` is how much of write n key m
reads. L does not depend on the state, so it is inverted here, ahead of the sequential walk.

No series in L is summed: where a key repeats, its powers grow huge though the inverse stays small.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.linear_attention.axes import CHUNK, M, N
from pallas_kernels.linear_attention.gates import Gates, along
from pallas_kernels.tile import Kernel, Levels, Tile

_BLOCK = 16  # The rows that one warp holds, so that substitution takes only shuffles.


def inverses(levels: Levels, operands: Mapping[str, Any]) -> Kernel:
    """`inverse`, each chunk's `(I + L)⁻¹`."""

    @tile.kernel(levels, **operands)
    def delta_inverse(k: Tile, inverse: Tile, **vectors: Tile) -> None:
        @tile.pipelined(k, Gates(**vectors), inverse)
        def _(k: Tile, gates: Gates, inverse: Tile) -> None:
            overlaps = tile.accumulator(M, N)
            overlaps.mma(k, k.renamed(M, N))
            factors = along(gates.k_scale, M, (M, N)) * along(gates.strength, N, (M, N))
            lower = factors * gates.between(strictly=True) * overlaps.value
            _inverted(lower).drain_into(inverse)

    return delta_inverse


def _inverted(lower: jax.Array) -> tile.Accumulator:
    """Inverts the diagonal blocks, and then doubles their size until there is one.

    Two blocks A and D, with C beneath A, merge by `-D⁻¹ C A⁻¹`. Those products are in float16,
    which has as many digits as tf32.
    """
    row, column = (lax.broadcasted_iota(jnp.int32, lower.shape, dim) for dim in (0, 1))
    staged, inverse = tile.staged(lower.astype(jnp.float16), M, N), tile.accumulator(M, N)
    row, column, count = lax.div(row, _BLOCK), lax.div(column, _BLOCK), CHUNK // _BLOCK
    blocks = sum(jnp.split(jnp.where(row == column, lower, 0), count, axis=1))
    inverse.set(jnp.where(row == column, jnp.tile(_substituted(blocks), count), 0))
    for level in range(count.bit_length() - 1):
        corner = tile.accumulator(M, N)
        corner.mma(inverse, staged)
        corner.scale(jnp.where((row >> level) == ((column >> level) ^ 1), -1.0, 0.0))
        inverse.mma(corner.value.astype(jnp.float16), inverse)
    return inverse


def _substituted(blocks: Any) -> jax.Array:
    """`(I + block)⁻¹` for square, strictly lower blocks that lie one beneath another."""
    lower = blocks.reshape(-1, _BLOCK, _BLOCK)
    row, column = (lax.broadcasted_iota(jnp.int32, lower.shape, dim) for dim in (1, 2))
    inverse = jnp.where(row == column, 1, -lower)
    for n in range(1, _BLOCK - 1):  # Row n is final, so the rows beneath can take their multiples.
        inverse -= lower[:, :, n : n + 1] * jnp.where(column[:, :1] < n, inverse[:, n : n + 1], 0)
    return inverse.reshape(blocks.shape)
