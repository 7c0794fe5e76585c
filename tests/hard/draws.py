"""Seeded random calls of every family of kernels, with NaN wherever an input must not matter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jtile
from tests.harness import f64

FLOATS = (jnp.bfloat16, jnp.float16, np.float32)


@dataclasses.dataclass
class Draw:
    """`function(*arrays)`, with gradients for the first `moving` arrays.

    It may be `roundings` of its dtype from the xla backend's float32 result, against the largest.
    """

    function: object
    arrays: tuple
    moving: int = 0
    roundings: float = 1
    is_rounded: bool = False  # Whether wider results are only as exact as the first operand.

    def __call__(self, *arrays):
        if not self.moving:
            return jax.tree.leaves(self.function(*arrays))
        out, pull_back = jax.vjp(
            lambda *xs: self.function(*xs, *arrays[self.moving :]), *arrays[: self.moving]
        )
        return [out, *pull_back((np.arange(out.size) % 5 - 2).reshape(out.shape).astype(out.dtype))]

    @functools.cached_property
    def _plain(self):
        return jax.jit(lambda *arrays: self(*arrays))

    def check(self, results, arrays):
        def wide(x):
            is_float = isinstance(x, np.ndarray) and x.dtype in FLOATS
            return np.nan_to_num(np.float32(x)) if is_float else x

        with jax.default_device(cpu := jax.devices("cpu")[0]), jtile.use_backend("xla"):
            expected = self._plain(*jax.device_put(list(map(wide, arrays)), cpu))
        for actual, wanted in zip(results, map(f64, expected), strict=True):
            dtype = self.arrays[0].dtype if self.is_rounded else actual.dtype
            step = float(jnp.finfo(dtype).eps) if dtype in FLOATS else 0
            bound = self.roundings * max(step, 4e-6 * bool(step)) * np.abs(wanted).max(initial=1e-2)
            np.testing.assert_allclose(f64(actual), wanted, atol=bound, rtol=0, equal_nan=False)


class Dice:
    def __init__(self, seed, scale, turn):
        """Sizes are at most `scale` times those asked for. Each `turn` has other values."""
        self.rng, self.scale = np.random.default_rng(seed), scale
        self.values = np.random.default_rng([turn, *seed])

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, most):
        """Log-uniform; half of the sizes are multiples of 8."""
        size = int(np.exp(self.rng.uniform(0, np.log(max(2, most * self.scale)))))
        return self.pick(size, -(-size // 8) * 8)

    def integers(self, shape, dtype):
        return self.values.integers(-2, 3, shape).astype(dtype)

    def normal(self, shape, dtype):
        return np.asarray(self.values.standard_normal(shape)).astype(dtype)

    def plan(self):
        split = self.pick(
            {}, {"stream_k": True}, {"split_k": 3}, {"cluster": (1, 1, 2)}, {"cluster": (2, 1, 1)}
        )
        tile = self.pick((64, 128, 64), (128, 64, 32), (24, 64, 64))
        team = self.pick({"warpgroups": (1, 1, 1)}, {"warpgroups": (2, 1, 1)})
        return self.pick(None, jtile.MatmulPlan(tile=tile, stages=self.pick(2, 3), **team, **split))


def matmul(dice):
    (m, n, k), dtype, plan = (dice.size(1500) for _ in range(3)), dice.pick(*FLOATS), dice.plan()
    flips, batch = (dice.pick(False, True), dice.pick(False, True)), dice.pick((), (), (3,))
    a, b = (
        dice.integers((*batch, *(m, k)[:: 1 - 2 * flips[0]]), dtype),
        dice.integers((k, n)[:: 1 - 2 * flips[1]], dtype),
    )
    activation = dice.pick(None, jax.nn.relu)

    def product(a, b, bias):
        options = dict(transpose_a=flips[0], transpose_b=flips[1], activation=activation, plan=plan)
        return jtile.matmul(a, b, bias=bias, **options)

    return Draw(product, (a, b, dice.integers(n, dtype)), dice.pick(0, 2))


def gated(dice):
    (m, n, k), dtype = (dice.size(1500) for _ in range(3)), dice.pick(*FLOATS)
    x, gate, up = (dice.integers(shape, dtype) for shape in ((m, k), (k, n), (k, n)))
    product = functools.partial(jtile.gated_matmul, activation=jax.nn.relu)
    return Draw(lambda x, *ws: product(x / 16, *ws), (x, gate, up), 3, 4)


def semiring(dice):
    (m, n, k), dtype = (dice.size(400) for _ in range(3)), dice.pick(np.int32, *FLOATS)
    product = functools.partial(jtile.matmul, semiring=dice.pick(jtile.MIN_PLUS, jtile.MAX_PLUS))
    return Draw(
        product,
        (dice.integers((m, k), dtype), dice.integers((k, n), dtype)),
        2 * (dtype == np.float32),
    )


def ragged(dice):
    (m, n, k), groups, dtype = (
        (dice.size(n) for n in (2000, 400, 400)),
        dice.size(30),
        dice.pick(*FLOATS),
    )
    sizes = dice.rng.multinomial(dice.rng.integers(m + 1), dice.rng.dirichlet(np.ones(groups) / 2))
    x, w = dice.integers((m, k), dtype), dice.integers((groups, k, n), dtype)
    x[sizes.sum() :], w[sizes == 0] = np.nan, np.nan
    return Draw(jtile.ragged_dot, (x, w, sizes.astype(np.int32)), dice.pick(0, 2))


def experts(dice):
    """Some choices are padding, and the routing is often far from even."""
    (t, h, i), e, dtype = map(dice.size, (1500, 300, 300)), dice.size(40), dice.pick(*FLOATS[:2])
    shares = dice.values.dirichlet(np.ones(e + 1) / dice.pick(1, 9))
    choices = np.int32(dice.values.choice(e + 1, (t, dice.pick(1, 2, 5)), p=shares) - 1)
    x, weights = dice.normal((t, h), dtype), dice.normal(choices.shape, np.float32)
    shapes = (e, h, i), (e, h, i), (e, i, h)
    matrices = [(dice.normal(own, np.float32) * own[1] ** -0.5).astype(dtype) for own in shapes]

    def mix(x, weights, w_gate, w_up, w_down, choices):
        return jtile.moe(x, choices, weights, w_gate, w_up, w_down)

    return Draw(mix, (x, weights, *matrices, choices), dice.pick(0, 5), 4, True)


def codes(dice):
    """The two backends may round a tie to different codes, which are a step apart."""
    format, steps = dice.pick(("int8", 127), ("fp8_e4m3", 13))
    x = dice.normal((dice.size(2000), dice.size(2000)), dice.pick(*FLOATS))
    options = dict(block=dice.pick(None, 128, (128, 128)), axis=dice.pick((-1,), (-2,), (-1, -2)))

    def rounded(x):
        return [jtile.dequantize(q).astype("f4") for q in jtile.quantize(x, format, **options)]

    return Draw(rounded, (x,), 0, 1 + 1 / steps / max(jnp.finfo(x.dtype).eps, 4e-6), True)


def quantized(dice):
    format = dice.pick("int8", "int4", "int2", "nf4", "fp8_e4m3", "mxfp8", "mxfp4", "nvfp4")
    block = None if "x" in format or format == "nvfp4" else dice.pick(None, 64, 128)
    m, n, k = dice.size(300), dice.size(1000), dice.size(2000)
    w = jtile.quantize(dice.normal((k, n), jnp.bfloat16), format, block=block)
    return Draw(jtile.matmul, (dice.normal((m, k), jnp.bfloat16), w), roundings=2)


def attention(dice):
    batch, t, heads, shared = dice.pick(1, 3), dice.size(700), dice.pick(1, 2), dice.pick(1, 3)
    size, dtype, is_causal = (
        dice.pick(32, 64, 80, 128, 256),
        dice.pick(*FLOATS[:2]),
        dice.pick(False, True),
    )
    s = t if is_causal else dice.size(700)
    q, k, v = (
        dice.normal((batch, n, h, size), dtype)
        for n, h in ((t, heads * shared), (s, heads), (s, heads))
    )
    lengths = dice.rng.integers(1, s + 1, batch).astype(np.int32)
    k[np.arange(s) >= lengths[:, None]] = v[np.arange(s) >= lengths[:, None]] = np.nan
    options = dict(
        is_causal=is_causal, local_window_size=dice.pick(None, (40, 7)), deterministic=True
    )

    def attend(q, k, v, lengths):
        return jtile.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, **options)

    return Draw(attend, (q, k, v, lengths), dice.pick(0, 3), roundings=4)


def functions(dice):
    """Attention under a function of tiles, documents and a learned bias, in one result with lse."""
    (b, heads), t, dtype = (dice.pick(1, 3) for _ in "bh"), dice.size(1500), dice.pick(*FLOATS[:2])
    q, k, v = (
        dice.normal((b, t, n, d), dtype) for d in [dice.pick(64, 128)] for n in (heads, 1, 1)
    )
    side, has_bias, has_documents = dice.pick(50, 128), *(dice.pick(False, True) for _ in "bd")
    tiles, ids = dice.integers((-(-t // side),) * 2, np.int32), dice.integers((b, t), np.int32)

    def attend(q, k, v, buckets, tiles, ids):
        def biased(x, b, h, i, j):
            return x + buckets[h, jnp.minimum(abs(i - j), 8)]

        out, lse = jtile.dot_product_attention(
            q, k, v, mask_mod=lambda b, h, i, j: tiles[i // side, j // side] > 0,
            score_mod=biased if has_bias else None, segment_ids=ids if has_documents else None,
            return_lse=True, deterministic=True,
        )  # fmt: skip
        return (out + jnp.maximum(lse, 0)[..., None] / 9).astype(q.dtype)

    arrays = q, k, v, dice.normal((heads, 9), np.float32), tiles, np.sort(ids)
    return Draw(attend, arrays, dice.pick(0, 3), 6)


def prompts(dice):
    """Prompts and single tokens in one batch, on two pools or a latent one."""
    b, width, page, dtype = dice.size(9), dice.size(30), dice.pick(16, 64), dice.pick(*FLOATS[:2])
    d, e, groups, heads = dice.pick((128, None, 2, 8), (576, 512, 1, 16), (576, 512, 1, 80))
    lengths = np.int32(dice.rng.integers(0, width * page + 1, b))
    counts = np.int32([min(n, dice.pick(0, 1, 1, 3, 200)) for n in lengths])
    table = np.int32(dice.values.permutation(b * width).reshape(b, width))
    pools = [dice.normal((groups, b * width, page, d), dtype) for _ in range(1 if e else 2)]

    def attend(q, table, lengths, counts, k, v=None):
        return jtile.paged_attention(q, k, v, table, lengths, query_lengths=counts, value_size=e)

    q = dice.normal((counts.sum() + 2, heads, d), dtype)
    return Draw(attend, (q, table, lengths, counts, *pools), roundings=3)


def paged(dice):
    batch, width, page, heads = (
        dice.size(12),
        dice.size(40),
        dice.pick(16, 64, 256),
        dice.pick(1, 2),
    )
    size, dtype = dice.pick(64, 128), dice.pick(*FLOATS[:2])
    table, lengths = (
        dice.rng.permutation(batch * width).reshape(batch, width),
        dice.rng.integers(0, width * page + 1, batch),
    )
    pools = [dice.normal((heads, batch * width, page, size), dtype) for _ in range(2)]
    for pool in pools:
        pool[:, table] = np.where(
            (np.arange(width * page) < lengths[:, None]).reshape(batch, width, page, 1),
            pool[:, table],
            np.nan,
        )
    q = dice.normal((batch, dice.pick(1, 3), heads * dice.pick(1, 4), size), dtype)
    return Draw(jtile.paged_attention, (q, *pools, np.int32(table), np.int32(lengths)), roundings=3)


def _shape(dice):
    long, short = dice.size(200000), dice.size(300)
    shape = [long, max(1, min(short, 2**22 // long)), dice.pick(1, 1, 5)]
    return tuple(dice.rng.permutation(shape).tolist())


def norms(dice):
    x, name = (
        dice.normal(_shape(dice), dice.pick(*FLOATS)),
        dice.pick("softmax", "rms_norm", "layer_norm"),
    )
    if name == "softmax":
        return Draw(
            functools.partial(jtile.softmax, axis=dice.pick(0, 1, 2)), (x,), dice.pick(0, 1), 4
        )
    norm = functools.partial(getattr(jtile, name), epsilon=0.01)
    return Draw(norm, (x, dice.normal(x.shape[-1], np.float32)), dice.pick(0, 2), 8)


def reductions(dice):
    x, axis = (
        dice.integers(_shape(dice), dice.pick(np.int32, jnp.bfloat16, np.float32)),
        dice.pick(0, 1, 2),
    )
    k = min(x.shape[axis], dice.size(20))
    function = dice.pick(
        functools.partial(
            jtile.reduce, monoid=dice.pick(jtile.SUM, jtile.MAX), axis=dice.pick(axis, (0, 2), None)
        ),
        functools.partial(dice.pick(jtile.argmax, jtile.argmin), axis=dice.pick(axis, None)),
        functools.partial(jtile.top_k, k=k, axis=axis),
    )
    return Draw(function, (x,))


def recurrence(dice):
    shape, dtype = _shape(dice), dice.pick(*FLOATS)
    a, b = np.tanh(dice.normal(shape, np.float32)).astype(dtype), dice.normal(shape, dtype)
    return Draw(
        functools.partial(jtile.linear_recurrence, axis=dice.pick(0, 1, 2)),
        (a, b),
        dice.pick(0, 2),
        4,
    )


def chunked(dice):
    """The delta rule or scalar decay. A few heads of a long sequence are cut into runs."""
    b, t, h, group = dice.pick(1, 3), dice.size(5000), dice.pick(1, 2, 12), dice.pick(1, 2, 3)
    dtype, dk, dv = dice.pick(*FLOATS[:2]), 8 + dice.size(112), dice.size(256)
    q, k, v = (dice.normal((b, t, *x), dtype) for x in ((h, dk), (h, dk), (h * group, dv)))
    g, beta = (np.exp(dice.normal((b, t, h * group), np.float32)) for _ in range(2))
    call, gates = dice.pick(
        (jtile.gated_delta_rule, (-g / 99, beta / (1 + beta))), (jtile.linear_attention, (-g / 9,))
    )
    ids = dice.pick(None, np.sort(dice.integers((b, t), np.int32)))
    function = functools.partial(call, segment_ids=ids, normalize_qk=True)
    return Draw(function, (q, k, v, *gates), dice.pick(0, 3 + len(gates)), 4, True)


def decoding(dice):
    """Rotated keys go into pages, of which some tokens have none."""
    b, t, heads, pairs = dice.pick(1, 3), dice.size(900), dice.size(12), dice.size(64)
    dtype, d, pages = dice.pick(*FLOATS), 2 * pairs + dice.pick(0, 0, 5, 32), -(-t // 16)
    table = dice.rng.permutation(np.arange(-1, b * pages - 1, dtype=np.int32)).reshape(b, pages)
    positions = np.arange(t, dtype=np.int32) - dice.rng.integers(0, 9, (b, 1), np.int32)
    options = {"frequencies": dice.normal(pairs, np.float32), "interleaved": dice.pick(False, True)}

    def write(x, pool):
        return jtile.write_pages(pool, jtile.rope(x, positions, **options), table, positions)

    def write_qkv(x, pool):
        qkv = jnp.concatenate([x, -x, x[::-1]], 2)
        q, pools = jtile.write_qkv((pool, -pool), qkv, table, positions, **options)
        return jnp.concatenate([each.reshape(-1, d) for each in (q, *pools)])

    x, pool = dice.normal((b, t, heads, d), dtype), dice.normal((heads, b * pages, 16, d), dtype)
    return Draw(dice.pick(write, write_qkv), (x, pool), dice.pick(0, 1), 2)


def sampling(dice):
    """Both backends draw the same token. Whole logits keep `top_p` away from any near tie."""
    logits = dice.integers((dice.size(40), dice.size(150000)), dice.pick(*FLOATS))
    options = dict(top_k=dice.pick(None, 1, 50, 3000), temperature=dice.pick(0.0, 1.0))

    def drawn(logits, seed):
        return jtile.sample(jax.random.key(seed[0]), logits, **options, top_p=0.8137)

    return Draw(drawn, (logits, dice.integers(1, np.int32)))


def loss(dice):
    t, h, v, dtype = dice.size(900), dice.size(300), dice.size(3000), dice.pick(*FLOATS)
    labels, transpose_w = dice.rng.integers(-v // 8, v, t, np.int32), dice.pick(False, True)
    function = functools.partial(
        jtile.linear_cross_entropy,
        labels=labels,
        transpose_w=transpose_w,
        reduction=dice.pick(None, "sum"),
        label_smoothing=dice.pick(0, 0, 0.1),
        logits_soft_cap=dice.pick(None, None, 3.0),
    )
    w = (dice.normal((v, h) if transpose_w else (h, v), np.float32) * h**-0.5).astype(dtype)
    # Products of float32 round their factors to tf32, which has the fraction of a float16.
    roundings = 2**-10 / 4e-6 if dtype == np.float32 else 1
    return Draw(function, (dice.normal((t, h), dtype), w), dice.pick(0, 2), 4 * roundings, True)


def _spatial(dice, rank, *options):
    return tuple(dice.pick(*options) for _ in range(rank))


def convolution(dice):
    rank, dtype = dice.pick(1, 2, 2, 3), dice.pick(*FLOATS)
    groups, c, n = dice.pick(
        (1, dice.size(200), dice.size(200)),
        (2, dice.size(70), dice.size(70)),
        (dice.size(99), 1, 1),
    )
    sizes = [4 + dice.size(900 ** (1 / rank)) for _ in range(rank)]
    x, w = (dice.pick(1, 3), *sizes, groups * c), (*_spatial(dice, rank, 1, 2, 3), c, groups * n)
    image = "N" + "DHW"[-rank:] + "C"
    function = functools.partial(
        jtile.conv_general_dilated,
        window_strides=_spatial(dice, rank, 1, 1, 2),
        padding=_spatial(dice, rank, (0, 0), (1, 1), (2, 0)),
        lhs_dilation=_spatial(dice, rank, 1, 1, 2),
        rhs_dilation=_spatial(dice, rank, 1, 1, 2),
        dimension_numbers=(image, image[1:-1] + "IO", image),
        feature_group_count=groups,
    )
    return Draw(function, (dice.integers(x, dtype), dice.integers(w, dtype)), dice.pick(0, 2))


def images(dice):
    rank = dice.pick(1, 2, 2, 3)
    sizes, other = ([2 + dice.size(4000 ** (1 / rank)) for _ in range(rank)] for _ in range(2))
    x = dice.normal((2, *sizes, dice.size(70)), dice.pick(*FLOATS))
    window = dict(
        window_shape=_spatial(dice, rank, 1, 2, 3),
        strides=_spatial(dice, rank, 1, 2, 3),
        padding=dice.pick("SAME", "VALID"),
    )
    function = dice.pick(
        functools.partial(jtile.max_pool, **window),
        functools.partial(jtile.avg_pool, **window, count_include_pad=dice.pick(False, True)),
        functools.partial(
            jtile.resize, shape=(2, *other, x.shape[-1]), method=dice.pick("linear", "cubic")
        ),
    )
    # jax.image places its pixels in float32, which moves a weight by about 1e-7 of the axis.
    return Draw(
        function,
        (x,),
        dice.pick(0, 1),
        1 if x.itemsize == 2 and "shape" not in function.keywords else 2 + 100 * (x.itemsize > 2),
    )


FAMILIES = {
    family.__name__: family
    for family in (
        matmul,
        gated,
        semiring,
        ragged,
        experts,
        codes,
        quantized,
        attention,
        functions,
        prompts,
        paged,
        norms,
        reductions,
        recurrence,
        chunked,
        decoding,
        sampling,
        loss,
        convolution,
        images,
    )
}


def draw(family, seed, scale=1, turn=0):
    return FAMILIES[family](Dice([seed, *family.encode()], scale, turn))
