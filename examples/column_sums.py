"""A product that also gives the sum of each column of its result, as a bias's gradient needs."""

import jax
import jax.numpy as jnp

import jtile

M, N, K = jtile.axes("m n k")
BLOCK = jtile.Levels.leaf({M: 64, N: 256, K: 64}).warpgroups({M: 2}).walk_every(K, stages=4)
LEVELS = BLOCK.cluster({M: 2}).blocks(M, N, order=jtile.Snake(8), persistent=True)


@jtile.kernel(LEVELS, a=(M, K), b=(K, N), out=(M, N), sums=N)
def column_sums(a: jtile.Tile, b: jtile.Tile, out: jtile.Tile, sums: jtile.Tile) -> None:
    acc, total = out.accumulator(a, b), sums.reducer(jtile.SUM, (M, N))
    jtile.pipelined(a, b)(acc.mma)
    acc.drain_into(out)
    total.add(acc.value)
    total.drain_into(sums)  # Merged over all the warpgroups and blocks that cut M.


def product_and_sums(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    return column_sums(a, b, sums=jnp.float32)
