"""Biases, activations, epilogues, read functions and gated products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.test_util import check_grads

import jtile
from jtile import _explain
from tests import harness
from tests.harness import assert_equal, f64, integers, normal, running_on

BF16, F32 = jnp.bfloat16, jnp.float32
matmul = functools.partial(jtile.matmul, backend=harness.KERNEL, precision="highest")
gated = functools.partial(jtile.gated_matmul, backend=harness.KERNEL, precision="highest")

FUNCTIONS = {
    **{
        name: getattr(jax.nn, name)
        for name in ("gelu", "silu", "relu", "elu", "softplus", "hard_tanh", "mish")
    },
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "mixed": lambda y: jnp.where(
        jnp.isfinite(y), jnp.floor(y) + jnp.abs(y) ** 1.5 / (2 + jnp.arctan(y)), 0
    ),
}


class FusionTest(parameterized.TestCase):
    @harness.combinations(name=list(FUNCTIONS), dtype=[BF16, F32], backend=harness.BACKENDS[-1:])
    def test_activations_run_on_the_float32_sums(self, name, dtype, backend):
        a, b, bias = integers((40, 24), bound=1), integers((24, 56), bound=1), normal((56,), BF16)
        with running_on(backend):
            out = jtile.matmul(a, b, bias=bias, activation=FUNCTIONS[name], out_dtype=dtype)
        expected = FUNCTIONS[name](jnp.asarray(f64(a) @ f64(b) + f64(bias), F32))
        rtol, atol = (2**-7, 2e-3) if dtype == BF16 else (1e-5, 1e-6)
        np.testing.assert_allclose(f64(out), f64(expected), rtol=rtol, atol=atol)

    @parameterized.product(backend=[*harness.BACKENDS, "xla"], m=[70, 5])
    def test_arguments_broadcast_by_row_column_batch_and_cell(self, backend, m):
        a, b = integers((2, m, 40)), integers((40, 72))
        shapes = (m, 1), (72,), (2, 1, 1), (m, 72), ()
        row, column, batch, cell, scalar = (integers(shape, F32, seed=9) for shape in shapes)
        args = row, column, batch, cell > 0, scalar

        def epilogue(y, row, column, batch, keep, scalar):
            return jnp.where(keep, y * row + column, batch) - scalar

        with running_on(backend):
            out = jtile.matmul(a, b, epilogue=epilogue, epilogue_args=args)
        self.assertEqual(out.dtype, F32)
        assert_equal(out, epilogue(f64(a) @ f64(b), *args))

    @harness.on_every_backend
    def test_int8_sums_are_scaled_before_they_could_wrap(self, backend):
        a, b, scale = (
            integers((24, 64), jnp.int8, bound=99),
            integers((64, 32), jnp.int8, bound=99),
            np.full(32, 0.25, F32),
        )
        with running_on(backend):
            out = jtile.matmul(a, b, epilogue=jnp.multiply, epilogue_args=(scale,))
        assert_equal(out, f64(a) @ f64(b) / 4)

    @harness.cases({"dtype": BF16}, {"dtype": F32})
    def test_read_functions_leave_the_edges_zero(self, dtype, backend):
        a, b = integers((70, 40), dtype), integers((40, 72), dtype)
        with running_on(backend):
            out = jtile.matmul(a, b, read_a=lambda x: x + 1, read_b=lambda x: 2 - x)
        assert_equal(out, (f64(a) + 1) @ (2 - f64(b)))

    @harness.cases({"plan": None}, {"plan": jtile.MatmulPlan(tile=(64, 64, 64), split_k=2)})
    def test_a_gated_product_is_one_kernel(self, plan, backend):
        x, gate, up = integers((70, 136), bound=1), integers((136, 72)), integers((136, 72), seed=1)
        with running_on(backend):
            out = jtile.gated_matmul(x, gate, up, activation=jax.nn.relu, plan=plan)
        assert_equal(out, np.maximum(f64(x) @ f64(gate), 0) * (f64(x) @ f64(up)))

    def test_an_empty_sum_still_gets_its_epilogue(self):
        out = matmul(
            jnp.ones((3, 0)), jnp.ones((0, 2)), bias=jnp.arange(2.0), activation=jnp.square
        )
        assert_equal(out, [[0, 1]] * 3)

    def test_each_function_in_a_loop_keeps_its_own_constants(self):
        a = jnp.ones((4, 4))
        outs = jax.jit(lambda: [matmul(a, a, epilogue=lambda y: y * n) for n in (2, 3)])()  # noqa: B023
        self.assertEqual([out[0, 0] for out in outs], [8, 12])

    def test_everything_is_differentiable_to_second_order(self):
        def fused(a, b, bias, row, scale):
            return matmul(
                a,
                b,
                bias=bias,
                activation=jnp.tanh,
                epilogue=lambda y, r: y * r * scale,
                epilogue_args=(row,),
                read_a=jnp.sin,
            )

        args = [normal(shape) / 2 for shape in ((5, 4), (4, 3), (3,), (5, 1), ())]
        check_grads(jax.jit(fused), args, 2, eps=1e-2, atol=2e-2, rtol=2e-2)

    def test_a_gated_product_is_differentiable(self):
        args = [normal(shape, seed=seed) / 2 for seed, shape in enumerate([(5, 4), (4, 3), (4, 3)])]
        check_grads(functools.partial(gated, activation=jax.nn.silu), args, 1, eps=1e-2)

    def test_an_activations_own_derivative_rule_is_used(self):
        zeros = jnp.zeros((2, 2))
        assert_equal(
            jax.grad(lambda bias: matmul(zeros, zeros, bias=bias, activation=jax.nn.relu).sum())(
                zeros
            ),
            zeros,
        )

    @parameterized.parameters((None, 1), (jax.nn.gelu, 2))
    def test_the_backward_pass_recomputes_no_product_and_keeps_sums_only_if_needed(
        self, activation, outputs
    ):
        def loss(a, b, bias):
            return (matmul(a, b, bias=bias, activation=activation) ** 2).sum()

        calls = _explain.calls(
            jax.grad(loss, (0, 1, 2)), normal((5, 4)), normal((4, 3)), normal((3,))
        )
        self.assertEqual([len(dispatch.operation.dtypes) for dispatch, _ in calls], [outputs, 1, 1])

    @parameterized.parameters(
        ((0, None, None),), ((None, 2, None),), ((None, None, 0),), ((1, 0, 2),)
    )
    def test_vmap_over_any_operand(self, in_axes):
        shapes = [
            s if d is None else (*s[:d], 3, *s[d:])
            for s, d in zip([(4, 4)] * 3, in_axes, strict=True)
        ]
        args = [integers(shape, F32, seed) for seed, shape in enumerate(shapes)]
        for ours, theirs in (
            (lambda a, b, c: matmul(a, b, bias=c), lambda a, b, c: a @ b + c),
            (
                functools.partial(gated, activation=jnp.abs),
                lambda a, b, c: jnp.abs(a @ b) * (a @ c),
            ),
        ):
            assert_equal(jax.vmap(ours, in_axes)(*args), jax.vmap(theirs, in_axes)(*args))

    @parameterized.parameters(
        ({"activation": jax.scipy.special.gammaln}, NotImplementedError, "primitive 'lgamma'"),
        ({"activation": jax.nn.softmax}, ValueError, "must be elementwise"),
        ({"activation": lambda y: y - y.mean()}, ValueError, "must be elementwise"),
        ({"activation": lambda y: y * np.ones(4)}, ValueError, "epilogue_args"),
        ({"activation": "gelu"}, TypeError, "not a function"),
        ({"bias": np.ones(3, np.float32)}, ValueError, r"shape \(3,\); it must broadcast"),
        ({"epilogue_args": (np.ones(4),)}, TypeError, "give them as a tuple"),
    )
    def test_what_cannot_be_fused_is_refused(self, keywords, error, message):
        with self.assertRaisesRegex(error, f"matmul: .*{message}"):
            matmul(jnp.ones((4, 4)), jnp.ones((4, 4)), **keywords)

    @harness.needs_compiler
    def test_fused_kernels_spill_nothing_and_their_gradients_at_most_two_registers(self):
        def loss(x, w, bias):
            hidden = jtile.gated_matmul(x, w, w, activation=jax.nn.silu)
            return jtile.matmul(
                hidden, w, transpose_b=True, bias=bias, activation=jax.nn.gelu
            ).sum()

        shapes = [jax.ShapeDtypeStruct(s, BF16) for s in ((8192, 768), (768, 3072), (768,))]
        self.assertLen(harness.compiled(loss, *shapes), 2)
        reports = harness.compiled(jax.grad(loss), *shapes, may_spill=8)
        self.assertGreater(len(reports), 2)
        # The gated kernel that also writes both of its sums is two registers short.
        self.assertLessEqual(sum(report.spill_store_bytes for report in reports), 8)


if __name__ == "__main__":
    absltest.main()
