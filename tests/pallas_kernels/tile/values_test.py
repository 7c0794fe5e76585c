"""Bodies that compute in registers: chained products, carried state, loads, stores, epilogues."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import harness, kernels
from tests.harness import assert_equal, cases, f64, integers, normal, running_on
from tests.kernels import B, D, K, M, N

leaf = jtile.Levels.leaf
PINGPONG = leaf({M: 64, N: 64}).walk_every(N).warpgroups({M: 2}).blocks(M, batches=B, persistent=2)
ROWS = leaf({M: 64, N: 64}).walk_every(N).blocks(M)
CELLS = leaf({M: 64, N: 32}).blocks(M, N)


def attention_inputs(lengths, depth=64):
    q, k, v = (
        normal((len(lengths), n, depth), jnp.bfloat16, i) for i, n in enumerate((136, 200, 200))
    )
    for batch, length in enumerate(lengths):
        k[batch, length:] = v[batch, length:] = np.nan
    return np.int32(lengths), q / np.asarray(8, q.dtype), k, v


class ValuesTest(parameterized.TestCase):
    @cases({"levels": kernels.ATTENTION, "depth": 64}, {"levels": PINGPONG, "depth": 80})
    def test_two_chained_products_with_a_run_time_trip_count(self, levels, depth, backend):
        lengths, q, k, v = attention_inputs([131, 0, 1], depth)
        with running_on(backend):
            out, lse = kernels.attention.with_levels(levels)(
                lengths, q, k, v, out=q.dtype, lse=jnp.float32
            )
        for batch, length in enumerate(lengths):
            weights = np.exp(f64(q[batch]) @ f64(k[batch, :length]).T)
            total = weights.sum(axis=1)
            expected = weights @ f64(v[batch, :length]) / np.maximum(total, 1e-300)[:, None]
            np.testing.assert_allclose(f64(out[batch]), expected, atol=0.01)
            np.testing.assert_allclose(np.exp(lse[batch]), total, rtol=1e-4)

    @harness.needs_compiler
    def test_chained_products_compile_without_spills(self):
        def call(*inputs):
            return kernels.attention(*inputs, out=jnp.bfloat16, lse=jnp.float32)

        (report,) = harness.compiled(call, *attention_inputs([131, 7], depth=128))
        self.assertEqual(report.opcodes["HGMMA"], 128 // 16 + 64 // 16)

    @harness.needs_hopper
    def test_chained_products_give_the_same_bits_on_every_run(self):
        inputs = attention_inputs(list(range(1, 200)))
        runs = [kernels.attention(*inputs, out=jnp.bfloat16, lse=jnp.float32) for _ in range(20)]
        for run in runs[1:]:
            self.assertTrue(jax.tree.all(jax.tree.map(jnp.array_equal, run, runs[0])))

    @harness.on_every_backend
    def test_a_walk_loads_stages_and_stores_at_each_step(self, backend):
        @jtile.kernel(ROWS, x=(M, N), weight=(N,), out=(M, N), sums=(M,))
        def weigh(x, weight, out, sums):
            @jtile.pipelined(x.map(lambda x: x + 1), weight, out, carry=0.0)
            def total(x, weight, out, total):
                out.store(x.load() * weight.load())
                return total + x.load().astype(jnp.float32).sum(axis=1)

            sums.store(total)

        x, weight = integers((70, 150)), integers((150,))
        with running_on(backend):
            out, sums = weigh(x, weight, sums=jnp.float32)
        assert_equal(out, (f64(x) + 1) * f64(weight))
        assert_equal(sums, (f64(x) + 1).sum(axis=1))  # The cells past the edge stay zero.

    @cases({"dtype": jnp.float32}, {"dtype": jnp.bfloat16}, {"dtype": jnp.int32})
    def test_coordinates_and_unstaged_loads_need_no_walk(self, dtype, backend):
        @jtile.kernel(CELLS, x=(M, N), row=(M,), scale=(), out=(M, N))
        def lower_triangle(x, row, scale, out):
            rows, columns = jtile.coordinates(M, N)
            out.store(jnp.where(columns <= rows, x.load() + row.load()[:, None], scale.load()))

        x, row = integers((70, 45), dtype), integers((70,), dtype)
        with running_on(backend):
            out = lower_triangle(x, row, np.asarray(9, dtype))
        assert_equal(out, np.where(np.tri(70, 45), f64(x) + f64(row)[:, None], 9))

    @cases({"m": 64, "n": 64}, {"m": 16, "n": 64})
    def test_an_epilogue_takes_windows_broadcast_by_their_axes(self, m, n, backend):
        @jtile.kernel(
            kernels.levels(m, n),
            a=(M, K),
            b=(K, N),
            row=(M,),
            column=(N,),
            full=(N, M),
            out=(M, N),
            raw=(N, M),
        )
        def fused(a, b, row, column, full, out, raw):
            acc = out.accumulator(a, b)
            jtile.pipelined(a, b)(acc.mma)
            acc.drain_into(
                (out, raw), lambda y, r, c, f: (jax.nn.relu(y * r + c) - f, y), row, column, full
            )

        a, b, row, column, full = map(integers, ((40, 72), (72, 88), (40,), (88,), (88, 40)))
        with running_on(backend):
            out, raw = fused(a, b, row, column, full, raw=jnp.float32)
        product = f64(a) @ f64(b)
        assert_equal(out, np.maximum(product * f64(row)[:, None] + f64(column), 0) - f64(full).T)
        assert_equal(raw, product.T)

    @harness.on_every_backend
    def test_at_picks_an_index_at_run_time_and_narrows_a_stage(self, backend):
        levels = leaf({M: 64, N: 64, K: 64}).walk_every(K).blocks(M, N, batches=B)

        @jtile.kernel(levels, pick=jtile.TABLE, a=(B, M, K), b=(D, K, N), out=(B, M, N))
        def picked(pick, a, b, out):
            acc = out.accumulator(a, b)

            @jtile.pipelined(a, b.at({D: pick[jtile.span(B)[0]]}))
            def step(a, b):
                acc.mma(a.at({K: slice(32, None)}), b.at({K: slice(32, None)}))

            acc.drain_into(out)

        a, b = integers((3, 40, 128)), integers((2, 128, 72))
        with running_on(backend):
            out = picked(np.int32([1, 0, 5]), a, b, out=jnp.float32)
        halves = f64(a) * (np.arange(128) % 64 >= 32)
        assert_equal(
            out, np.stack([halves[0] @ f64(b[1]), halves[1] @ f64(b[0]), np.zeros((40, 72))])
        )

    @harness.on_every_backend
    def test_an_accumulator_can_be_set_and_changed_under_cond(self, backend):
        @jtile.kernel(kernels.levels(), a=(M, K), b=(K, N), c=(M, N), out=(M, N))
        def even_steps(a, b, c, out):
            acc = out.accumulator(a, b)
            acc.set(c.load())

            @jtile.pipelined(a, b)
            def step(a, b):
                lax.cond(jtile.span(K)[0] % 128 == 0, lambda: acc.mma(a, b), lambda: None)

            acc.drain_into(out)

        a, b, c = integers((64, 200)), integers((200, 64)), integers((64, 64))
        with running_on(backend):
            out = even_steps(a, b, c, out=jnp.float32)
        assert_equal(out, f64(a) * (np.arange(200) % 128 < 64) @ f64(b) + f64(c))


if __name__ == "__main__":
    absltest.main()
