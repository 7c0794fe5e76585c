"""Reductions, windows, experts and semirings under JAX's transformations, against plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
import jtile.nn
from tests import harness
from tests.harness import KERNEL, normal
from tests.jtile.sharding_test import KINDS, collectives, mesh_of


def convolution(module, x, w):
    numbers = ("NWC", "WIO", "NWC")
    return module.conv_general_dilated(
        x, w, (2,), "SAME", dimension_numbers=numbers, precision="highest"
    )


def scan(a, b):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), axis=1)[1]


def experts(x, w):
    choices = jnp.broadcast_to(jnp.arange(2 * x.shape[1]).reshape(-1, 2) % 3, (*x.shape[:2], 2))
    return jtile.moe(x, choices, x[..., :2], w / 4, w[::-1] / 4, w / 4, precision="highest")


def plain_experts(x, w):
    dot = functools.partial(jnp.einsum, precision="highest")
    w, choices = w / 4, jnp.arange(2 * x.shape[1]).reshape(-1, 2) % 3
    gate, up = (dot("bth,tkhi->btki", x, each[choices]) for each in (w, w[::-1]))
    return dot("btk,btki,tkih->bth", x[..., :2], jax.nn.silu(gate) * up, w[choices])


# Ours, plain JAX's, and the shape of the second argument. The first is [4, 6, 8].
PAIRS = {
    "softmax": (lambda x, w: jtile.softmax(x * w, 1), lambda x, w: jax.nn.softmax(x * w, 1), (8,)),
    "layer_norm": (
        lambda x, w: jtile.layer_norm(x, w, w),
        lambda x, w: jax.nn.standardize(x, epsilon=1e-6) * w + w,
        (8,),
    ),
    "sum": (lambda x, w: jtile.reduce(x * w, jtile.SUM, 1), lambda x, w: (x * w).sum(1), (8,)),
    "max": (lambda x, w: jtile.reduce(x * w, jtile.MAX, 2), lambda x, w: (x * w).max(2), (8,)),
    "top_k": (lambda x, w: jtile.top_k(x * w, 2)[0], lambda x, w: lax.top_k(x * w, 2)[0], (8,)),
    "recurrence": (
        lambda x, w: jtile.linear_recurrence(w / 2, x, 1),
        lambda x, w: scan(jnp.zeros_like(x) + w / 2, x),
        (6, 8),
    ),
    "moe": (experts, plain_experts, (3, 8, 8)),
    "min_plus": (
        functools.partial(jtile.matmul, semiring=jtile.MIN_PLUS),
        lambda x, w: (x[..., None] + w).min(-2),
        (8, 4),
    ),
    "convolution": (
        functools.partial(convolution, jtile),
        functools.partial(convolution, lax),
        (3, 8, 4),
    ),
    "max_pool": (
        lambda x, w: jtile.max_pool(x * w, (2,), (2,)),
        lambda x, w: jnp.maximum((x * w)[:, ::2], (x * w)[:, 1::2]),
        (8,),
    ),
    "resize": (
        lambda x, w: jtile.resize(x * w, (x.shape[0], 9, 8), "linear"),
        lambda x, w: jax.image.resize(x * w, (len(x), 9, 8), "linear"),
        (8,),
    ),
}


def gradients(function):
    return jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))


def transformed(function, x, w):
    """Per-example gradients under remat, a mapped weight, and a Hessian's product with a vector."""
    xs, ws = jnp.stack([x, -x], 1), jnp.stack([w, 2 * w])
    return (
        jax.vmap(gradients(jax.checkpoint(function)), (1, None))(xs, w),
        jax.vmap(function, (None, 0))(x, ws),
        jax.jvp(gradients(function), (x, w), (jnp.cos(x), jnp.cos(w))),
    )


def assert_close(actual, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=2e-4), actual, expected
    )


