"""Random calls against the xla backend.

`./run hard` compiles 53 programs of each family, and calls each on 5 sets of values. Any other run
takes one of each.
"""

import functools
import os
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from jtile._products import planner
from tests.hard import draws
from tests.harness import KERNEL, ON_HOPPER, needs_hopper

IS_HARD = os.environ.get("JTILE_HARD") == "1"
SEEDS, TURNS = (range(n if IS_HARD else 1) for n in (53, 5))
PLANNED = ["matmul", "gated", "semiring", "ragged", "experts", "quantized", "loss", "convolution"]
needs_hard_run = absltest.skipUnless(IS_HARD and ON_HOPPER, "runs in ./run hard")


def poison():
    """Leaves NaN in freed memory, which outputs, workspaces and their neighbours then get."""
    jax.block_until_ready([jnp.full(2**bits, -1, jnp.int8) for bits in (10, 14, 18, 22, 26, 28)])


def compiled(drawn, gap=0):
    """A function of the draw's arrays. With a `gap`, it reads each as a slice of a longer one."""

    def placed(arrays):
        def padded(x):
            return np.concatenate([np.ones(gap, x.dtype), np.ravel(x), np.ones(gap, x.dtype)])

        return jax.device_put(jax.tree.map(padded, arrays) if gap else arrays)

    def call(arrays):
        def sliced(x, like):
            return x[gap:-gap].reshape(like.shape)

        return drawn(*(jax.tree.map(sliced, arrays, drawn.arrays) if gap else arrays))

    with jtile.use_backend(KERNEL):
        return jax.jit(call).lower(placed(drawn.arrays)).compile(), placed


class RandomTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"_{f}_{seed}", f, seed) for seed in SEEDS for f in draws.FAMILIES
    )
    def test_a_random_call_equals_plain_jax(self, family, seed):
        each = [draws.draw(family, seed, 1 if ON_HOPPER else 0.2, turn) for turn in TURNS]
        call, placed = compiled(each[0], gap=(0, 3, 256)[seed % 3])
        for drawn in each:
            arrays = placed(drawn.arrays)
            if ON_HOPPER:
                poison()
            each[0].check(call(arrays), drawn.arrays)

    @parameterized.product(family=PLANNED, seed=[*range(12 if IS_HARD else 2)])
    def test_any_plan_that_the_planner_offers_is_right(self, family, seed):
        """A change to the cost model could make any of them the default."""
        drawn, rng, offered = draws.draw(family, seed), random.Random(seed), planner.candidates

        @functools.cache
        def at_random(problem, _, device):
            by_kind = {plan._kind: plan for plan in offered(problem, "hopper", device)[::-1]}
            return [rng.choice(list(by_kind.values()))]

        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        with mock.patch.object(planner, "candidates", at_random):
            call, placed = compiled(drawn)
        drawn.check(call(placed(drawn.arrays)), drawn.arrays)

    @parameterized.parameters(list(draws.FAMILIES))
    @needs_hopper
    def test_repeats_give_the_same_bits(self, family):
        largest = max(
            (draws.draw(family, seed) for seed in range(8)),
            key=lambda drawn: sum(x.size for x in drawn.arrays),
        )
        call, placed = compiled(largest)
        arrays = placed(largest.arrays)

        @jax.jit
        def differs(before, results, firsts):
            bits = [[x.view(f"uint{8 * x.itemsize}") for x in each] for each in (results, firsts)]
            return before + sum(map(jnp.count_nonzero, map(jnp.not_equal, *bits)))

        firsts, count = call(arrays), jnp.int32(0)
        for _ in range(1000 if IS_HARD else 20):
            count = differs(count, call(arrays), firsts)
        self.assertEqual(count, 0)


if __name__ == "__main__":
    absltest.main()
