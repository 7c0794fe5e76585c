"""The GPT-2 example, on a small model with random weights."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from flax import nnx

import jtile
from examples import generation
from examples.gpt2 import model as models
from examples.gpt2 import plain
from tests.harness import KERNEL, normal

CONFIG = models.Config(
    vocab_size=101, n_positions=32, n_embd=64, n_head=2, n_layer=1, layer_norm_epsilon=1e-5
)


class Gpt2Test(absltest.TestCase):
    def test_decoding_from_pages_follows_the_plain_models_logits(self):
        state = nnx.to_flat_state(
            nnx.state(nnx.eval_shape(lambda: models.GPT2(CONFIG, jnp.float32, nnx.Rngs(0))))
        )
        weights = {
            models.stored_name(path): normal(x.shape, seed=n) / 4
            for n, (path, x) in enumerate(state)
        }
        model, prompts = models.load(CONFIG, weights, jnp.float32), jnp.arange(28).reshape(2, 14)
        with jtile.use_backend(KERNEL):
            new = generation.generate(model, prompts.tolist(), 5, temperature=0.0)
            tokens = np.concatenate([prompts, *new], axis=1)
            logits = generation.logits(model, tokens)
        expected = plain.logits(CONFIG, weights, tokens)[:, 13:-1]
        np.testing.assert_allclose(logits[:, 13:-1], expected, atol=0.02)
        chosen = np.take_along_axis(expected, tokens[:, 14:, None], -1)[..., 0]
        np.testing.assert_allclose(chosen, expected.max(-1), atol=0.02)


if __name__ == "__main__":
    absltest.main()
