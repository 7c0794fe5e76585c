"""The Llama example, against logits that `transformers` gave."""

import json
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from absl.testing import absltest, parameterized

import jtile
import jtile.nn
from examples import generation
from examples.llama import checkpoint, training
from tests import harness
from tests.data import make_llama
from tests.data.make_llama import CONFIGS, TOKENS
from tests.harness import KERNEL, f64

DATA = np.load(pathlib.Path(make_llama.__file__).with_name("llama.npz"))


def as_gptq(name, weight):
    """A projection in GPTQ's version 2, with zero points; and the weights that it stands for."""
    q = jtile.quantize(np.float16(weight.T), "int4", block=32, zero_point=True)
    scales, shifts = np.float16(q.scales), 4 * np.arange(8, dtype=np.uint32)
    codes, zeros = (np.uint32(x + 8) for x in (q.values, q.zero_points))
    words = (codes.reshape(-1, 8, codes.shape[1]) << shifts[:, None]).sum(1, np.uint32)
    packed = (zeros.reshape(len(zeros), -1, 8) << shifts).sum(2, np.uint32)
    own = {"qweight": words.view(np.int32), "qzeros": packed.view(np.int32), "scales": scales}
    plain = (np.float32(codes) - zeros.repeat(32, 0)) * scales.repeat(32, 0)
    return {name.replace("weight", suffix): x for suffix, x in own.items()}, np.float32(plain.T)


def loaded(config, tensors, dtype=jnp.float32, fp8=False):
    """From a folder of two shards."""
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        for shard in range(2):
            own = {name: np.ascontiguousarray(x) for name, x in list(tensors.items())[shard::2]}
            safetensors.numpy.save_file(own, f"{folder}/model-{shard}-of-2.safetensors")
        return checkpoint.load(checkpoint.folder_of(folder), dtype, fp8)


def tensors_of(name):
    return make_llama.drawn(json.loads(str(DATA[f"{name} shapes"])))


class LlamaTest(parameterized.TestCase):
    @absltest.skipIf(harness.ON_HOPPER, "downloads a model, which a CPU's run checks")
    def test_smollm2_gives_the_reference_logits_through_the_kernels(self):
        model = checkpoint.load(checkpoint.folder_of(make_llama.REAL), jnp.float32)
        with jtile.use_backend(KERNEL):
            logits = generation.logits(model, DATA["tokens"])
        np.testing.assert_allclose(logits[..., :: make_llama.STRIDE], DATA["logits"], atol=2e-3)
        np.testing.assert_array_equal(logits.argmax(-1), DATA["likeliest"])

    @parameterized.parameters(list(CONFIGS))
    def test_each_architecture_gives_the_reference_logits(self, name):
        logits = generation.logits(loaded(CONFIGS[name], tensors_of(name)), TOKENS)
        np.testing.assert_allclose(logits, DATA[name], atol=0.03 if harness.ON_HOPPER else 1e-4)

    @parameterized.parameters(("llama", None), ("qwen3", "int4"))
    def test_prompts_of_different_lengths_are_decoded_as_plain_jax_would(self, name, format):
        model = loaded(CONFIGS[name], tensors_of(name), jnp.bfloat16)
        model = jtile.nn.quantize(model, format, block=32, embeddings=True) if format else model
        prompts = [TOKENS[0].tolist() * 2, [5, 6, 7]]
        with jtile.use_backend(KERNEL):
            new = np.concatenate(list(generation.generate(model, prompts, 19, temperature=0)), 1)
        self.assertEqual(new.shape, (2, 19))
        for prompt, own in zip(prompts, new, strict=True):
            with jtile.use_backend("xla"):
                logits = f64(generation.logits(model, np.array([[*prompt, *own]])))[0, -20:-1]
            np.testing.assert_allclose(logits[range(19), own], logits.max(-1), atol=0.2)

    @parameterized.parameters(("llama", False), ("qwen3", "block"))
    def test_training_starts_from_the_logits_loss_and_lowers_it(self, name, fp8):
        model, losses = loaded(CONFIGS[name], tensors_of(name), fp8=fp8), []
        state, step = training.start(model), jax.jit(training.step)
        for _ in range(4):
            state, loss = step(state, TOKENS[:, :-1], TOKENS[:, 1:], 3e-3)
            losses.append(float(loss))
        first = optax.softmax_cross_entropy_with_integer_labels(DATA[name][:, :-1], TOKENS[:, 1:])
        self.assertAlmostEqual(losses[0], first.mean(), delta=0.1)
        self.assertLess(losses[-1], 0.7 * losses[0])

    def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(self):
        model = loaded(CONFIGS["llama"] | {"tie_word_embeddings": True}, tensors_of("llama"))
        np.testing.assert_allclose(generation.logits(model, TOKENS), DATA["llama"], atol=0.03)

    def test_a_quantised_checkpoint_stays_packed_and_means_the_same(self):
        plain, packed = tensors_of("llama"), {}
        for name, weight in plain.items():
            own, plain[name] = (
                as_gptq(name, weight) if "_proj" in name else ({name: weight}, weight)
            )
            packed |= own
        scheme = {"quantization_config": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}}
        model = loaded(CONFIGS["llama"] | scheme, packed)
        self.assertEqual(model.blocks[0].qkv.kernel[...].format, "int4")
        expected = generation.logits(loaded(CONFIGS["llama"], plain), TOKENS)
        np.testing.assert_allclose(generation.logits(model, TOKENS), expected, atol=0.03)

    @parameterized.parameters(
        ({"model_type": "gemma2"}, "model_type is 'gemma2'.* only 'llama' or 'qwen3'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type is 'yarn'"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"num_hidden_layers": 3}, "has the tensors of layers.2"),
        ({"num_hidden_layers": 1}, "no place for the tensors of layers.1"),
        ({"intermediate_size": 96}, r"gate_proj has shape \(64, 128\)"),
    )
    def test_what_is_not_served_is_refused_by_name(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            loaded(CONFIGS["llama"] | changes, tensors_of("llama"))


if __name__ == "__main__":
    absltest.main()
