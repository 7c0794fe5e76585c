"""The one GEMM body under many partitionings, and with run-time bounds."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests import harness, kernels
from tests.harness import assert_equal, cases, f64, integers, running_on
from tests.kernels import D, K, M, N

leaf = jtile.Levels.leaf
TILE = leaf({M: 64, N: 64, K: 64})
WALK = TILE.walk_every(K, stages=3)
PAIR = TILE.warpgroups({M: 2}).walk_every(K, stages=3)

LEVELS = {
    "one_warpgroup": WALK.blocks(M, N),
    "one_stage": TILE.walk_every(K, stages=1).blocks(M, N, persistent=2),
    "cooperative": PAIR.blocks(M, N, order=jtile.Snake(2), persistent=True),
    "cooperative_along_n": TILE.warpgroups({N: 2}).walk_every(K).blocks(N, M, reverse=N),
    "four_consumers": TILE.warpgroups({M: 2, N: 2}).walk_every(K).blocks(M, N, persistent=1),
    "pingpong": WALK.warpgroups({M: 2}).blocks(M, N, persistent=2),
    "multicast": PAIR.cluster({N: 2}).blocks(M, N, persistent=1),
    "multicast_both_ways": WALK.cluster({M: 2, N: 2}).blocks(M, N, persistent=1),
    "pingpong_in_a_cluster": WALK.warpgroups({N: 2}).cluster({M: 2}).blocks(M, N, persistent=1),
    "two_fillers": TILE.walk_every(K, fillers=2, reverse=K).blocks(M, N, persistent=2),
    "wide_and_deep": leaf({M: 128, N: 136, K: 128}).walk_every(K).blocks(M, N),
    "three_fillers": TILE.walk_every(K, stages=4, fillers=3).blocks(M, N, persistent=2),
    "narrow": leaf({M: 64, N: 8, K: 16}).walk_every(K).blocks(M, N, persistent=3),
    "few_rows": leaf({M: 16, N: 128, K: 64}).walk_every(K).blocks(M, N, persistent=3),
}


class ProductsTest(parameterized.TestCase):
    @cases(*({"name": name} for name in LEVELS))
    def test_the_levels_do_not_change_the_product(self, name, backend):
        m, n, k = {"narrow": (70, 24, 40), "few_rows": (40, 136, 72)}.get(name, (136, 200, 200))
        a, b = integers((m, k)), integers((k, n))
        with running_on(backend):
            out = kernels.gemm.with_levels(LEVELS[name])(a, b)
        assert_equal(out, f64(a) @ f64(b))

    @cases(
        {"tile": (64, 64, 64), "shape": (71, 133, 199), "dtype": jnp.bfloat16},
        {"tile": (8, 128, 64), "shape": (3, 201, 136), "dtype": jnp.bfloat16},
        {"tile": (128, 16, 32), "shape": (140, 5, 70), "dtype": jnp.float16},
        {"tile": (64, 64, 32), "shape": (70, 66, 77), "dtype": jnp.float32},
        {"tile": (64, 64, 128), "shape": (70, 67, 259), "dtype": jnp.int8},
        # Rows that are aligned to 4 or 8 bytes go by cp.async, alone or beside odd ones.
        {"tile": (64, 64, 64), "shape": (71, 132, 198), "dtype": jnp.bfloat16},
        {"tile": (8, 128, 64), "shape": (3, 202, 137), "dtype": jnp.bfloat16},
        {"tile": (64, 64, 128), "shape": (70, 64, 260), "dtype": jnp.int8},
    )
    def test_several_fillers_read_unaligned_rows_in_place(self, tile, shape, dtype, backend):
        levels = leaf(dict(zip((M, N, K), tile, strict=True))).walk_every(K, stages=4, fillers=2)
        m, n, k = shape
        a, b = integers((m, k), dtype), integers((k, n), dtype)
        with running_on(backend, may_spill=32):  # A filler with two such operands is short.
            out = kernels.gemm.with_levels(levels.blocks(M, N, persistent=2))(a, b)
        assert_equal(out, (f64(a) @ f64(b)).astype(np.int64))

    @harness.combinations(
        [
            {"tile": (64, 192), "dtype": jnp.bfloat16},
            {"tile": (104, 128), "dtype": jnp.bfloat16},
            {"tile": (64, 128), "dtype": jnp.float32},
            {"tile": (64, 64), "dtype": jnp.int8},
        ],
        n=[208, 200, 201],
        backend=harness.BACKENDS[-1:],
    )
    def test_output_rows_may_start_anywhere(self, tile, dtype, n, backend):
        a, b = integers((110, 16), bound=1), integers((16, n), bound=1)
        with running_on(backend):
            out = kernels.gemm.with_levels(kernels.levels(*tile, k=16))(a, b, out=dtype)
        assert_equal(out, f64(a) @ f64(b))

    @harness.needs_compiler
    @parameterized.parameters(*LEVELS)
    def test_each_partitioning_compiles_to_wgmma_and_tma(self, name):
        operands = integers((1000, 520)), integers((520, 1000))
        (report,) = harness.compiled(kernels.gemm.with_levels(LEVELS[name]), *operands)
        self.assertGreater(report.opcodes["HGMMA"], 0)
        self.assertGreater(report.opcodes["UTMALDG"], 0)
        self.assertEqual("MULTICAST" in report.sass, "cluster" in str(LEVELS[name]))

    @cases(
        *(
            {"name": name, "dtype": jnp.bfloat16}
            for name in ("one_warpgroup", "cooperative", "pingpong", "multicast")
        ),
        {"name": "one_warpgroup", "dtype": jnp.float32},
    )
    def test_nothing_outside_run_time_bounds_is_read_or_written(self, name, dtype, backend):
        a, b = integers((136, 200), dtype), integers((200, 136), dtype)
        kernel = kernels.bounded_gemm.with_levels(LEVELS[name])
        every = [
            [(3, 131), (5, 70), (67, 141)],
            [(-5, 999), (0, 136), (70, 75)],
            [(64, 128), (9, 9), (0, 200)],
            [(0, 136), (0, 136), (90, 20)],
        ]
        for bounds in every[:2] if backend == "simulated" else every:
            rows, columns, depth = (slice(max(start, 0), stop) for start, stop in bounds)
            poisoned_a, poisoned_b = np.full_like(a, np.nan), np.full_like(b, np.nan)
            poisoned_a[rows, depth], poisoned_b[depth, columns] = a[rows, depth], b[depth, columns]
            expected = np.full((136, 136), 7.0, np.float32)
            with running_on(backend):
                out = kernel(np.int32(bounds), poisoned_a, poisoned_b, out=expected.copy())
            expected[rows, columns] = f64(a[rows, depth]) @ f64(b[depth, columns])
            assert_equal(out, expected)

    @harness.combinations(
        dtype=[jnp.bfloat16, jnp.float32], depth=[40, 0], backend=harness.BACKENDS[-1:]
    )
    def test_pieces_that_wait_for_the_next_tile_leave_however_short_its_walk(
        self, dtype, depth, backend
    ):
        levels = leaf({M: 64, N: 192, K: 16}).walk(K).blocks(M, N, persistent=1)
        a, b = integers((136, 96), bound=1), integers((96, 192), bound=1)
        bounds, expected = np.int32([(0, 130), (0, 192), (0, depth)]), np.full((136, 192), 7, dtype)
        with running_on(backend):
            out = kernels.bounded_gemm.with_levels(levels)(bounds, a, b, out=expected.copy())
        expected[:130] = f64(a[:130, :depth]) @ f64(b[:depth])
        assert_equal(out, expected)

    @parameterized.product(tile=[(64, 176), (136, 64), (248, 64)], backend=harness.BACKENDS[-1:])
    def test_each_of_many_waiting_pieces_leaves_once(self, tile, backend):
        (m, n), k = (2 * tile[0], tile[1]), 32 * 36
        levels = leaf({M: tile[0], N: n, K: 32}).walk(K).blocks(M, N, persistent=1)
        a, b = integers((m, k), bound=1), integers((k, n), bound=1)
        for depth in (32 * 10, k):  # The short walk ends while some are still waiting.
            bounds, out = np.int32([(0, m), (0, n), (0, depth)]), np.full((m, n), 7, jnp.bfloat16)
            with running_on(backend):
                out = kernels.bounded_gemm.with_levels(levels)(bounds, a, b, out=out)
            assert_equal(out, f64(a[:, :depth]) @ f64(b[:depth]))

    @harness.on_every_backend
    def test_bounds_hold_for_8_bit_operands(self, backend):
        a, b = integers((64, 300), jnp.int8), integers((300, 64), jnp.int8)
        with running_on(backend):
            kernel = kernels.bounded_gemm.with_levels(kernels.levels(k=128))
            out = kernel(np.int32([(0, 64), (0, 64), (13, 261)]), a, b, out=jnp.int32)
        assert_equal(out, f64(a[:, 13:261]) @ f64(b[13:261]))

    @cases(
        {"semiring": jtile.MIN_PLUS, "fold": np.min}, {"semiring": jtile.MAX_PLUS, "fold": np.max}
    )
    def test_an_edge_adds_nothing_in_another_semiring(self, semiring, fold, backend):
        @jtile.kernel(kernels.levels(k=8), a=(M, K), b=(K, N), out=(M, N))
        def tropical(a, b, out):
            acc = out.accumulator(a, b, "registers", semiring)
            jtile.pipelined(a, b)(acc.mma)
            acc.drain_into(out)

        sign = 1 if fold is np.min else -1  # So that a zero from past the edge would win.
        a, b = (sign * (integers(shape, jnp.float32) + 9) for shape in ((60, 12), (12, 40)))
        with running_on(backend):
            out = tropical(a, b)
        assert_equal(out, fold(a[:, :, None] + b, axis=1))

    @harness.on_every_backend
    def test_walks_nest_and_an_outer_stage_serves_the_inner_steps(self, backend):
        nested = leaf({M: 64, N: 64, K: 64, D: 64}).walk_every(K).walk_every(N).blocks(M)

        @jtile.kernel(nested, a=(M, K), b=(K, N), c=(N, D), out=(M, D))
        def chain(a, b, c, out):
            total = jtile.accumulator(M, D)

            @jtile.pipelined(b, c)
            def over_n(b, c):
                inner = jtile.accumulator(M, N)
                jtile.pipelined(a, b)(inner.mma)
                total.mma(inner.value.astype(c.dtype), c)

            total.drain_into(out)

        a, b, c = (integers(shape, bound=1) for shape in ((72, 136), (136, 152), (152, 40)))
        with running_on(backend):
            out = chain(a, b, c, out=jnp.float32)
        assert_equal(out, f64(a) @ f64(b) @ f64(c))

    @harness.needs_hopper
    @parameterized.parameters(*LEVELS)
    def test_repeated_runs_give_the_same_bits(self, name):
        a, b = (jnp.asarray(harness.normal(s, jnp.bfloat16)) for s in ((1000, 2056), (2056, 1496)))
        kernel = kernels.gemm.with_levels(LEVELS[name])
        first = kernel(a, b)
        harness.assert_as_accurate(first, a, b)
        for _ in range(20):
            self.assertTrue(jnp.array_equal(kernel(a, b), first))


if __name__ == "__main__":
    absltest.main()
