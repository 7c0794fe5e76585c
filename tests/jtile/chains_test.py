"""Products with `then=`, and ragged ones with a bias and an activation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
import jtile.nn
from jtile import _explain
from pallas_kernels.targets.hopper import offline
from tests import harness
from tests.harness import assert_equal, integers, normal, running_on
from tests.jtile.nn_test import assert_close

SHAPES = {"x": (2, 6, 16), "gate": (16, 24), "up": (16, 24), "b": (24,), "down": (24, 8), "c": (8,)}


def mlp(x, gate, up, b, down, c, activation=jax.nn.gelu):
    return jtile.matmul(x, up, bias=b, activation=activation, then=down, then_bias=c)


def gated(x, gate, up, b, down, c, activation=jax.nn.silu):
    return jtile.gated_matmul(x, gate, up, activation=activation, then=down)


PLAIN = {
    mlp: lambda x, gate, up, b, down, c, activation=jax.nn.gelu: activation(x @ up + b) @ down + c,
    gated: lambda x, gate, up, b, down, c, activation=jax.nn.silu: (
        (activation(x @ gate) * (x @ up)) @ down
    ),
}


def arrays(draw=lambda shape, seed: normal(shape, seed=seed) / 4):
    return {name: draw(shape, seed=n) for n, (name, shape) in enumerate(SHAPES.items())}


def both_passes(function, moving, **fixed):
    out, pull = jax.vjp(lambda own: function(**own, **fixed), moving)
    return out, pull(jnp.sign(out))


class ChainTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    @harness.cases({"function": gated}, {"function": mlp})
    def test_both_passes_are_exact_on_small_integers(self, backend, function):
        given = arrays(functools.partial(integers, bound=1))
        with running_on(backend):
            actual = both_passes(function, given, activation=jnp.abs)
        expected = both_passes(PLAIN[function], jax.tree.map(np.float32, given), activation=jnp.abs)
        jax.tree.map(assert_equal, actual, expected)

    @parameterized.parameters((mlp, 2), (gated, 3))
    def test_under_remat_only_the_second_forward_pass_saves_its_sums(self, function, results):
        def step(function, given):
            return jax.value_and_grad(lambda own: jnp.sin(jax.checkpoint(function)(**own)).sum())(
                given
            )

        ours, given = functools.partial(step, function), arrays()
        with jtile.use_backend(harness.KERNEL):
            assert_close(jax.jit(ours)(given), step(PLAIN[function], given))
        with jtile.use_backend("hopper"):
            text = offline.lower_for_sm90(ours, given).as_text()
        for count in (1, results):
            self.assertRegex(
                text, r"mosaic_gpu.* -> \(?" + ", ".join(["tensor<12x24xf32>"] * count) + r"\)?\n"
            )

    @harness.cases({"hidden": 512}, {"hidden": 259}, {"hidden": 260})
    def test_the_inputs_gradient_is_one_sum_over_both_branches(self, backend, hidden):
        """Each branch's part is too large for bfloat16 to hold exactly, and they nearly cancel."""
        x = jnp.full((130, 72), 2**-6, jnp.bfloat16)
        gate, up = jnp.ones((2, 72, hidden), jnp.bfloat16).at[1].set(-1).at[0, :, 0].set(2)

        def summed(x):
            return jtile.gated_matmul(x, gate, up, activation=lambda y: 2.25 - y).sum()

        with running_on(backend):
            actual = jax.grad(summed)(x)
        g, u = (harness.f64(x) @ harness.f64(w) for w in (gate, up))
        expected = -u @ harness.f64(gate).T + (2.25 - g) @ harness.f64(up).T
        np.testing.assert_allclose(harness.f64(actual), expected, rtol=2**-8)

    @harness.combinations(function=[mlp, gated], moving=["x", "up", "b", "down", "c", "gate"])
    def test_any_operand_may_move_alone(self, function, moving):
        fixed = arrays()
        own = {moving: fixed.pop(moving)}
        with running_on(harness.KERNEL):
            actual = jax.jit(functools.partial(both_passes, function))(own, **fixed)
        assert_close(actual, both_passes(PLAIN[function], own, **fixed))

    @parameterized.parameters(mlp, gated)
    def test_forward_mode_second_derivatives_and_vmap_work(self, function):
        def program(function, given):
            def loss(own, x):
                return jnp.sin(function(**own | {"x": x}) / 20).sum()

            def each(own):
                return jax.vmap(jax.grad(loss), (None, 0))(own, own["x"])

            twice = jax.grad(lambda own: each(own)["up"].var())(given)
            return jax.jvp(lambda own: function(**own), [given], [given]), twice

        with running_on(harness.KERNEL):
            actual = jax.jit(functools.partial(program, function))(arrays())
        assert_close(actual, jax.jit(functools.partial(program, PLAIN[function]))(arrays()))

    @parameterized.parameters(jtile.nn.MLP, jtile.nn.GatedMLP)
    def test_a_layers_activation_has_its_derivative_in_a_kernel(self, layer):
        model = layer(128, 256, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        gradient = jax.grad(lambda model, x: model(x).astype(jnp.float32).sum(), (0, 1))
        with jtile.use_backend("hopper"), harness.one_device():
            traced = jax.jit(gradient).trace(model, jnp.ones((64, 128), jnp.bfloat16))
            program = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertNotRegex(program, "stablehlo.(tanh|logistic|exponential)")

    def test_the_second_weight_may_be_quantised(self):
        fixed = arrays()
        own, fixed["down"] = {"x": fixed.pop("x")}, jtile.quantize(fixed["down"], "int8")
        with running_on(harness.KERNEL):
            actual = both_passes(gated, own, **fixed)
        fixed["down"] = jtile.dequantize(fixed["down"])
        assert_close(actual, both_passes(PLAIN[gated], own, **fixed))

    @absltest.skipIf(harness.ON_HOPPER, "needs four devices")
    @parameterized.product(kind=[AxisType.Explicit, AxisType.Auto])
    def test_the_hidden_features_may_be_split_with_no_gather(self, kind):
        specs = {"x": P("a"), "gate": P(None, "b"), "up": P(None, "b"), "b": P("b"), "down": P("b")}
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
        expected = both_passes(PLAIN[mlp], arrays())
        with jax.set_mesh(mesh), running_on("interpret"):
            shardings = {name: NamedSharding(mesh, specs.get(name, P())) for name in SHAPES}
            given, step = jax.device_put(arrays(), shardings), functools.partial(both_passes, mlp)
            compiled = jax.jit(step).lower(given).compile()
            assert_close(compiled(given), expected)
        self.assertNotRegex(compiled.as_text(), "all-gather|all-to-all|collective-permute")

    def test_a_wide_bias_leaves_the_hidden_features_narrow(self):
        w, chained = harness.integers((16, 16)), functools.partial(jtile.matmul, activation=jnp.abs)
        hidden = chained(w, w, bias=jnp.ones(16), out_dtype=w.dtype)
        actual = chained(w, w, bias=jnp.ones(16), then=w)
        self.assertEqual(actual.dtype, w.dtype)
        harness.assert_equal(actual, harness.f64(hidden) @ harness.f64(w))

    def test_a_second_matrix_that_does_not_fit_is_named(self):
        with self.assertRaisesRegex(ValueError, r"matmul: .* `then` is \(4, 8\)"):
            jtile.matmul(jnp.ones((2, 4)), jnp.ones((4, 8)), then=jnp.ones((4, 8)))

    def test_a_bias_with_no_second_matrix_is_refused(self):
        with self.assertRaisesRegex(ValueError, "matmul: `then` is None; give a matrix"):
            mlp(**arrays() | {"down": None})


class RaggedTest(parameterized.TestCase):
    @harness.cases(
        {"shape": (3, 24)},
        {"shape": (24,)},
        {"shape": (3, 24), "activation": None},
        backends=(*harness.BACKENDS, "xla"),
    )
    def test_each_group_has_a_bias_before_the_activation(self, backend, shape, activation=jnp.abs):
        sizes, rows = np.int32([70, 0, 21]), harness.membership([70, 0, 21], 100)
        given = {"x": integers((100, 16)), "w": integers((3, 16, 24)), "b": integers(shape)}

        def ours(x, w, b):
            return jtile.ragged_dot(x, w, sizes, bias=b, activation=activation)

        def plain(x, w, b):
            y = jnp.einsum("mg,mk,gkn->mn", rows, x, w) + rows @ jnp.broadcast_to(b, (3, 24))
            return jnp.where(rows.any(1, keepdims=True), activation(y) if activation else y, 0)

        with running_on(backend):
            actual = both_passes(ours, given)
        jax.tree.map(assert_equal, actual, both_passes(plain, jax.tree.map(np.float32, given)))
        self.assertLen(_explain.calls(ours, **given), 1)

    def test_a_bias_for_each_row_is_refused(self):
        x, w = np.ones((5, 4), np.float32), np.ones((2, 4, 3), np.float32)
        with self.assertRaisesRegex(TypeError, r"ragged_dot: bias has shape \(5, 3\).*\(2, 3\)"):
            jtile.ragged_dot(x, w, [2, 3], bias=np.ones((5, 3), np.float32))


if __name__ == "__main__":
    absltest.main()
