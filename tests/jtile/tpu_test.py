"""Ragged and quantised products and attention lower for a TPU."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jtile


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


PROGRAMS = {
    "int4": lambda: quantised("int4", 128),
    "int8": lambda: quantised("int8"),
    "nvfp4": lambda: quantised("nvfp4"),
    "ragged": lambda: gradients(
        lambda x, w: jtile.ragged_dot(x, w, [3, 99]), ones(256, 256), ones(2, 256, 256)
    ),
    "attention": lambda: gradients(
        attention, ones(2, 200, 2, 64), ones(2, 200, 1, 64), ones(200, 200), ones(2)
    ),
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


if __name__ == "__main__":
    absltest.main()
