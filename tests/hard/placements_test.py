"""Every family of kernels wherever XLA may put it: in loops, in branches, on slices, in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import harness, kernels
from tests.hard.draws import Draw
from tests.harness import KERNEL, integers

# XLA passes a slice in place only if its size is a multiple of 256 bytes, as all of these are.
X, W, IMAGE = integers((256, 128)), integers((128, 128), seed=1), integers((2, 8, 16, 64))
HEADS, POOL = integers((1, 128, 2, 128), bound=1), integers((2, 64, 16, 64))
STREAM_K = jtile.MatmulPlan(tile=(64, 64, 32), warpgroups=(1, 1, 1), stream_k=True)
CONVOLVE = functools.partial(
    jtile.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
)


def keeping(x, w, start):
    """A user's kernel, whose output starts from an array and keeps its last rows."""
    return kernels.bounded_gemm(np.int32([(0, 200), (0, 128), (0, 128)]), x, w, out=start)


def routed(x, *matrices):
    choices = jnp.arange(2 * len(x)).reshape(-1, 2) % 5
    return jtile.moe(x, choices, jnp.full(choices.shape, 2**-8), *matrices)


def summed(q, k, v):
    """Two key tiles add to the queries' gradient in any order, which for two is the same sum."""
    return jtile.dot_product_attention(q, k, v, scale=2**-5)


FAMILIES = {
    "matmul": lambda: Draw(lambda x, w, b: jtile.matmul(x, w, bias=b), (X, W, W[0]), 2),
    "stream_k": lambda: Draw(functools.partial(jtile.matmul, plan=STREAM_K), (X, W)),
    "semiring": lambda: Draw(functools.partial(jtile.matmul, semiring=jtile.MIN_PLUS), (X, W)),
    "ragged": lambda: Draw(
        jtile.ragged_dot, (X, integers((64, 128, 128)), np.arange(64, dtype=np.int32) % 8), 2
    ),
    "experts": lambda: Draw(routed, (X, *(integers((4, 128, 128), seed=n) for n in range(3))), 4),
    "quantized": lambda: Draw(jtile.matmul, (X, jtile.quantize(W, "int4", block=32))),
    "attention": lambda: Draw(summed, (HEADS, -HEADS, HEADS[:, ::-1]), 3),
    "paged": lambda: Draw(
        jtile.paged_attention,
        (POOL[:1, 0], POOL, -POOL, np.arange(64, dtype=np.int32)[None], np.int32([1000])),
    ),
    "norms": lambda: Draw(jtile.layer_norm, (X, W[0], W[1]), 3),
    "reductions": lambda: Draw(lambda x: (jtile.top_k(x, 2), jtile.reduce(x, jtile.MAX, 0)), (X,)),
    "recurrence": lambda: Draw(
        functools.partial(jtile.linear_recurrence, axis=0), (X / X.dtype.type(4), X), 2
    ),
    "delta_rule": lambda: Draw(
        functools.partial(jtile.gated_delta_rule, normalize_qk=True),
        (HEADS, -HEADS, HEADS[:, ::-1], -abs(HEADS[..., 0]), abs(HEADS[..., 1])),
        5,
    ),
    "convolution": lambda: Draw(CONVOLVE, (IMAGE, integers((3, 3, 64, 64))), 2),
    "images": lambda: Draw(lambda x: jtile.max_pool(x, (2, 2), padding="SAME"), (IMAGE,), 1),
    "own_kernel": lambda: Draw(keeping, (X, W, -X)),
}
GAP = 3  # Elements, which no dtype makes a multiple of 256 bytes.


def twice(x):
    """A flat array that has `x` twice, each time after a gap."""
    return np.tile(np.concatenate([np.zeros(GAP, x.dtype), np.ravel(x)]), 2)


def placed(call, types, leaves, stacks, flats, blanks, count):
    """Yields the results of `call` from each place. `count` is 2, but only at run time."""

    def read(turn):
        pairs = zip(flats, leaves, strict=True)
        return [
            lax.dynamic_slice(flat, [GAP + turn * (GAP + x.size)], [x.size]).reshape(x.shape)
            for flat, x in pairs
        ]

    def write(turn, blanks):
        pairs = zip(blanks, call(*read(turn)), strict=True)
        return [
            lax.dynamic_update_slice(b, x.ravel(), [GAP + turn * (GAP + x.size)]) for b, x in pairs
        ]

    def in_place(turn, stacks):
        """The first result goes over the operand that it is made from, if it fits there."""
        first, *_ = call(*(stack[turn] for stack in stacks))
        return [stacks[0].at[turn].set(first), *stacks[1:]]

    zeros = [jnp.zeros(x.shape, x.dtype) for x in types]
    yield "on a slice", call(*read(1))
    yield "into a slice", write(0, blanks[0])
    yield "sliding", lax.fori_loop(0, 2, write, blanks[1])
    yield "scan", lax.scan(lambda _, xs: (None, call(*xs)), None, stacks[0])[1]
    step = lambda state: (state[0] + 1, call(*(stack[state[0]] for stack in stacks[0])))  # noqa: E731
    yield "while_loop", lax.while_loop(lambda state: state[0] < count, step, (0, zeros))[1]
    yield "cond", lax.cond(count > 1, lambda: call(*read(0)), lambda: zeros)
    if (types[0].shape, types[0].dtype) == (leaves[0].shape, leaves[0].dtype):
        yield "in place", lax.fori_loop(0, 2, in_place, stacks[1])[:1]
    yield "donated", call(*leaves)


@harness.needs_hopper
class PlacementsTest(parameterized.TestCase):
    @parameterized.named_parameters((f"_{name}", name) for name in FAMILIES)
    def test_a_call_gives_the_same_bits_wherever_it_stands(self, family):
        drawn = FAMILIES[family]()
        leaves, tree = jax.tree.flatten(jax.device_get(drawn.arrays))

        def call(*leaves):
            return drawn(*tree.unflatten(leaves))

        @functools.partial(jax.jit, donate_argnums=(0, 1, 3))
        def everywhere(*arguments):
            return dict(placed(call, expected, *arguments))

        with jtile.use_backend(KERNEL):
            expected = jax.device_get(jax.jit(call)(*leaves))
            stacks = [[np.stack([x, x]) for x in leaves]] * 2
            blanks = [[twice(np.zeros_like(x)) for x in expected]] * 2
            arguments = jax.tree.map(jnp.array, (leaves, stacks, list(map(twice, leaves)), blanks))
            results = everywhere(*arguments, 2)
        for place, arrays in results.items():
            for actual, x in zip(arrays, expected, strict=False):
                if place in ("into a slice", "sliding"):
                    x = twice(x)
                    x[len(x) // 2 :] *= place == "sliding"
                x = np.broadcast_to(x, actual.shape)
                np.testing.assert_array_equal(harness.f64(actual), harness.f64(x), place)


if __name__ == "__main__":
    absltest.main()
