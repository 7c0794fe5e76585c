"""`nn.quantize`, against the original model with its weights rounded."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import nnx, serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jtile
import jtile.nn
from jtile import _explain
from jtile.nn import QuantizedKernel, quantize
from tests import harness
from tests.jtile.nn_test import assert_close, initial

X = harness.normal((2, 4, 32))
BIASED = {"bias_init": initial}
# The class, its arguments, and how many kernels it runs.
MODELS = {
    "linear": (nnx.Linear, (32, 24), BIASED, 1),
    "mlp": (jtile.nn.MLP, (32, 48), BIASED, 2),
    "fp8_mlp": (jtile.nn.MLP, (32, 48), {"fp8": True}, 2),
    "gated_mlp": (jtile.nn.GatedMLP, (32, 48), {}, 2),
    "moe": (jtile.nn.MoE, (32, 48), {"num_experts": 4}, 4),
    "general": (nnx.LinearGeneral, ((2, 32), (3, 8)), {"axis": (0, 2), **BIASED}, 1),
    "batched": (jtile.nn.LinearGeneral, (32, (3, 8)), {"batch_axis": {0: 2}, **BIASED}, 1),
    "einsum": (nnx.Einsum, ("...d,hde->...he", (3, 32, 8), (3, 8)), BIASED, 1),
    "attention": (nnx.MultiHeadAttention, (4, 32), {"decode": False}, 4),
    "lora": (nnx.LoRALinear, (32, 24), {"lora_rank": 2}, 1),
}


def build(name, seed=0, **more):
    cls, args, keywords, _ = MODELS[name]
    return cls(*args, **keywords | more, kernel_init=initial, rngs=nnx.Rngs(seed))


def kernels(model):
    return {path: x[...] for path, x in nnx.iter_graph(model) if isinstance(x, QuantizedKernel)}


def rounded(model, converted):
    """`model`, with the weights that `converted` stands for."""
    model, found = nnx.clone(model), kernels(converted)
    for path, x in nnx.iter_graph(model):
        if path in found:
            x[...] = jtile.dequantize(found[path]).reshape(x.shape)
    return model


@nnx.jit
def call(model, x):
    return model(x)


@nnx.jit
def step(model, x):
    trained = nnx.DiffState(0, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("kernel"))))
    loss = nnx.grad(lambda model, x: (model(x) ** 2).mean(), argnums=(trained, 1))
    return model(x), loss(model, x)


class QuantizeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    @parameterized.parameters(*(name for name in MODELS if name != "fp8_mlp"))
    def test_outputs_and_gradients_are_those_of_the_rounded_weights(self, name):
        model = build(name)
        converted = quantize(model, "int8", block=16)
        self.assertEmpty(kernels(model))
        reference = rounded(model, converted)
        for x, y in zip(*map(jax.tree.leaves, (reference, model)), strict=True):
            np.testing.assert_allclose(x, y, atol=0.01)
        assert_close(step(converted, X), step(reference, X))

    @parameterized.parameters(*MODELS)
    def test_layers_keep_their_fused_kernels_and_their_dtype(self, name):
        model = build(name, dtype=jnp.bfloat16)
        converted = nnx.eval_shape(lambda model: quantize(model, "int8"), model)
        calls = [list(x) for _, x in _explain.calls(lambda f: f(X), converted)]
        self.assertLen(calls, MODELS[name][3])
        for operands in calls[3 * (name == "moe") :]:  # After the router's three calls.
            kinds = {(x.format, x.dtype) for x in operands if isinstance(x, jtile.QuantizedArray)}
            self.assertEqual(kinds, {("int8", jnp.dtype(jnp.bfloat16))})
        self.assertEqual(*(jax.eval_shape(lambda f: f(X), f) for f in (converted, model)))

    @parameterized.parameters(("gated_mlp", "int4", True), ("moe", "mxfp4", False))
    def test_the_kernels_read_converted_weights(self, name, format, zero_point):
        model = build(name, dtype=jnp.bfloat16)
        converted = quantize(model, format, block=32, zero_point=zero_point)
        expected = harness.f64(call(rounded(model, converted), X))
        with harness.running_on(harness.KERNEL):
            np.testing.assert_allclose(harness.f64(call(converted, X)), expected, atol=0.04)

    def test_attentions_weights_become_matrices_and_a_router_stays(self):
        self.assertEqual(
            {q.shape for q in kernels(quantize(build("attention"), "int8")).values()}, {(32, 32)}
        )
        self.assertCountEqual(
            [path[0] for path in kernels(quantize(build("moe"), "int8"))], ["gate", "up", "down"]
        )

    @parameterized.parameters("gated_mlp", "moe")
    def test_filters_give_layers_different_formats(self, name):
        model = build(name)
        converted = quantize(quantize(model, "int4", filter=nnx.PathContains("gate")), "int8")
        formats = {path[0]: q.format for path, q in kernels(converted).items()}
        self.assertEqual(formats, {"gate": "int4", "up": "int8", "down": "int8"})
        assert_close(call(converted, X), call(rounded(model, converted), X))

    @parameterized.parameters("attention", "moe")
    def test_stacked_layers_can_be_scanned(self, name):
        stack = nnx.vmap(lambda key: build(name, key))(jax.random.split(jax.random.key(0)))
        converted = quantize(stack, "nvfp4")
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        assert_close(run(X, converted), run(X, rounded(stack, converted)))

    def test_an_optimiser_trains_the_biases_alone(self):
        model = quantize(build("mlp"), "int8")
        before, optimizer = call(model, X), nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        gradients = nnx.jit(nnx.grad(lambda model: (model(X) ** 2).mean()))(model)
        self.assertEqual({path[-1] for path, _ in nnx.to_flat_state(gradients)}, {"bias"})
        optimizer.update(model, gradients)
        self.assertLess((call(model, X) ** 2).mean(), (before**2).mean())

    def test_tied_kernels_stay_tied(self):
        model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=nnx.Rngs(n)) for n in range(2)))
        model.layers[1].kernel = model.layers[0].kernel
        first, second = quantize(model, "int8").layers
        self.assertIs(first.kernel, second.kernel)

    @parameterized.parameters(AxisType.Explicit, AxisType.Auto)
    def test_weights_stay_sharded_and_their_annotation_is_joined(self, kind):
        metadata = {"out_sharding": (None, "t", None), "tag": "heads"}
        out = P("d", None, "t") if kind == AxisType.Explicit else None
        with jax.set_mesh(mesh_of(kind)):
            model = nnx.LinearGeneral(32, (4, 8), kernel_metadata=metadata, rngs=nnx.Rngs(0))
            converted = quantize(model, "int8")
            abstract = nnx.eval_shape(lambda model: quantize(model, "int8"), model)
            self.assertEqual(jax.tree.structure(abstract), jax.tree.structure(converted))
            x = jax.device_put(X, P("d"))
            actual, expected = (nnx.jit(lambda f, x: f(x, out))(f, x) for f in (converted, model))
            self.assertEqual(jax.typeof(actual), jax.typeof(expected))
        np.testing.assert_allclose(actual, expected, atol=0.03)
        shards = [x.addressable_shards[0].data.shape for x in jax.tree.leaves(converted.kernel)]
        self.assertEqual(shards, [(16, 32), (1, 16)])
        self.assertEqual(
            converted.kernel.get_metadata(exclude_required=True),
            {"out_sharding": (None, "t"), "tag": "heads"},
        )

    def test_what_cannot_be_converted_is_refused(self):
        def refused(model, message, format="int8", **keywords):
            with self.assertRaisesRegex(ValueError, f"nn.quantize: .*{message}"):
                quantize(model, format, **keywords)

        refused(nnx.LayerNorm(4, rngs=nnx.Rngs(0)), "LayerNorm has no Linear")
        refused(build("mlp"), "check filter=", filter=nnx.PathContains("absent"))
        refused(quantize(build("mlp"), "int8"), "not yet quantised")
        refused(build("mlp"), "unknown format 'int3'", "int3")
        refused(build("linear", dot_general=lambda *xs, **_: xs[0]), "give it jtile.dot_general")
        stack = nnx.vmap(lambda key: build("linear", key), out_axes=1)(
            jax.random.split(jax.random.key(0))
        )
        refused(stack, "along leading axes")


def stacked(seed):
    keys = jax.random.split(jax.random.key(seed))
    return nnx.List([nnx.vmap(lambda key: build("gated_mlp", key))(keys)])


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("d", "t"), (kind,) * 2, devices=jax.devices("cpu"))


INT4 = functools.partial(quantize, format="int4", block=32, zero_point=True)


class SavingTest(parameterized.TestCase):
    def saved(self, tree):
        """Saves `tree`, and gives the function that restores it."""
        path = self.enter_context(tempfile.TemporaryDirectory()) + "/model"
        checkpointer = self.enter_context(ocp.StandardCheckpointer())
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return functools.partial(checkpointer.restore, path)

    @parameterized.parameters(
        ("attention", INT4),
        ("einsum", functools.partial(quantize, format="nvfp4")),
        ("moe", functools.partial(quantize, format="fp8_e4m3")),
        ("stacked", functools.partial(quantize, format="int8")),
        ("fp8_mlp", nnx.clone),
    )
    def test_each_of_flaxs_recipes_restores_the_outputs(self, name, convert):
        make = stacked if name == "stacked" else functools.partial(build, name)
        run = nnx.jit(lambda f, x: jax.vmap(lambda f: f(x))(f[0])) if name == "stacked" else call
        model = convert(make(0))
        state, pure = nnx.state(model), nnx.to_pure_dict(nnx.state(model))
        restore, restore_pure = self.saved(state), self.saved(pure)

        def check(restored):
            self.assertEqual(nnx.graphdef(restored), nnx.graphdef(model))
            harness.assert_equal(run(restored, X), run(model, X))

        abstract = nnx.eval_shape(lambda: convert(make(1)))
        for each in (abstract, convert(nnx.eval_shape(lambda: make(1)))):
            graph, like = nnx.split(each)
            check(nnx.merge(graph, restore(like)))
        for read in (
            restore_pure,
            lambda like: serialization.from_bytes(like, serialization.to_bytes(pure)),
        ):
            graph, like = nnx.split(nnx.clone(abstract))
            nnx.replace_by_pure_dict(like, read(nnx.to_pure_dict(like)))
            check(nnx.merge(graph, like))
        for values in (state, nnx.restore_int_paths(restore_pure())):
            restored = nnx.clone(abstract)
            nnx.update(restored, values)
            check(restored)

    @parameterized.parameters(AxisType.Explicit, AxisType.Auto)
    def test_each_leaf_is_restored_to_its_shards(self, kind):
        def make():
            metadata = {"out_sharding": ("d", "t", None), "mesh": None}  # As `with_partitioning`.
            return nnx.LinearGeneral(32, (4, 8), kernel_metadata=metadata, rngs=nnx.Rngs(0))

        def specs(model):
            return [x.sharding.spec for x in jax.tree.leaves(model.kernel)]

        mesh, expected = mesh_of(kind), [P(None, "t")] * 3  # "d" would cut the block of 32.
        with jax.set_mesh(mesh):
            model = INT4(make())
            self.assertEqual(specs(nnx.eval_shape(lambda: INT4(make()))), expected)
            for x in jax.tree.leaves(nnx.as_abstract(model)):
                self.assertIsInstance(x, jax.Array)
        restore = self.saved(nnx.state(model))
        for graph, like in (
            nnx.get_abstract_model(lambda: INT4(make()), mesh),
            nnx.split(INT4(nnx.merge(*nnx.get_abstract_model(make, mesh)))),
        ):
            restored = nnx.merge(graph, restore(like))
            self.assertEqual(specs(restored), expected)
            with jax.set_mesh(mesh):
                harness.assert_equal(call(restored, X), call(model, X))

    def test_leaves_of_another_format_are_refused(self):
        leaves = serialization.to_state_dict(INT4(build("linear")).kernel[...])
        with self.assertRaisesRegex(ValueError, "holds .*int4_asymmetric.* needs .*nf4"):
            nnx.update(quantize(build("linear"), "nf4", block=32), {"kernel": leaves})


if __name__ == "__main__":
    absltest.main()
