"""Walks over listed tiles, launches from a queue, and a stage that serves along two axes."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests import harness
from tests.harness import assert_equal, f64, integers, running_on
from tests.kernels import K, M, N

D, E = jtile.axes("d e")
LEAF = jtile.Levels.leaf({M: 64, N: 64, K: 64})


def multiply(a, b, out, **walk):
    acc = out.accumulator(a, b)
    jtile.pipelined(a, b, **walk)(acc.mma)
    acc.drain_into(out)


class ListTest(parameterized.TestCase):
    @parameterized.product(
        backend=(*harness.BACKENDS, *["checked"] * (not harness.ON_HOPPER)), reverse=[(), (K,)]
    )
    def test_a_walk_takes_the_tiles_that_a_table_lists(self, backend, reverse):
        leaf = jtile.Levels.leaf({M: 64, N: 64, K: 128})
        levels = leaf.walk_every(K, stages=2, reverse=reverse).blocks(M, N, persistent=True)

        @jtile.kernel(levels, counts=jtile.TABLE, tiles=jtile.TABLE, a=(M, K), b=(K, N), out=(M, N))
        def sparse(counts, tiles, a, b, out):
            row = jtile.span(M)[0] // 64
            multiply(a, b, out, tiles={K: (counts[row], lambda n: tiles[row, n])})

        counts = np.int32([2, 0, 3, -1])
        tiles = np.int32([[2, 0, 1], [1, 1, 1], [1, 1, 9], [0, 0, 0]])
        times = np.int32([[1, 0, 1], [0, 0, 0], [0, 2, 1], [0, 0, 0]]).repeat(64, 0).repeat(128, 1)
        a, b = integers((256, 300)), integers((300, 64))
        with running_on(backend):
            out = sparse(counts, tiles, a, b, out=jnp.float32)
        assert_equal(out, (f64(a) * times[:, :300]) @ f64(b))

    @harness.on_every_backend
    def test_lanes_take_listed_tiles_within_bounds(self, backend):
        levels = jtile.Levels.leaf({M: 1, N: 2}).lanes({N: 32}).warps({M: 4})

        @jtile.kernel(levels.walk_every(N, stages=2).blocks(M), x=(M, N), out=M)
        def odd(x, out):
            total = out.reducer(jtile.SUM, (M, N))
            jtile.pipelined(x.within(N, 0, 200), tiles={N: (2, lambda n: 2 * n + 1)})(total.add)
            total.drain_into(out)

        x = integers((8, 300), jnp.float32)
        with running_on(backend):
            assert_equal(odd(x), x[:, 64:128].sum(1) + x[:, 192:200].sum(1))

    @parameterized.parameters(
        ([0, 2], "give {axis"),
        ({K: (abs, 1)}, "give their count"),
        ({M: (1, abs)}, "does not walk"),
    )
    def test_a_wrong_list_is_named(self, tiles, message):
        @jtile.kernel(LEAF.walk_every(K).blocks(M, N), a=(M, K), b=(K, N), out=(M, N))
        def wrong(a, b, out):
            multiply(a, b, out, tiles=tiles)

        with self.assertRaisesRegex((TypeError, ValueError), f"pipelined: .*{message}"):
            wrong(*[integers((128, 128))] * 2)

    def test_a_split_walk_takes_no_list(self):
        @jtile.kernel(LEAF.walk_every(K).blocks(M, N, {K: 2}), a=(M, K), b=(K, N), out=(M, N))
        def split(a, b, out):
            multiply(a, b, out, tiles={K: (1, lambda n: n)})

        with self.assertRaisesRegex(ValueError, "pipelined: tiles are listed along"):
            split(*[integers((128, 128))] * 2)


class QueueTest(parameterized.TestCase):
    def kernel(self, levels):
        @jtile.kernel(levels, queue=jtile.QUEUE, a=(M, K), b=(K, N), out=(M, N))
        def queued(queue, a, b, out):
            multiply(a.within(K, 0, jtile.span(M)[1] // 8), b, out)

        return queued

    @parameterized.product(
        backend=harness.BACKENDS,
        levels=[
            LEAF.warpgroups({M: 2}).walk_every(K).blocks(M, N, persistent=2),
            LEAF.walk_every(K).cluster({M: 2}).blocks(M, N),
        ],
    )
    def test_tiles_start_in_any_order(self, backend, levels):
        queue = np.random.default_rng(0).permutation(12).astype(np.int32)
        a, b = integers((768, 128)), integers((128, 128))
        with running_on(backend):
            out = self.kernel(levels)(queue, a, b, out=jnp.float32)
        stops = (np.arange(768) // 128 + 1) * 16
        assert_equal(out, (f64(a) * (np.arange(128) < stops[:, None])) @ f64(b))

    def test_a_queue_of_another_length_is_refused(self):
        with self.assertRaisesRegex(ValueError, r"queued: queue is int32\[3\].* int32\[4\]"):
            self.kernel(LEAF.walk_every(K).blocks(M, N))(jnp.arange(3), *[integers((128, 128))] * 2)


class ColumnsTest(parameterized.TestCase):
    def kernel(self, levels):
        @jtile.kernel(levels, q=(M, D), k=(N, D), out=(M, E))
        def twice(q, k, out):
            q, acc = q.resident(), jtile.accumulator(M, E)

            @jtile.pipelined(k)
            def step(k):
                scores = jtile.accumulator(M, N)
                scores.mma(q, k)
                acc.mma(scores.value.astype(k.dtype), k, columns=D)

            acc.drain_into(out)

        return twice

    @harness.on_every_backend
    def test_warpgroups_split_the_first_features_of_a_stage(self, backend):
        levels = jtile.Levels.leaf({M: 64, N: 64, E: 64}).warpgroups({E: 2}).walk_every(N).blocks(M)
        q, k = integers((64, 192), bound=1), integers((100, 192), bound=1)
        with running_on(backend):
            out = self.kernel(levels)(q, k, out=jax.ShapeDtypeStruct((64, 120), jnp.float32))
        assert_equal(out, f64(q) @ f64(k).T @ f64(k[:, :120]))

    def test_a_stage_that_is_too_narrow_is_refused(self):
        levels = jtile.Levels.leaf({M: 64, N: 64, E: 128}).walk_every(N).blocks(M)
        with self.assertRaisesRegex(ValueError, "mma: .* is to stand for e, whose tiles reach 128"):
            self.kernel(levels)(
                *[integers((64, 64))] * 2, out=jax.ShapeDtypeStruct((64, 128), "f4")
            )


if __name__ == "__main__":
    absltest.main()
