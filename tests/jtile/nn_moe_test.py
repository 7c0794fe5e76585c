"""The mixture of experts, against every expert applied to every token."""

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
from tests import harness
from tests.jtile import moe_test
from tests.jtile.nn_quantize_test import rounded
from tests.jtile.nn_test import assert_close, initial

X = harness.normal((2, 6, 16))


def moe(experts=4, top_k=2, **keywords):
    return jtile.nn.MoE(
        16,
        24,
        num_experts=experts,
        top_k=top_k,
        rngs=nnx.Rngs(0),
        **{"kernel_init": initial} | keywords,
    )


def ours(model, x):
    return model(x)


def plain(model, x):
    probabilities = jax.nn.softmax(x @ model.router.kernel[...])
    least = jnp.sort(probabilities)[..., -model.top_k, None]
    weights = jnp.where(probabilities >= least, probabilities, 0)
    weights /= weights.sum(-1, keepdims=True) if model.normalize else 1
    gate, up = (jnp.einsum("...d,edh->...eh", x, y.kernel[...]) for y in (model.gate, model.up))
    hidden = model.activation(gate) * up * weights[..., None]
    return jnp.einsum("...eh,ehd->...d", hidden, model.down.kernel[...])


def best(scores, count=4):
    return np.argsort(-scores, kind="stable")[:count]


def mixtral(logits, _, normalize=True):
    """A softmax over all the experts. Qwen's may leave out the second normalisation."""
    scores = np.exp(logits) / np.exp(logits).sum()
    choices = best(scores)
    return choices, scores[choices] / (scores[choices].sum() if normalize else 1)


def gpt_oss(logits, _):
    """A softmax over the largest logits."""
    weights = np.exp(logits[best(logits)])
    return best(logits), weights / weights.sum()


