"""Levels over lanes and warps: register layouts, shuffles, merges and the warp's mma."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from jtile import Levels
from tests.harness import (
    BACKENDS,
    assert_equal,
    cases,
    f64,
    integers,
    normal,
    on_every_backend,
    running_on,
)
from tests.kernels import B, K, M, N


def product(levels, **summing):
    @jtile.kernel(levels, a=(M, K), b=(K, N), bias=N, out=(M, N))
    def gemm(a, b, bias, out):
        acc = out.accumulator(a, b, **summing)

        @jtile.pipelined(a, b)
        def step(a, b):
            acc.mma(a, b)

        acc.drain_into(out, lambda sums, bias: 2 * sums + bias, bias)

    return gemm


LEAF = Levels.leaf({M: 2, N: 4, K: 2})
PRODUCTS = {
    "whole": LEAF.lanes({M: 4, N: 8}).warps({M: 4}).walk_every(K).blocks(M, N),
    "idle threads": LEAF.lanes({N: 3, K: 4}).warps({M: 3}).walk_every(K, stages=1).blocks(M, N),
    "lanes": LEAF.lanes({K: 4, N: 4}).lanes({K: 2}).warps({M: 4}).walk_every(K).blocks(M, N),
    "every scope": LEAF.lanes({N: 8, K: 4})
    .warps({M: 2, K: 2})
    .warpgroups({K: 2})
    .cluster({K: 2})
    .walk_every(K)
    .blocks(M, N, {K: 2}, persistent=5),
    "spanning lanes": LEAF.walk_every(K).lanes(M, N, spanning=128),
    "spanning warps": LEAF.lanes({N: 4, K: 8}).walk_every(K).warps(M, N, spanning=8),
}
WARP = Levels.leaf({M: 16, N: 16, K: 32})


class ProductsTest(parameterized.TestCase):
    @parameterized.product(name=list(PRODUCTS), backend=BACKENDS)
    def test_partial_sums_are_merged_and_the_epilogue_runs_once(self, backend, name):
        a, b, bias = (integers(shape, np.float32) for shape in ((21, 150), (150, 36), (36,)))
        with running_on(backend):
            out = product(PRODUCTS[name], instruction="registers")(a, b, bias)
        assert_equal(out, 2 * a @ b + bias)

    @cases(dict(name="lanes"), dict(name="every scope"))
    def test_the_edge_of_k_reads_the_identity(self, backend, name):
        a, b, bias = (integers(shape, np.int32) + 9 for shape in ((9, 67), (67, 5), (5,)))
        with running_on(backend):
            out = product(PRODUCTS[name], instruction="registers", semiring=jtile.MIN_PLUS)(
                a, b, bias
            )
        assert_equal(out, 2 * (a[:, :, None] + b).min(1) + bias)

    @cases(
        dict(dtype=jnp.bfloat16, warps={M: 2, N: 2}),
        dict(dtype=jnp.float16, warps={K: 4}),
        dict(dtype=jnp.float32, warps={N: 2}),
        dict(dtype=jnp.int8, warps={M: 2, K: 2}),
    )
    def test_a_warp_multiplies_on_tensor_cores(self, backend, dtype, warps):
        a, b, bias = (integers(shape, dtype) for shape in ((37, 136), (136, 26), (26,)))
        kernel = product(WARP.warps(warps).walk_every(K).blocks(M, N), instruction="mma")
        with running_on(backend):
            out = kernel(a, b, bias, out=jnp.float32)
        assert_equal(out, 2 * f64(a) @ f64(b) + f64(bias))

    @on_every_backend
    def test_warps_chain_small_products_through_their_registers(self, backend):
        levels = Levels.leaf({M: 16, N: 16, K: 16, B: 1}).warps(B, spanning=4)

        @jtile.kernel(levels, q=(B, M, K), k=(B, N, K), out=(B, M, K))
        def chain(q, k, out):
            scores, total = (jtile.accumulator(M, axis, instruction="mma") for axis in (N, K))
            scores.mma(q.resident(), k.resident())
            peaks = scores.value.max(axis=1, keepdims=True)
            total.mma((scores.value - peaks).astype(k.dtype), k.resident())
            total.drain_into(out)

        q, k = (integers((7, 16, 16), seed=seed, bound=1) for seed in (0, 1))
        with running_on(backend):
            out = chain(q, k, out=jnp.float32)
        scores = f64(q) @ f64(k).mT
        assert_equal(out, (scores - scores.max(2, keepdims=True)) @ f64(k))


ROW = Levels.leaf({M: 1, N: 4})
ROWS = {
    "turns": ROW.lanes({N: jtile.TURNS}).warps({M: 4}).blocks(M),
    "cluster": ROW.walk({N: 2})
    .lanes({N: 8, M: 4}, interleaved=N)
    .warps({N: 4}, interleaved=N)
    .warpgroups({N: 2})
    .cluster({N: 3})
    .blocks(M, persistent=2),
}
FOLDS = ROW.lanes({N: 8, M: 4}).warps({N: 2, M: 2}).walk_every(N).blocks(M, {N: 3})


class ReductionsTest(parameterized.TestCase):
    @parameterized.product(name=list(ROWS), backend=BACKENDS)
    def test_every_thread_of_a_tile_gets_its_reductions(self, backend, name):
        @jtile.kernel(ROWS[name], x=(M, N), out=(M, N), best=M)
        def centre(x, out, best):
            values = x.load()
            low = jtile.fold(values, jtile.MIN, 1, where=x.mask())
            out.store(values - low + values.sum(axis=1, keepdims=True))
            best.store(jnp.where(x.mask(), values, -9).argmax(axis=1))

        x = integers((13, 1100), np.float32) + 5
        with running_on(backend):
            out, best = centre(x, best=jnp.int32)
        assert_equal(out, x - x.min(1, keepdims=True) + x.sum(1, keepdims=True))
        assert_equal(best, x.argmax(1))

    @on_every_backend
    def test_an_axis_of_extent_1_can_be_indexed_away(self, backend):
        levels = Levels.leaf({M: 1, N: 4}).lanes({N: 32}).warps({M: 4}).blocks(M)

        @jtile.kernel(levels, x=(M, N), out=M)
        def sums(x, out):
            out.store(jtile.fold(x.load(), jtile.SUM, 1)[:, 0])

        x = integers((6, 100), np.float32)
        with running_on(backend):
            assert_equal(sums(x), x.sum(1))

    @on_every_backend
    def test_a_reducer_merges_a_monoid_of_several_arrays(self, backend):
        @jtile.kernel(FOLDS, x=(M, N), first=M, second=M)
        def best_two(x, first, second):
            best = first.reducer(jtile.largest(2), axes=(M, N), dtype=jnp.float32)

            @jtile.pipelined(x)
            def step(x):
                best.add(((x.load(), jtile.coordinates(M, N)[1]), (-jnp.inf, 0)))

            best.drain_into((first, second), lambda pairs: (pairs[0][1], pairs[1][1]))

        x = normal((11, 333))
        with running_on(backend):
            found = best_two(x, first=jnp.int32, second=jnp.int32)
        assert_equal(jnp.stack(found, 1), np.argsort(-x)[:, :2])

    @on_every_backend
    def test_a_reducer_keeps_integers_and_the_bounds_of_its_walk(self, backend):
        levels = ROW.lanes({N: 32}).warps({N: 4}).walk_every(N).blocks(M)

        @jtile.kernel(levels, x=(M, N), out=M)
        def least(x, out):
            lowest = out.reducer(jtile.MIN, N)

            @jtile.pipelined(x.within(N, 3, 50))
            def step(x):
                is_odd = jtile.fold(x.load() % 2 == 1, jtile.MAX, 0, where=x.mask())
                lowest.add(x.load() + 2 * is_odd)

            lowest.drain_into(out)

        x = 2**24 + np.int32([[1], [2]]) * np.arange(60, dtype=np.int32)
        with running_on(backend):
            assert_equal(least(x), [2**24 + 5, 2**24 + 6])

    @on_every_backend
    def test_bounds_tables_branches_and_carries_work_as_on_warpgroups(self, backend):
        levels = ROW.lanes({N: 32}).warps({N: 4}).walk_every(N).blocks(M)

        @jtile.kernel(levels, ends=jtile.TABLE, x=(M, N), out=(M, N), total=M)
        def running(ends, x, out, total):
            row, _ = jtile.span(M)
            largest = total.reducer(jtile.MAX, axes=(N,))

            @jtile.pipelined(x.within(N, 3, ends[row]).map(jnp.abs), out, carry=0.0)
            def step(x, out, before):
                largest.add(x)
                out.store(jax.lax.cond(row == 0, lambda: x.load() + before, lambda: -x.load()))
                return before + x.load().sum()

            total.store(step + largest.value)

        x, ends = integers((2, 1200), np.float32), np.int32([1100, 600])
        with running_on(backend):
            out, total = running(ends, x, out=np.full_like(x, 7), total=np.float32)
        inside = (np.arange(1200) >= 3) & (np.arange(1200) < ends[:, None])
        seen = np.abs(x) * inside
        before = np.append(0, seen[0].cumsum())[np.arange(1200) // 512 * 512]
        assert_equal(out, np.where(inside, [seen[0] + before, -seen[1]], 7))
        assert_equal(total, seen.sum(1) + 3)


class RefusalsTest(parameterized.TestCase):
    @parameterized.parameters(
        (LEAF.lanes({N: 8}).walk_every(K).warpgroups({K: 2}).blocks(M, N), "stand above a walk"),
        (LEAF.walk_every(K).lanes(M, N, spanning=100), "a block has 100 threads"),
        (LEAF.lanes({K: 3}).walk_every(K).blocks(M, N), "powers of two"),
        (LEAF.lanes({N: 8}).walk_every(K).blocks(M, N, shared_by=4), "second pass only"),
        (Levels.leaf({M: 64, N: 8, K: 2}).lanes({N: 8}).walk_every(K).blocks(M, N), "512 cells"),
    )
    def test_levels_that_threads_cannot_follow_are_refused(self, levels, cause):
        x, kernel = jnp.ones((64, 64)), product(levels, instruction="registers")
        with self.assertRaisesRegex(ValueError, cause):
            jax.eval_shape(lambda: kernel(x, x, x[0], backend="hopper"))

    @parameterized.parameters("wgmma", "mma")
    def test_tensor_cores_refuse_another_semiring(self, instruction):
        x, levels = jnp.ones((64, 64)), WARP.warps({M: 4}).walk_every(K).blocks(M, N)
        with self.assertRaisesRegex(ValueError, "tensor cores compute sum-product only"):
            product(levels, instruction=instruction, semiring=jtile.MAX_PLUS)(x, x, x[0])


if __name__ == "__main__":
    absltest.main()
