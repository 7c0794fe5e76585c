import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from pallas_kernels.space import algebra
from tests.harness import assert_equal, integers


def fold(monoid, values, dtype):
    return functools.reduce(monoid.combine, values, monoid.identity(dtype))


class AlgebraTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"monoid": algebra.SUM, "expected": np.sum},
            {"monoid": algebra.PRODUCT, "expected": np.prod},
            {"monoid": algebra.MAX, "expected": np.max},
            {"monoid": algebra.MIN, "expected": np.min},
        ],
        dtype=[jnp.float32, jnp.int32],
    )
    def test_a_fold_from_the_identity_is_the_reduction(self, monoid, expected, dtype):
        values = integers((4, 50), dtype)
        assert_equal(fold(monoid, values, dtype), expected(values, axis=0))

    @parameterized.parameters((algebra.ARGMAX, jnp.argmax), (algebra.ARGMIN, jnp.argmin))
    def test_ties_and_nans_are_as_in_jnp_in_any_order(self, monoid, expected):
        values = integers((6, 200), jnp.float32, bound=2)
        values[values == 1], values[:, 0], values[:, 1] = np.nan, np.inf, -np.inf
        order = np.random.default_rng(0).permutation(6).tolist()
        assert_equal(
            fold(monoid, [(values[i], i) for i in order], jnp.float32)[1], expected(values, axis=0)
        )

    def test_top_k_merges_sorted_lists(self):
        values, monoid = integers((8, 30), jnp.float32), algebra.largest(3)
        singles = [((values[i], i), *monoid.identity(jnp.float32)[1:]) for i in range(8)]
        halves = [fold(monoid, part, jnp.float32) for part in (singles[1::2], singles[::2])]
        best = jax.tree.map(lambda *xs: jnp.stack(xs, 1), *monoid.combine(*halves))
        jax.tree.map(assert_equal, best, tuple(lax.top_k(values.T, 3)))


if __name__ == "__main__":
    absltest.main()
