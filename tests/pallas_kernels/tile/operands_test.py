"""Projected, tiled and procedural operands, and the ways to drain."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from jtile import Levels
from tests.harness import assert_equal, cases, f64, integers, on_every_backend, running_on
from tests.kernels import K, M, N, levels

ROW, TAP, BLOCK = jtile.axes("row tap block")


def multiply(a, b, out, instruction="wgmma", **draining):
    acc = out.accumulator(a, b, instruction)

    @jtile.pipelined(a, b)
    def step(a, b):
        acc.mma(a, b)

    acc.drain_into(out, **draining)


class OperandsTest(parameterized.TestCase):
    @cases(dict(instruction="wgmma"), dict(instruction="mma"))
    def test_a_projection_takes_coefficients_at_run_time(self, backend, instruction):
        warps = Levels.leaf({M: 16, N: 16, K: 16}).warps({M: 4}).walk_every(K).blocks(M, N)

        @jtile.kernel(
            levels() if instruction == "wgmma" else warps,
            by=jtile.TABLE,
            a=(ROW, K),
            b=(K, N),
            out=(M, N),
        )
        def strided(by, a, b, out):
            stride, offset, divisor = by[0], by[1], by[2]
            multiply(
                a.project(M, lambda m: {ROW: (stride * m + offset) // divisor}), b, out, instruction
            )

        a, b, rows = integers((90, 72)), integers((72, 16)), (3 * np.arange(70) - 7) // 2
        with running_on(backend):
            out = strided(np.int32([3, -7, 2]), a, b, out=jnp.ones((70, 16)))
        assert_equal(
            out, np.where(((rows >= 0) & (rows < 90))[:, None], f64(a)[rows % 90], 0) @ f64(b)
        )

    @cases(dict(edge="nearest"), dict(edge="identity"))
    def test_an_edge_reads_the_nearest_value_or_the_identity(self, backend, edge):
        cuts = Levels.leaf({M: 1, TAP: 1}).walk_every(TAP).lanes(M, spanning=128)

        @jtile.kernel(cuts, {TAP: 5}, x=ROW, out=M)
        def window(x, out):
            def row(m, tap):
                return {ROW: jnp.clip(m + tap - 2, 0, 199) if edge == "nearest" else m + tap - 2}

            total = out.reducer(jtile.PRODUCT, axes=(M, TAP))
            jtile.pipelined(x.project((M, TAP), row))(total.add)
            total.drain_into(out)

        x = integers((200,), np.float32) + 4
        with running_on(backend):
            out = window(x, out=jnp.zeros(200))
        padded = np.pad(x, 2, "edge") if edge == "nearest" else np.pad(x, 2, constant_values=1)
        assert_equal(out, np.lib.stride_tricks.sliding_window_view(padded, 5).prod(1))

    @on_every_backend
    def test_an_operand_stored_in_tiles_is_read_in_place(self, backend):
        cuts = Levels.leaf({M: 64, N: 64, BLOCK: 1}).walk_every(BLOCK).blocks(M, N)

        @jtile.kernel(cuts, a=(ROW, BLOCK, TAP, K), b=(BLOCK, K, N), out=(M, N))
        def tiled(a, b, out):
            multiply(a.project(M, lambda m: {ROW: m // 24, TAP: m % 24}), b, out)

        a, b = integers((96, 96)), integers((96, 64))
        with running_on(backend):
            out = tiled(
                a.reshape(4, 24, 3, 32).swapaxes(1, 2), b.reshape(3, 32, 64), out=jnp.ones((96, 64))
            )
        assert_equal(out, f64(a) @ f64(b))

    @on_every_backend
    def test_an_operand_may_be_computed_from_coordinates(self, backend):
        @jtile.kernel(levels(), b=(K, N), out=(M, N))
        def cumulative(b, out):
            acc = jtile.accumulator(M, N)

            @jtile.pipelined(b)
            def step(b):
                m, k = jtile.coordinates(M, K)
                acc.mma(jtile.staged((k <= m).astype(b.dtype), M, K), b)

            acc.drain_into(out)

        b = integers((100, 64))
        with running_on(backend):
            assert_equal(cumulative(b, out=jnp.ones((100, 64))), f64(b).cumsum(0))

    @parameterized.parameters(
        (lambda a, out: a.project(M, lambda m: {K: m}), "no level names"),
        (lambda a, out: a.project(M, lambda m: {ROW: m / 2}), "integer scalars"),
    )
    def test_a_nonsensical_projection_is_refused(self, use, cause):
        kernel = jtile.kernel(levels(), a=(ROW, K), out=(M, N))(use)
        with self.assertRaisesRegex((TypeError, ValueError), f"project: .*{cause}"):
            kernel(jnp.ones((64, 64)), out=jnp.ones((64, 64)))


LEAF = Levels.leaf({M: 64, N: 128, K: 32})
SPLIT = LEAF.warpgroups({K: 2}).walk_every(K).blocks(M, N)


class DrainsTest(parameterized.TestCase):
    def product(self, cuts, **draining):
        return jtile.kernel(cuts, a=(M, K), b=(K, N), out=(M, N))(
            lambda a, b, out: multiply(a, b, out, **draining)
        )

    @cases(
        dict(via="straight"),
        dict(via="pieces"),
        dict(via="whole"),
        dict(via="straight", add=True),
        dict(via="whole", add=True),
        dict(add=True, cuts=LEAF.walk_every(K).blocks(M, N, {K: 2}), n=131),
        dict(add="in_turns", cuts=SPLIT),
        dict(add="in_turns", via="straight", cuts=SPLIT),
        dict(
            add=True,
            instruction="mma",
            cuts=Levels.leaf({M: 16, N: 32, K: 16})
            .warps({K: 2})
            .walk_every(K)
            .blocks(M, N, {K: 2}),
        ),
    )
    def test_every_way_gives_the_same_cells(self, backend, cuts=None, n=136, **draining):
        a, b, start = integers((70, 96)), integers((96, n)), integers((70, n), np.float32)
        kernel = self.product(cuts or LEAF.walk_every(K).blocks(M, N, persistent=2), **draining)
        with running_on(backend):
            out = kernel(a, b, out=start)
        assert_equal(out, f64(a) @ f64(b) + start * ("add" in draining))

    @parameterized.parameters(
        (dict(add=True), jnp.float32, "must be float32 or int32 and start from"),
        (dict(add=True, epilogue=jnp.tanh), np.ones((64, 64), np.float32), "sums with no epilogue"),
        (dict(via="tma"), jnp.float32, "via is None or one of"),
    )
    def test_a_drain_that_would_be_wrong_is_refused(self, draining, out, cause):
        with self.assertRaisesRegex(ValueError, f"drain_into: .*{cause}"):
            self.product(SPLIT, **draining)(integers((64, 64)), integers((64, 64)), out=out)


if __name__ == "__main__":
    absltest.main()
