import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from jtile._attention import visits
from pallas_kernels.attention.axes import B, G, H
from pallas_kernels.space.axes import Space
from tests import harness
from tests.harness import f64, normal, running_on

BF16 = jnp.bfloat16


def inputs(b=1, t=192, s=None, heads=2, kv_heads=None, d=64, e=None, dtype=BF16):
    """Queries, keys, values and a cotangent."""
    s, kv_heads, e = s or t, kv_heads or heads, e or d
    shapes = (b, t, heads, d), (b, s, kv_heads, d), (b, s, kv_heads, e), (b, t, heads, e)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def plain(q, k, v, bias=0.0, mask=True, sinks=None, kept=1.0, **options):
    """The definition, written out, in the dtype of `q`."""
    (b, t, heads, d), s = q.shape, k.shape[1]
    k, v = (jnp.repeat(x, heads // x.shape[2], 2) for x in (k, v))
    logits = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type="f4") * options.get(
        "scale", d**-0.5
    )
    if cap := options.get("logits_soft_cap"):
        logits = cap * jnp.tanh(logits / cap)
    rows, columns = np.ogrid[:t, :s]
    left, right = options.get("local_window_size", (t, s))
    seen = (
        mask
        & (rows - columns <= left)
        & (columns - rows <= (0 if options.get("is_causal") else right))
    )
    for at, name in ((rows, "query_seq_lengths"), (columns, "key_value_seq_lengths")):
        seen = seen & (at < np.reshape(options.get(name, t + s), (-1, 1, 1, 1)))
    if (ids := options.get("segment_ids")) is not None:
        seen = seen & (ids[:, None, :, None] == ids[:, None, None, :])
    last = jnp.broadcast_to(-1e30 if sinks is None else sinks[:, None, None], (b, heads, t, 1))
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(seen, logits + bias, -jnp.inf), last], 3))
    return jnp.einsum("bhts,bshe->bthe", (weights[..., :-1] * kept).astype(q.dtype), v)


def with_gradients(attend, q, k, v, dout, **options):
    moving = {name: options.pop(name) for name in ("bias", "sinks") if name in options}
    out, pull_back = jax.vjp(
        lambda q, k, v, own: attend(q, k, v, **own, **options), q, k, v, moving
    )
    return jax.tree.leaves((out, pull_back(dout)))


