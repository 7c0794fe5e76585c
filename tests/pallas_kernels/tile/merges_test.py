"""Splits of K: the GEMM's source stays as it is, and the drain merges."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from pallas_kernels.targets.hopper.sim.warpgroups import Simulated
from tests import harness, kernels
from tests.harness import assert_equal, cases, f64, integers, running_on
from tests.kernels import K, M, N

TILE = jtile.Levels.leaf({M: 64, N: 64, K: 64})
WALK = TILE.walk_every(K)
PAIR = TILE.warpgroups({M: 2}).walk_every(K)

SPLITS = {
    "warpgroups": TILE.warpgroups({K: 2}).walk_every(K).blocks(M, N, persistent=2),
    "warpgroups_both_ways": TILE.warpgroups({M: 2, K: 2}).walk_every(K).blocks(M, N),
    "warpgroups_in_turns": WALK.warpgroups({K: 3}, interleaved=K).blocks(M, N, persistent=1),
    "cluster": PAIR.cluster({K: 4}).blocks(M, N, persistent=1),
    "cluster_with_multicast": WALK.cluster({N: 2, K: 2}).blocks(M, N),
    "second_pass": PAIR.blocks(M, N, {K: 3}, persistent=True),
    "second_pass_interleaved": WALK.blocks(M, N, {K: 2}, interleaved=K),
    "relay": PAIR.blocks(M, N, {K: 3}, merge="relay"),
    "last_arrival": PAIR.blocks(M, N, {K: 3}, merge="last_arrival", persistent=True),
    "atomic": PAIR.blocks(M, N, {K: 3}, merge="atomic"),
    "stream_k": PAIR.blocks(M, N, shared_by=3),
    "stream_k_over_more_blocks_than_tiles": PAIR.blocks(M, N, shared_by=11),
    "stream_k_in_clusters": WALK.cluster({M: 2}).blocks(M, N, shared_by=3),
    "stream_k_atomic": PAIR.blocks(M, N, shared_by=3, merge="atomic"),
    "every_scope": TILE.warpgroups({K: 2}).walk_every(K).cluster({K: 2}).blocks(M, N, {K: 2}),
    "few_rows": jtile.Levels.leaf({M: 48, N: 64, K: 64}).walk_every(K).blocks(M, N, {K: 4}),
}


@jtile.kernel(WALK.blocks(M, N), a=(M, K), b=(K, N), bias=(N,), out=(M, N))
def rectified(a, b, bias, out):
    acc = out.accumulator(a, b)
    jtile.pipelined(a, b)(acc.mma)
    acc.drain_into(out, lambda sums, bias: jnp.maximum(sums + bias, 0), bias)


class MergesTest(parameterized.TestCase):
    @parameterized.product(name=list(SPLITS), backend=harness.BACKENDS)
    def test_an_epilogue_runs_once_when_k_is_split(self, name, backend):
        a, b, bias = integers((136, 328)), integers((328, 72)), integers((72,))
        with running_on(backend):
            out = rectified.with_levels(SPLITS[name])(a, b, bias)
        assert_equal(out, np.maximum(f64(a) @ f64(b) + f64(bias), 0))

    @cases(*({"name": name} for name in ("warpgroups", "cluster", "second_pass", "stream_k")))
    def test_a_split_of_one_tile_is_written_by_the_worker_that_has_it(self, name, backend):
        a, b = integers((64, 40)), integers((40, 64))
        with running_on(backend):
            assert_equal(kernels.gemm.with_levels(SPLITS[name])(a, b), f64(a) @ f64(b))

    @cases(*({"name": name} for name in ("cluster", "stream_k")))
    def test_a_split_respects_run_time_bounds(self, name, backend):
        a, b = integers((64, 328)), integers((328, 64))
        a[:, :70] = b[:70] = a[:, 150:] = b[150:] = np.nan
        with running_on(backend):
            out = kernels.bounded_gemm.with_levels(SPLITS[name])(
                np.int32([(0, 64), (0, 64), (70, 150)]), a, b
            )
        assert_equal(out, f64(a[:, 70:150]) @ f64(b[70:150]))

    @cases({"merge": "second_pass"}, {"merge": "last_arrival"})
    def test_partials_merge_by_the_semirings_own_monoid(self, merge, backend):
        levels = (
            jtile.Levels.leaf({M: 64, N: 32, K: 8}).walk_every(K).blocks(M, N, {K: 3}, merge=merge)
        )

        @jtile.kernel(levels, a=(M, K), b=(K, N), out=(M, N))
        def shortest(a, b, out):
            acc = out.accumulator(a, b, "registers", jtile.MIN_PLUS)
            jtile.pipelined(a, b)(acc.mma)
            acc.drain_into(out)

        a, b = (integers(shape, jnp.float32, bound=50) + 60 for shape in ((64, 20), (20, 32)))
        with running_on(backend):
            assert_equal(shortest(a, b), (a[:, :, None] + b).min(axis=1))

    @absltest.skipIf(harness.ON_HOPPER, "is about the simulator")
    @parameterized.parameters("relay", "last_arrival", "atomic", "stream_k")
    def test_the_race_detector_finds_sums_that_a_counter_does_not_publish(self, name):
        spill, arrive, waiting = Simulated.store_partial, Simulated.arrive, []

        def arrive_first(*args):
            is_last = arrive(*args)
            while waiting:
                spill(*waiting.pop())
            return is_last

        with (
            mock.patch.object(Simulated, "store_partial", lambda *args: waiting.append(args)),
            mock.patch.object(Simulated, "arrive", arrive_first),
            self.assertRaisesRegex(AssertionError, "there is a race between"),
            running_on("simulated"),
        ):
            kernels.gemm.with_levels(SPLITS[name])(integers((64, 192)), integers((192, 64)))

    @harness.needs_hopper
    @parameterized.parameters(name for name in SPLITS if "atomic" not in name)
    def test_repeated_runs_give_the_same_bits(self, name):
        a, b = (jnp.asarray(harness.normal(s, jnp.bfloat16)) for s in ((1000, 4104), (4104, 712)))
        kernel = kernels.gemm.with_levels(SPLITS[name])
        first = kernel(a, b, out=jnp.float32)
        np.testing.assert_allclose(first, f64(a) @ f64(b), atol=0.01)
        for _ in range(50):
            self.assertTrue(jnp.array_equal(kernel(a, b, out=jnp.float32), first))

    def test_a_value_made_from_partial_sums_is_refused(self):
        @jtile.kernel(SPLITS["second_pass"], a=(M, K), b=(K, N), out=(M, N))
        def squared(a, b, out):
            acc = out.accumulator(a, b)
            jtile.pipelined(a, b)(acc.mma)
            out.store(acc.value**2)

        with self.assertRaisesRegex(
            ValueError, "squared: the levels leave 'out' partial across blocks"
        ):
            squared(integers((64, 256)), integers((256, 64)))

    def test_an_atomic_merge_of_minima_is_refused(self):
        @jtile.kernel(SPLITS["atomic"], a=(M, K), b=(K, N), out=(M, N))
        def shortest(a, b, out):
            acc = out.accumulator(a, b, "registers", jtile.MIN_PLUS)
            jtile.pipelined(a, b)(acc.mma)
            acc.drain_into(out)

        with self.assertRaisesRegex(ValueError, "atomic merges can only add"):
            shortest(integers((64, 256)), integers((256, 64)), backend="hopper")


if __name__ == "__main__":
    absltest.main()
