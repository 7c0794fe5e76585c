"""Training in fp8."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
import jtile.nn
from jtile import _explain
from tests import harness
from tests.harness import f64, normal
from tests.jtile.nn_test import initial
from tests.jtile.sharding_test import collectives

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
X, DY = (normal((2, 16, n)) * np.exp(normal((2, 16, 1), seed=n)) for n in (64, 48))


def linear(cls=jtile.nn.Linear, **keywords):
    return cls(64, 48, kernel_init=initial, bias_init=initial, rngs=nnx.Rngs(0), **keywords)


def step(model, x, dy):
    y, pull_back = jax.vjp(lambda model, x: model(x), model, x)
    dmodel, dx = pull_back(dy)
    return y, dx, *jax.tree.leaves(dmodel)


def rounded(x, dtype, axis):
    scale = np.abs(x).max(axis, keepdims=True) / np.float32(jnp.finfo(dtype).max)
    return f64((x / scale).astype(dtype)) * scale


def in_blocks(x, block):
    blocks = x.reshape(len(x) // block[0], block[0], -1, block[1])
    return rounded(blocks, E4M3, (1, 3)).reshape(x.shape)


def products(*call):
    operands = (list(each) for _, each in _explain.calls(*call))
    return [each for each in operands if isinstance(each[0], jtile.QuantizedArray)]


def assert_near(actual, expected, part):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(f64(ours), theirs, rtol=0, atol=part * np.abs(theirs).max())


class Fp8Test(parameterized.TestCase):
    def test_each_product_rounds_both_operands_along_the_axis_it_contracts(self):
        layer = linear(fp8=True)
        x, dy, w = X.reshape(32, 64), DY.reshape(32, 48), np.asarray(layer.kernel[...])
        expected = (
            (rounded(x, E4M3, 1) @ rounded(w, E4M3, 0) + f64(layer.bias[...])).reshape(DY.shape),
            (rounded(dy, E5M2, 1) @ rounded(w, E4M3, 1).T).reshape(X.shape),
            dy.sum(0),
            rounded(x, E4M3, 0).T @ rounded(dy, E5M2, 0),
        )
        with harness.running_on(harness.KERNEL):
            assert_near(jax.jit(step)(layer, X, DY), expected, 2e-3)
            calls = products(step, layer, X, DY)
        self.assertEqual(
            [[x.format[4:] for x in operands[:2]] for operands in calls],
            [["e4m3", "e4m3"], ["e5m2", "e4m3"], ["e4m3", "e5m2"]],
        )

    @parameterized.parameters(
        {"dtype": jnp.bfloat16}, {"use_bias": False}, {"preferred_element_type": jnp.bfloat16}
    )
    def test_parameters_and_types_are_flaxs(self, **keywords):
        layers = linear(fp8=True, **keywords), linear(nnx.Linear, **keywords)
        jax.tree.map(harness.assert_equal, *map(nnx.state, layers))
        for x in (X, X[0, 0]):
            dy = jax.eval_shape(layers[1], x)
            self.assertEqual(*(jax.eval_shape(step, layer, x, dy) for layer in layers))

    def test_blocks_are_128_of_a_row_or_squares_of_the_weights(self):
        layer = jtile.nn.Linear(256, 128, use_bias=False, fp8="block", rngs=nnx.Rngs(0))
        x, dy = (normal((256, n)) * np.exp(normal((256, n), seed=1)) for n in (256, 128))
        w = in_blocks(np.asarray(layer.kernel[...]), (128, 128))
        expected = (
            in_blocks(x, (1, 128)) @ w,
            in_blocks(dy, (1, 128)) @ w.T,
            in_blocks(x, (128, 1)).T @ in_blocks(dy, (128, 1)),
        )
        with harness.running_on(harness.KERNEL):
            assert_near(jax.jit(step)(layer, x, dy), expected, 2e-3)

    @parameterized.product(cls=(jtile.nn.MLP, jtile.nn.GatedMLP), fp8=(True, "block"))
    def test_every_product_of_an_mlp_is_in_fp8(self, cls, fp8):
        keywords = dict(kernel_init=initial, bias_init=initial, use_bias=True)
        ours, theirs = (cls(64, 32, 48, fp8=x, **keywords, rngs=nnx.Rngs(0)) for x in (fp8, False))
        expected, layers = jax.jit(step)(theirs, X, DY), 2 + (cls is jtile.nn.GatedMLP)
        with harness.running_on(harness.KERNEL):
            assert_near(jax.jit(step)(ours, X, DY), expected, 0.2)
            self.assertLen(products(step, ours, X, DY), 3 * layers)
            # One call for each weight, and two each way for the rest.
            self.assertLen(_explain.calls(step, ours, X, DY), 3 * layers + layers + 4)
        assert_near([ours(X)], expected[:1], 0.1)

    def test_an_activation_may_mix_elements_or_close_over_a_parameter(self):
        def loss(gain, activation, is_whole):
            mlp = jtile.nn.MLP(64, 32, 48, fp8=True, rngs=nnx.Rngs(0))
            mlp.activation = lambda x: activation(x, gain)
            return jnp.square(mlp(X) if is_whole else mlp.down(mlp.activation(mlp.up(X)))).sum()

        for activation in (lambda x, _: jax.nn.softmax(x), lambda x, gain: jnp.tanh(x * gain)):
            both = (jax.value_and_grad(loss)(0.5, activation, whole) for whole in (True, False))
            np.testing.assert_array_equal(*both)

    @parameterized.parameters(False, True)
    def test_experts_agree_with_those_in_float32(self, use_bias):
        keywords = dict(num_experts=4, use_bias=use_bias, shared_features=32)
        ours, theirs = (
            jtile.nn.MoE(64, 32, fp8=x, **keywords, rngs=nnx.Rngs(0)) for x in ("block", False)
        )

        def masked(layer):
            return jax.tree_util.Partial(lambda f, x: f(x, mask=np.arange(16) < 13), layer)

        expected = jax.jit(step)(masked(theirs), X, X)
        with harness.running_on(harness.KERNEL):
            assert_near(jax.jit(step)(masked(ours), X, X), expected, 0.12)
        mesh = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))
        ours = jax.device_put(ours, NamedSharding(mesh, P()))
        with jax.set_mesh(mesh):
            x = jax.device_put(X, P("d"))
            assert_near(jax.jit(step)(masked(ours), x, x), expected, 0.12)

    @parameterized.parameters((True, P("e")), ("block", P("d", "e")), ("block", P("d")))
    def test_tokens_go_to_split_experts_and_no_weights_move(self, fp8, tokens):
        layer = jtile.nn.MoE(64, 256, num_experts=4, use_bias=True, fp8=fp8, rngs=nnx.Rngs(0))
        layer = jax.tree.map(lambda w: w + normal(w.shape) / 8, layer)
        expected = jax.device_get(jax.jit(step)(layer, X, X))
        with jax.set_mesh(jax.make_mesh((2, 2), ("d", "e"), devices=jax.devices("cpu"))):
            layer = jax.tree.map(lambda w: jax.device_put(w, P("e") if w.ndim == 3 else P()), layer)
            arrays = layer, *jax.device_put((X, X), tokens)
            compiled = jax.jit(step).lower(*arrays).compile()
            assert_near(compiled(*arrays), expected, 0.12)  # Scales are each device's.
        sizes = collectives(compiled)
        self.assertContainsSubset(sizes, {"all-gather", "reduce-scatter", "all-reduce"})
        self.assertLess(sizes["all-gather"], 64 * 256)

    @parameterized.parameters(True, "block")
    def test_an_mlp_may_be_split_by_tokens_and_by_features(self, fp8):
        mlp = jtile.nn.GatedMLP(64, 256, 48, fp8=fp8, kernel_init=initial, rngs=nnx.Rngs(0))
        expected = jax.device_get(jax.jit(step)(mlp, X, DY))
        with jax.set_mesh(jax.make_mesh((2, 2), ("d", "t"), devices=jax.devices("cpu"))):
            for layer in (mlp.gate, mlp.up, mlp.down):
                spec = P("t") if layer is mlp.down else P(None, "t")
                layer.kernel = nnx.Param(jax.device_put(layer.kernel[...], spec))
            placed = jax.tree_util.Partial(lambda f, x: f(x, P("d")), mlp)
            assert_near(jax.jit(step)(placed, *jax.device_put((X, DY), P("d"))), expected, 0.02)

    def test_it_works_under_remat_scan_and_vmap(self):
        def loss(layer, over):
            return (over(jax.checkpoint(lambda x: layer(x)))(X) * DY).sum()

        overs = jax.vmap, lambda f: lambda x: jax.lax.map(f, x)
        gradient = jax.jit(jax.grad(loss), static_argnums=1)
        assert_near(*(jax.tree.leaves(gradient(linear(fp8=True), over)) for over in overs), 2e-3)

    @parameterized.parameters(False, True)
    def test_it_works_on_an_explicit_mesh_and_in_shard_map(self, is_mlp):
        def by_device(layer, x):
            return jax.shard_map(lambda f, x: f(x), in_specs=(P(), spec), out_specs=spec)(layer, x)

        layer, spec = linear(fp8=True), P("d", "t")
        layer = jtile.nn.GatedMLP(64, 32, 48, fp8=True, rngs=nnx.Rngs(0)) if is_mlp else layer
        expected = jax.device_get(jax.jit(step)(layer, X, DY))
        mesh = jax.make_mesh((2, 2), ("d", "t"), devices=jax.devices("cpu"))
        layer = jax.device_put(layer, NamedSharding(mesh, P()))
        with jax.set_mesh(mesh):
            x, dy = jax.device_put((X, DY), spec)
            assert_near(jax.jit(step)(layer, x, dy), expected, 2e-3)
            mapped = jax.tree_util.Partial(by_device, layer)
            assert_near(jax.jit(step)(mapped, x, dy), expected, 0.2)  # Scales are each device's.

    def test_what_it_cannot_do_is_refused(self):
        with self.assertRaisesRegex(ValueError, "leave out dot_general"):
            linear(fp8=True, dot_general=jax.lax.dot_general)
        with self.assertRaisesRegex(ValueError, "Linear: fp8 is 'row'"):
            linear(fp8="row")
        layer = linear(fp8=True)
        gradient = jax.grad(lambda x: (layer(x) ** 2).sum())
        with self.assertRaisesRegex(NotImplementedError, "no second derivative"):
            jax.eval_shape(jax.grad(lambda x: gradient(x).sum()), X)


if __name__ == "__main__":
    absltest.main()
