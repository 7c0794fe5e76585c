"""Default plans fit the GPU at the sizes of real models, which are too large to interpret."""

import contextlib
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jtile
import jtile.nn

CONVOLVE = functools.partial(
    jtile.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
)


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def indices(*shape):
    return array(*shape, dtype=jnp.int32)


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, least, most, step=None):
        step = step or self.pick(1, 8, 128, 128)
        return -(-int(np.exp(self.rng.uniform(np.log(least), np.log(most)))) // step) * step


# Each family gives a function, the arguments that have gradients, and the others.


def moe(t, h, i, e, k):
    def run(x, weights, *rest):
        return jtile.moe(x, rest[-1], weights, *rest[:-1])

    return run, [array(t, h), array(t, k), *[array(e, h, i)] * 2, array(e, i, h)], [indices(t, k)]


def experts(dice):
    sizes = dice.size(1, 2e6), dice.size(32, 8192), dice.size(32, 8192)
    return moe(*sizes, dice.pick(2, 8, 64, 256), dice.pick(1, 2, 8))


def convolution(dice):
    b, side, c, n = dice.size(1, 128), dice.size(4, 128), dice.size(8, 1024), dice.size(8, 1024)
    return CONVOLVE, [array(b, side, side, c), array(3, 3, c, n)], []


def gated(dice):
    t, h, i = dice.size(1, 1e5), dice.size(8, 8192), dice.size(8, 3e4)
    run = functools.partial(jtile.gated_matmul, activation=jax.nn.silu)
    return run, [array(t, h), array(h, i), array(h, i)], []


def ragged(dice):
    t, h, i, e = dice.size(1, 1e6), dice.size(8, 8192), dice.size(8, 3e4), dice.size(1, 256)
    dtype = dice.pick(jnp.bfloat16, jnp.float32)
    return jtile.ragged_dot, [array(t, h, dtype=dtype), array(e, h, i, dtype=dtype)], [indices(e)]


def quantized(dice):
    t, h, i = dice.size(1, 2e4), dice.size(128, 2e4, 128), dice.size(8, 1e5)
    format, block = dice.pick(("int4", 128), ("int4", 32), ("int8", None), ("mxfp4", None))
    w = jax.eval_shape(lambda w: jtile.quantize(w, format, block=block), array(h, i))
    return jtile.matmul, [array(t, h)], [w]


def fp8(dice):
    recipe = dice.pick(True, "block")
    t, h, i = (dice.size(32, n, 128 * (recipe == "block")) for n in (1e5, 8192, 2e4))
    options = {"fp8": recipe, "param_dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: jtile.nn.GatedMLP(h, i, **options, rngs=nnx.Rngs(0)))
    return lambda layer, x: layer(x), [layer, array(t, h)], []


def loss(dice):
    t, h, v = dice.size(1, 1e5), dice.size(32, 8192), dice.size(8, 26e4)
    dtype, reduction = dice.pick(jnp.bfloat16, jnp.float16, jnp.float32), dice.pick("mean", None)
    run = functools.partial(jtile.linear_cross_entropy, reduction=reduction)
    return run, [array(t, h, dtype=dtype), array(h, v, dtype=dtype)], [indices(t)]


def attention(dice):
    b, t, groups, d = dice.size(1, 64, 1), dice.size(1, 1e5), dice.pick(1, 8), dice.size(16, 256, 8)
    q, k = array(b, t, groups * dice.pick(1, 4, 7), d), array(b, t, groups, d)
    options = {"is_causal": dice.pick(False, True), "deterministic": dice.pick(False, True)}
    return functools.partial(jtile.dot_product_attention, **options), [q, k, k], []


def paged(dice):
    b, t, page, groups = dice.size(1, 256, 1), dice.pick(1, 1, 4, 500), dice.pick(16, 64, 256), 2
    d, e = dice.pick((64, None), (128, None), (256, None), (576, 512))
    q, pool = array(b, t, groups * dice.size(1, 64, 1), d), array(groups, 4096, page, d)
    rest = [q, pool, None if e else pool, indices(b, dice.size(1, 2000)), indices(b)]
    return functools.partial(jtile.paged_attention, value_size=e), [], rest


def norm(dice):
    t, h = dice.size(1, 1e6), dice.size(1, 2e5)
    return jtile.layer_norm, [array(t, h), array(h), array(h)], []


FAMILIES = (experts, convolution, gated, ragged, quantized, fp8, loss, attention, paged, norm)


def with_gradients(function, moving, fixed):
    """The forward pass alone, and then with its gradients; and the arguments."""

    def both(moving, fixed):
        def total(moving):
            return function(*moving, *fixed).astype(jnp.float32).sum()

        return total(moving), jax.grad(total)(moving)

    return both, moving, fixed


class SizesTest(parameterized.TestCase):
    def check(self, call):
        with jtile.use_backend("hopper"), contextlib.redirect_stdout(io.StringIO()) as printed:
            jtile.explain(*with_gradients(*call))
        self.assertIn("backend: hopper", printed.getvalue())
        self.assertIn("waves: ", printed.getvalue())

    @parameterized.named_parameters(
        (f"_{family.__name__}_{seed}", family, seed) for family in FAMILIES for seed in range(6)
    )
    def test_random_sizes(self, family, seed):
        self.check(family(Dice(seed)))

    def test_the_largest_tiles_fit_beside_a_filler_that_gathers(self):
        self.check(moe(62464, 256, 128, 8, 2))
        self.check((CONVOLVE, [array(128, 40, 40, 128), array(3, 3, 128, 31)], []))


if __name__ == "__main__":
    absltest.main()
