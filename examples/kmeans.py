"""The assignment step of k-means. The distances from points to centres never reach memory."""

import jax
import jax.numpy as jnp

import jtile

M, N, D = jtile.axes("m n d")  # Points, centres and features.
LEVELS = jtile.Levels.leaf({M: 64, N: 128}).warpgroups({M: 2}).walk_every(N, stages=3).blocks(M)


@jtile.kernel(LEVELS, x=(M, D), centres=(N, D), norms=N, nearest=M)
def kmeans(x: jtile.Tile, centres: jtile.Tile, norms: jtile.Tile, nearest: jtile.Tile) -> None:
    x, best = x.resident(), nearest.reducer(jtile.ARGMIN, (M, N), dtype=jnp.float32)

    @jtile.pipelined(centres, norms)
    def _(centres: jtile.Tile, norms: jtile.Tile) -> None:
        dots = jtile.accumulator(M, N)
        dots.mma(x, centres)
        best.add((norms.load(M, N) - 2 * dots.value, jtile.coordinates(M, N)[1]))

    best.drain_into(nearest, lambda pair: pair[1])


def assign(x: jax.Array, centres: jax.Array) -> jax.Array:
    return kmeans(x, centres, jnp.square(centres.astype(jnp.float32)).sum(1), nearest=jnp.int32)
