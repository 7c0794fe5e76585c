"""`GatedDeltaNet` and `Mamba2`, against outputs of the published models' own code."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
import jtile.nn
from tests import harness
from tests.harness import KERNEL, f64
from tests.jtile.sharding_test import KINDS, collectives, mesh_of

DATA = dict(np.load(pathlib.Path(__file__).parents[1] / "data/recurrent_layers.npz"))
X = DATA["inputs"]
DELTA = functools.partial(
    jtile.nn.GatedDeltaNet, 12, num_heads=2, num_value_heads=4, key_dim=8, value_dim=6
)
MAMBA = functools.partial(jtile.nn.Mamba2, 12, num_heads=4, head_dim=6, state_size=8, num_groups=2)
MODELS = {
    "qwen3_next": DELTA,
    "qwen3_5": DELTA,
    "mamba2": functools.partial(MAMBA, use_bias=True, dt_limit=(0.5, 1)),
    "nemotron_h": MAMBA,
}
on_both = parameterized.parameters("qwen3_next", "nemotron_h")
call = nnx.jit(lambda layer, x, **options: layer(x, **options))


def tensors(model):
    return {name.partition("/")[2]: x for name, x in DATA.items() if name.startswith(f"{model}/")}


def loaded(model, **options):
    layer = MODELS[model](rngs=nnx.Rngs(0), **options)
    layer.load_checkpoint(tensors(model))
    return layer


assert_close = functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=2e-4)


@jax.default_matmul_precision("highest")
def exactly(layer, x, **options):
    return call(layer, x, **options)


class LayersTest(parameterized.TestCase):
    @parameterized.parameters(list(MODELS))
    def test_a_checkpoint_gives_its_models_output(self, model):
        assert_close(exactly(loaded(model), X), DATA[model])

    @on_both
    def test_it_trains_on_the_kernels(self, model):
        def step(layer):
            return nnx.value_and_grad(lambda layer: jnp.square(layer(X).astype("f4")).mean())(layer)

        expected = nnx.jit(step)(loaded(model))
        with jtile.use_backend(KERNEL):
            actual = nnx.jit(step)(loaded(model, dtype=jnp.float16))
        for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(f64(x), y, atol=0.05 * abs(y).max())

    @on_both
    def test_a_prompt_and_then_tokens_go_on_from_the_cache(self, model):
        layer = nnx.view(loaded(model), decode=True, batch_size=1)
        outs = [exactly(layer, x) for x in np.split(X, [2, 67, 68, 69], axis=1)]
        assert_close(np.concatenate(outs, axis=1), DATA[model])

    @on_both
    def test_segments_are_apart_in_the_convolution_and_in_the_cache(self, model):
        layer = loaded(model, decode=True)
        layer.init_cache(X.shape)
        packed, ids = X[:, [9, 8, 7, 6, 0, 1]], np.array([[0, 0, 0, 1, 0, 0]])
        for edge in (3, 4):  # A segment begins inside a call, or with one.
            exactly(layer, packed[:, :edge], segment_ids=ids[:, :edge])
            last = exactly(layer, packed[:, edge:], segment_ids=ids[:, edge:])[:, -2:]
            outs = last, exactly(layer, X[:, 2:4])
            assert_close(np.concatenate(outs, axis=1), DATA[model][:, :4])

    def test_stacked_layers_get_a_stacked_cache(self):
        stack = nnx.vmap(lambda _: loaded("qwen3_next"))(jnp.arange(2))
        stack = nnx.view(stack, decode=True, batch_size=1)
        outs = [nnx.vmap(exactly, in_axes=(0, None))(stack, X[:, n : n + 1])[1] for n in range(2)]
        assert_close(np.concatenate(outs, axis=1), DATA["qwen3_next"][:, :2])

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    def test_an_abstract_layer_is_loaded_under_a_mesh(self):
        with jax.set_mesh(mesh_of(KINDS["explicit"])):
            layer = nnx.eval_shape(lambda: MAMBA(rngs=nnx.Rngs(0)))
            layer.load_checkpoint(tensors("nemotron_h"))
            assert_close(exactly(layer, X), DATA["nemotron_h"])

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @harness.combinations(model=["qwen3_next", "nemotron_h"], kind=list(KINDS))
    def test_on_a_mesh_only_the_last_projection_is_summed(self, model, kind):
        def placed(path, x):
            is_shared = path[0].key == "norm_scale" and model == "qwen3_next"
            spec = [None] * (x.ndim - 1) * (path[0].key != "out_proj") + ["t"] * (not is_shared)
            return jax.device_put(x, NamedSharding(mesh, P(*spec)))

        mesh, (graph, state) = mesh_of(KINDS[kind]), nnx.split(loaded(model, dtype=jnp.float16))
        x = jax.device_put(X[[0, 0]], NamedSharding(mesh, P("d")))
        options = {"out_sharding": P("d")} if kind == "explicit" else {}
        run = jax.jit(lambda state, x: nnx.merge(graph, state)(x, **options))
        state = jax.tree.map_with_path(placed, state)
        with jax.set_mesh(mesh), jtile.use_backend(KERNEL):
            compiled = run.lower(state, x).compile()
        np.testing.assert_allclose(f64(compiled(state, x))[1:], DATA[model], atol=0.1)
        self.assertEqual(collectives(compiled), {"all-reduce": X.size})

    def test_what_does_not_fit_is_named_and_changes_nothing(self):
        layer = loaded("nemotron_h")
        with self.assertRaisesRegex(ValueError, "Mamba2.load_checkpoint: got .*in_proj.bias"):
            layer.load_checkpoint(tensors("mamba2"))
        with self.assertRaisesRegex(ValueError, r"out_proj.weight has shape \(24, 12\)"):
            zeros = jax.tree.map(np.zeros_like, tensors("nemotron_h"))
            layer.load_checkpoint(zeros | {"out_proj.weight": np.zeros((24, 12))})
        with self.assertRaisesRegex(
            ValueError, "Mamba2: decode=True needs a cache for a batch of 1"
        ):
            layer(X, decode=True)
        with self.assertRaisesRegex(
            ValueError, "GatedDeltaNet: 3 heads cannot be shared out among 2"
        ):
            DELTA(num_value_heads=3, rngs=nnx.Rngs(0))
        assert_close(exactly(layer, X), DATA["nemotron_h"])


if __name__ == "__main__":
    absltest.main()