class CitizensTest(parameterized.TestCase):
    def arguments(self, name):
        ours, plain, shape = PAIRS[name]
        return ours, plain, normal((4, 6, 8)), normal(shape, seed=1)

    @harness.combinations(name=list(PAIRS), backend=[KERNEL, "xla"])
    def test_derivatives_and_batches_compose(self, name, backend):
        ours, plain, x, w = self.arguments(name)
        with jtile.use_backend(backend):
            actual = jax.jit(functools.partial(transformed, ours))(x, w)
        assert_close(actual, jax.jit(functools.partial(transformed, plain))(x, w))

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @harness.combinations(name=list(PAIRS), kind=list(KINDS))
    def test_a_sharded_batch_only_sums_the_weights_gradient(self, name, kind):
        ours, plain, x, w = self.arguments(name)
        mesh, expected = mesh_of(KINDS[kind]), jax.jit(gradients(plain))(x, w)
        x, w = jax.device_put(
            (x, w), (NamedSharding(mesh, P(("d", "t"))), NamedSharding(mesh, P()))
        )
        with jtile.use_backend("interpret"), jax.set_mesh(mesh):
            compiled = jax.jit(gradients(ours)).lower(x, w).compile()
        assert_close(compiled(x, w), expected)
        self.assertEqual(list(collectives(compiled)), ["all-reduce"])

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @parameterized.parameters("softmax", "top_k", "max", "layer_norm", "min_plus")
    def test_an_axis_that_must_be_whole_is_gathered(self, name):
        ours, plain, x, w = self.arguments(name)
        mesh, expected = mesh_of(KINDS["explicit"]), jax.jit(gradients(plain))(x, w)
        x, w = jax.device_put(
            (x, w), (NamedSharding(mesh, P(None, "d", "t")), NamedSharding(mesh, P()))
        )
        with jax.set_mesh(mesh):
            assert_close(jax.jit(gradients(ours))(x, w), expected)

    @parameterized.parameters("softmax", "layer_norm", "max", "convolution", "max_pool", "resize")
    def test_it_exports_with_symbolic_shapes(self, name):
        ours, plain, x, w = self.arguments(name)
        like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2 * h, 8"), x.dtype)
        with harness.one_device():
            assert_close(jax.export.export(jax.jit(ours))(like, w).call(x, w), plain(x, w))

    @parameterized.parameters(list(PAIRS))
    def test_it_exports_and_keeps_float64(self, name):
        ours, plain, x, w = self.arguments(name)
        with harness.one_device():
            exported = jax.export.export(jax.jit(ours), platforms=("cpu", "tpu"))(x, w)
        self.assertEqual(exported.out_avals[0].shape, jax.eval_shape(plain, x, w).shape)
        with jax.enable_x64():
            x, w = np.float64(x), np.float64(w)
            np.testing.assert_allclose(jax.jit(ours)(x, w), jax.jit(plain)(x, w), atol=1e-10)


class LayersTest(parameterized.TestCase):
    @parameterized.parameters(
        ("Conv", (8, 16, (3,)), dict(strides=2, padding="CIRCULAR", precision="highest")),
        ("Conv", (8, 8, (2, 3)), dict(feature_group_count=8, use_bias=False, precision="highest")),
        ("LayerNorm", (8,), dict()),
        ("LayerNorm", (8,), dict(use_scale=False, reduction_axes=(1, 2))),
        ("LayerNorm", (8,), dict(use_scale=False)),
        ("RMSNorm", (8,), dict(epsilon=0.1)),
    )
    def test_a_layer_takes_flaxs_state_and_gives_its_results(self, name, args, options):
        ours, flax = (getattr(m, name)(*args, **options, rngs=nnx.Rngs(0)) for m in (jtile.nn, nnx))
        state = jax.tree.map(lambda x: normal(x.shape), nnx.state(flax))
        nnx.update(flax, state)
        nnx.update(ours, state)
        x, step = (
            normal((4, 6, 8)).astype(jnp.bfloat16),
            nnx.jit(nnx.value_and_grad(lambda m, x: jnp.sin(m(x)).mean())),
        )
        with jtile.use_backend(KERNEL):
            self.assertEqual(ours(x).dtype, flax(x).dtype)
            assert_close(step(ours, x), step(flax, x))


if __name__ == "__main__":
    absltest.main()
