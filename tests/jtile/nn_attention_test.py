import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from flax import linen, nnx

import jtile
import jtile.nn
from tests import harness

X = harness.normal((2, 3, 10, 32))


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=0.02), actual, expected)


def layers(**options):
    kinds = jtile.nn.MultiHeadAttention, nnx.MultiHeadAttention
    options = dict(num_heads=4, in_features=32, decode=False, **options)
    ours, theirs = (kind(**options, rngs=nnx.Rngs(seed)) for seed, kind in enumerate(kinds))
    nnx.update(ours, nnx.state(theirs, nnx.Param))
    return ours, theirs


class AttentionLayerTest(absltest.TestCase):
    def test_flaxs_parameters_give_flaxs_outputs_and_gradients(self):
        mask = nnx.make_attention_mask(
            np.ones((2, 3, 10)), np.ones((2, 3, 10)) * (np.arange(10) < 7)
        )

        def loss(layer):
            out = layer(X, mask=mask, is_causal=True)
            return jnp.sin(out).mean(), out

        with harness.running_on(harness.KERNEL):
            assert_close(*map(nnx.jit(nnx.grad(loss, has_aux=True)), layers(num_kv_heads=2)))

    def test_decoding_a_token_at_a_time_is_causal_attention(self):
        ours, theirs = layers()
        ours.init_cache((3, 4, 32))
        steps = [ours(X[0, :, t : t + 1], decode=True) for t in range(4)]
        assert_close(jnp.concatenate(steps, 1), theirs(X[0, :, :4], is_causal=True))

    def test_a_call_takes_the_kernels_masks(self):
        (ours, theirs), ids = layers(), np.int32(X[..., 0] > 0)
        mask = nnx.make_attention_mask(ids, ids, jnp.equal)
        step = nnx.jit(nnx.value_and_grad(lambda m, own: jnp.sin(m(X, **own)).mean()))
        assert_close(step(ours, {"segment_ids": ids}), step(theirs, {"mask": mask}))
        with self.assertRaisesRegex(ValueError, "segment_ids needs each query's position"):
            ours(X, segment_ids=ids, decode=True)

    def test_linen_takes_the_function(self):
        stock = linen.MultiHeadDotProductAttention(4)
        variables = stock.init(jax.random.key(0), X[0])
        ours = stock.clone(attention_fn=jtile.nn.dot_product_attention)
        assert_close(ours.apply(variables, X[0]), stock.apply(variables, X[0]))

    def test_broadcast_dropout_drops_the_same_weights_in_every_head(self):
        x, options = np.ones((2, 16, 2, 16), "f4"), dict(dropout_rate=0.5)
        for rng in (jax.random.key(0), jax.random.PRNGKey(0)):
            for shared in (True, False):
                out = jtile.nn.dot_product_attention(
                    x, x, x, broadcast_dropout=shared, dropout_rng=rng, **options
                )
                self.assertEqual(bool((out == out[:1, :, :1]).all()), shared)
                self.assertGreater(out.std(), 0)

    def test_options_take_several_batch_axes(self):
        x, lengths = X.reshape(2, 3, 10, 2, 16), np.arange(4, 10).reshape(2, 3)
        options = dict(segment_ids=(X[..., 0] > 0).astype(int), key_value_seq_lengths=lengths)
        results = jtile.nn.dot_product_attention(x, x, x, return_residual=True, **options)
        last = jax.tree.map(lambda each: each[1], options)
        expected = jtile.dot_product_attention(*[x[1]] * 3, return_residual=True, **last)
        assert_close(tuple(each[1] for each in results), expected)

    def test_weights_cannot_be_sown(self):
        with self.assertRaisesRegex(NotImplementedError, "cannot sow"):
            layers()[0](X, sow_weights=True)


if __name__ == "__main__":
    absltest.main()
