"""Flax layers."""

import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jtile
import jtile.nn
from examples import train_mlp
from jtile import _explain
from tests import harness

X = harness.normal((2, 6, 4, 16))
LAYERS = {
    "Linear": ((16, 24), {}),
    "LinearGeneral": (((4, 16), (3, 8)), {"axis": (-2, -1)}),
    "Einsum": (("bshd,hde->bshe", (4, 16, 8), (4, 8)), {}),
}


def gradients(model):
    return nnx.to_pure_dict(nnx.grad(lambda model: (model(X) ** 2).mean())(model))


@functools.partial(jax.jit, static_argnums=(1, 2))
def initial(key, shape, dtype):
    """Weights that differ by key, with none of a random generator's time to compile."""
    shift = jax.random.key_data(key)[0] % 64
    return (jnp.roll(harness.normal(shape), shift.astype(int)) / shape[-2:][0] ** 0.5).astype(dtype)


def assert_close(actual, expected):
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), actual, expected
    )


class LayersTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jtile.use_backend(harness.KERNEL))
        self.enter_context(jax.default_matmul_precision("highest"))

    @parameterized.parameters(*LAYERS)
    def test_checkpoints_move_both_ways(self, name):
        args, keywords = LAYERS[name]
        classes = getattr(jtile.nn, name), getattr(nnx, name)
        for order in (classes, classes[::-1]):
            source, target = (
                cls(*args, **keywords, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(seed))
                for seed, cls in enumerate(order)
            )
            nnx.update(target, nnx.to_pure_dict(nnx.state(source)))
            assert_close((target(X), gradients(target)), (source(X), gradients(source)))
        self.assertLen(_explain.calls(source if isinstance(source, classes[0]) else target, X), 1)

    @parameterized.parameters(
        {"dtype": jnp.bfloat16}, {"use_bias": False}, {"preferred_element_type": jnp.bfloat16}
    )
    def test_linear_gives_flaxs_dtype(self, **keywords):
        ours, theirs = (
            cls(16, 8, rngs=nnx.Rngs(0), **keywords) for cls in (jtile.nn.Linear, nnx.Linear)
        )
        self.assertEqual(jax.eval_shape(ours, X).dtype, jax.eval_shape(theirs, X).dtype)

    @parameterized.product(name=["LayerNorm", "RMSNorm"], mask=[None, X > -1])
    def test_a_norm_adds_a_residual_first_and_gives_the_sum(self, name, mask):
        ours, theirs = (getattr(nn, name)(16, rngs=nnx.Rngs(0)) for nn in (jtile.nn, nnx))
        total = X + X[::-1]
        assert_close(ours(X, mask=mask, residual=X[::-1]), (theirs(total, mask=mask), total))

    def test_dot_general_fits_stock_nnx_and_linen_layers(self):
        ours, theirs = (
            nnx.Linear(16, 8, dot_general=f, rngs=nnx.Rngs(0))
            for f in (jtile.dot_general, jax.lax.dot_general)
        )
        assert_close(gradients(ours), gradients(theirs))
        for cls, keywords in ((flax.linen.Dense, {}), (flax.linen.DenseGeneral, {"axis": (2, 3)})):
            stock, swapped = cls(8, **keywords), cls(8, dot_general=jtile.dot_general, **keywords)
            variables = stock.init(jax.random.key(0), X)
            assert_close(swapped.apply(variables, X), stock.apply(variables, X))
            self.assertLen(_explain.calls(swapped.apply, variables, X), 1)

    def test_an_mlp_is_two_kernels(self):
        mlp = jtile.nn.MLP(16, 32, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
        hidden = jax.nn.gelu(X @ mlp.up.kernel[...] + mlp.up.bias[...])
        assert_close(mlp(X), hidden @ mlp.down.kernel[...] + mlp.down.bias[...])
        self.assertLen(_explain.calls(mlp, X), 2)

    def test_a_gated_mlp_is_two_kernels(self):
        mlp = jtile.nn.GatedMLP(16, 32, 8, rngs=nnx.Rngs(0))

        def plain(weights):
            gate, up, down = (weights[name]["kernel"] for name in ("gate", "up", "down"))
            return ((jax.nn.silu(X @ gate) * (X @ up) @ down) ** 2).mean()

        assert_close(gradients(mlp), jax.grad(plain)(nnx.to_pure_dict(nnx.state(mlp))))
        self.assertLen(_explain.calls(mlp, X), 2)

    @parameterized.product(
        kind=[jtile.nn.MLP, jtile.nn.GatedMLP],
        make=[
            functools.partial(jtile.nn.Linear, bias_init=nnx.initializers.ones),
            functools.partial(nnx.LoRALinear, lora_rank=2, b_initializer=initial),
        ],
    )
    def test_a_layer_that_replaces_one_of_an_mlps_is_called(self, kind, make):
        with jtile.use_backend("xla"):
            mlp = kind(16, 8, kernel_init=initial, rngs=nnx.Rngs(0))
            mlp.up, mlp.down = (
                make(*sizes, kernel_init=initial, rngs=nnx.Rngs(1)) for sizes in ((16, 8), (8, 16))
            )
            hidden = (
                jax.nn.gelu(mlp.up(X))
                if kind is jtile.nn.MLP
                else jax.nn.silu(mlp.gate(X)) * mlp.up(X)
            )
            assert_close(mlp(X), mlp.down(hidden))

    def test_the_examples_losses_follow_the_stock_models(self):
        ours, theirs = (train_mlp.train(linear, 20) for linear in (jtile.nn.Linear, nnx.Linear))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
        self.assertLess(ours[-1], ours[0] / 2)


if __name__ == "__main__":
    absltest.main()
