"""Random calls against the xla backend. `./run hard` draws 506 on the GPU; any other run a few."""

import os

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jtile
from tests.hard import draws
from tests.harness import KERNEL, ON_HOPPER, needs_hopper

IS_HARD = os.environ.get("JTILE_HARD") == "1"
SEEDS = range(46 if IS_HARD else 1)
needs_hard_run = absltest.skipUnless(IS_HARD and ON_HOPPER, "runs in ./run hard")


def poison():
    """Leaves NaN in freed memory, which outputs, workspaces and their neighbours then get."""
    jax.block_until_ready([jnp.full(2**bits, -1, jnp.int8) for bits in (10, 14, 18, 22, 26, 28)])


def compiled(drawn):
    arrays = jax.device_put(drawn.arrays)
    with jtile.use_backend(KERNEL):
        return jax.jit(drawn.__call__).lower(*arrays).compile(), arrays


class RandomTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"_{f}_{seed}", f, seed) for seed in SEEDS for f in draws.FAMILIES
    )
    def test_a_random_call_equals_plain_jax(self, family, seed):
        drawn = draws.draw(family, seed, 1 if ON_HOPPER else 0.2)
        call, arrays = compiled(drawn)
        if ON_HOPPER:
            poison()
        drawn.check(call(*arrays))

    @parameterized.parameters(list(draws.FAMILIES))
    @needs_hopper
    def test_repeats_give_the_same_bits(self, family):
        largest = max(
            (draws.draw(family, seed) for seed in range(8)),
            key=lambda drawn: sum(x.size for x in drawn.arrays),
        )
        call, arrays = compiled(largest)

        @jax.jit
        def differs(before, results, firsts):
            bits = [[x.view(f"uint{8 * x.itemsize}") for x in each] for each in (results, firsts)]
            return before + sum(map(jnp.count_nonzero, map(jnp.not_equal, *bits)))

        firsts, count = call(*arrays), jnp.int32(0)
        for _ in range(1000 if IS_HARD else 20):
            count = differs(count, call(*arrays), firsts)
        self.assertEqual(count, 0)


if __name__ == "__main__":
    absltest.main()
