"""A product whose neighbouring columns are rotated in pairs, as rotary positions do to queries."""

import jax
import jax.numpy as jnp

import jtile

M, N, K, P = jtile.axes("m n k p")  # P counts the pairs in a head; it must divide 128.
BLOCK = jtile.Levels.leaf({M: 64, N: 256, K: 64}).warpgroups({M: 2}).walk_every(K, stages=4)
LEVELS = BLOCK.cluster({M: 2}).blocks(M, N, order=jtile.Snake(8), persistent=True)


def rotated(y: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    pairs, cos, sin = y.reshape(len(y), -1, cos.shape[1], 2), cos[:, None], sin[:, None]
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(y.shape)


@jtile.kernel(LEVELS, x=(M, K), w=(K, N), cos=(M, P), sin=(M, P), out=(M, N))
def project(
    x: jtile.Tile, w: jtile.Tile, cos: jtile.Tile, sin: jtile.Tile, out: jtile.Tile
) -> None:
    acc = out.accumulator(x, w)
    jtile.pipelined(x, w)(acc.mma)
    out.store(rotated(acc.value, cos.load(), sin.load()))
