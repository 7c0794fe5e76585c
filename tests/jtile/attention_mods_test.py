"""`mask_mod`, `score_mod`, `block_mask` and `return_lse`, against a definition written out."""

import functools
import math
import pathlib
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
import jtile.nn
from tests import harness
from tests.harness import KERNEL, f64, normal, running_on
from tests.jtile.attention_test import BF16, assert_accurate, inputs, with_gradients
from tests.jtile.attention_test import plain as plain_attention
from tests.jtile.sharding_test import KINDS, collectives, mesh_of

F32 = jnp.float32


def everywhere(function, *sizes):
    """A function of scalars at each `[b, h, i, j]`. Any scores come as an array of that shape."""

    def call(*scores):
        mapped = functools.reduce(lambda f, _: jax.vmap(f), sizes, function)
        return mapped(*scores, *jnp.indices(sizes, jnp.int32))

    return call


def plain(q, k, v, mask_mod=None, score_mod=None, return_lse=False, bias=0.0, **options):
    sizes = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    keys = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    logits = jnp.einsum("bthd,bshd->bhts", q, keys, preferred_element_type=F32) * q.shape[3] ** -0.5
    changed = everywhere(score_mod, *sizes)(logits + bias) if score_mod else logits + bias
    mask = everywhere(mask_mod, *sizes)() if mask_mod else True
    out = plain_attention(q, k, v, changed - logits, mask, **options)
    return (out, jax.nn.logsumexp(changed, 3, where=mask).mT) if return_lse else out


