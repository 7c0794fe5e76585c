"""Products and users' kernels under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.test_util import check_grads

import jtile
from jtile import _dispatch, _explain
from tests import harness, kernels
from tests.harness import assert_equal, f64, integers, normal
from tests.kernels import M, N

F32 = jnp.float32
matmul = functools.partial(jtile.matmul, backend=harness.KERNEL)
exact = functools.partial(matmul, precision="highest")


def small(*shapes):
    return [jnp.asarray(integers(shape, F32, seed)) for seed, shape in enumerate(shapes)]


def assert_same(actual, expected):
    jax.tree.map(assert_equal, actual, expected)


def primitives(fn, *args):
    return str(jax.jit(fn).trace(*args).lojax.jaxpr)


def fresh_gemm():
    gemm = kernels.gemm.with_levels(kernels.levels())
    return gemm, lambda a, b: (gemm(a, b), (a, b))


class DerivativesTest(parameterized.TestCase):
    @parameterized.parameters(
        ((5, 7), (7, 3), False), ((2, 5, 7), (3, 7), True), ((7,), (2, 7, 3), False)
    )
    def test_both_modes_hold_to_second_order(self, a, b, transpose_b):
        check_grads(
            functools.partial(exact, transpose_b=transpose_b), (normal(a), normal(b)), 2, eps=1e-2
        )

    @parameterized.parameters(jax.jacfwd, jax.jacrev, jax.hessian)
    def test_jacobians_are_those_of_jnp(self, derivative):
        def loss(product, a, b):
            return product(a, b) ** 2

        a, b = small((3, 4), (4, 2))
        ours, theirs = (
            derivative(functools.partial(loss, f), (0, 1))(a, b) for f in (matmul, jnp.matmul)
        )
        assert_same(ours, theirs)

    def test_backward_products_are_kernels_that_copy_nothing(self):
        x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((4, 256, 512), (512, 384)))
        gradient = jax.grad(lambda x, w: jtile.matmul(x, w, backend="hopper").sum(), (0, 1))
        self.assertEqual(harness.explained(gradient, x, w).count("copies: none"), 2)
        self.assertNotRegex(primitives(gradient, x, w), "dot_general|= transpose")

    def test_gradients_have_their_operands_dtypes(self):
        a, b = jnp.asarray(integers((8, 16))), jnp.asarray(integers((16, 8), jnp.int8))
        gradient = jax.grad(lambda a: matmul(a, b, out_dtype=F32).sum())(a)
        self.assertEqual(gradient.dtype, jnp.bfloat16)
        assert_equal(gradient, np.ones((8, 8)) @ f64(b).T)

    def test_complex_gradients_are_those_of_jnp(self):
        a, b = (x + 1j * x[::-1] for x in small((3, 4), (4, 2)))
        ours, theirs = (
            jax.grad(lambda a, f=f: jnp.abs(f(a, b)).sum())(a) for f in (jtile.matmul, jnp.matmul)
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)

    def test_linearize_and_linear_transpose(self):
        a, b, t = small((3, 4), (4, 2), (3, 2))
        assert_equal(jax.linearize(lambda a: matmul(a, b), a)[1](a), a @ b)
        assert_equal(jax.linear_transpose(lambda a: matmul(a, b), a)(t)[0], t @ b.T)

    def test_a_policy_that_saves_the_named_residuals_runs_the_forward_kernel_once(self):
        def count(policy, **fused):
            layer = jax.checkpoint(lambda a, b: jnp.sin(matmul(a, b, **fused)).sum(), policy=policy)
            return len(_explain.calls(jax.value_and_grad(layer), *small((8, 8), (8, 8))))

        saving = jax.checkpoint_policies.save_only_these_names(*jtile.RESIDUAL_NAMES)
        self.assertEqual((count(None), count(saving)), (3, 2))
        self.assertEqual(count(saving, activation=jax.nn.gelu), 2)

    def test_scan_and_its_gradient(self):
        def loss(product, x, weights):
            return lax.scan(lambda x, w: (product(x, w), None), x, weights)[0].sum()

        args = small((4, 6), (3, 6, 6))
        assert_same(
            *(jax.grad(functools.partial(loss, f), (0, 1))(*args) for f in (matmul, jnp.matmul))
        )


class BatchingTest(parameterized.TestCase):
    @parameterized.parameters(((0, None),), ((None, 1),), ((2, 0),), ((1, 2),))
    def test_vmap_is_one_kernel(self, in_axes):
        shapes = [
            s if d is None else (*s[:d], 3, *s[d:])
            for s, d in zip([(5, 8), (8, 4)], in_axes, strict=True)
        ]
        args, mapped = small(*shapes), jax.vmap(matmul, in_axes)
        assert_equal(mapped(*args), jax.vmap(jnp.matmul, in_axes)(*args))
        self.assertLen(_explain.calls(mapped, *args), 1)
        self.assertNotRegex(primitives(mapped, *args), "scan|while")

    def test_vmap_over_the_left_operand_is_more_rows(self):
        self.assertIn(
            "m=15 ", harness.explained(jax.vmap(matmul, (0, None)), *small((3, 5, 8), (8, 4)))
        )

    def test_vmap_of_grad_and_nested_vmap(self):
        def per_example(product):
            gradient = jax.grad(lambda w, x: (product(x, w) ** 2).sum())
            return jax.vmap(jax.vmap(gradient, (None, 0)), (0, None))

        args = small((2, 6, 4), (3, 5, 6))
        assert_equal(per_example(matmul)(*args), per_example(jnp.matmul)(*args))


class StagingTest(parameterized.TestCase):
    def test_x64_mode_runs_kernels_and_leaves_float64_to_xla(self):
        a, b = integers((70, 40), F32), integers((40, 9), F32)
        with jax.enable_x64(True):
            assert_equal(
                matmul(a, b, bias=b[0], activation=jax.nn.relu), np.maximum(a @ b + b[0], 0)
            )
            self.assertEqual(jtile.matmul(f64(a), f64(b)).dtype, np.float64)

    @parameterized.parameters((["cuda"], True), (["cpu"], False), (["cpu", "cuda"], False))
    def test_export_chooses_the_backend_by_platform(self, platforms, has_kernel):
        a, b = small((64, 64), (64, 64))
        with harness.one_device():
            exported = jax.export.export(jax.jit(jtile.matmul), platforms=platforms)(a, b)
        self.assertEqual("mosaic_gpu" in exported.mlir_module(), has_kernel)
        if _dispatch.platform() in platforms:
            assert_equal(exported.call(a, b), a @ b)

    def test_symbolic_shapes_export_through_xla(self):
        a, b = small((5, 8), (8, 4))
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), F32)
        for product in (jtile.matmul, functools.partial(jtile.einsum, "mk,kn->mn")):
            assert_equal(jax.export.export(jax.jit(product))(rows, b).call(a, b), a @ b)

    def test_repeated_layers_lower_one_kernel(self):
        def model(x, weights):
            for weight in weights:
                x = jtile.matmul(x, weight, activation=lambda y: y * 2, backend="hopper")
            return x

        x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
        with harness.one_device():
            text = jax.jit(model).trace(x, [x] * 8).lower(lowering_platforms=("cuda",)).as_text()
        self.assertEqual(text.count("@mosaic_gpu"), 1)

    def test_no_tracer_leaks(self):
        a, b = small((4, 4), (4, 4))
        with jax.checking_leaks():
            jax.jit(lambda s: (matmul(a, b, epilogue=lambda y: y * s), kernels.gemm(a, b)))(2.0)


class OwnKernelTest(parameterized.TestCase):
    def test_without_a_rule_a_derivative_is_refused(self):
        a, b = small((8, 8), (8, 8))
        with self.assertRaisesRegex(NotImplementedError, "gemm: the kernel has no derivative"):
            jax.grad(lambda a: kernels.gemm(a, b).sum())(a)
        assert_equal(jax.grad(lambda s: s * kernels.gemm(a, b).sum())(1.0), (a @ b).sum())

    def test_a_vjp_rule_composes_with_vmap_and_remat(self):
        gemm, forward = fresh_gemm()
        gemm.defvjp(forward, lambda saved, g: (gemm(g, saved[1].T), gemm(saved[0].T, g)))

        def gradient(product):
            return jax.vmap(
                jax.grad(jax.checkpoint(lambda a, b: product(a, b).sum()), (0, 1)), (0, None)
            )

        args = small((2, 8, 16), (16, 8))
        assert_same(gradient(gemm)(*args), gradient(jnp.matmul)(*args))
        with self.assertRaisesRegex(TypeError, "forward-mode"):
            jax.jvp(gemm, (args[0][0], args[1]), (args[0][0], args[1]))

    def test_a_jvp_rule_gives_both_modes(self):
        gemm, _ = fresh_gemm()
        gemm.defjvp(lambda xs, ts: (gemm(*xs), matmul(ts[0], xs[1]) + matmul(xs[0], ts[1])))
        args = small((4, 8), (8, 4))
        for derivative in (jax.jacfwd, jax.jacrev):
            assert_same(derivative(gemm, (0, 1))(*args), derivative(jnp.matmul, (0, 1))(*args))

    @parameterized.parameters("vjp", "jvp", "vmap")
    def test_a_rule_gets_the_calls_keywords_and_must_give_its_types(self, kind):
        a, b = integers((1, 8, 8)), integers((8, 8))

        def transformed(product):
            gemm, _ = fresh_gemm()
            call = functools.partial(gemm, out=F32)
            if kind == "vmap":
                gemm.defvmap(lambda _, __, a, b, **outs: (product(a[0], b, **outs)[None], True))
                return jax.vmap(call, (0, None))(a, b)[0]
            if kind == "jvp":
                gemm.defjvp(lambda xs, _, **outs: (product(*xs, **outs),) * 2)
                return jax.jvp(call, (a[0], b), (a[0], b))[0]
            gemm.defvjp(lambda *xs, **outs: (product(*xs, **outs), None), lambda *_: (None, None))
            return jax.vjp(call, a[0], b)[0]

        out = transformed(kernels.gemm)
        self.assertEqual(out.dtype, F32)
        assert_equal(out, f64(a[0]) @ f64(b))
        with self.assertRaisesRegex(TypeError, r"gemm: a rule gave bfloat16\[8, 8\].*float32"):
            transformed(lambda a, b, **_: kernels.gemm(a, b))

    def test_an_outputs_dtype_is_not_taken_from_a_table(self):
        x = integers((8, 8))
        self.assertEqual(
            jax.eval_shape(kernels.bounded_gemm, np.zeros((3, 2), "i4"), x, x).dtype, x.dtype
        )

    def test_a_vmap_rule_replaces_the_batch_axis(self):
        gemm, _ = fresh_gemm()
        gemm.defvmap(lambda size, _, a, b: (gemm(a.reshape(-1, 8), b).reshape(size, -1, 4), True))
        args, mapped = small((3, 5, 8), (8, 4)), jax.vmap(gemm, (0, None))
        assert_equal(mapped(*args), jnp.matmul(*args))
        self.assertIn("m=15", harness.explained(mapped, *args))

    def test_vmap_batches_tables_and_initialised_outputs(self):
        a, b = integers((20, 24)), integers((24, 16))
        bounds = np.int32([[(0, 20), (0, 16), (0, 9)], [(4, 20), (0, 16), (9, 24)]])
        call = jax.vmap(lambda each: kernels.bounded_gemm(each, a, b, out=jnp.zeros((20, 16))))
        second = f64(a[:, 9:]) @ f64(b[9:]) * (np.arange(20) >= 4)[:, None]
        assert_equal(call(bounds), np.stack([f64(a[:, :9]) @ f64(b[:9]), second]))

    def test_a_body_sees_its_closure_as_it_was_at_the_call(self):
        def scaled(x):
            outs = []
            for factor in (2, 3):

                @jtile.kernel(jtile.Levels.leaf({M: 64, N: 8}).blocks(M, N), x=(M, N), out=(M, N))
                def scale(x, out):
                    out.store(x.load() * factor)  # noqa: B023

                outs.append(scale(x))
            return outs

        (x,) = small((4, 8))
        assert_same(jax.jit(scaled)(x), [2 * x, 3 * x])


if __name__ == "__main__":
    absltest.main()
