"""Users' elementwise functions: every primitive in every dtype, their state, and their rules."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from pallas_kernels.targets.hopper import offline
from tests import harness
from tests.harness import assert_equal, f64, integers

A, B = integers((8, 16), jnp.float32), integers((16, 8), jnp.float32)

# fmt: off
ON_FLOATS = [
    lax.acos, lax.asin, lax.asinh, lax.atan, lax.atanh, lax.cbrt, lax.ceil, lax.cos, lax.cosh,
    lax.erf, lax.erfc, lax.exp, lax.exp2, lax.expm1, lax.floor, lax.is_finite, lax.log, lax.log1p,
    lax.logistic, jnp.round, lax.rsqrt, lax.sin, lax.sinh, lax.sqrt, lax.tan, lax.tanh, jnp.log2,
    jax.nn.softplus, lambda x: lax.acosh(x + 1), lambda x: x**x, lambda x: jnp.arctan2(x, x + 1),
    lambda x: 1 / x,
]
ON_INTEGERS = [
    lambda x: ~x, lambda x: x & 5 | 8 ^ x, lambda x: x << 1, lambda x: x >> 1, lambda x: x // 3,
    lambda x: x % 3,
]
ON_NUMBERS = [
    jnp.abs, jnp.negative, jnp.sign, jnp.square, lambda x: x**3, lambda x: jnp.clip(x, 1, 2),
    lambda x: x * x - x, lambda x: x > 1, lambda x: x.astype(bool), lambda x: jnp.where(x, x, 2),
]
ON_BOOLS = [lambda x: x, lambda x: ~x, lambda x: x ^ (x & x | ~x), lambda x: jnp.where(x, 2, 3)]
# fmt: on


def scaled_gradient(factor, mode):
    if mode == "jvp":
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda xs, ts: (xs[0], factor * ts[0]))
    else:
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return function


class FunctionsTest(parameterized.TestCase):
    @harness.combinations(
        dtype=["bfloat16", "float16", "float32", "int8", "int32", "bool"], shape=[(64, 8), (64, 1)]
    )
    def test_every_primitive_runs_on_every_dtype(self, dtype, shape):
        values = np.random.default_rng(0).integers(1, 7, shape)
        if dtype == "bool":
            functions, x = ON_BOOLS, values > 3
        elif "int" in dtype:
            functions, x = ON_INTEGERS + ON_NUMBERS, (values - 3).astype(dtype)
        else:
            functions, x = ON_FLOATS + ON_NUMBERS, (values / 8).astype(jnp.dtype(dtype))
        a, b = integers((64, 16)), integers((16, 8))

        def epilogue(y, x):
            return sum((f(x).astype(jnp.float32) for f in functions), y)

        def product(a, b, x, backend):
            return jtile.matmul(a, b, epilogue=epilogue, epilogue_args=(x,), backend=backend)

        expected = epilogue(f64(a) @ f64(b), jnp.asarray(x))
        tolerance = 0.1 if dtype in ("bfloat16", "float16") else 1e-4
        np.testing.assert_allclose(product(a, b, x, harness.KERNEL), expected, atol=tolerance)
        if harness.HAS_COMPILER:
            with harness.one_device():
                offline.compile_for_sm90(lambda *xs: product(*xs, "hopper"), a, b, x)

    @parameterized.parameters("jvp", "vjp")
    def test_functions_that_differ_only_in_their_rules_keep_their_own(self, mode):
        for factor in (1.0, -5.0):
            function = scaled_gradient(factor, mode)
            grad = jax.grad(lambda a, f=function: jtile.matmul(a, B, activation=f).sum())(A)
            assert_equal(grad, factor * np.ones((8, 8)) @ B.T)

    def test_a_function_is_read_afresh_at_each_call(self):
        @dataclasses.dataclass
        class Scale:
            by: float

            def __call__(self, y):
                return y * self.by

        scale = Scale(2.0)

        def total(by):
            scale.by = by
            return jtile.matmul(A, B, activation=scale).sum()

        assert_equal(jnp.array([total(2.0), total(3.0)]), np.array([2, 3]) * (A @ B).sum())
        assert_equal(jax.grad(total)(1.0), (A @ B).sum())

    @parameterized.parameters((lambda y: y / y.size,), (lambda y: y * y.shape[-1] ** -0.5,))
    def test_a_function_that_reads_its_shape_is_refused(self, function):
        with self.assertRaisesRegex(ValueError, "matmul: .* reads its argument's shape"):
            jtile.matmul(A, B, activation=function)

    def test_the_remainder_of_floats_is_refused(self):
        with self.assertRaisesRegex(NotImplementedError, "matmul: .* the primitive 'rem'"):
            jtile.matmul(A, B, activation=lambda y: y % 3)

    @harness.combinations(dtype=["float32", "bfloat16", "int8"], read=[None, jnp.abs])
    def test_the_plans_for_tiny_products_lower_for_hopper(self, dtype, read):
        product = functools.partial(jtile.matmul, read_a=read, read_b=read, backend="hopper")
        for m, n, k in [(3, 4, 2), (8, 64, 6), (40, 5, 16)]:
            a, b = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k), (k, n)))
            with harness.one_device(), jax.checking_leaks():
                exported = jax.export.export(jax.jit(product), platforms=["cuda"])(a, b)
            self.assertIn("mosaic_gpu", exported.mlir_module())

    def test_float16_sums_that_would_overflow_still_give_gradients(self):
        a, b = jnp.full((4, 64), 40, jnp.float16), jnp.full((64, 8), 40, jnp.float16)
        grad = jax.grad(
            lambda a: jtile.matmul(a, b, activation=jnp.sqrt, backend=harness.KERNEL).sum()
        )(a)
        np.testing.assert_allclose(f64(grad), 0.5, rtol=1e-2)

    @parameterized.product(dtype=["uint16", "uint32"], backend=[harness.KERNEL, "xla"])
    def test_unsigned_sums_stay_unsigned(self, dtype, backend):
        x = np.full((1, 1), 60000, dtype)
        out = jtile.matmul(x, x, activation=lambda y: y // 2, out_dtype="uint32", backend=backend)
        self.assertEqual(out.item(), 1_800_000_000)

    def test_bool_sums_stay_bool(self):
        assert_equal(jtile.matmul(A > 2, B > 2, activation=lambda y: ~y), ~((A > 2) @ (B > 2)))

    def test_strict_promotion_and_x64_change_nothing(self):
        a, b, bias = integers((8, 16)), integers((16, 8)), integers((8,))
        with jax.numpy_dtype_promotion("strict"):
            out = jtile.matmul(a, b, bias=bias, activation=jax.nn.relu)
        assert_equal(out, np.maximum(f64(a) @ f64(b) + f64(bias), 0))
        with jax.enable_x64(True):
            assert_equal(jtile.matmul(a, b, bias=1.0, backend=harness.KERNEL), f64(a) @ f64(b) + 1)

    def test_explain_takes_functions_and_flags(self):
        explained = harness.explained(jtile.matmul, A, A, activation=jnp.tanh, transpose_b=True)
        self.assertIn("matmul(float32[8, 16], float32[8, 16])", explained)


if __name__ == "__main__":
    absltest.main()
