"""Attention on inputs at the edge: huge logits, padding that holds no numbers, traced options."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
import jtile.nn
from tests import harness
from tests.harness import KERNEL, f64, normal, running_on
from tests.jtile.attention_test import BF16, assert_accurate, inputs, plain, with_gradients

EITHER = [KERNEL, "xla"]


def paged(q, k, v, **options):
    """The last token's attention to all the keys, through pages of 8."""
    pools = (x[0].swapaxes(0, 1).reshape(x.shape[2], -1, 8, x.shape[3]) for x in (k, v))
    table, lengths = np.arange(k.shape[1] // 8)[None], np.int32([k.shape[1]])
    return jtile.paged_attention(q[:, -1:], *pools, table, lengths, **options)


class LargeLogitsTest(parameterized.TestCase):
    @harness.cases(
        dict(size=133120, d=64),
        dict(size=2080, d=64),
        dict(size=-133120, d=96),
        dict(size=2080, d=96, dtype=jnp.float16),
        backends=(*harness.BACKENDS, "xla"),
    )
    def test_equal_logits_give_the_mean_both_ways(self, backend, size, d, dtype=BF16):
        _, _, v, dout = inputs(t=16, heads=1, d=d, dtype=dtype)
        q, k = np.full_like(v, abs(size)), np.full_like(v, size)
        with running_on(backend, may_spill=16):
            out, dq, dk, dv = with_gradients(jtile.dot_product_attention, q, k, v, dout)
        for actual, whole in ((out, v), (dv, dout)):
            mean = np.broadcast_to(f64(whole).mean(1, keepdims=True), whole.shape)
            np.testing.assert_allclose(f64(actual), mean, atol=2**-7 * np.abs(mean).max())
        self.assertTrue(np.isfinite(f64(jnp.stack([dq, dk]))).all())

    def test_the_gradient_is_right_however_the_compiler_fuses_products(self):
        v = jnp.ones((1, 16, 2, 32), BF16)
        slope = jax.grad(lambda v, q: jtile.dot_product_attention(q, q, v, backend=KERNEL).sum())
        optimised = jax.jit(slope, compiler_options={"xla_backend_optimization_level": 3})
        for size in (300, 1000, 5000):
            np.testing.assert_allclose(f64(optimised(v, v * size)), 1, atol=2**-6)

    @harness.cases(dict(size=133120), dict(size=2080), backends=(*harness.BACKENDS, "xla"))
    def test_equal_logits_give_the_mean_over_uneven_pieces(self, backend, size):
        v = inputs(t=648, heads=1, d=96)[2] + BF16(1) * (np.arange(648) > 600)[:, None, None]
        with running_on(backend):
            out = paged(np.full_like(v, size), np.full_like(v, size), v)
        np.testing.assert_allclose(f64(out), f64(v).mean(1, keepdims=True), atol=2**-9)

    @parameterized.product(size=(40.0, 300.0, 2.0**20), is_traced=(False, True))
    def test_rows_of_every_size_share_a_tile(self, size, is_traced):
        """Whole numbers make the logits exact. One feature lifts half of the rows to size²."""
        q, k, v, dout = (harness.integers((1, 136, 1, 64), seed=n, bound=1) for n in range(4))
        q[:, ::2, :, 0], q[:, 1::2, :, 0], k[..., 0] = size, 0, size
        options = dict(is_causal=True, sinks=np.float32([0.5]))
        if size**2 > 2**24:  # The rest would be rounded away, in an order of the device's own.
            q[:, ::2, :, 1:] = 0
        scale = jnp.float32(0.25) if is_traced else 0.25
        with running_on(KERNEL):
            attend = functools.partial(jtile.dot_product_attention, scale=scale)
            out, _, _, dv, dsinks = with_gradients(attend, q, k, v, dout, **options)
            _, residual = attend(q, k, v, return_residual=True)

        def expected(*arrays):
            out, _, _, dv, dsinks = with_gradients(plain, *arrays, scale=0.25, **options)
            return out, dv, dsinks

        assert_accurate((out, dv, dsinks), expected, q, k, v, dout)
        logits = np.einsum("td,sd->ts", f64(q[0, :, 0]), f64(k[0, :, 0])) / 4
        np.testing.assert_allclose(f64(residual[0, :, 0]), np.logaddexp.reduce(logits, 1), 2**-7)


class PeakedRowTest(parameterized.TestCase):
    def test_the_queries_gradient_errs_only_by_the_outputs_rounding(self):
        """Each query gives one key about 99% of its weight, so its true gradient nearly cancels."""
        _, k, v, dout = inputs(t=64, heads=1, d=64)
        q = (f64(k) * 72 / np.square(f64(k)).sum(-1, keepdims=True)).astype(BF16)
        with running_on(KERNEL):
            out, dq, _, _ = with_gradients(jtile.dot_product_attention, q, k, v, dout)
        q, k, v, dout, out, dq = (f64(x)[0, :, 0] for x in (q, k, v, dout, out, dq))
        p = np.exp(q @ k.T / 8)
        p /= p.sum(1, keepdims=True)

        def error(out):
            expected = p * (dout @ v.T - (dout * out).sum(1, keepdims=True)) @ k / 8
            return (np.abs(dq - expected).max(1) / np.abs(expected).max(1)).max()

        self.assertGreater(error(p @ v), 1 / 8)
        self.assertLess(error(out), 1 / 64)


class PaddingTest(parameterized.TestCase):
    @harness.cases(dict(dtype=jnp.float32), dict(dtype=BF16), backends=(*harness.BACKENDS, "xla"))
    def test_padding_that_a_mask_hides_never_matters(self, backend, dtype):
        arrays, places = inputs(b=2, t=72, heads=1, d=32, dtype=dtype), np.arange(72)
        queries, keys = np.stack([places < 45, places >= 9]), np.stack([places < 12, places >= 67])
        mask = queries[:, None, :, None] & keys[:, None, None, :]
        fills = np.nan, np.nan, jnp.finfo(dtype).max, np.nan
        poisoned = [
            np.where(valid[..., None, None], x, dtype(fill))
            for valid, x, fill in zip((queries, keys, keys, queries), arrays, fills, strict=True)
        ]
        poisoned[3] = arrays[3] if backend == "xla" else poisoned[3]
        with running_on(backend, may_spill=16):
            actual = with_gradients(jtile.dot_product_attention, *poisoned, mask=mask)
        assert_accurate(actual, functools.partial(with_gradients, plain, mask=mask), *arrays)

    def test_the_largest_float32_is_not_rounded_to_infinity_where_it_is_hidden(self):
        q, k, v, _ = inputs(t=16, heads=1, d=32, dtype=jnp.float32)
        huge = np.where((np.arange(16) == 9)[:, None, None], jnp.finfo("float32").max, v)
        with running_on(KERNEL):
            out = jtile.dot_product_attention(q, k, huge, is_causal=True)[:, :9]
        assert_accurate([out], lambda *xs: [plain(*xs, is_causal=True)[:, :9]], q, k, v)


class TracedOptionsTest(parameterized.TestCase):
    @harness.cases(dict(), backends=(*harness.BACKENDS, "xla"))
    def test_a_traced_scale_and_window_equal_static_ones(self, backend):
        arrays = inputs(t=200, heads=1, d=96)
        options = dict(scale=96**-0.5, local_window_size=(70, 3))
        with running_on(backend, may_spill=16):
            traced = jax.tree.map(jnp.asarray, options)
            actual = with_gradients(jtile.dot_product_attention, *arrays, **traced)
        assert_accurate(actual, functools.partial(with_gradients, plain, **options), *arrays)

    @parameterized.parameters(*EITHER)
    def test_a_traced_scale_does_not_overflow_float16(self, backend):
        v = inputs(t=16, heads=1, dtype=jnp.float16)[2]
        q, k = np.full_like(v, 1000), np.full_like(v, 0.001)
        with running_on(backend):
            out = jax.jit(lambda s: jtile.dot_product_attention(q, k, v, scale=s))(np.float32(100))
        np.testing.assert_allclose(f64(out), f64(v).mean(1, keepdims=True).repeat(16, 1), atol=1e-3)

    @parameterized.parameters(*EITHER)
    def test_a_scale_of_any_sign_has_a_gradient(self, backend):
        q, k, v, dout = inputs(t=24, heads=1, d=32, dtype=jnp.float32)

        def slopes(attend):
            loss = jax.value_and_grad(lambda scale: (attend(q, k, v, scale=scale) * dout).sum())
            return np.stack(jax.jit(jax.vmap(loss))(jnp.float32([0.2, 0, -0.1])))

        with running_on(backend):
            actual = slopes(jtile.dot_product_attention)
        with jax.default_matmul_precision("highest"):
            np.testing.assert_allclose(actual, slopes(plain), rtol=0.01, atol=0.1)

    @parameterized.parameters(*EITHER)
    def test_a_scan_gives_each_layer_its_own_window(self, backend):
        arrays, windows = inputs(t=200, heads=2, kv_heads=1)[:3], (0, 40, 2**31 - 1)

        def layer(_, left):
            dense = jtile.dot_product_attention(*arrays, is_causal=True, local_window_size=left)
            return None, (dense, paged(*arrays, local_window_size=(left, 0)))

        with running_on(backend):
            dense, last = jax.jit(lambda xs: lax.scan(layer, None, xs)[1])(jnp.int32(windows))

        def expected(*arrays):
            each = jnp.stack([plain(*arrays, local_window_size=(left, 0)) for left in windows])
            return each, each[:, :, -1:]

        assert_accurate((dense, last), expected, *arrays)


class FallbackTest(parameterized.TestCase):
    @harness.cases(dict(d=512), dict(d=576, e=300), dict(d=320, e=64))
    def test_wide_heads_are_kernels_forward(self, backend, **sizes):
        arrays = inputs(t=72, heads=1, **sizes)[:3]
        options = dict(is_causal=True, return_residual=True)
        with running_on(backend):
            out, lse = jtile.dot_product_attention(*arrays, **options)
        assert_accurate([out], lambda *xs: [plain(*xs, is_causal=True)], *arrays)
        expected = jtile.dot_product_attention(*arrays, **options, backend="xla")[1]
        np.testing.assert_allclose(f64(lse), f64(expected), rtol=2**-7, atol=2**-7)

    def test_every_head_size_has_a_plan(self):
        attend = functools.partial(jtile.dot_product_attention, backend="hopper", return_lse=True)
        for d, e in itertools.product((64, 320, 448, 576), (64, 256, 264, 400, 512)):
            self.assertIn("kernel attention", harness.explained(attend, *inputs(d=d, e=e)[:3]))

    def test_their_gradients_and_wider_heads_go_to_xla_unless_a_kernel_is_named(self):
        step = functools.partial(with_gradients, jtile.dot_product_attention)
        arrays = inputs(t=8, heads=1, d=512)
        assert_accurate(step(*arrays), functools.partial(with_gradients, plain), *arrays)
        report = harness.explained(step, *arrays)
        self.assertIn("xla (no kernel serves derivatives of heads larger than 256)", report)
        arrays = inputs(t=8, heads=1, d=640)[:3]
        actual = jtile.dot_product_attention(*arrays), paged(*arrays)
        assert_accurate(actual, lambda *xs: (plain(*xs), plain(*xs)[:, -1:]), *arrays)
        with self.assertRaisesRegex(ValueError, "head sizes are 640 .* use backend=None"):
            jtile.dot_product_attention(*arrays, backend="hopper")

    @parameterized.parameters(
        ("highest", "HIGHEST"),
        (("highest", "default"), "HIGHEST"),
        ((lax.Precision.HIGH,) * 2, "HIGH,"),
        (lax.DotAlgorithmPreset.F32_F32_F32, "F32_F32_F32"),
        ("F32_F32_F32", "F32_F32_F32"),
        (lax.DotAlgorithm("float32", "float32", "float32"), "HIGHEST"),
    )
    def test_flaxs_precision_is_honoured_in_any_spelling(self, precision, name):
        arrays = inputs(t=8, dtype=jnp.float32)[:3]
        attend = functools.partial(jtile.nn.dot_product_attention, precision=precision)
        self.assertIn("xla (the attention kernels multiply", harness.explained(attend, *arrays))
        with harness.one_device():
            module = jax.jit(attend).lower(*arrays).as_text()
        self.assertIn("lhs_precision_type = f32" if "F32" in name else name, module)

    @parameterized.parameters(*EITHER)
    def test_implicit_rank_promotion_is_never_needed(self, backend):
        arrays = inputs(b=1, t=16, heads=2, kv_heads=1, d=16)
        lengths, sinks = np.int32([11]), normal((2,))
        options = dict(
            query_seq_lengths=lengths,
            segment_ids=np.zeros((1, 16), np.int32),
            mask=np.arange(16) < 14,
            local_window_size=(5, 2),
            sinks=sinks,
        )
        with running_on(backend), jax.numpy_rank_promotion("raise"):
            actual = with_gradients(jtile.dot_product_attention, *arrays, **options)
            actual.append(paged(*arrays[:3], local_window_size=5, sinks=sinks))

        def expected(*xs):
            last = plain(*xs[:3], local_window_size=(5, 0), sinks=sinks)[:, -1:]
            return [*with_gradients(plain, *xs, **options), last]

        assert_accurate(actual, expected, *arrays)


class BiasTest(parameterized.TestCase):
    SHAPES = tuple(itertools.product((2, 1), (4, 1), (72, 1), (136, 1)))

    @parameterized.parameters(
        *[("simulated", SHAPES[0])] * (not harness.ON_HOPPER),
        *((KERNEL, shape) for shape in SHAPES[:: 3 if harness.IS_QUICK else 1]),
    )
    def test_every_way_to_broadcast_has_a_gradient(self, backend, shape):
        arrays, bias = inputs(b=2, t=72, s=136, heads=4, kv_heads=2, d=32), normal(shape)

        def gradient(attend, q, k, v, dout):
            return jax.vjp(lambda bias: attend(q, k, v, bias), bias)[1](dout)

        with running_on(backend):
            (actual,) = gradient(jtile.dot_product_attention, *arrays)
        if shape[3] > 1:
            assert_accurate([actual], functools.partial(gradient, plain), *arrays)
        else:  # A bias that is the same for all keys changes nothing, so its terms cancel.
            terms = 2 * 4 * 72 / bias.size
            np.testing.assert_allclose(actual, np.zeros(shape), atol=0.03 * terms**0.5)


if __name__ == "__main__":
    absltest.main()
