"""Rows that are read and written through index arrays, updates in place, and reducing epilogues."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests import harness
from tests.harness import assert_equal, f64, integers, running_on
from tests.kernels import K, M, N

G, ROW = jtile.axes("g row")
LEAF = jtile.Levels.leaf({M: 64, N: 64, K: 64})
PAIR = LEAF.warpgroups({M: 2}).walk_every(K, stages=3)
WGMMA = jtile.Levels.leaf({M: 64, N: 64}).blocks(M, N)
LANES = jtile.Levels.leaf({M: 1, N: 4}).lanes({M: 2, N: 16}).warps({M: 4}).blocks(M, N)
ON_TPU_TOO = (*harness.BACKENDS, *["checked"] * (not harness.ON_HOPPER))
EITHER_LAYOUT = parameterized.parameters(
    *((backend, WGMMA) for backend in ON_TPU_TOO), *((each, LANES) for each in harness.BACKENDS)
)


def some_rows(count, size, unique=False):
    """Indices, of which a few lie outside the array on each side."""
    rows = np.random.default_rng(count).choice(np.arange(-5, size + 5), count, not unique)
    return np.int32([-(2**31), 2**31 - 1, *rows[2:]])


def taken(x, rows):
    return np.where(((rows >= 0) & (rows < len(x)))[:, None], f64(x)[rows.clip(0, len(x) - 1)], 0)


def multiply(a, b, out):
    acc = out.accumulator(a, b)
    jtile.pipelined(a, b)(acc.mma)
    return acc


class GatherTest(parameterized.TestCase):
    @parameterized.product(
        backend=harness.BACKENDS,
        levels=[
            PAIR.blocks(M, N, persistent=True),
            LEAF.walk_every(K).warpgroups({M: 2}).blocks(M, N),
        ],
    )
    def test_rows_are_gathered_along_the_kept_axis(self, backend, levels):
        @jtile.kernel(levels, rows=jtile.TABLE, x=(ROW, K), w=(K, N), out=(M, N))
        def gathered(rows, x, w, out):
            multiply(x.project(M, lambda m: {ROW: rows[m]}), w, out).drain_into(out)

        rows, x, w = some_rows(200, 50), integers((50, 136)), integers((136, 72))
        with running_on(backend):
            out = gathered(rows, x, w, out=jax.ShapeDtypeStruct((200, 72), jnp.float32))
        assert_equal(out, taken(x, rows) @ f64(w))

    @harness.on_every_backend
    def test_rows_are_gathered_along_a_ragged_contracted_axis(self, backend):
        @jtile.kernel(
            PAIR.blocks(M, N, batches=G, persistent=True),
            sizes=jtile.Groups(K, by=G), rows=jtile.TABLE, x=(ROW, M), y=(K, N), out=(G, M, N),
        )  # fmt: skip
        def gradient(sizes, rows, x, y, out):
            multiply(x.project(K, lambda k: {ROW: rows[k]}), y, out).drain_into(out)

        sizes, rows = np.int32([70, 0, 101]), some_rows(180, 49)
        x, y = integers((50, 136)), integers((180, 64))
        rows[:171][rows[:171] == 49], rows[171:], x[49] = 0, 49, np.nan
        with running_on(backend):
            out = gradient(sizes, rows, x, y, out=jnp.float32)
        groups = harness.membership(sizes, 171)
        assert_equal(out, np.einsum("kg,km,kn->gmn", groups, taken(x, rows[:171]), f64(y[:171])))

    @EITHER_LAYOUT
    def test_an_index_may_come_through_two_tables(self, backend, levels):
        @jtile.kernel(levels, a=jtile.TABLE, b=jtile.TABLE, x=(ROW, N), out=(M, N))
        def embed(a, b, x, out):
            out.store(x.project(M, lambda m: {ROW: b[a[m], 1]}).load())

        a, b, x = some_rows(20, 9), some_rows(18, 30).reshape(9, 2), integers((30, 64))
        with running_on(backend):
            out = embed(a, b, x, out=jax.ShapeDtypeStruct((20, 64), x.dtype))
        assert_equal(out, taken(x, b[a.clip(0, 8), 1]))

    @EITHER_LAYOUT
    def test_a_table_is_indexed_by_arrays(self, backend, levels):
        @jtile.kernel(levels, table=jtile.TABLE, keys=M, out=(M, N))
        def look_up(table, keys, out):
            out.store(table[table[0, keys.load()][:, None], jtile.coordinates(M, N)[1] % 7])

        table, keys = integers((3, 7), jnp.int32), some_rows(64, 7)
        with running_on(backend):
            out = look_up(table, keys, out=jax.ShapeDtypeStruct((64, 64), jnp.int32))
        assert_equal(out, table[table[0, keys.clip(0, 6)].clip(0, 2)][:, np.arange(64) % 7])


class ScatterTest(parameterized.TestCase):
    @parameterized.product(backend=harness.BACKENDS, levels=[WGMMA, LANES])
    def test_rows_are_stored_and_the_rest_are_kept(self, backend, levels):
        @jtile.kernel(levels, rows=jtile.TABLE, x=(M, N), out=(ROW, N))
        def scatter(rows, x, out):
            out.project(M, lambda m: {ROW: rows[m]}).store(x.load())

        rows, x, out = some_rows(70, 90, unique=True), integers((70, 24)), integers((90, 24))
        with running_on(backend):
            actual = scatter(rows, x, out=out)
        inside = (rows >= 0) & (rows < 90)
        out[rows[inside]] = x[inside]
        assert_equal(actual, out)

    @harness.cases(
        {"levels": PAIR.blocks(M, N)},
        {"levels": LEAF.walk_every(K).blocks(M, N, {K: 2})},
        {"levels": LEAF.walk_every(K).walk_every(M).blocks(N), "walks": True},
    )
    def test_a_products_rows_are_added_where_indices_repeat(self, backend, levels, walks=False):
        @jtile.kernel(levels, rows=jtile.TABLE, a=(M, K), b=(K, N), out=(ROW, N))
        def scatter(rows, a, b, out):
            def step(a, out):
                multiply(a, b, out).drain_into(out, add=True)

            out = out.project(M, lambda m: {ROW: rows[m]})
            jtile.pipelined(a, out)(step) if walks else step(a, out)

        rows, a, b = some_rows(70, 9), integers((70, 128)), integers((128, 16))
        out = integers((9, 16), jnp.float32)
        with running_on(backend):
            actual = scatter(rows, a, b, out=out)
        assert_equal(actual, out + (np.arange(9)[:, None] == rows) @ f64(a) @ f64(b))

    @parameterized.product(backend=ON_TPU_TOO, add=[False, True])
    def test_a_walk_scatters_on_a_tpu_too(self, backend, add):
        levels = jtile.Levels.leaf({M: 64, N: 128}).walk_every(M).blocks(N)

        @jtile.kernel(levels, rows=jtile.TABLE, x=(M, N), out=(ROW, N))
        def scatter(rows, x, out):
            @jtile.pipelined(x, out.project(M, lambda m: {ROW: rows[m]}))
            def step(x, out):
                out.store(x.load(), add=add)

        rows, x = some_rows(10, 16, unique=True), integers((10, 128))
        out = integers((16, 128), jnp.float32)
        with running_on(backend):
            actual = scatter(rows, x, out=out)
        hit = np.arange(16)[:, None] == rows
        assert_equal(actual, np.where(hit.any(1)[:, None] & (not add), 0, out) + hit @ f64(x))


class InPlaceTest(parameterized.TestCase):
    @EITHER_LAYOUT
    def test_an_output_is_read_and_then_written(self, backend, levels):
        @jtile.kernel(levels, x=(M, N), state=(M, N), peaks=M)
        def update(x, state, peaks):
            old, peak = state.load(), peaks.load()
            state.store(2 * old + x.load())
            peaks.store(peak + old.max(axis=1))

        x, state = integers((64, 64)), integers((64, 64), seed=1)
        with running_on(backend):
            new, peaks = update(x, state=state, peaks=x[:, 0])
        assert_equal(new, 2 * f64(state) + f64(x))
        assert_equal(peaks, f64(x[:, 0]) + f64(state).max(1))

    @harness.cases({"split": {}}, {"split": {K: 2}})
    def test_an_epilogue_takes_its_own_output_though_k_is_split(self, backend, split):
        @jtile.kernel(PAIR.blocks(M, N, split), a=(M, K), b=(K, N), c=(M, N))
        def axpy(a, b, c):
            multiply(a, b, c).drain_into(c, lambda sums, c: sums - 2 * c, c)

        a, b, c = integers((130, 128)), integers((128, 72)), integers((130, 72))
        with running_on(backend):
            assert_equal(axpy(a, b, c=c), f64(a) @ f64(b) - 2 * f64(c))

    @harness.on_every_backend
    def test_a_state_that_a_table_picks_is_multiplied_and_replaced(self, backend):
        levels = jtile.Levels.leaf({M: 64, N: 64, K: 64}).blocks(batches=G)

        @jtile.kernel(levels, slots=jtile.TABLE, w=(G, K, N), pool=(ROW, M, N))
        def turn(slots, w, pool):
            own, acc = pool.project(G, lambda g: {ROW: slots[g]}), jtile.accumulator(M, K)
            acc.mma(own.resident(), w.resident())
            own.store(own.load() + acc.value.sum(1, keepdims=True))

        slots, w = np.int32([2, -1, 0]), integers((3, 64, 64), bound=1)
        pool = integers((4, 64, 64), bound=1)
        with running_on(backend):
            actual = turn(slots, w, pool=pool)
        expected = f64(pool)
        for slot, each in ((2, w[0]), (0, w[2])):
            expected[slot] += (f64(pool[slot]) @ f64(each).T).sum(1, keepdims=True)
        assert_equal(actual, expected)

    @parameterized.parameters(
        (lambda x, out, _: [out.store(x.load()), out.load()], "may have been written by then"),
        (
            lambda x, out, _: jax.lax.fori_loop(0, 2, lambda *_: out.store(out.load()), None),
            "may have been written by then",
        ),
        (lambda x, out, rows: out.store(rows.load(M, N)), "several workers share its cells"),
    )
    def test_a_read_that_could_see_a_write_is_refused(self, use, cause):
        @jtile.kernel(WGMMA, x=(M, N), out=(M, N), rows=M)
        def racy(x, out, rows):
            use(x, out, rows)
            total = rows.reducer(jtile.SUM, (M, N))
            total.add(x)
            total.drain_into(rows)

        x = integers((64, 128))
        with self.assertRaisesRegex(ValueError, f"racy: the output \\w+ is read, but {cause}"):
            racy(x, out=x, rows=x[:, 0])


class EpilogueTest(parameterized.TestCase):
    @harness.cases(
        {"levels": PAIR.blocks(M, N, persistent=True)},
        {"levels": PAIR.blocks(M, N, order=jtile.Snake(1))},
        {"levels": jtile.Levels.leaf({M: 8, N: 64, K: 64}).walk_every(K).blocks(M, N)},
        {
            "levels": jtile.Levels.leaf({M: 16, N: 16, K: 16})
            .warps({M: 4})
            .walk_every(K)
            .blocks(M, N),
            "instruction": "mma",
        },
    )
    def test_an_epilogue_feeds_reducers_along_either_axis(self, backend, levels, **summing):
        @jtile.kernel(levels, a=(M, K), b=(K, N), c=(M, N), out=(M, N), rows=M, columns=N)
        def fused(a, b, c, out, rows, columns):
            acc = out.accumulator(a, b, **summing)
            dots, lows = rows.reducer(jtile.SUM, (M, N)), columns.reducer(jtile.MIN, (N, M))
            jtile.pipelined(a, b)(acc.mma)
            acc.drain_into((dots, out, lows), lambda y, c: (y * c + 1, y - c, y + 500), c)
            dots.drain_into(rows)
            lows.drain_into(columns)

        a, b, c = integers((140, 64)), integers((64, 136)), integers((140, 136))
        with running_on(backend):
            out, rows, columns = fused(a, b, c, rows=jnp.float32, columns=jnp.float32)
        y = f64(a) @ f64(b)
        assert_equal(out, y - f64(c))
        assert_equal(rows, (y * f64(c) + 1).sum(1))
        assert_equal(columns, y.min(0) + 500)

    @harness.on_every_backend
    def test_the_rows_of_groups_are_reduced_across_blocks(self, backend):
        @jtile.kernel(
            PAIR.blocks(M, N, batches=G, persistent=True),
            sizes=jtile.Groups(M, by=G), a=(M, K), b=(G, K, N), out=(M, N), rows=M,
        )  # fmt: skip
        def fused(sizes, a, b, out, rows):
            total = rows.reducer(jtile.SUM, (M, N))
            multiply(a, b, out).drain_into((out, total), lambda y: (y, y + 1))
            total.drain_into(rows)

        sizes, a, b = np.int32([3, 0, 135]), integers((150, 64)), integers((3, 64, 72))
        with running_on(backend):
            out, rows = fused(sizes, a, b, rows=jnp.float32)
        y = harness.by_rows(a, b, sizes)
        assert_equal(out, y)
        assert_equal(rows, (y + 1).sum(1) * (np.arange(150) < 138))

    def test_a_reducer_is_refused_partial_sums(self):
        @jtile.kernel(PAIR.blocks(M, N, {K: 2}), a=(M, K), b=(K, N), out=(M, N), rows=M)
        def split(a, b, out, rows):
            total = rows.reducer(jtile.SUM, (M, N))
            multiply(a, b, out).drain_into((out, total), lambda y: (y, y))

        with self.assertRaisesRegex(ValueError, "drain_into: several workers have a part"):
            split(*[integers((128, 128))] * 2)

    @harness.on_every_backend
    def test_products_that_share_no_stage_stream_through_rings_of_their_own(self, backend):
        levels = LEAF.warpgroups({M: 2}).walk_every(K, stages=2).blocks(M, N, persistent=True)

        @jtile.kernel(levels, a=(M, K), b=(K, N), c=(M, K), d=(K, N), out=(M, N))
        def two(a, b, c, d, out):
            acc = out.accumulator(a, b)

            @jtile.pipelined(a, b, c, d)
            def step(a, b, c, d):
                acc.mma(a, b)
                acc.mma(c, d)

            acc.drain_into(out)

        a, c = (integers((130, 320), seed=seed) for seed in range(2))
        b, d = (integers((320, 136), seed=seed) for seed in range(2))
        with running_on(backend):
            assert_equal(two(a, b, c, d, out=jnp.float32), f64(a) @ f64(b) + f64(c) @ f64(d))


if __name__ == "__main__":
    absltest.main()
