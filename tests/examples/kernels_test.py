"""The example kernels equal their definitions in plain JAX."""

import jax
import numpy as np
import optax
from absl.testing import absltest, parameterized

from benchmarks import examples as plain
from examples import adamw, column_sums, kmeans, rotary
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

    @harness.on_every_backend
    def test_adamw_takes_the_step_that_optax_does(self, backend):
        w, first, second = (harness.normal((7, 301), seed=seed) for seed in range(3))
        optimizer, state = optax.adamw(0.1, weight_decay=adamw.DECAY), (w, 0 * w, 0 * w)
        moments = optimizer.init(w)
        for step, grad in enumerate((first, second), 1):
            with harness.running_on(backend):
                state = adamw.update(state, grad, 0.1, np.float32(step))
            moves, moments = optimizer.update(grad, moments, w)
            w = optax.apply_updates(w, moves)
        for actual, expected in zip(state, (w, moments[0].mu, moments[0].nu), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)

    @harness.needs_hopper
    def test_adamw_copies_nothing_that_is_donated(self):
        w = jax.ShapeDtypeStruct((1024, 1024), np.float32)
        step = jax.jit(adamw.update, donate_argnums=0).lower((w, w, w), w, 0.1, 1.0).compile()
        self.assertNotRegex(step.as_text(), r"f32\[(1024,1024|1048576)\]\S* (copy|fusion)\(")


if __name__ == "__main__":
    absltest.main()
