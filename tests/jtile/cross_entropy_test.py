"""`linear_cross_entropy`, against the loss of whole logits in float64."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from jtile._losses.budget import Budget, Chunks
from jtile._products import planner
from tests import harness
from tests.harness import KERNEL, f64, normal, running_on
from tests.jtile.sharding_test import KINDS, collectives, mesh_of

SPILLS = 256  # Bytes, where a tile of logits overhangs.


def whole(x, w, labels, transpose_w=False, bias=None, weights=1.0, reduction=None, **options):
    smoothing, cap = options.get("label_smoothing", 0), options.get("logits_soft_cap")
    z = x @ (w.T if transpose_w else w)
    z = z.astype(jnp.promote_types(z.dtype, "f4")) + (0 if bias is None else bias)
    z = cap * jnp.tanh(z / cap) if cap else z
    lse, target = jax.nn.logsumexp(z, -1), jnp.take_along_axis(z, labels[..., None], -1)[..., 0]
    losses = lse - (1 - smoothing) * target + options.get("z_loss", 0) * lse**2
    losses -= smoothing * z.mean(-1) if smoothing else 0
    weights = jnp.where(labels < 0, 0, weights)
    losses *= weights / (weights.sum() if reduction == "mean" else 1)
    return losses.sum() if reduction else losses


def operands(t=(2, 35), h=32, v=300, dtype=jnp.bfloat16, transpose_w=False, extras=False):
    w = (normal((h, v), seed=1) * 3 * h**-0.5).astype(dtype)
    given = {"x": normal((*t, h), dtype), "w": w.T if transpose_w else w}
    if extras:
        given |= {"bias": normal((v,), seed=2), "weights": 1 + abs(normal(t, seed=3))}
    labels = np.random.default_rng(0).integers(-v // 9, v, t, np.int32)
    return given, {"labels": labels, "transpose_w": transpose_w}


def with_gradients(function, given, options):
    loss, pullback = jax.vjp(lambda given: function(**given, **options), given)
    return {"loss": loss} | pullback(3 + normal(loss.shape, np.float32, seed=4).astype(loss.dtype))[
        0
    ]


def least_for(chunks, t, h, v):
    return Budget(t, h, v, 2, True, True).bytes(chunks)


class CrossEntropyTest(parameterized.TestCase):
    def check(self, backend, given, options):
        """No result's largest error is over twice that of plain JAX, or over one rounding."""
        with jax.enable_x64():
            exact = with_gradients(whole, jax.tree.map(f64, given), options)
        plain = with_gradients(whole, jax.tree.map(jnp.asarray, given), options)
        with running_on(backend, may_spill=SPILLS):
            ours = with_gradients(jtile.linear_cross_entropy, given, options)
        unit = max(float(jnp.finfo(given["x"].dtype).eps), 2**-10 if harness.ON_HOPPER else 2e-6)
        for name, wanted in exact.items():
            self.assertEqual(
                (ours[name].shape, ours[name].dtype), (wanted.shape, plain[name].dtype)
            )
            error, theirs = (np.abs(f64(x[name]) - f64(wanted)).max() for x in (ours, plain))
            self.assertLessEqual(error, max(2 * theirs, unit * np.abs(f64(wanted)).max()), name)

    @harness.cases(
        {"cut": {"warpgroups": (1, 2, 1)}}, {"cut": {"warpgroups": (1, 1, 1), "cluster": (2, 2, 1)}}
    )
    def test_the_vocabulary_may_be_cut_within_a_block_or_a_cluster(self, backend, cut):
        plan, offered = jtile.MatmulPlan(tile=(64, 64, 32), stages=2, **cut), planner.candidates

        def chosen(problem, *device):
            return [plan] if problem.reads_sums else offered(problem, *device)

        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        with mock.patch.object(planner, "candidates", chosen):
            self.check(backend, *operands(v=296))

    @harness.cases(
        {"options": {"reduction": "mean"}, "v": 304},
        {"options": {}, "transpose_w": True, "extras": True},
        {"options": {"reduction": "sum", "z_loss": 0.01, "logits_soft_cap": 5.0}, "extras": True},
        {
            "options": {"reduction": "mean", "label_smoothing": 0.1, "logits_soft_cap": 9},
            "extras": True,
        },
        {"options": {"reduction": "mean", "z_loss": 1e-3}, "dtype": jnp.float16, "v": 77},
        {"options": {"reduction": "sum"}, "dtype": np.float32, "extras": True},
        {"options": {"reduction": "mean"}, "v": 50257, "t": (9,), "h": 16},
        {"options": {}, "t": (), "v": 2},
        backends=(*harness.BACKENDS, "xla"),
    )
    def test_it_is_as_accurate_as_plain_jax(self, backend, options, **case):
        given, fixed = operands(**case)
        self.check(backend, given, fixed | options)

    @harness.cases(
        {"t": 300, "h": 16, "v": 104, "chunks": Chunks(128), "reduction": "mean"},
        {"t": 200, "h": 512, "v": 4104, "chunks": Chunks(128, 384), "reduction": "sum"},
        {"t": 200, "h": 512, "v": 4096, "chunks": Chunks(128, 384), "label_smoothing": 0.2},
        {"t": 64000, "h": 8, "v": 16, "chunks": Chunks(128), "reduction": "mean"},
    )
    def test_a_cap_cuts_the_tokens_or_else_the_vocabulary(
        self, backend, t, h, v, chunks, **options
    ):
        cap = least_for(chunks, t, h, v)
        self.assertEqual(
            Budget(t, h, v, 2, True, True).chunks(cap).columns is None, not chunks.columns
        )
        given, fixed = operands((t,), h, v, transpose_w=v == 4096, extras=h > 16)
        self.check(backend, given, fixed | options | {"max_bytes": cap})

    def test_a_cap_that_cannot_be_met_is_refused_with_the_least_that_can(self):
        given, fixed = operands((200,), 512, 4096)
        step = lambda cap: jax.jit(jax.grad(lambda given: jtile.linear_cross_entropy(  # noqa: E731
            **given, **fixed, reduction="sum", max_bytes=cap))).lower(given)  # fmt: skip
        with self.assertRaisesRegex(ValueError, r"max_bytes is 1000, .* at least \d+") as raised:
            step(1000)
        least = int(re.findall(r"at least (\d+)", str(raised.exception))[0])
        step(least)
        self.assertRaises(ValueError, step, least - 1)

    @parameterized.parameters(-300.0, 300.0)
    def test_logits_may_be_far_from_the_guess_at_their_largest(self, shift):
        given, fixed = operands(extras=True)
        given["bias"][:256] += shift
        self.check(KERNEL, given, fixed | {"reduction": "mean"})

    def test_a_confident_token_keeps_its_tiny_loss_and_gradient(self):
        x, w = np.float32([[20, 0]]).astype(jnp.bfloat16), np.eye(2, 8, dtype=jnp.bfloat16)
        loss = functools.partial(jtile.linear_cross_entropy, reduction="sum", backend=KERNEL)
        value, (dx, dw) = jax.value_and_grad(loss, (0, 1))(x, w, np.array([0]))
        expected = np.exp(-20) * np.array([7, -7, 1, -140, 20])
        np.testing.assert_allclose(f64([value, *dx[0], *dw[0, :2]]), expected, rtol=0.02)

    def test_ignored_tokens_reach_nothing_and_a_label_past_the_end_is_nan(self):
        given, _ = operands((6,))
        given["x"][:] = np.nan
        loss = functools.partial(jtile.linear_cross_entropy, backend=KERNEL)
        results = with_gradients(loss, given, {"labels": np.full(6, -100), "reduction": "mean"})
        for name, x in results.items():
            self.assertFalse(f64(x).any(), name)
        losses = loss(**operands((3,))[0], labels=np.array([299, 300, -1]))
        self.assertEqual((np.isnan(losses).tolist(), losses[2]), ([False, True, False], 0))

    @parameterized.parameters(("mean", 3), (None, 4))
    def test_a_reduction_saves_one_product(self, reduction, products):
        given, fixed = operands()
        loss = functools.partial(jtile.linear_cross_entropy, reduction=reduction, backend=KERNEL)
        text = harness.explained(lambda given: with_gradients(loss, given, fixed), given)
        # A chunk's logits are listed twice: once more for a guess that was far off.
        kernels = re.findall(r"kernel loss_(logits|dx|dw) ", text)
        self.assertLen(kernels, products + kernels.count("logits") // 2)

    @parameterized.parameters("mean", None)
    def test_batches_tangents_and_second_derivatives_compose(self, reduction):
        given, fixed = operands((5,), 8, 24, np.float32, extras=True)

        def transformed(function):
            loss = lambda given: function(**given, **fixed, reduction=reduction)  # noqa: E731
            gradient = jax.grad(jax.checkpoint(lambda given: jnp.sin(loss(given)).sum()))
            xs = jnp.stack([given["x"], -given["x"]])
            each = jax.vmap(lambda x: (loss(given | {"x": x}), gradient(given | {"x": x})))(xs)
            return each, jax.jvp(loss, [given], [given]), jax.jvp(gradient, [given], [given])

        with jax.default_matmul_precision("highest"), jtile.use_backend(KERNEL):
            results = [
                jax.jit(transformed, static_argnums=0)(f)
                for f in (jtile.linear_cross_entropy, whole)
            ]
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=2e-3), *results)

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @harness.combinations(
        kind=list(KINDS), reduction=["mean", None, None, "mean"], backend=[KERNEL, None, None]
    )
    def test_a_sharded_vocabulary_is_never_gathered(self, kind, reduction, backend):
        mesh, (given, fixed) = mesh_of(KINDS[kind]), operands(dtype=np.float32, extras=True)
        specs = {"x": P("d"), "w": P(None, "t"), "bias": P("t"), "weights": P("d")}
        placed = {n: jax.device_put(x, NamedSharding(mesh, specs[n])) for n, x in given.items()}
        labels = jax.device_put(fixed["labels"], NamedSharding(mesh, P("d")))

        def step(function, given, labels):
            loss = functools.partial(function, labels=labels, reduction=reduction, z_loss=0.01)
            return jax.value_and_grad(lambda given: jnp.sin(loss(**given)).sum())(given)

        with jax.set_mesh(mesh), jtile.use_backend(backend):
            compiled = (
                jax.jit(step, static_argnums=0)
                .lower(jtile.linear_cross_entropy, placed, labels)
                .compile()
            )
        expected = step(whole, given, fixed["labels"])
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-3),
            compiled(placed, labels),
            expected,
        )
        self.assertEqual(list(collectives(compiled)), ["all-reduce"])

    @parameterized.parameters(
        ({"transpose_w": True}, "x has shape .* with transpose_w=True"),
        ({"labels": np.zeros((2, 35))}, r"labels is float32\[2, 35\]"),
        ({"bias": np.zeros(3)}, r"bias has shape \(3,\)"),
        ({"weights": np.zeros(3)}, r"weights has shape \(3,\)"),
        ({"reduction": "none"}, "reduction is 'none'"),
        ({"label_smoothing": 2}, "label_smoothing is 2"),
    )
    def test_a_wrong_argument_is_named(self, changes, message):
        given, fixed = operands()
        with self.assertRaisesRegex(ValueError, f"linear_cross_entropy: {message}"):
            jtile.linear_cross_entropy(**given | fixed | changes)


if __name__ == "__main__":
    absltest.main()
