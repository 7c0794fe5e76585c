"""Published weights: each scheme as its makers pack it, and putting the result in a layer."""

import collections
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jtile
import jtile.nn
from examples.llama.checkpoint import read_tensors
from tests.harness import KERNEL, f64, integers

LAYERS = collections.defaultdict(dict)
for key, x in read_tensors(
    pathlib.Path(__file__).parents[1] / "data/checkpoints.safetensors"
).items():
    LAYERS[key.rpartition("/")[0]][key.rpartition("/")[2]] = x
EXPECTED = {name: f64(tensors.pop("expected")) for name, tensors in LAYERS.items()}


def read(name, scheme=None, **changes):
    tensors = {suffix: x for suffix, x in (LAYERS[name] | changes).items() if x is not None}
    return jtile.QuantizedArray.from_checkpoint(scheme or name.partition("/")[0], tensors)


class SchemesTest(parameterized.TestCase):
    @parameterized.parameters(sorted(LAYERS))
    def test_a_layer_means_what_its_makers_read(self, name):
        q = read(name)
        np.testing.assert_array_equal(jtile.dequantize(q, jnp.float32), EXPECTED[name])
        self.assertEqual(q.dtype.itemsize, 2)

    def test_gptq_version_2_stores_the_zero_points_themselves(self):
        q = read("gptq/4", "gptq_v2", qzeros=LAYERS["gptq/4"]["qzeros"] + 0x11111111)
        np.testing.assert_array_equal(jtile.dequantize(q, jnp.float32), EXPECTED["gptq/4"])

    def test_symmetric_zero_points_are_dropped_and_a_wrapped_one_is_warned_of(self):
        stored = LAYERS["gptq/4"]["qzeros"]
        self.assertIsNone(read("gptq/4", qzeros=0 * stored + 0x77777777).zero_points)
        with self.assertWarnsRegex(UserWarning, "a zero point is 0"):
            self.assertEqual(read("gptq/4", qzeros=stored | 15).zero_points[0, 0], -8)

    def test_g_idx_gives_the_size_of_groups_when_the_last_is_short(self):
        own = LAYERS["gptq/4"]
        q = read("gptq/4", qweight=own["qweight"][:12], g_idx=own["g_idx"][:96])
        np.testing.assert_array_equal(jtile.dequantize(q, jnp.float32), EXPECTED["gptq/4"][:96])

    @parameterized.parameters(
        ("gptq/4", None, {"g_idx": np.arange(128) % 2}, "g_idx does not give rows .* in order"),
        ("gptq/4", None, {"qzeros": None}, "there is no qzeros"),
        ("gptq/4", None, {"qzeros": np.zeros((2, 3), np.int32)}, "codes of 3 bits"),
        ("gptq/4", None, {"qweight": np.zeros((12, 32), np.int32), "g_idx": None}, "96 rows"),
        (
            "gptq/4",
            None,
            {"qweight": np.zeros((16, 32), np.float32)},
            r"qweight is float32\[16, 32\]",
        ),
        ("gptq/4", "awq", {}, r"qweight has shape \(16, 32\)"),
        ("awq/4", "gptq", {}, r"qweight has shape \(128, 4\)"),
        ("awq/4", "exl2", {}, "unknown scheme 'exl2'"),
        ("compressed-tensors/w4", None, {"weight_g_idx": np.arange(128) % 2}, "weight_g_idx does"),
        ("compressed-tensors/w4", None, {"meta": np.zeros(1)}, r"nothing reads \['meta'\]"),
        ("compressed-tensors/nvfp4", None, {"weight_global_scale": None}, "no weight_global_scale"),
        ("fp8/block", None, {"weight_scale_inv": np.ones((3, 3), np.float32)}, "no 3 groups"),
        ("mxfp4/experts", None, {"scales": np.zeros((2, 8, 4), np.uint8)}, "blocks has shape"),
    )
    def test_what_could_be_misread_is_refused_by_name(self, name, scheme, changes, message):
        with self.assertRaisesRegex(ValueError, f"from_checkpoint: .*{message}"):
            read(name, scheme, **changes)


class LayersTest(parameterized.TestCase):
    def test_a_quantised_array_goes_into_an_abstract_layer(self):
        layer = nnx.eval_shape(lambda: jtile.nn.Linear(128, 32, use_bias=False, rngs=nnx.Rngs(0)))
        layer.kernel, x = jtile.nn.QuantizedKernel(read("awq/4")), integers((3, 128), jnp.float16)
        with jtile.use_backend(KERNEL):
            y = nnx.jit(lambda layer: layer(x))(layer)
        np.testing.assert_allclose(y, f64(x) @ EXPECTED["awq/4"], rtol=1e-3)

    @parameterized.parameters(("int4", 32), ("int8", None), ("nvfp4", None), ("int8", (4, 32)))
    def test_a_quantised_embedding_looks_up_and_attends(self, format, block):
        plain = nnx.Embed(24, 64, rngs=nnx.Rngs(0))
        layer = jtile.nn.quantize(plain, format, block=block, embeddings=True)
        plain.embedding[...] = jtile.dequantize(layer.embedding[...])
        ids, x = jnp.array([[3, 23, -1], [0, 24, 3]]), integers((2, 64), jnp.float32)
        np.testing.assert_array_equal(nnx.jit(lambda layer: layer(ids))(layer), plain(ids))
        with jax.default_matmul_precision("highest"):
            np.testing.assert_allclose(layer.attend(x), plain.attend(x), atol=1e-5)


if __name__ == "__main__":
    absltest.main()
