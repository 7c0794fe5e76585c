from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests import harness
from tests.harness import f64, normal, running_on

BF16 = jnp.bfloat16


def cache(lengths, page, kv_heads, d, dtype, first_needed):
    """Dense keys and values; and pools that are NaN, and a table that is wild, wherever unused."""
    rng, width = np.random.default_rng(0), -(-max(lengths) // page)
    dense = [normal((len(lengths), kv_heads, width * page, d), dtype, seed) for seed in range(2)]
    places = rng.permutation(len(lengths) * width).reshape(-1, width)
    keys = np.arange(width * page)
    used = (keys < np.int32(lengths)[:, None]) & (keys >= first_needed[:, None])
    pools = np.empty((2, kv_heads, places.size, page, d), dtype)
    poisoned = np.where(used[:, None, :, None], dense, np.nan).astype(dtype)
    pools[:, :, places] = poisoned.swapaxes(1, 2).reshape(2, kv_heads, -1, width, page, d)
    wild = rng.choice([-(2**31), -1, places.size, 2**31 - 1, 0], places.shape)
    return (
        dense,
        pools,
        np.where(used.reshape(-1, width, page).any(2), places, wild).astype(np.int32),
    )


def expected(q, k, v, lengths, left, cap, sinks):
    t, heads, d = q.shape[1:]
    k, v = (f64(x).repeat(heads // x.shape[1], 1) for x in (k, v))
    logits = np.einsum("bthd,bhsd->bhts", f64(q), k) / d**0.5
    logits = cap * np.tanh(logits / cap) if cap else logits
    behind = (np.int32(lengths)[:, None] - t + np.arange(t))[:, None, :, None] - np.arange(
        k.shape[2]
    )
    weights = np.exp(logits) * ((behind >= 0) & (behind <= left))
    total = weights.sum(3, keepdims=True) + (
        1e-99 if sinks is None else np.exp(sinks)[:, None, None]
    )
    return np.einsum("bhts,bhsd->bthd", weights / total, v)


CASES = (
    dict(lengths=[0, 1, 700], page=16),
    dict(lengths=[2, 420], page=256, t=3, left=150, cap=2.0, d=80, sinks=np.float32([3, -9, 0, 6])),
    dict(lengths=[130, 64], page=48, pool=jnp.float8_e4m3fn, scales=np.float32([0.5, 2])),
    dict(lengths=[144, 20], page=48, left=9),  # A step passes the end of a full table.
    dict(lengths=[70], page=32, dtype=jnp.float32, pool=jnp.float32),
)
GPU_CASES = (
    dict(lengths=[20000], page=64, d=128),
    dict(lengths=[*range(0, 4000, 97)], page=16, d=128, t=2),
    dict(lengths=[999, 77], page=128, d=256, t=40, dtype=jnp.float16, pool=jnp.float16),
    dict(lengths=[3000, 500], page=32, d=128, pool=jnp.float8_e5m2, left=1000),
)
FP8 = jnp.float8_e4m3fn
MIXED = (
    dict(counts=[1, 140, 0, 3, 1, 9], lengths=[300, 200, 50, 3, 0, 5], left=70),
    dict(counts=[70, 2], lengths=[70, 90], sinks=np.float32([3, -9, 0, 6]), logits_soft_cap=2.0),
    dict(counts=[2, 30], lengths=[40, 150], pool=FP8, k_scale=np.float32([-0.5, 2]), v_scale=0.5),
    dict(counts=[1, 20], lengths=[100, 70], heads=2, kv_heads=1, d=576, e=512, k_scale=0.5),
)
GPU_MIXED = (
    dict(counts=[1, 1000, 1, 1, 333, 4], lengths=[3000, 2100, 17, 900, 333, 4000], d=128),
    dict(counts=[300, 1], lengths=[999, 2000], d=128, pool=FP8),
    dict(counts=[300, 1], lengths=[999, 2000], d=256, left=400),
    dict(counts=[90, 2], lengths=[500, 700], heads=16, kv_heads=1, d=576, e=512, pool=FP8),
)
LATENT = (dict(t=1, heads=16), dict(t=2, heads=40), dict(t=4, heads=16, pool=FP8))


class PagedAttentionTest(parameterized.TestCase):
    @harness.cases(*CASES, *GPU_CASES * harness.ON_HOPPER, backends=(*harness.BACKENDS, "xla"))
    def test_only_what_the_lengths_reach_matters(
        self,
        backend,
        lengths,
        page,
        t=1,
        d=64,
        left=2**20,
        cap=None,
        dtype=BF16,
        pool=BF16,
        scales=1.0,
        sinks=None,
    ):
        q = normal((len(lengths), t, 4, d), dtype, seed=2)
        (k, v), pools, table = cache(lengths, page, 2, d, pool, np.int32(lengths) - t - left)
        options = dict(logits_soft_cap=cap, k_scale=scales, v_scale=scales, sinks=sinks)
        options |= dict(local_window_size=left) if left < 2**20 else {}
        with running_on(backend):
            out = jtile.paged_attention(q if t > 1 else q[:, 0], *pools, table, lengths, **options)
        k, v = (f64(x) * np.reshape(scales, (-1, 1, 1)) for x in (k, v))
        truth = expected(q, k, v, lengths, left, cap, sinks)
        self.assertEqual((out.shape, out.dtype), (q.shape if t > 1 else q[:, 0].shape, dtype))
        np.testing.assert_allclose(f64(out).reshape(truth.shape), truth, rtol=2**-7, atol=2**-7)
        np.testing.assert_array_equal(f64(out)[np.int32(lengths) == 0], 0)

    @harness.cases(*MIXED, *GPU_MIXED * harness.ON_HOPPER, backends=(*harness.BACKENDS, "xla"))
    def test_prompts_and_single_tokens_share_a_batch(
        self,
        backend,
        counts,
        lengths,
        heads=4,
        kv_heads=2,
        d=64,
        e=None,
        left=2**20,
        pool=BF16,
        **own,
    ):
        (k, v), pools, table = cache(
            lengths, 16, kv_heads, d, pool, np.subtract(lengths, counts) - left
        )
        q, stops = normal((sum(counts) + 3, heads, d), BF16, seed=2), np.cumsum(counts)
        q[stops[-1] :], v, pools = (
            np.nan,
            k[..., :e] if e else v,
            (pools[0], None if e else pools[1]),
        )
        options = dict(query_lengths=np.int32(counts), value_size=e, **own)
        options |= dict(local_window_size=left) if left < 2**20 else {}
        with running_on(backend, may_spill=16):
            out = jtile.paged_attention(q, *pools, table, lengths, **options)
        k_scale = np.reshape(own.get("k_scale", 1), (-1, 1, 1))
        k, v = f64(k) * k_scale, f64(v) * (k_scale if e else own.get("v_scale", 1))
        rest = left, own.get("logits_soft_cap"), own.get("sinks")
        truth = [
            expected(q[None, stop - n : stop], k[[b]], v[[b]], [lengths[b]], *rest)[0]
            for b, (n, stop) in enumerate(zip(counts, stops, strict=True))
        ]
        truth = np.concatenate([*truth, np.zeros((3, heads, e or d))])
        np.testing.assert_allclose(f64(out), truth, rtol=2**-6, atol=2**-6)

    @harness.cases(*LATENT, backends=(*harness.BACKENDS, "xla"))
    def test_latent_values_are_the_keys_first_features(self, backend, t, heads, pool=BF16):
        lengths = [300] if backend == "simulated" else [300, 0, 65]  # The simulator is slow.
        (k, _), (pool, _), table = cache(lengths, 64, 1, 576, pool, np.zeros(len(lengths)))
        q = normal((len(lengths), t, heads, 576), BF16, seed=2)
        with running_on(backend):
            out = jtile.paged_attention(q, pool, None, table, lengths, value_size=512)
        truth = expected(q, k, k[..., :512], lengths, 2**20, None, None)
        np.testing.assert_allclose(f64(out), truth, rtol=2**-7, atol=2**-7)

    @harness.combinations(
        d=[96, 192, 256, 320, 512, 576], pool=[BF16, FP8], is_latent=[False, True, True]
    )
    def test_every_head_size_has_a_plan(self, d, pool, is_latent):
        for e in {64, min(d, 256), min(d, 512)}:
            k, v = (jax.ShapeDtypeStruct((1, 9, 64, n), pool) for n in (d, e))
            given = k, None if is_latent else v, np.int32([[0] * 9]), [300]
            options = dict(query_lengths=[200], value_size=e if is_latent else None)
            with (
                mock.patch.object(jtile._dispatch, "platform", lambda: "cuda"),
                harness.one_device(),
            ):
                report = harness.explained(
                    jtile.paged_attention, normal((200, 2, d), BF16), *given, **options
                )
            is_left = pool == FP8 and not is_latent and d > 256
            self.assertIn("backend: xla" if is_left else "kernel paged_merge", report)

    def test_equal_prompts_need_no_merge(self):
        (k, v), pools, table = cache([200, 100], 16, 2, 64, BF16, np.zeros(2))
        q = normal((2, 130, 4, 64), BF16, seed=2)
        with running_on(harness.KERNEL):
            out = jtile.paged_attention(q, *pools, table, [200, 100])
            report = harness.explained(jtile.paged_attention, q, *pools, table, [200, 100])
        truth = expected(q, k, v, [200, 100], 2**20, None, None)
        np.testing.assert_allclose(f64(out), truth, rtol=2**-6, atol=2**-6)
        self.assertNotIn("merge", report)

    @parameterized.parameters(
        (dict(v_pages=None), "value_size is None; give either"),
        (dict(value_size=32), "value_size is 32; give either"),
        (dict(query_lengths=[1, 1, 0]), "where b is 3"),
        (dict(query_lengths=[1.0, 1.0]), "query_lengths is float32"),
        (dict(q=np.ones((2, 3, 64))), "3 query heads must be a multiple of the 2 key heads"),
        (dict(sinks=np.ones(2)), r"sinks has shape \(2,\)"),
        (dict(lengths=[1, 2, 3]), r"lengths is int32\[3\]"),
        (dict(k_pages=np.ones((2, 4, 16, 64), BF16)), "float32, bfloat16 and float32"),
        (dict(k_pages=np.ones((2, 4, 12, 64)), v_pages=np.ones((2, 4, 12, 64))), "page of 12"),
    )
    def test_bad_arguments_are_named(self, changes, message):
        pool = np.ones((2, 4, 16, 64))
        given = dict(
            q=np.ones((2, 4, 64)), k_pages=pool, v_pages=pool, table=[[0], [1]], lengths=[1, 2]
        )
        with self.assertRaisesRegex(ValueError, f"paged_attention: .*{message}"):
            jtile.paged_attention(**given | changes)


if __name__ == "__main__":
    absltest.main()
