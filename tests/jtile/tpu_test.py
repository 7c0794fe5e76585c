"""The operations beyond dense products lower for a TPU."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jtile
from tests import harness


def ones(*shape):
    return jnp.ones(shape, jnp.bfloat16)


def quantised(format, block=None):
    return jtile.matmul(ones(256, 512), jtile.quantize(ones(512, 512), format, block=block))


def gradients(function, *arrays):
    return jax.grad(lambda xs: function(*xs).astype(jnp.float32).sum())(arrays)


def attention(q, kv, bias, sinks):
    options = dict(is_causal=True, dropout_rate=0.1, dropout_rng=jax.random.key(0))
    return jtile.dot_product_attention(q, kv, kv, bias, bias > 0, sinks=sinks, **options)


def paged(pool):
    return jtile.paged_attention(ones(2, 4, 128), pool, pool, jnp.zeros((2, 9), int), [3, 4])


def convolution(x, w):
    return jtile.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


PROGRAMS = {
    "int4": lambda: quantised("int4", 128),
    "int8": lambda: quantised("int8"),
    "nvfp4": lambda: quantised("nvfp4"),
    "ragged": lambda: gradients(
        lambda x, w: jtile.ragged_dot(x, w, [3, 99]), ones(256, 256), ones(2, 256, 256)
    ),
    "moe": lambda: gradients(
        lambda x, weights, w: jtile.moe(x, jnp.zeros((256, 2), int), weights, w, w, w),
        *(ones(256, 256), ones(256, 2), ones(3, 256, 256)),
    ),
    "mlp": lambda: gradients(
        lambda x, w: jtile.matmul(x, w, activation=jax.nn.gelu, then=w), *[ones(256, 256)] * 2
    ),
    "attention": lambda: gradients(
        attention, ones(2, 200, 2, 64), ones(2, 200, 1, 64), ones(200, 200), ones(2)
    ),
    "min-plus": lambda: gradients(
        lambda a: jtile.matmul(a, a, semiring=jtile.MIN_PLUS), ones(128, 128)
    ),
    "softmax": lambda: gradients(jtile.softmax, ones(3, 300, 1000)),
    "layer_norm": lambda: gradients(jtile.layer_norm, ones(600, 512), ones(512), ones(512)),
    "reduce": lambda: jtile.reduce(ones(600, 7, 512), jtile.MAX, (0, 2)),
    "argmax": lambda: jtile.argmax(ones(600, 512), 0),
    "top_k": lambda: jtile.top_k(ones(600, 512), 4),
    "recurrence": lambda: gradients(lambda a: jtile.linear_recurrence(a, a, 1), ones(2, 99, 256)),
    "convolution": lambda: gradients(convolution, ones(2, 9, 128), ones(3, 128, 128)),
    "max_pool": lambda: gradients(lambda x: jtile.max_pool(x, (2, 2)), ones(2, 8, 8, 128)),
    "resize": lambda: jtile.resize(ones(2, 8, 8, 128), (2, 16, 16, 128), "cubic"),
    "paged": lambda: paged(ones(2, 9, 16, 128)),
}


class TpuTest(parameterized.TestCase):
    @parameterized.parameters(list(PROGRAMS))
    def test_it_lowers_to_a_kernel(self, name):
        device = jax.sharding.AbstractDevice("TPU v5p", 1, "tpu")
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
        with jtile.use_backend("tpu"), jax.sharding.use_abstract_mesh(mesh):
            lowered = jax.jit(PROGRAMS[name]).trace().lower(lowering_platforms=("tpu",))
        self.assertIn("tpu_custom_call", lowered.as_text())

    @absltest.skipIf(harness.ON_HOPPER, "interprets the TPU backend on a CPU")
    def test_a_projection_is_read_without_a_gather(self):
        x, w = harness.integers((2, 5, 128)), harness.integers((2, 128, 128))
        with harness.running_on("checked"):
            ours = convolution(x, w), jtile.resize(x[0, :, :3], (2, 6), "nearest")
        with jtile.use_backend("xla"):
            harness.assert_equal(ours[0], convolution(x, w))
            harness.assert_equal(ours[1], jtile.resize(x[0, :, :3], (2, 6), "nearest"))


if __name__ == "__main__":
    absltest.main()