TILES = np.random.default_rng(1).random((2, 3, 3)) < 0.5
DOCUMENTS = np.stack([np.arange(300) // 140, np.arange(300) // 50])
MASKS = {
    "global keys and a window": lambda b, h, i, j: (j <= i) & ((j < 8) | (i - j < 20)),
    "tiles by head": lambda b, h, i, j: jnp.asarray(TILES)[h, i // 128, j // 128],
    "documents": lambda b, h, i, j: jnp.asarray(DOCUMENTS)[b, i] == jnp.asarray(DOCUMENTS)[b][j],
    "nothing": lambda b, h, i, j: False,
}


def buckets(table):
    def score_mod(score, b, h, i, j):
        return score + table[jnp.clip(j - i, -5, 6) + 5, h]

    return score_mod


SCORES = {  # Each makes a function of a table of that shape.
    "alibi": ((2,), lambda slopes: lambda x, b, h, i, j: x - jnp.exp(slopes - 3)[h] * abs(i - j)),
    "buckets": ((12, 2), buckets),
    "relative": ((2, 300), lambda table: lambda x, b, h, i, j: x + table[h, i - j]),
    "by key": ((1, 140), lambda w: lambda x, b, h, i, j: jax.nn.softplus(x * w[b, j]) + w[0, 3]),
    "temperature": ((), lambda w: lambda x, b, h, i, j: jnp.tanh(x * (1 + w / 4))),
}


class MaskTest(parameterized.TestCase):
    @harness.cases(*({"name": name} for name in MASKS), backends=(*harness.BACKENDS, "xla"))
    def test_a_block_mask_gives_the_definition(self, backend, name):
        b = 2 if name == "documents" else 1
        arrays = inputs(b=b, t=300, s=260, kv_heads=1)
        with running_on(backend, may_spill=16):
            mask = jtile.block_mask(MASKS[name], b, 2, 300, 260)
            actual = with_gradients(jtile.dot_product_attention, *arrays, mask=mask)
        expected = functools.partial(with_gradients, plain, mask_mod=MASKS[name])
        assert_accurate(actual, expected, *arrays)

    @harness.cases(*({"name": name} for name in MASKS), backends=(*harness.BACKENDS, "xla"))
    def test_tiles_are_empty_partial_or_full(self, backend, name):
        with running_on(backend):
            kinds = jtile.block_mask(MASKS[name], 2, 2, 300, 260).kinds
        seen = np.pad(
            everywhere(MASKS[name], 2, 2, 300, 260)(), [(0, 0)] * 2 + [(0, 124)] * 2, "edge"
        )
        seen = seen[:, :, :384].reshape(2, 2, 3, 128, 3, 128)
        expected = seen.any((3, 5)).astype(int) + seen.all((3, 5))
        np.testing.assert_array_equal(np.broadcast_to(kinds, expected.shape), expected)

    @harness.cases(
        dict(mask_mod=MASKS["tiles by head"]),
        dict(mask=np.kron(TILES, np.ones((128, 128), bool))),
        backends=harness.BACKENDS,
    )
    def test_a_hidden_tile_between_visible_ones_is_never_read(self, backend, **options):
        q, k, v, _ = inputs(t=384)
        hidden = np.repeat(~TILES[:, 0], 128, 1).T[None, :, :, None]
        with running_on(backend, may_spill=16):
            poisoned = (np.where(hidden, np.nan, x).astype(BF16) for x in (k, v))
            out = jtile.dot_product_attention(q, *poisoned, **options)
        first = lambda *xs: [plain(*xs, mask_mod=MASKS["tiles by head"])[:, :128]]  # noqa: E731
        assert_accurate([out[:, :128]], first, q, k, v)

    def test_a_function_joins_the_other_masks(self):
        arrays = inputs(b=2, t=260)
        options = dict(mask_mod=lambda b, h, i, j: (i + j) % 3 > 0, local_window_size=(100, 0))
        options |= dict(segment_ids=DOCUMENTS[:, :260], key_value_seq_lengths=np.int32([260, 99]))
        with running_on(KERNEL):
            actual = with_gradients(jtile.dot_product_attention, *arrays, **options)
        assert_accurate(actual, functools.partial(with_gradients, plain, **options), *arrays)

    def test_a_scan_gives_each_layer_its_own_mask(self):
        q, k, v, _ = inputs(t=140)

        def layers(attend, q, k, v):
            def layer(_, width):
                return None, attend(q, k, v, mask_mod=lambda b, h, i, j: abs(i - j) <= width)

            return [lax.scan(layer, None, jnp.array([3, 200]))[1]]

        with running_on(KERNEL):
            actual = layers(jtile.dot_product_attention, q, k, v)
        assert_accurate(actual, functools.partial(layers, plain), q, k, v)

    def test_a_block_mask_crosses_jit_once_and_reaches_flax(self):
        (q, k, v, _), traces = inputs(t=40), []

        @jax.jit
        def attend(mask):
            traces.append(mask)
            return jtile.nn.dot_product_attention(q, k, v, mask=mask)

        for ids in jnp.arange(40) // jnp.array([[7], [9]]):
            function = lambda b, h, i, j, ids=ids: ids[i] == ids[j]  # noqa: E731
            actual = attend(jtile.block_mask(function, None, None, 40, 40))
            assert_accurate([actual], lambda *xs, f=function: [plain(*xs, mask_mod=f)], q, k, v)
        self.assertLen(traces, 1)

    @parameterized.parameters("xla", "hopper")
    def test_a_long_mask_holds_no_length_by_length_array(self, backend):
        make = functools.partial(jtile.block_mask, MASKS["global keys and a window"], None, None)
        with jtile.use_backend(backend), harness.one_device():
            text = jax.jit(lambda: make(2**18, 2**18)).trace().lower(lowering_platforms=("cuda",))
        shapes = re.findall(r"tensor<((?:\d+x)+)", text.as_text())
        self.assertLessEqual(max(math.prod(map(int, x.split("x")[:-1])) for x in shapes), 2**25)

    @parameterized.parameters(list(KINDS))
    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    def test_sharded_sequences_and_heads_keep_their_numbers(self, kind):
        arrays, mesh = inputs(b=2, t=16, heads=4, kv_heads=2, d=16, dtype=F32), mesh_of(KINDS[kind])

        def step(attend, q, k, v, dout, slopes):
            def call(q, k, v, slopes):
                score_mod = lambda x, b, h, i, j: x + slopes[h] * (j - i)  # noqa: E731
                return attend(
                    q, k, v, mask_mod=lambda b, h, i, j: j <= i + b + h, score_mod=score_mod
                )

            out, pull_back = jax.vjp(call, q, k, v, slopes)
            return out, *pull_back(dout)

        slopes, placed = (
            normal((4,)) / 8,
            jax.device_put(arrays, NamedSharding(mesh, P("d", None, "t"))),
        )
        with jtile.use_backend("interpret"), jax.set_mesh(mesh):
            ours = jax.jit(functools.partial(step, jtile.dot_product_attention))
            compiled = ours.lower(*placed, slopes).compile()
        assert_accurate(compiled(*placed, slopes), functools.partial(step, plain), *arrays, slopes)
        self.assertEqual(list(collectives(compiled)), ["all-reduce"])


class ExplainTest(parameterized.TestCase):
    @parameterized.parameters("a block mask", "a closure", "a scan", "a formula")
    def test_it_counts_a_masks_tiles(self, way):
        q, ids = jax.ShapeDtypeStruct((1, 512, 2, 64), BF16), jnp.arange(512)
        mask = jtile.block_mask(lambda b, h, i, j: ids[j] <= i, None, None, 512, 512)

        def attend(q, mask, ids):
            call = functools.partial(jtile.dot_product_attention, q, q, q)
            if way == "a scan":
                return lax.scan(lambda *_: (None, call(mask=mask)), None, length=2)[1]
            if way == "a closure":
                return call(mask_mod=lambda b, h, i, j: (2 * ids)[j] <= 2 * i)
            return call(mask=mask) if way == "a block mask" else call(is_causal=True)

        with jtile.use_backend("hopper"):
            report = harness.explained(attend, q, mask, ids)
        self.assertIn("mask: of its 4x4 tiles, 37.5% empty, 25.0% partial, 37.5% full", report)

    def test_it_says_when_the_tiles_are_not_known_and_draws_those_that_are(self):
        q, file = (
            inputs(t=300)[0],
            pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "m.svg"),
        )
        attend = functools.partial(jtile.dot_product_attention, q, q, q)
        report = harness.explained(attend, segment_ids=jax.ShapeDtypeStruct((1, 300), jnp.int32))
        self.assertIn("mask: its tiles depend on values that are abstract", report)
        harness.explained(attend, segment_ids=DOCUMENTS[:1], picture=file)
        self.assertIn("query tile", file.read_text())


class ScoreTest(parameterized.TestCase):
    def both_modes(self, attend, name, q, k, v, dout, table, **options):
        def call(q, k, v, table):
            return attend(q, k, v, score_mod=SCORES[name][1](table), **options)

        out, pull_back = jax.vjp(call, q, k, v, table)
        return out, *pull_back(dout), jax.jvp(call, (q, k, v, table), (-q, v, k, table))[1]

    @harness.cases(*({"name": name} for name in SCORES), backends=(*harness.BACKENDS, "xla"))
    def test_a_function_and_what_it_reads_have_derivatives(self, backend, name):
        arrays = [*inputs(t=140, s=140, kv_heads=1), normal(SCORES[name][0])]
        with running_on(backend, may_spill=64):
            actual = self.both_modes(jtile.dot_product_attention, name, *arrays, is_causal=True)
        expected = functools.partial(self.both_modes, plain, name, is_causal=True)
        assert_accurate(actual, expected, *arrays)

    @harness.cases(
        dict(name="alibi", is_causal=True),
        dict(name="by key", query_seq_lengths=np.int32([99]), key_value_seq_lengths=np.int32([70])),
        dict(name="temperature"),
        dict(name="buckets", local_window_size=(30, 5)),
        backends=harness.BACKENDS[-1:],
    )
    def test_one_kernel_makes_all_gradients_if_a_function_only_adds(self, backend, name, **options):
        arrays, (shape, make) = inputs(t=140, s=140, kv_heads=1, d=128), SCORES[name]
        options["score_mod"] = make(jnp.asarray(normal(shape)))
        step = functools.partial(with_gradients, jtile.dot_product_attention, **options)
        with jtile.use_backend("hopper"):
            is_fused = "dq is summed in float32" in harness.explained(step, *arrays)
        self.assertEqual(is_fused, name in ("alibi", "buckets"))
        with running_on(backend, may_spill=512):
            actual = step(*arrays)
        assert_accurate(actual, functools.partial(with_gradients, plain, **options), *arrays)

    @harness.cases(dict(), backends=(KERNEL, "xla"))
    def test_it_follows_the_bias_and_need_not_be_defined_where_masked(self, backend):
        def attend(function, safely, *arrays, bias):
            def score_mod(x, b, h, i, j):
                return jnp.sin(x) * lax.rsqrt(F32(safely(i - j + 1)))

            return function(*arrays, bias=bias, score_mod=score_mod, is_causal=True)

        arrays, bias = inputs(t=24), normal((24, 24))
        with running_on(backend):
            ours = functools.partial(attend, jtile.dot_product_attention, lambda x: x)
            actual = with_gradients(ours, *arrays, bias=bias)
        theirs = functools.partial(attend, plain, lambda x: jnp.maximum(x, 1))
        assert_accurate(actual, functools.partial(with_gradients, theirs, bias=bias), *arrays)

    @harness.cases(dict(), backends=(KERNEL, "xla"))
    def test_a_custom_derivative_is_followed(self, backend):
        straight = jax.custom_jvp(lambda x: x / 2)
        straight.defjvp(lambda xs, moves: (xs[0] / 2, moves[0]))
        options, arrays = dict(score_mod=lambda x, *_: straight(x)), inputs(t=24)
        with running_on(backend):
            actual = with_gradients(jtile.dot_product_attention, *arrays, **options)
        assert_accurate(actual, functools.partial(with_gradients, plain, **options), *arrays)

    @parameterized.parameters(
        lambda x, i, j: jnp.take(x, i - j, 0)[1],
        lambda x, i, j: x.at[i, j].get(mode="fill", fill_value=2),
        lambda x, i, j: x.T[j % 3][-i],
        lambda x, i, j: x[i].reshape(-1)[2] + x.ravel()[i * 3 + j],
        lambda x, i, j: jnp.abs(x[i] - x[j]).max(),
        lambda x, i, j: jnp.stack([x[i, 0], x[j, 1]])[(i > j).astype(int)],
        lambda x, i, j: x[jnp.array([i, j]), 1].sum(),
        lambda x, i, j: lax.cond(i > j, lambda: x[i, 0], lambda: jnp.arange(9.0)[j]),
        lambda x, i, j: x.astype(BF16)[i, 1] + (x > 0)[j, 0] + (4 * x).astype(jnp.int8)[i, j],
        lambda x, i, j: sum(x[i]) + jnp.split(x[j], [1])[1][0] + x[i, :1].sum(),
        lambda x, i, j: x[i] @ x[j] + jnp.select([i > j, j > 8], [1.0, 2.0]),
        lambda x, i, j: lax.switch(i - j, [lambda: x[i, 0], lambda: x[j, 1], lambda: 1.0]),
    )
    def test_arrays_are_indexed_as_in_jax(self, read):
        table, arrays = jnp.asarray(normal((10, 3))), inputs(t=12, d=16)[:3]
        options = dict(score_mod=lambda x, b, h, i, j: x + jnp.nan_to_num(read(table, i, j), nan=1))
        with running_on(KERNEL):
            actual = jtile.dot_product_attention(*arrays, **options)
        assert_accurate([actual], lambda *xs: [plain(*xs, **options)], *arrays)
        if harness.HAS_COMPILER:
            attend = functools.partial(jtile.dot_product_attention, **options)
            with harness.one_device():
                harness.compiled(attend, *arrays, disassemble=False)

    @harness.combinations(
        score_mod=[
            lambda x, *_: x + lax.stop_gradient(x * x),
            lambda x, *_: lax.cond(x > 0, lambda: jnp.sqrt(x + 1e-3 + x), lambda: x),
        ],
        backend=[KERNEL, "xla", "xla", KERNEL],
    )
    def test_a_derivative_stops_where_jax_stops_it(self, score_mod, backend):
        arrays = inputs(t=24, d=16)
        with running_on(backend):
            actual = with_gradients(jtile.dot_product_attention, *arrays, score_mod=score_mod)
        assert_accurate(
            actual, functools.partial(with_gradients, plain, score_mod=score_mod), *arrays
        )

    @parameterized.parameters(KERNEL, "xla")
    def test_a_narrow_tables_gradient_is_summed_in_float32(self, backend):
        def loss(table, attend):
            return jnp.sin(F32(attend(*inputs(t=140)[:3], score_mod=buckets(table))) + 1).sum()

        with running_on(backend):
            actual = jax.grad(loss)(jnp.zeros((12, 2), BF16), jtile.dot_product_attention)
        expected = jax.grad(loss)(jnp.zeros((12, 2)), plain)
        np.testing.assert_allclose(f64(actual), expected, atol=2**-6 * np.abs(expected).max())

    def test_what_no_kernel_can_run_goes_to_xla(self):
        attend = functools.partial(jtile.dot_product_attention, score_mod=lambda x, *_: x % 2.0)
        self.assertIn("primitive 'rem'", harness.explained(attend, *inputs(t=8)[:3]))
        with self.assertRaisesRegex(NotImplementedError, "dot_product_attention: .*'rem'"):
            attend(*inputs(t=8)[:3], backend="interpret")

    @parameterized.parameters(
        (dict(score_mod=lambda x, *_: x - x.max()), "'reduce_max'.* elementwise"),
        (dict(score_mod=lambda x, *_: jax.nn.softmax(x)), "must be elementwise"),
        (dict(score_mod=lambda b, h, i, j: 0.0), r"score_mod\(score, b, h, i, j\)"),
        (dict(mask_mod=lambda b, h, i, j: i > j and j > 0), "branches on a traced value"),
        (dict(mask_mod=lambda b, h, i, j: i - j), r"gives int32\[\], not one bool"),
        (dict(mask_mod=lambda b, h, i, j: jnp.arange(3) > i), r"gives bool\[3\]"),
        (dict(mask_mod=lambda b, h, i, j: TILES[0, 0][i]), "NumPy array .* jnp.asarray"),
        (dict(mask_mod=np.ones((8, 8), bool)), "give a function"),
        (dict(mask_mod=lambda b, h, i, j: jnp.searchsorted(jnp.arange(3), i) > 0), "beforehand"),
        (dict(mask=MASKS["nothing"]), "pass it as mask_mod"),
    )
    def test_a_bad_function_is_named(self, options, message):
        with self.assertRaisesRegex(
            (TypeError, ValueError), f"(?s)dot_product_attention: .*{message}"
        ):
            jtile.dot_product_attention(*inputs(t=8)[:3], **options)

    def test_a_block_mask_must_have_the_sizes_that_it_needs(self):
        with self.assertRaisesRegex(ValueError, "block_mask: heads is None, but mask_mod uses h"):
            jtile.block_mask(MASKS["tiles by head"], None, None, 8, 8)
        mask = jtile.block_mask(MASKS["nothing"], None, None, 8, 9)
        with self.assertRaisesRegex(ValueError, r"mask is a block_mask\(..., None, None, 8, 9\)"):
            jtile.dot_product_attention(*inputs(t=8)[:3], mask=mask)


class LogSumExpTest(parameterized.TestCase):
    @harness.cases(dict(d=128), dict(d=64, bias=normal((72,))), backends=(*harness.BACKENDS, "xla"))
    def test_pieces_merge_into_the_whole_with_its_gradients(self, backend, d, **options):
        def merged(attend, q, k, v):
            pieces = [(k[:, own], v[:, own]) for own in (slice(72), slice(72, None))]
            each = (attend(q, *x, return_lse=True, **options) for x in pieces)
            outs, sums = map(jnp.stack, zip(*each, strict=True))
            return (outs * jax.nn.softmax(sums, 0)[..., None]).sum(0).astype(q.dtype)

        arrays = inputs(t=72, s=144, d=d)
        with running_on(backend, may_spill=16):
            actual = with_gradients(functools.partial(merged, jtile.dot_product_attention), *arrays)
        whole = functools.partial(plain, bias=np.tile(options.get("bias", np.zeros(72, "f4")), 2))
        for ours, theirs in zip(actual, with_gradients(whole, *map(F32, arrays)), strict=True):
            np.testing.assert_allclose(f64(ours), theirs, atol=2**-6 * np.abs(theirs).max())

    @harness.cases(dict(), backends=(KERNEL, "xla"))
    def test_it_is_float32_follows_any_residual_and_moves_forward(self, backend):
        q, k, v, dq = inputs(t=24)
        with running_on(backend):
            attend = functools.partial(jtile.dot_product_attention, key=k, value=v, return_lse=True)
            _, residual, lse = attend(q, return_residual=True)
            moved = jax.jvp(attend, [q], [dq])[1][1]
        expected = jax.jvp(
            lambda q: plain(q, F32(k), F32(v), return_lse=True)[1], [F32(q)], [F32(dq)]
        )
        self.assertEqual((residual.dtype, lse.dtype), (BF16, F32))
        np.testing.assert_allclose(f64(jnp.stack([lse, moved])), f64(expected), atol=2e-3)


if __name__ == "__main__":
    absltest.main()
