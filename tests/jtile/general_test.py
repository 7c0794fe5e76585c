"""`dot_general` and `einsum`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import harness
from tests.harness import assert_equal, f64, integers, running_on

SIZES = {"b": 2, "h": 3, "m": 24, "n": 40, "k": 16, "d": 8, "i": 5}


def operands(subscripts, dtype=jnp.float32):
    inputs = subscripts.split("->")[0].replace("...", "bh").split(",")
    return [
        integers(tuple(SIZES[x] for x in labels), dtype, seed, bound=2)
        for seed, labels in enumerate(inputs)
    ]


class GeneralTest(parameterized.TestCase):
    @harness.combinations(
        subscripts=[
            "bmhk,bnhk->bhmn",
            "bhmn,bnhk->bmhk",
            "mhk,hnk->nm",
            "mk,hkn->mhn",
            "mkb,knb->mnb",
            "mdk,kdn->mn",
        ],
        backend=harness.BACKENDS,
    )
    def test_axes_may_lie_in_any_order(self, subscripts, backend):
        args = operands(subscripts, jnp.bfloat16)
        with running_on(backend):
            assert_equal(jtile.einsum(subscripts, *args), np.einsum(subscripts, *map(f64, args)))

    @parameterized.parameters(
        "bmhk,bnhk->bhmn", "bhmn,bnhk->bmhk", "mhk,hnk->nm", "mk,hkn->mhn", "bkm,kn->nbm"
    )
    def test_axes_that_strides_can_address_cost_no_copy(self, subscripts):
        call = functools.partial(jtile.einsum, subscripts, backend="hopper")
        self.assertIn("copies: none", harness.explained(call, *operands(subscripts, jnp.bfloat16)))

    @harness.combinations(
        subscripts=[
            "mk,kn,nd->md",
            "...mk,kn",
            "ii,ik->k",
            "mkd,kn->m",
            "m,n",
            "k,k->",
            "mk->km",
            "mk,mk,mk->m",
        ],
        optimize=["auto", False],
    )
    def test_einsum_takes_what_jnp_takes(self, subscripts, optimize):
        args = operands(subscripts)
        out = jtile.einsum(subscripts, *args, optimize=optimize, backend=harness.KERNEL)
        assert_equal(out, np.einsum(subscripts, *args))

    def test_einsum_broadcasts_and_takes_the_interleaved_form(self):
        a, b = integers((1, 4, 8)), integers((3, 8, 5))
        assert_equal(
            jtile.einsum(a, [0, 1, 2], b, [0, 2, 3], [0, 1, 3], backend=harness.KERNEL),
            f64(a) @ f64(b),
        )

    def test_seeded_random_dimension_numbers_and_their_gradients_match_lax(self):
        rng = np.random.default_rng(0)
        for _ in range(10):
            batch, summed, left, right = (
                rng.integers(1, 7, rng.integers(0, 3)).tolist() for _ in range(4)
            )
            orders = [rng.permutation(len(batch + summed + own)) for own in (left, right)]
            a, b = (
                integers((*batch, *summed, *own), jnp.float32).transpose(np.argsort(o))
                for own, o in zip((left, right), orders, strict=True)
            )
            numbers = (
                [o[len(batch) :][: len(summed)].tolist() for o in orders],
                [o[: len(batch)].tolist() for o in orders],
            )

            def results(dot, a=a, b=b, numbers=numbers):
                out, pull_back = jax.vjp(lambda a, b: dot(a, b, numbers), a, b)
                return out, pull_back(out)

            ours = results(
                functools.partial(jtile.dot_general, backend=harness.KERNEL, precision="highest")
            )
            jax.tree.map(
                assert_equal, ours, results(functools.partial(lax.dot_general, precision="highest"))
            )

    def test_the_tpu_target_takes_any_order_of_axes(self):
        call = jax.jit(functools.partial(jtile.einsum, "bmhk,bnhk->bmhn", backend="tpu"))
        x = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16)
        self.assertIn(
            "tpu_custom_call", call.trace(x, x).lower(lowering_platforms=("tpu",)).as_text()
        )

    @parameterized.parameters(
        ((((1,), (1,)), ((), ())), "must have equal sizes"),
        ((((2,), (0,)), ((), ())), "distinct axes"),
        ((1, 0), "lhs_contracting"),
    )
    def test_bad_dimension_numbers_are_refused(self, numbers, message):
        with self.assertRaisesRegex(TypeError, f"dot_general: .*{message}"):
            jtile.dot_general(jnp.ones((2, 3)), jnp.ones((3, 4)), numbers)

    def test_subscripts_that_do_not_fit_are_refused(self):
        with self.assertRaisesRegex(ValueError, "einsum: 'ab,bc->ac' does not fit"):
            jtile.einsum("ab,bc->ac", jnp.ones((2, 3)), jnp.ones((4, 5)))

    @parameterized.product(
        dtypes=[
            ("float8_e4m3fn", "float8_e5m2"),
            ("float8_e4m3fn", "bfloat16"),
            ("float32", "float8_e5m2"),
        ],
        result=(None, jnp.float32),
        backend=(None, harness.KERNEL),
    )
    def test_dtypes_that_only_lax_mixes_give_its_result(self, dtypes, result, backend):
        a, b = (integers((32, 32), jnp.dtype(t), n, bound=1) for n, t in enumerate(dtypes))
        numbers = (((1,), (0,)), ((), ()))
        dtype = jax.eval_shape(
            lambda a, b: lax.dot_general(a, b, numbers, None, result), a, b
        ).dtype
        with running_on(backend):
            dense = jtile.dot_general(a, b, numbers, None, result)
            ragged = jtile.ragged_dot(a, b[None], np.int32([32]), None, result)
        for out in (dense, ragged):
            self.assertEqual(out.dtype, dtype)
            assert_equal(out, f64(a) @ f64(b))

    def test_matmul_takes_the_keywords_of_jnp(self):
        a = integers((8, 8))
        out = jtile.matmul(a, a, precision=["highest"] * 2, preferred_element_type=jnp.float32)
        self.assertEqual(out.dtype, jnp.float32)
        assert_equal(out, jnp.matmul(a, a, preferred_element_type=jnp.float32))

    @parameterized.parameters((jax.P("x"), ValueError), ("x", TypeError))
    def test_an_out_sharding_that_fits_no_mesh_is_refused(self, sharding, error):
        with self.assertRaisesRegex(error, "matmul: out_sharding"):
            jtile.matmul(integers((8, 8)), integers((8, 8)), out_sharding=sharding)


if __name__ == "__main__":
    absltest.main()
