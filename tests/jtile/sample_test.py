"""`sample`, against the definition by sorting; and `top_k` of long rows."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import harness
from tests.harness import KERNEL, f64, integers, normal, running_on

KEY = jax.random.key(0)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-f64(logits), kind="stable")
    x = f64(logits)[order][: top_k or None]
    p = np.exp((x - x[0]) / temperature) if temperature else np.float64([1])
    p = p[: 1 + np.searchsorted(np.cumsum(p / p.sum()), top_p)]
    p = p * (p >= min_p)
    return np.bincount(order[: len(p)], p / p.sum(), len(order))


class SampleTest(parameterized.TestCase):
    def assert_drawn(self, tokens, logits, **options):
        """Each is where its row's uniform number falls among the exact probabilities."""
        self.assertEqual((tokens.shape, tokens.dtype), (logits.shape[:1], np.int32))
        for row, (token, u) in enumerate(
            zip(tokens, jax.random.uniform(KEY, tokens.shape), strict=True)
        ):
            own = {name: np.broadcast_to(x, tokens.shape)[row] for name, x in options.items()}
            p = probabilities(logits[row], **own)
            self.assertGreater(p[token], 0, (row, own))
            self.assertBetween(u, p[:token].sum() - 1e-4, p[: token + 1].sum() + 1e-4)

    @harness.cases(
        {"n": 17000, "top_k": 20, "top_p": 0.7, "dtype": jnp.bfloat16},
        {"n": 1001, "temperature": 0.5},
        {"n": 20000, "top_k": np.array([1, 0, 7, 30000]), "top_p": np.float32([1, 0.3, 0, 0.9])},
        {"n": 50, "temperature": np.float32([0, 1, 2, 0.1]), "min_p": 0.3, "dtype": jnp.float16},
        {"n": 300, "top_k": 9, "top_p": 0.8, "min_p": np.float32([0, 0.5, 0.9, 1])},
        {"n": 128256, "top_k": 50},
        {"n": 20001, "temperature": 0, "dtype": jnp.bfloat16},
        {"n": 1, "top_k": 5},
        backends=(*harness.BACKENDS, "xla"),
    )
    def test_the_options_apply_in_order(self, backend, n, dtype=np.float32, **options):
        logits = normal((4, n), dtype)
        with running_on(backend):
            self.assert_drawn(jtile.sample(KEY, logits, **options), logits, **options)

    @parameterized.parameters(40, 20000)
    def test_ties_at_the_edge_go_to_the_first_tokens(self, n):
        logits = integers((12, n), np.float32, bound=1) + np.float32(0)
        for options in ({"top_k": 3}, {"top_p": 0.21}):
            self.assert_drawn(
                jtile.sample(KEY, logits, **options, backend=KERNEL), logits, **options
            )

    @parameterized.parameters(
        {}, {"top_k": 2}, {"top_p": 0.5, "min_p": 0.1}, {"temperature": np.inf}
    )
    def test_infinite_logits_and_nan_give_a_token_of_the_vocabulary(self, **options):
        logits = np.full((4, 17001), -np.inf, np.float32)
        logits[0, -1], logits[1, :9], logits[1, 5], logits[2, 7] = -1e30, 0, np.inf, np.nan
        tokens = jtile.sample(KEY, logits, **options, backend=KERNEL).tolist()
        self.assertEqual(tokens[:3], [17000, 5, 7])
        self.assertIn(tokens[3], range(17001))

    def test_many_draws_follow_the_distribution(self):
        logits, options = normal((30,)), {"temperature": 0.8, "top_k": 20, "top_p": 0.95}
        draw = jax.vmap(lambda key: jtile.sample(key, logits, **options, backend=KERNEL))
        counts = np.bincount(draw(jax.random.split(KEY, 4000)), minlength=30)
        p = probabilities(logits, **options)
        self.assertFalse(counts[p == 0].any())
        self.assertGreater(scipy.stats.chisquare(counts[p > 0], 4000 * p[p > 0]).pvalue, 0.01)

    def test_a_row_with_a_key_of_its_own_ignores_the_batch(self):
        logits, keys = normal((3, 99)), jax.random.split(KEY, 3)
        alone = [jtile.sample(key, row) for key, row in zip(keys, logits, strict=True)]
        np.testing.assert_array_equal(jtile.sample(keys, logits), alone)

    @parameterized.parameters(
        ({"temperature": -1}, "temperature is -1"),
        ({"top_k": 2.5}, "top_k is 2.5"),
        ({"top_p": 90}, "top_p is 90; give one from 0 to 1"),
        ({"min_p": np.ones(2)}, r"min_p is float32\[2\]; .* for each row, \(3,\)"),
    )
    def test_a_wrong_option_is_named(self, options, message):
        with self.assertRaisesRegex(ValueError, f"sample: {message}"):
            jtile.sample(KEY, normal((3, 9)), **options)


class LongRowsTest(parameterized.TestCase):
    @harness.cases(
        {"n": 17001, "k": 5, "dtype": jnp.bfloat16},
        {"n": 128256, "k": 50, "dtype": np.float32},
        {"n": 300000, "k": 3, "dtype": np.int8},
        {"n": 40000, "k": 1, "dtype": jnp.float16},
    )
    def test_top_k_is_that_of_lax_with_its_ties(self, backend, n, k, dtype):
        x = (9 * normal((3, n))).astype(dtype)
        x[1], x[2, -k:] = x.min(), 99
        with running_on(backend):
            actual = jtile.top_k(x, k)
        jax.tree.map(harness.assert_equal, list(actual), list(lax.top_k(x, k)))


if __name__ == "__main__":
    absltest.main()
