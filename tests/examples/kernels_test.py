"""The example kernels equal their definitions in plain JAX."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

from benchmarks import examples as plain
from examples import column_sums, kmeans, rotary
from tests import harness
from tests.harness import integers

CASES = {
    "column sums": (column_sums.product_and_sums, plain.product_and_sums, (140, 64), (64, 40)),
    "rotary": (rotary.project, plain.projected, (130, 16), (16, 320), (130, 32), (130, 32)),
    "k-means": (kmeans.assign, plain.nearest, (200, 32), (150, 32)),
}


class KernelsTest(parameterized.TestCase):
    @parameterized.product(name=list(CASES), backend=harness.BACKENDS)
    def test_it_equals_plain_jax(self, name, backend):
        ours, theirs, *shapes = CASES[name]
        arrays = [integers(shape, seed=seed) for seed, shape in enumerate(shapes)]
        with harness.running_on(backend):
            actual = ours(*arrays)
        jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(theirs)(*arrays))


if __name__ == "__main__":
    absltest.main()