def deepseek_v2(logits, _):
    """Section 2.2.2 of its report: the best experts of the groups that have the best."""
    scores = np.exp(logits) / np.exp(logits).sum()
    allowed = np.isin(np.arange(16) // 4, best(scores.reshape(4, 4).max(1), 2))
    choices = best(np.where(allowed, scores, -np.inf))
    return choices, 16 * scores[choices]


def deepseek_v3(logits, bias):
    """Section 2.1.2 of its report: the bias decides which experts, but not their weights."""
    scores = 1 / (1 + np.exp(-logits))
    biased = scores + bias
    allowed = np.isin(np.arange(16) // 4, best(np.sort(biased.reshape(4, 4))[:, -2:].sum(1), 2))
    choices = best(np.where(allowed, biased, -np.inf))
    return choices, 2.5 * scores[choices] / scores[choices].sum()


GROUPS = {"num_groups": 4, "top_groups": 2, "shared_features": 8}
PUBLISHED = {
    "Mixtral and Qwen3": ({}, mixtral),
    "not renormalised": ({"normalize": False}, functools.partial(mixtral, normalize=False)),
    "gpt-oss": ({"use_bias": True, "glu": moe_test.clamped}, gpt_oss),
    "DeepSeek-V2": ({"normalize": False, "scale": 16, **GROUPS}, deepseek_v2),
    "DeepSeek-V3": (
        {"score": "sigmoid", "use_selection_bias": True, "scale": 2.5, **GROUPS},
        deepseek_v3,
    ),
}


@functools.cache
def step(apply):
    def loss(model, x):
        y = apply(model, x)
        return (y**2).mean(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


class MoETest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    def test_the_kernels_give_the_outputs_and_gradients_of_dense_experts(self):
        with harness.running_on(harness.KERNEL):
            assert_close(step(ours)(moe(), X), step(plain)(moe(), X))
            names = [call.operation.name for call, _ in _explain.calls(moe(), X)]
            self.assertEqual(names, ["matmul", "top_k", "softmax", "moe"])

    @parameterized.parameters(
        {"top_k": 1, "normalize": False}, {"top_k": 4}, {"experts": 32, "shape": (16,)}
    )
    def test_any_number_of_experts_may_be_chosen_or_idle(self, shape=(7, 16), **keywords):
        model, x = moe(**keywords), harness.normal(shape)
        assert_close(step(ours)(model, x), step(plain)(model, x))

    def test_no_token_is_dropped_when_all_choose_the_same_experts(self):
        model, x = moe(), np.abs(X)
        model.router.kernel[...] = jnp.tile(jnp.float32([0, 0.2, -1, 0.1]), (16, 1))
        assert_close(jax.jit(ours)(model, x), jax.jit(plain)(model, x))

    def test_padding_gives_zeros_and_reaches_no_gradient(self):
        model, mask = moe(use_bias=True, shared_features=8), np.arange(12).reshape(2, 6) % 4 > 0
        padded = np.where(mask[..., None], X, np.nan)
        actual = nnx.value_and_grad(lambda m: jnp.sin(m(padded, mask=mask)).sum())(model)
        assert_close(actual, nnx.value_and_grad(lambda m: jnp.sin(m(X[mask])).sum())(model))

    def test_wrong_logits_and_masks_are_refused(self):
        with self.assertRaisesRegex(ValueError, r"MoE: the logits have shape \(2, 6, 16\)"):
            moe().balance_loss(X)
        with self.assertRaisesRegex(ValueError, r"MoE: mask has shape \(2,\)"):
            moe()(X, mask=np.ones(2, bool))

    def test_there_may_be_no_tokens(self):
        self.assertEqual(jax.jit(ours)(moe(), X[:0]).shape, (0, 6, 16))

    def test_neither_pass_scatters(self):
        program = step(ours).lower(moe(), X).as_text()
        self.assertIn("stablehlo.gather", program)
        self.assertNotIn("scatter", program)

    def test_forward_mode_second_derivatives_and_vmap_work(self):
        def curvature(apply):
            gradient = jax.grad(lambda x: (jax.vmap(apply, (None, 0))(model, x) ** 2).mean())
            return jax.jit(lambda x: jax.jvp(gradient, (x,), (x[::-1],)))(X)

        model = moe()
        assert_close(curvature(ours), curvature(plain))

    def test_the_router_stays_in_float32(self):
        model = moe(dtype=jnp.bfloat16)
        y, logits = jax.jit(lambda model: model(X, return_logits=True))(model)
        self.assertEqual(y.dtype, jnp.bfloat16)
        assert_close(logits, X @ model.router.kernel[...])
        np.testing.assert_allclose(harness.f64(y), jax.jit(plain)(model, X), atol=0.03)

    def test_each_expert_is_initialised_by_its_own_fan_in(self):
        kernel = moe(
            32, kernel_init=lambda key, shape, _: jax.random.normal(key, shape) / shape[0] ** 0.5
        ).up.kernel[...]
        self.assertEqual(kernel.shape, (32, 16, 24))
        self.assertAlmostEqual(float(kernel.std()), 16**-0.5, delta=0.01)
        self.assertFalse(np.allclose(kernel[0], kernel[1]))

    def test_the_balance_loss_weighs_each_experts_share_by_its_probability(self):
        model, logits = moe(), harness.normal((10, 4)) + np.float32([2, 0, 0, -1])
        share = np.bincount(np.argsort(-logits[:7])[:, :2].ravel(), minlength=4) / 14
        expected = jax.value_and_grad(lambda x: 4 * jax.nn.softmax(x[:7]).mean(0) @ share)(logits)
        logits[7:] = np.nan
        loss = jax.jit(jax.value_and_grad(model.balance_loss))
        assert_close(loss(logits, np.arange(10) < 7), expected)
        assert_close(loss(np.zeros((2, 3, 4), np.float32))[0], 1)

    @parameterized.parameters(
        (AxisType.Explicit, P("d", "t")), (AxisType.Explicit, P()), (AxisType.Auto, P("d"))
    )
    def test_tokens_and_weights_may_be_sharded(self, kind, spec):
        mesh = jax.make_mesh((2, 2), ("d", "t"), (kind,) * 2, devices=jax.devices("cpu"))
        init = nnx.with_partitioning(initial, (None, "t"))
        with jax.set_mesh(mesh):
            model = moe(kernel_init=init)
            self.assertEqual(model.up.kernel[...].sharding.spec, P(None, None, "t"))
            actual = step(ours)(model, jax.device_put(X, NamedSharding(mesh, spec)))
        assert_close(actual, step(plain)(jax.device_get(model), X))

    @absltest.skipIf(harness.ON_HOPPER, "needs four devices")
    @parameterized.parameters(AxisType.Explicit, AxisType.Auto)
    def test_devices_may_split_both_the_tokens_and_the_experts(self, kind):
        mesh, model = jax.make_mesh((2,), ("e",), (kind,), devices=jax.devices("cpu")), moe()
        expected = step(plain)(model, X)
        with jax.set_mesh(mesh), harness.running_on("interpret"):
            model = jax.tree.map(lambda w: jax.device_put(w, P("e") if w.ndim == 3 else P()), model)
            assert_close(step(ours)(model, jax.device_put(X, P("e"))), expected)

    def test_rounding_an_earlier_layer_moves_far_only_the_tokens_that_it_reroutes(self):
        @jax.jit
        def run(model):
            y, logits = model.layers[1](model.layers[0](x), return_logits=True)
            return y, logits >= jnp.sort(logits)[:, -2, None]

        x = harness.normal((1024, 16))
        model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), moe())
        converted = jtile.nn.quantize(model, "int8")
        (exact, before), (y, after) = run(model), run(converted)
        rerouted = (before != after).any(-1)
        error = jnp.linalg.norm(y - exact, axis=-1) / jnp.linalg.norm(exact, axis=-1)
        self.assertLess(error[~rerouted].max(), 0.1)
        self.assertGreater(error[rerouted].min(), 0.2)
        # The rounded weights alone account for it: plain JAX on them gives the same.
        first, second = rounded(model, converted).layers
        assert_close(y, plain(second, first(x)))

    def test_the_router_of_bfloat16_weights_is_exact_on_tensor_cores(self):
        model, x = moe(param_dtype=jnp.bfloat16), X.astype(jnp.bfloat16)
        with harness.running_on(harness.KERNEL):
            logits, pull = jax.vjp(lambda x: model(x, return_logits=True)[1], x)
        kernel = harness.f64(model.router.kernel[...])
        np.testing.assert_allclose(logits, harness.f64(x) @ kernel, atol=1e-6)
        np.testing.assert_allclose(harness.f64(*pull(logits)), logits @ kernel.T, atol=0.02)

    @parameterized.parameters(*PUBLISHED)
    def test_it_routes_as_published(self, name):
        keywords, route = PUBLISHED[name]
        model, x = moe(16, 4, **keywords), harness.normal((50, 16))
        state = nnx.state(model)
        nnx.update(model, jax.tree.map(lambda w: w + 0.2 * harness.normal(w.shape), state))
        logits = harness.f64(model.router(x))
        bias = None if model.selection_bias is None else model.selection_bias[...]
        chosen = [route(row, bias) for row in logits]
        choices, weights = (np.array(each) for each in zip(*chosen, strict=True))
        arrays = {f"w_{n}": getattr(model, n).kernel[...] for n in ("gate", "up", "down")}
        if model.up.bias is not None:
            arrays |= {f"b_{n}": getattr(model, n).bias[...] for n in ("gate", "up", "down")}
        expected = moe_test.plain(x, choices, weights, **arrays, glu=model.glu)
        with harness.running_on(harness.KERNEL):
            assert_close(
                jax.jit(ours)(model, x), expected + (model.shared(x) if model.shared else 0)
            )
        loads = model.loads(np.float32(logits), np.arange(50) < 40)
        np.testing.assert_array_equal(loads, np.bincount(choices[:40].ravel(), minlength=16))

    def test_the_selection_bias_is_no_parameter(self):
        model = moe(use_selection_bias=True)
        self.assertIn("selection_bias", nnx.state(model))
        self.assertNotIn("selection_bias", nnx.state(model, nnx.Param))

    def test_wrong_sizes_are_refused(self):
        self.assertRaisesRegex(ValueError, "MoE: score is 'tanh'", moe, score="tanh")
        self.assertRaisesRegex(ValueError, "must divide num_experts", moe, num_groups=3)
        self.assertRaisesRegex(ValueError, "experts in top_groups groups", moe, 8, 3, num_groups=4)
        self.assertRaisesRegex(ValueError, "MoE: top_k is 5", moe, 4, 5)
        self.assertRaisesRegex(ValueError, "MoE: the input has shape", moe(), X[..., :8])


if __name__ == "__main__":
    absltest.main()
