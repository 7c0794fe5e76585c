"""Kernels that several tests run, written with public names only."""

import jax.numpy as jnp

import jtile

B, M, N, K, D = jtile.axes("b m n k d")


def levels(m=64, n=64, k=64, stages=2):
    return jtile.Levels.leaf({M: m, N: n, K: k}).walk_every(K, stages=stages).blocks(M, N)


@jtile.kernel(levels(), a=(M, K), b=(K, N), out=(M, N))
def gemm(a, b, out):
    acc = out.accumulator(a, b)

    @jtile.pipelined(a, b)
    def step(a, b):
        acc.mma(a, b)

    acc.drain_into(out)


@jtile.kernel(levels(), bounds=jtile.TABLE, a=(M, K), b=(K, N), out=(M, N))
def bounded_gemm(bounds, a, b, out):
    """The product of the parts that lie within run-time bounds on M, N and K."""
    rows, columns, depth = ((bounds[axis, 0], bounds[axis, 1]) for axis in range(3))
    acc = out.accumulator(a, b)

    @jtile.pipelined(a.within(K, *depth).within(M, *rows), b.within(N, *columns))
    def step(a, b):
        acc.mma(a, b)

    acc.drain_into(out.within(M, *rows).within(N, *columns))


ATTENTION = (
    jtile.Levels.leaf({M: 64, N: 64})
    .warpgroups({M: 2})
    .walk_every(N, stages=2)
    .blocks(M, batches=B, reverse=M, persistent=True)
)


@jtile.kernel(
    ATTENTION, lengths=jtile.TABLE, q=(B, M, D), k=(B, N, D), v=(B, N, D), out=(B, M, D), lse=(B, M)
)
def attention(lengths, q, k, v, out, lse):
    """Two chained products: softmax(q @ k.T) @ v over each batch's first `lengths` keys."""
    batch, _ = jtile.span(B)
    q = q.resident()
    acc = jtile.accumulator(M, D)

    @jtile.pipelined(k.within(N, 0, lengths[batch]), v, carry=(-jnp.inf, 0.0))
    def softmax(k, v, carry):
        peak, total = carry
        scores = jtile.accumulator(M, N)
        scores.mma(q, k)
        s = jnp.where(k.mask(M, N), scores.value, -jnp.inf)
        new_peak = jnp.maximum(peak, s.max(axis=1, keepdims=True))
        p, decay = jnp.exp(s - new_peak), jnp.exp(peak - new_peak)
        acc.scale(decay)
        acc.mma(p.astype(v.dtype), v)
        return new_peak, total * decay + p.sum(axis=1, keepdims=True)

    peak, total = softmax
    out.store(jnp.where(total > 0, acc.value / total, 0))
    lse.store((peak + jnp.log(total))[:, 0])
