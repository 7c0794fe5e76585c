"""`reduce`, `argmax`, `argmin`, `top_k` and `linear_recurrence`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests.harness import (
    KERNEL,
    assert_equal,
    cases,
    explained,
    f64,
    integers,
    normal,
    on_every_backend,
    running_on,
)

MONOIDS = {"sum": jtile.SUM, "max": jtile.MAX, "min": jtile.MIN, "prod": jtile.PRODUCT}
XOR = jtile.Monoid("xor", jnp.bitwise_xor, lambda dtype: 0)
RANGE = jtile.Monoid(
    "range",
    lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
    lambda _: (np.inf, -np.inf),
)


class ReduceTest(parameterized.TestCase):
    @cases(
        dict(name="sum", shape=(300, 40), axis=1, dtype=jnp.bfloat16),
        dict(name="sum", shape=(3, 50001), axis=-1, dtype=np.float32),
        dict(name="sum", shape=(3000, 24), axis=0, dtype=np.int32),
        dict(name="max", shape=(7, 33, 5, 12), axis=(0, 2), dtype=np.float16),
        dict(name="min", shape=(7, 33, 5, 12), axis=(1, 3), dtype=np.int8),
        dict(name="prod", shape=(5, 3), axis=None, dtype=np.float32),
        dict(name="max", shape=(1, 1), axis=0, dtype=np.uint8),
        dict(name="sum", shape=(9, 4), axis=(), dtype=np.float32),
    )
    def test_it_equals_numpy(self, backend, name, shape, axis, dtype):
        x = integers(shape, dtype)
        x = x + dtype({"max": 0 if dtype == np.uint8 else -9, "min": 9}.get(name, 0))
        with running_on(backend):
            out = jtile.reduce(x, MONOIDS[name], axis, keepdims=True)
        self.assertEqual(out.dtype, dtype)
        assert_equal(out, getattr(np, name)(f64(x), axis, keepdims=True))

    @on_every_backend
    def test_a_users_monoid_may_hold_several_arrays(self, backend):
        x, bits = normal((6, 700)), integers((70, 90), np.int32, bound=2**20)
        with running_on(backend):
            (low, high), parity = jtile.reduce((x, x), RANGE, 1), jtile.reduce(bits, XOR)
        assert_equal(jnp.stack([low, high]), [x.min(1), x.max(1)])
        assert_equal(parity, np.bitwise_xor.reduce(bits, None))

    @cases(*(dict(name=name) for name in ("sum", "max", "prod")))
    def test_gradients_are_those_of_jnp_ties_included(self, backend, name):
        x, weights = integers((5, 9, 4), np.float32) / 2, normal((9,))
        with running_on(backend):
            ours = jax.grad(lambda x: jtile.reduce(x, MONOIDS[name], (0, 2)) @ weights)(x)
        theirs = jax.grad(lambda x: getattr(jnp, name)(x, (0, 2)) @ weights)(x)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


class MonoidsTest(parameterized.TestCase):
    @parameterized.parameters(bool, jnp.float8_e4m3fn, np.int8)
    def test_a_dtype_without_infinities_has_its_extremes_as_identities(self, dtype):
        x = jnp.zeros((4, 2), dtype)
        assert_equal(jtile.reduce(x, jtile.MAX, 0), np.zeros(2))
        assert_equal(jtile.max_pool(x, (3,), padding="SAME"), np.zeros((4, 2)))

    @parameterized.parameters(KERNEL, "xla")
    def test_each_part_of_an_identity_takes_its_own_arrays_dtype(self, backend):
        monoid = jtile.Monoid(
            "sum and min", lambda a, b: (a[0] + b[0], jnp.minimum(a[1], b[1])), (0, np.inf)
        )

        def total(x):
            return jtile.reduce((x * x, jnp.arange(3, 8)), monoid, backend=backend)

        (value, least), slopes = jax.value_and_grad(total, has_aux=True)(jnp.arange(5.0))
        self.assertEqual((value, least, slopes.tolist()), (30, 3, [0, 2, 4, 6, 8]))

    def test_an_identity_may_be_made_with_jnp_under_jit(self):
        monoid = jtile.Monoid("sum", jnp.add, lambda dtype: jnp.zeros((), dtype))
        self.assertEqual(jax.jit(lambda x: jtile.reduce(x, monoid, backend=KERNEL))(jnp.ones(5)), 5)


class RankingTest(parameterized.TestCase):
    @cases(
        dict(name="argmax", shape=(9, 1001), axis=1, dtype=jnp.bfloat16),
        dict(name="argmin", shape=(700, 12), axis=0, dtype=np.float32),
        dict(name="argmax", shape=(40, 900), axis=None, dtype=np.int32),
    )
    def test_ties_and_nan_go_as_in_jnp(self, backend, name, shape, axis, dtype):
        x = integers(shape, dtype)
        if dtype != np.int32:
            x[1, 5], x[1, 3], x[6, 3], x[2], x[:, 7] = np.nan, np.nan, np.nan, -np.inf, np.inf
        with running_on(backend):
            assert_equal(getattr(jtile, name)(x, axis), getattr(np, name)(f64(x), axis))

    @cases(
        dict(shape=(3, 11, 130), k=5, dtype=jnp.bfloat16),
        dict(shape=(2, 32768), k=3, dtype=np.float32),
        dict(shape=(6,), k=6, dtype=np.uint32),
        dict(shape=(4, 9), k=1, dtype=np.int8),
    )
    def test_top_k_equals_that_of_lax(self, backend, shape, k, dtype):
        x = integers(shape, np.int32, bound=40).astype(dtype)
        if len(shape) == 3:
            x[0, 0, 7], x[0, 1], x[0, 2, 9] = np.nan, -np.inf, np.inf
        with running_on(backend):
            ours = jtile.top_k(x, k)
        for actual, expected in zip(ours, jax.lax.top_k(x, k), strict=True):
            assert_equal(actual, expected)

    def test_a_few_long_rows_are_ranked_by_xla(self):
        x = jax.ShapeDtypeStruct((64, 2**17), jnp.bfloat16)
        self.assertIn("xla (XLA is faster", explained(lambda x: jtile.argmax(x, 1), x))

    def test_a_row_that_no_cluster_holds_is_left_to_xla(self):
        x = jax.ShapeDtypeStruct((2, 2**29), np.float32)
        self.assertIn(
            "xla (a row of 536870912 does not fit", explained(lambda x: jtile.top_k(x, 2), x)
        )


def stepwise(a, b, axis):
    a, h = (np.moveaxis(f64(x), axis, 0).copy() for x in np.broadcast_arrays(a, b))
    for t in range(1, len(h)):
        h[t] += a[t] * h[t - 1]
    return np.moveaxis(h, 0, axis)


class RecurrenceTest(parameterized.TestCase):
    @cases(
        dict(shape=(3, 70, 200), axis=1),
        dict(shape=(5, 37), axis=-1),
        dict(shape=(4507, 2), axis=0),
        dict(shape=(1,), axis=0),
    )
    def test_it_equals_a_loop_and_so_does_its_gradient(self, backend, shape, axis):
        a, b, dh = np.tanh(2 + normal(shape)), normal(shape, seed=1), normal(shape, seed=2)
        np.moveaxis(a, axis, 0)[0] = np.inf  # It multiplies nothing.
        with running_on(backend):
            h, pull_back = jax.vjp(lambda a, b: jtile.linear_recurrence(a, b, axis), a, b)
            da, db = pull_back(dh)
        later = np.flip(np.roll(a, -1, axis), axis)
        exact, adjoint = (
            stepwise(a, b, axis),
            np.flip(stepwise(later, np.flip(dh, axis), axis), axis),
        )
        before = np.roll(exact, 1, axis)
        np.moveaxis(before, axis, 0)[0] = 0
        for actual, expected in ((h, exact), (db, adjoint), (da, adjoint * before)):
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5)

    @on_every_backend
    def test_the_state_is_wider_than_bfloat16(self, backend):
        with running_on(backend):
            h = jtile.linear_recurrence(1, jnp.ones((400, 8), jnp.bfloat16), 0)
        assert_equal(h, np.arange(1.0, 401)[:, None].repeat(8, 1))


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda x: jtile.reduce(x, jnp.add), "reduce: .* is not a monoid"),
        (lambda x: jtile.reduce(x, RANGE), "reduce: .* in that structure"),
        (lambda x: jtile.reduce(x, jtile.SUM, (0, -2)), "reduce: .* names one twice"),
        (lambda x: jtile.Semiring("s", jnp.minimum, jnp.add), "Semiring: add is .* give a Monoid"),
        (lambda x: jtile.argmax(x, 2), "argmax: axis is 2, and the array has 2 axes"),
        (lambda x: jtile.argmin(x[:0]), "argmin: .* nothing to choose from"),
        (lambda x: jtile.top_k(x, 5), "top_k: k is 5"),
        (lambda x: jtile.linear_recurrence(x, x.T, 0), "linear_recurrence: .* broadcast"),
        (lambda x: jtile.layer_norm(x, x[:, 0]), r"layer_norm: .* scale has shape \(3,\)"),
        (lambda x: jtile.rms_norm(x, epsilon=-1), "rms_norm: epsilon is -1"),
    )
    def test_an_error_names_the_call_and_the_cause(self, call, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            call(jnp.ones((3, 4)))


if __name__ == "__main__":
    absltest.main()
