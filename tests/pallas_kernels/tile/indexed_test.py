"""Ragged and paged axes, added products and late ones, in kernels of a user's own."""

import itertools

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from pallas_kernels.space.axes import Space
from pallas_kernels.space.groups import Group
from pallas_kernels.space.partition import Partition, origin
from pallas_kernels.space.schedule import Schedule
from tests import harness
from tests.harness import assert_equal, f64, integers, running_on
from tests.kernels import B, D, K, M, N

SQUARE = jtile.Levels.leaf({M: 64, N: 64})


@jtile.kernel(
    SQUARE.warpgroups({N: 2}).walk_every(M).blocks(N, persistent=True),
    x=(M, K), w=(N, K), v=(N, D), out=(M, D),
)  # fmt: skip
def chained(x, w, v, out):
    """`out += (x @ w.T) @ v`, by blocks that each own some of `w` and `v`."""
    w, v = w.resident(), v.resident()

    @jtile.pipelined(x)
    def step(x):
        hidden = jtile.accumulator(N, M)
        hidden.mma(w, x)
        out.add_product(jtile.staged(hidden.value.astype(x.dtype), N, M), v)


class IndexedTest(parameterized.TestCase):
    @parameterized.parameters(range(20))
    def test_the_tiles_of_groups_cover_each_row_once(self, seed):
        rng = np.random.default_rng(seed)
        rows, count, grain = int(rng.integers(1, 90)), int(rng.integers(1, 6)), 2 ** (seed % 4)
        sizes, levels = rng.integers(-5, 40, count), jtile.Levels.leaf({M: 8, N: 4})
        levels = levels.blocks(M, N, batches=B, order=jtile.Snake(2))
        partition = Partition(levels, Space({B: count, M: rows, N: 20}), jtile.Groups(M, B))
        schedule, group = Schedule(partition, 3, grain), Group(-1, 0, 0, 0, 0)
        written = np.zeros((count + 1, rows, 5), int)
        for size in (*sizes.tolist(), 0):
            group = schedule.after(group, size)
            for tile in range(group.first_tile, group.end_tile):
                b, m, n = (origin(axis, schedule.position_in(group, tile)) for axis in (B, M, N))
                self.assertEqual(m % grain, 0)
                written[b, max(m, group.start) : min(m + 8, group.stop), n // 4] += 1
        inside = harness.membership(sizes, rows)
        expected = np.vstack([inside.T, ~inside.any(1)])
        np.testing.assert_array_equal(written, expected[..., None].repeat(5, 2))

    def test_a_snake_runs_down_a_named_axis_across_all_that_follow(self):
        levels = jtile.Levels.leaf({M: 1, N: 1, K: 1}).blocks(M, N, K, order=jtile.Snake(3, down=M))
        schedule = Schedule(Partition(levels, Space({M: 2, N: 3, K: 2})), 1)
        places = [
            tuple(origin(axis, schedule.position(t)) for axis in (M, N, K)) for t in range(12)
        ]
        self.assertCountEqual(places, itertools.product(range(2), range(3), range(2)))
        self.assertEqual([m for m, *_ in places], [0] * 3 + [1] * 6 + [0] * 3)

    @harness.on_every_backend
    def test_blocks_and_steps_add_to_the_same_cells(self, backend):
        x, w, v = (integers(shape, bound=1) for shape in ((150, 32), (200, 32), (200, 48)))
        start = integers((150, 48), jnp.float32)
        with running_on(backend):
            assert_equal(chained(x, w, v, out=start), start + f64(x) @ f64(w).T @ f64(v))

    @harness.on_every_backend
    def test_a_pool_is_read_through_its_table(self, backend):
        levels = jtile.Levels.leaf({N: 64}).walk_every(N).blocks(batches=B)

        @jtile.kernel(levels, table=jtile.Pages(N, by=B), pool=(N, D), out=(B, D, K), one=(N, K))
        def gram(table, pool, one, out):
            acc = out.accumulator(pool, one)
            jtile.pipelined(pool, one)(acc.mma)
            acc.drain_into(out)

        pool, table = integers((4, 24, 64)), np.int32([[3, 0, 9], [-1, 1, 1]])
        with running_on(backend):
            out = gram(table, pool, pool, out=jnp.float32)
        rows = f64(pool)[table.clip(0, 3)].reshape(2, -1, 64)
        assert_equal(out, rows.mT @ rows)

    def test_a_late_product_may_not_be_read_in_its_own_step(self):
        @jtile.kernel(SQUARE.walk_every(N).blocks(M), q=(M, K), k=(N, K), v=(N, D), out=(M, D))
        def hasty(q, k, v, out):
            q, acc = q.resident(), jtile.accumulator(M, D)

            @jtile.pipelined(k, v)
            def step(k, v):
                scores = jtile.accumulator(M, N)
                scores.mma(q, k)
                acc.mma(scores.value.astype(v.dtype), v, late=True)
                acc.scale(0.5)

            acc.drain_into(out)

        with self.assertRaisesRegex(ValueError, "late, but its accumulator is used after it"):
            hasty(*[integers((64, 64))] * 3)

    def test_an_added_output_must_start_from_something(self):
        with self.assertRaisesRegex(ValueError, r"add_product: .* pass out=jnp.zeros"):
            chained(*[integers((64, 64))] * 3, out=jnp.float32)


if __name__ == "__main__":
    absltest.main()
