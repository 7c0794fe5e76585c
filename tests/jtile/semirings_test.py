"""`matmul` in other semirings."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from scipy.sparse import csgraph

import jtile
from examples import shortest_paths
from tests.harness import (
    BACKENDS,
    KERNEL,
    assert_equal,
    cases,
    f64,
    integers,
    on_every_backend,
    running_on,
)

WIDEST = jtile.Semiring("max-min", jtile.MAX, jnp.minimum)


class SemiringsTest(parameterized.TestCase):
    @cases(
        dict(semiring=jtile.MIN_PLUS, dtype=np.float32),
        dict(semiring=jtile.MAX_PLUS, dtype=jnp.bfloat16),
        dict(semiring=jtile.MAX_PLUS, dtype=np.int32),
        dict(semiring=jtile.MIN_PLUS, dtype=np.int8),
        backends=(*BACKENDS, "xla"),
    )
    def test_infinities_absorb_and_edges_read_the_identity(self, backend, semiring, dtype):
        sign = 1 if semiring == jtile.MIN_PLUS else -1
        a, b = (sign * (f64(integers(shape)) + 2) for shape in ((2, 70, 45), (45, 9)))
        a[a == sign], a[0, 3], b[5] = (sign * np.inf,) * 3

        def cast(x):
            return np.where(np.isinf(x), semiring.add.identity(dtype), x).astype(dtype)

        with running_on(backend):
            out = jtile.matmul(cast(a), cast(b), semiring=semiring)
        self.assertEqual(out.dtype, dtype)
        assert_equal(out, cast(sign * (sign * (a[..., None] + b)).min(-2)))

    @on_every_backend
    def test_a_users_semiring_merges_across_a_split(self, backend):
        a, b = (integers(shape, np.float32, bound=50) - 60 for shape in ((200, 20), (8, 200)))
        plan = jtile.MatmulPlan(tile=(64, 8, 32), warpgroups=(1, 1, 2), split_k=2)
        with running_on(backend):
            out = jtile.matmul(a, b, transpose_a=True, transpose_b=True, semiring=WIDEST, plan=plan)
        assert_equal(out, np.minimum(a.T[..., None], b.T).max(1))

    @cases(dict(), backends=(*BACKENDS, "xla"))
    def test_the_gradient_goes_to_the_first_winning_index(self, backend):
        a, b, weights = (integers(shape, np.float32) for shape in ((20, 40), (40, 12), (20, 12)))
        with running_on(backend):
            da, db = jax.vjp(lambda a, b: jtile.matmul(a, b, semiring=jtile.MIN_PLUS), a, b)[1](
                weights
            )
        routed = np.eye(40)[(a[..., None] + b).argmin(1)] * weights[..., None]
        assert_equal(da, routed.sum(1))
        assert_equal(db, routed.sum(0).T)

    def test_infinity_survives_a_change_of_dtype(self):
        a, b = jnp.full((1, 1), 127, jnp.int8), jnp.ones((1, 1), jnp.int32)
        self.assertEqual(jtile.matmul(a, b, semiring=jtile.MIN_PLUS), 2**31 - 1)
        self.assertEqual(jtile.matmul(a, a, semiring=jtile.MIN_PLUS, out_dtype=jnp.float32), np.inf)
        with self.assertRaisesRegex(TypeError, "matmul: unsigned integers have no minus infinity"):
            jtile.matmul(a.astype(jnp.uint8), b, semiring=jtile.MAX_PLUS)

    def test_a_copy_of_a_semiring_equals_it(self):
        for each in (jtile.SUM_PROD, jtile.MIN_PLUS, jtile.SUM, WIDEST):
            self.assertEqual(copy.deepcopy(each), each)
        x = integers((8, 8))
        out = jtile.matmul(x, x, semiring=copy.deepcopy(jtile.SUM_PROD), bias=x[0])
        assert_equal(out, f64(x) @ f64(x) + f64(x[0]))

    def test_an_empty_contraction_gives_the_identity(self):
        out = jtile.matmul(
            jnp.ones((2, 0)), jnp.ones((0, 3)), semiring=jtile.MIN_PLUS, backend=KERNEL
        )
        assert_equal(out, np.full((2, 3), np.inf))

    def test_shortest_paths_equal_those_of_scipy(self):
        weights = shortest_paths.random_graph(90)
        with jtile.use_backend(KERNEL):
            assert_equal(shortest_paths.shortest_paths(weights), csgraph.shortest_path(weights))

    @parameterized.parameters(
        (dict(precision="TF32_TF32_F32"), "tensor cores compute sum-product only, not min-plus"),
        (dict(out_format="int8"), "a min-plus product takes and gives plain arrays"),
        (dict(bias=1.0), "nothing is fused into a min-plus product"),
        (dict(semiring="min"), "semiring is 'min'"),
    )
    def test_what_a_semiring_cannot_have_is_refused(self, options, cause):
        with self.assertRaisesRegex(
            (TypeError, ValueError, NotImplementedError), f"matmul: {cause}"
        ):
            jtile.matmul(
                jnp.ones((4, 4)), jnp.ones((4, 4)), **dict(semiring=jtile.MIN_PLUS) | options
            )


if __name__ == "__main__":
    absltest.main()