def assert_accurate(actual, compute, *arrays):
    """Within twice plain JAX's error, or one rounding of a product's inputs if that is more."""
    with jax.default_device(jax.devices("cpu")[0]):
        rough = jax.jit(compute)(*arrays)
        exact = jax.jit(compute)(*(np.asarray(x, "f4") for x in arrays))
    for ours, theirs, truth in zip(actual, rough, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error, bound = (np.abs(f64(x) - f64(truth)).max() for x in (ours, theirs))
        floor = max(jnp.finfo(arrays[0].dtype).eps, 2**-9) * np.abs(truth).max()
        floor *= 8 if ours.size < 8 else 1  # These are sums over every query, which mostly cancel.
        assert error <= max(2 * bound, floor) + 1e-6, (ours.shape, error, bound)


def segments(b, t):
    return np.sort(np.random.default_rng(0).integers(0, 3, (b, t)), axis=1)


def sparse(*shape):
    return np.random.default_rng(0).random(shape) < 0.7


EVERYTHING = dict(
    shape=dict(b=2, t=136, heads=2, kv_heads=1, d=80, e=48),
    bias=normal((1, 2, 136, 136)),
    mask=sparse(2, 1, 1, 136),
    sinks=normal((2,)),
    segment_ids=segments(2, 136),
    logits_soft_cap=2.0,
    local_window_size=(50, 9),
    query_seq_lengths=np.int32([136, 70]),
    key_value_seq_lengths=np.int32([99, 130]),
    scale=0.2,
)
CASES = (
    dict(shape=dict(t=300, kv_heads=1, d=128), is_causal=True),
    dict(shape=dict(t=8, d=32, dtype=jnp.float32)),
    EVERYTHING,
)
MORE_CASES = (
    dict(shape=dict(t=192, dtype=jnp.float16)),
    dict(shape=dict(t=70, s=333, heads=4, kv_heads=2, d=96), local_window_size=(-20, 150)),
    dict(shape=dict(t=400, heads=1), segment_ids=segments(1, 400)),
    dict(shape=dict(t=260, heads=1), mask=np.tri(260, k=-140, dtype=bool), scale=-0.1),
    dict(shape=dict(b=2, t=40), bias=normal((2, 1, 1, 40), BF16)),
    dict(shape=dict(t=40), bias=normal((2, 1, 1)), sinks=normal((2,))),
    dict(shape=dict(t=70, s=316, heads=1, d=128)),  # In steps of 160.
)
GPU_CASES = (
    dict(shape=dict(t=4092, heads=1, d=128), is_causal=True),
    dict(shape=dict(b=3, t=1100, heads=6, kv_heads=2), is_causal=True),
    dict(shape=dict(b=8, t=192), bias=normal((1, 2, 192, 192))),
    dict(shape=dict(t=333, d=256), is_causal=True),
    dict(shape=dict(t=333, d=192, e=128), logits_soft_cap=30.0),
    dict(shape=dict(t=130, d=20)),
    dict(shape=dict(b=3, t=1500, heads=8, kv_heads=2, d=128), segment_ids=segments(3, 1500)),
    dict(shape=dict(b=9, t=999, heads=4, d=128), query_seq_lengths=np.arange(9) * 120),
    dict(
        shape=dict(b=2, t=777, s=901, heads=4, kv_heads=2, d=128),
        query_seq_lengths=np.int32([5, 700]),
        key_value_seq_lengths=np.int32([901, 333]),
    ),
    dict(shape=dict(t=1000, d=120, e=64), local_window_size=(200, 70)),
    dict(shape=dict(t=1000, d=128), is_causal=True, deterministic=True),
    dict(shape=dict(t=130, d=256, dtype=jnp.float32), is_causal=True),
    {**EVERYTHING, "shape": dict(b=2, t=136, d=128, dtype=jnp.float32)},
)


class AttentionTest(parameterized.TestCase):
    def check(self, backend, shape, **options):
        arrays = inputs(**shape)
        with running_on(backend, may_spill=16):
            actual = with_gradients(jtile.dot_product_attention, *arrays, **options)
        assert_accurate(actual, functools.partial(with_gradients, plain, **options), *arrays)

    @harness.cases(*CASES, backends=(*harness.BACKENDS, "xla"))
    def test_outputs_and_gradients_are_the_definitions(self, backend, **case):
        self.check(backend, **case)

    @parameterized.parameters(*MORE_CASES, *GPU_CASES * harness.ON_HOPPER)
    def test_each_option_works_alone(self, **case):
        self.check(harness.KERNEL, **case)

    @harness.cases(dict(), backends=(harness.KERNEL, "xla"))
    def test_it_drops_in_for_jax_nn(self, backend):
        arrays = [x[0] for x in inputs(t=40, heads=4, kv_heads=2)[:3]]
        options = dict(is_causal=True, local_window_size=7, return_residual=True)
        with running_on(backend):
            actual = jtile.dot_product_attention(*arrays, **options)
        assert_accurate(actual, functools.partial(jax.nn.dot_product_attention, **options), *arrays)

    @harness.cases(dict(), backends=(*harness.BACKENDS, "xla"))
    def test_padding_never_matters(self, backend):
        arrays, lengths = inputs(b=2, t=3), np.int32([1, 3])
        options = dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        valid = (np.arange(3) < lengths[:, None])[..., None, None]
        poisoned = [np.where(valid, x, np.nan).astype(BF16) for x in arrays[:3]]
        with running_on(backend):
            actual = with_gradients(jtile.dot_product_attention, *poisoned, arrays[3], **options)
        assert_accurate(actual, functools.partial(with_gradients, plain, **options), *arrays)

    @harness.cases(dict(), backends=(harness.KERNEL, "xla"))
    def test_a_query_that_sees_no_key_gives_zeros(self, backend):
        mask = np.arange(24)[:, None] != 5
        with running_on(backend):
            out, dq, *rest = with_gradients(jtile.dot_product_attention, *inputs(t=24), mask=mask)
        np.testing.assert_array_equal(f64(jnp.stack([out, dq])[:, :, 5]), 0)
        self.assertTrue(np.isfinite(f64(jnp.stack(rest))).all())

    @parameterized.parameters((BF16, jnp.finfo(BF16).min), (jnp.float32, -1e9))
    def test_a_huge_finite_bias_on_a_whole_row_leaves_it_an_average(self, dtype, hidden):
        arrays = inputs(t=16, d=16, dtype=dtype)
        bias = np.where(np.tri(16, dtype=bool) & (np.arange(16) >= 4), 0, hidden).astype(dtype)
        with running_on(harness.KERNEL):
            actual = with_gradients(jtile.dot_product_attention, *arrays, bias=bias)[:4]
        assert_accurate(
            actual,
            functools.partial(
                with_gradients, functools.partial(jax.nn.dot_product_attention, bias=bias)
            ),
            *arrays,
        )

    @parameterized.product(t=(1, 8, 65), d=(80, 128))
    def test_few_queries_have_a_plan_against_many_keys(self, t, d):
        attend = functools.partial(jtile.dot_product_attention, backend="hopper")
        report = harness.explained(
            functools.partial(with_gradients, attend), *inputs(t=t, s=200, d=d)
        )
        self.assertIn("kernel attention_dkv", report)

    def test_dropout_drops_the_same_weights_everywhere(self):
        q, k, v, dout = inputs(t=128)
        attend = functools.partial(
            jtile.dot_product_attention, dropout_rate=0.25, dropout_rng=jax.random.key(1)
        )
        identity = np.eye(128, dtype=BF16)[None, :, None].repeat(2, 2)
        kept = np.asarray(attend(q * 0, k, identity, backend="xla") > 0).swapaxes(1, 2)
        self.assertAlmostEqual(kept.mean(), 0.75, delta=0.01)
        for axis in (1, 2, 3):  # Neighbours are independent.
            self.assertAlmostEqual((kept & np.roll(kept, 1, axis)).mean(), 0.75**2, delta=0.015)
        with running_on(harness.KERNEL):
            actual = with_gradients(attend, q, k, v, dout)
        assert_accurate(
            actual, functools.partial(with_gradients, plain, kept=kept / 0.75), q, k, v, dout
        )

    @harness.on_every_backend
    def test_forward_mode(self, backend):
        arrays = inputs(t=72, kv_heads=1)[:3]
        arrays += [normal((72, 72), BF16), normal((2,), BF16)]

        def push(attend, *xs):
            def call(q, k, v, bias, sinks):
                return attend(q, k, v, bias, sinks=sinks, is_causal=True, logits_soft_cap=3.0)

            return jax.jvp(call, xs, tuple(jnp.flip(x) for x in xs))

        with running_on(backend):
            actual = push(jtile.dot_product_attention, *arrays)
        assert_accurate(actual, functools.partial(push, plain), *arrays)

    @parameterized.parameters("vmap of grad", "vmap of a bias", "grad of grad")
    def test_transformations_compose(self, name):
        arrays = inputs(b=2, t=16, d=16, dtype=jnp.float32)[:3]

        def transformed(attend, q, k, v):
            first = jax.grad(lambda q, k: jnp.sin(attend(q, k, v, is_causal=True)).sum(), (0, 1))
            if name == "vmap of grad":
                return jax.vmap(first, (1, None))(jnp.stack([q, -q], 1), k)
            if name == "vmap of a bias":
                return [jax.vmap(lambda bias: attend(q, k, v, bias))(q[0, :, :, :].swapaxes(0, 1))]
            return [jax.grad(lambda q: (first(q, k)[1] ** 2).sum())(q)]

        with running_on(harness.KERNEL):
            actual = transformed(jtile.dot_product_attention, *arrays)
        for ours, theirs in zip(actual, transformed(plain, *arrays), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=0.01 * np.abs(theirs).max())

    def test_saved_residuals_leave_one_forward_kernel(self):
        def loss(q):
            return jnp.sin(jtile.dot_product_attention(q, q, q, backend="hopper")).sum()

        def forwards(policy):
            step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
            return harness.explained(step, inputs()[0]).count("2 times") + 1

        self.assertEqual(forwards(None), 2)
        self.assertEqual(
            forwards(jax.checkpoint_policies.save_only_these_names(*jtile.RESIDUAL_NAMES)), 1
        )

    @absltest.skipIf(harness.ON_HOPPER, "a GPU's own cases are large enough for a queue")
    def test_blocks_in_a_queue_take_every_tile_once(self):
        lengths = np.int32([300, 20])
        self.check("simulated", dict(b=2, t=300, heads=1, d=128), key_value_seq_lengths=lengths)

    @parameterized.parameters((1, 1, 4), (3, 1, 1), (3, 4, 2))
    def test_a_queue_starts_long_walks_first_and_then_goes_by_head(self, b, heads, sharing):
        lengths = np.random.default_rng(0).integers(1, 4, (b, heads, 40))
        lengths[..., 7] = 999
        blocks = Space({B: 3, H: 2, G: sharing})
        queue = np.asarray(visits.queue(jnp.asarray(lengths), blocks, 2))
        np.testing.assert_array_equal(np.sort(queue), np.arange(240 * sharing))
        head, row = np.divmod(queue[::sharing] // sharing, 40)
        np.testing.assert_array_equal(row[:6], 7)
        np.testing.assert_array_equal(head[6:], np.arange(6).repeat(39))

    def test_the_definition_goes_by_chunks_at_length(self):
        self.check("xla", dict(t=1100, s=24, heads=1, d=16), local_window_size=(1090, 3))

    @harness.needs_hopper
    def test_a_long_sequence_runs_both_ways_with_the_same_bits_each_time(self):
        q, k, v, dout = inputs(t=131072, heads=1, d=128)
        step = jax.jit(
            functools.partial(
                with_gradients, jtile.dot_product_attention, is_causal=True, deterministic=True
            )
        )
        first = step(q, k, v, dout)
        jax.tree.map(np.testing.assert_array_equal, first, step(q, k, v, dout))
        last = [x[:, -4:] for x in first[:2]]
        mask = np.tri(4, 131072, 131068, dtype=bool)
        assert_accurate(
            last,
            lambda *xs: with_gradients(plain, *xs, mask=mask)[:2],
            q[:, -4:],
            k,
            v,
            dout[:, -4:],
        )

    @parameterized.parameters(
        (dict(heads=3, kv_heads=2), {}, "3 query heads must be a multiple of the 2 key heads"),
        (dict(d=584), dict(backend="interpret"), "head sizes are 584 .* from 1 to 576"),
        ({}, dict(mask=np.ones((8, 8))), "mask is float32; give booleans"),
        ({}, dict(bias=np.ones((3, 8))), r"bias has shape \(3, 8\)"),
        ({}, dict(dropout_rate=0.1), "dropout needs a key"),
        ({}, dict(local_window_size=1.5), "local_window_size is 1.5"),
        ({}, dict(logits_soft_cap=np.inf), "finite positive"),
        ({}, dict(segment_ids=(None, np.zeros((1, 8), int))), "both queries and keys"),
        ({}, dict(scale=jnp.ones(64)), "give one number"),
        ({}, dict(segment_ids=np.zeros((1, 7), int)), "segment_ids is int32"),
    )
    def test_bad_arguments_are_named(self, shape, options, message):
        with self.assertRaisesRegex(ValueError, f"dot_product_attention: .*{message}"):
            jtile.dot_product_attention(*inputs(t=8, **shape)[:3], **options)


if __name__ == "__main__":
    absltest.main()
