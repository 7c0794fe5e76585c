"""Whatever the interpreter runs also runs on Hopper, in any layout."""

import contextlib
import functools
import io
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import bodies, harness
from tests.harness import assert_equal, f64, integers, running_on
from tests.kernels import K, M, N

HOPPER = harness.BACKENDS[-1]
WGMMA = jtile.Levels.leaf({M: 64, N: 128, K: 64}).warpgroups({M: 2}).walk_every(K, stages=4)
LANES = jtile.Levels.leaf({M: 2, N: 4}).lanes({M: 4, N: 8}).warps({M: 4})


def after_a_product(body, levels=None):
    @jtile.kernel(levels or WGMMA.blocks(M, N), a=(M, K), b=(K, N), out=(M, N))
    def kernel(a, b, out):
        acc = out.accumulator(a, b)
        jtile.pipelined(a, b)(acc.mma)
        out.store(body(acc.value))

    return kernel


ORDINARY = {
    "a column maximum": lambda x: x - x.max(0, keepdims=True),
    "cumsum along rows": lambda x: jnp.cumsum(x, 1),
    "cumsum down columns": lambda x: jnp.cumsum(x, 0),
    "argmin": lambda x: x + jnp.argmin(x, 1, keepdims=True),
    "any": lambda x: jnp.where((x > 9).any(0), x, 0),
    "split": lambda x: jnp.concatenate(jnp.split(x, 2, 1)[::-1], 1),
    "a roll by one": lambda x: jnp.roll(x, 1, 1),
    "a roll of rows": lambda x: jnp.roll(x, 1, 0),
    "fori_loop": lambda x: lax.fori_loop(0, 3, lambda i, x: x + x.max(1, keepdims=True) * i, x),
    "a transpose": lambda x: x.T.reshape(x.shape),
    "a reshape": lambda x: x.reshape(64, 16, 8).swapaxes(1, 2).reshape(x.shape),
}
UNUSUAL = {
    "an empty slice": lambda x: x + x[:, :0].sum() + x[:0].prod(0) + (x[:0] > 0).any(),
    "bytes of a word": lambda x: lax.bitcast_convert_type(x, jnp.uint8)[..., 3],
    "a word of halves": lambda x: (
        lax.bitcast_convert_type(jnp.stack([x, -x], -1).astype("f2"), "i4") >> 8
    ),
    "updates": lambda x: x.at[:, 0].set(1).at[:8].add(x[8:16]).at[2:4, 3:9].multiply(2),
    "run-time places": lambda x: lax.fori_loop(
        0, 3, lambda i, y: y.at[i * 20].max(jnp.take(x, i * 20, 0, fill_value=-1)), x
    ),
    "products": lambda x: (
        jnp.cumprod(jnp.sign(x + 0.5), 0) + jnp.sign(x + 0.5).prod(1, keepdims=True)
    ),
    "a running logsumexp": lambda x: jnp.round(lax.cumlogsumexp(100 * x, 1, reverse=True) / 100),
    "exclusive or": lambda x: lax.reduce_xor(x.astype(jnp.int32), (0,)) + x,
    "a gradient": jax.grad(lambda x: (x * x).sum()),
}


class BodiesTest(parameterized.TestCase):
    @parameterized.parameters(*range(24 if harness.IS_QUICK else 48), 63, 106, 345)
    def test_a_random_body_in_a_random_layout_equals_the_interpreters(self, seed):
        bodies.case(seed).check(HOPPER)

    @parameterized.parameters(range(0, 48, 5))
    def test_the_interpreter_equals_plain_jax(self, seed):
        case = bodies.case(seed)
        kernel, inputs = case.kernel()
        assert_equal(
            kernel(*inputs, backend="interpret"), list(map(jax.jit(case.body), case.tiles))
        )

    @parameterized.parameters(*ORDINARY)
    @harness.needs_compiler
    def test_an_ordinary_body_after_a_product_spills_nothing(self, name):
        harness.compiled(
            after_a_product(ORDINARY[name]), *[integers((256, 256))] * 2, disassemble=False
        )

    @parameterized.parameters(*UNUSUAL)
    def test_an_unusual_body_equals_plain_jax(self, name):
        kernel = jtile.kernel(LANES.blocks(M, N), x=(M, N), out=(M, N))
        x = integers((32, 32), jnp.float32)
        with running_on(HOPPER):
            out = kernel(lambda x, out: out.store(UNUSUAL[name](x.load())))(x)
        assert_equal(out, jax.jit(UNUSUAL[name])(x))

    def test_a_conversion_takes_more_rounds_where_stages_leave_little_room(self):
        levels = jtile.Levels.leaf({M: 64, N: 64, K: 64}).walk_every(K, stages=13).blocks(M, N)
        a, b = integers((64, 64)), integers((64, 64), seed=1)
        with running_on(HOPPER):
            out = after_a_product(lambda x: x[::-1], levels)(a, b, out=jnp.float32)
        assert_equal(out, (f64(a) @ f64(b))[::-1])

    @harness.on_every_backend
    def test_a_loop_may_hold_products(self, backend):
        @jtile.kernel(
            jtile.Levels.leaf({M: 64, N: 64}).blocks(M, N), a=(M, K), b=(K, N), out=(M, N)
        )
        def repeated(a, b, out):
            a, b, acc = a.resident(), b.resident(), jtile.accumulator(M, N)
            lax.fori_loop(0, 3, lambda i, _: (acc.scale(i + 1.0), acc.mma(a, b))[0], None)
            acc.drain_into(out)

        a, b = integers((70, 32)), integers((32, 64))
        with running_on(backend):
            assert_equal(repeated(a, b, out=jnp.float32), 10 * f64(a) @ f64(b))

    @harness.on_every_backend
    def test_tiles_of_rank_three_and_of_any_size_are_loaded_and_stored(self, backend):
        @jtile.kernel(jtile.Levels.leaf({M: 5}).blocks(M), x=(M, K, N), out=(N, M, K), peak=(M, K))
        def moved(x, out, peak):
            out.store(x.load(), M, K, N)
            peak.store(x.load().max(2))

        x = integers((7, 3, 10))
        with running_on(backend):
            out, peak = moved(x)
        assert_equal(out, x.transpose(2, 0, 1))
        assert_equal(peak, x.max(2))

    def test_a_bitcast_between_integers_changes_their_sign(self):
        @jtile.kernel(LANES.blocks(M, N), x=(M, N), out=(M, N))
        def largest(x, out):
            out.store(lax.bitcast_convert_type(x.load(), jnp.uint32).max(1, keepdims=True))

        x = integers((32, 32), jnp.int32)
        with running_on(HOPPER):
            out = largest(x, out=jnp.uint32)
        np.testing.assert_array_equal(out[:, 0], x.view(np.uint32).max(1))

    @parameterized.parameters(jnp.int8, jnp.uint8, jnp.int16)
    def test_narrow_integers_wrap_and_shift_as_in_jax(self, dtype):
        def body(x):
            x = x.astype(jnp.int32).astype(dtype) * 37
            x += lax.broadcasted_iota(jnp.int32, x.shape, 1).astype(dtype) % 2
            return lax.shift_right_logical(x, dtype(2)) ^ lax.shift_right_arithmetic(x, dtype(5))

        a, b = integers((128, 64)), integers((64, 128))
        with running_on(HOPPER):
            out = after_a_product(body)(a, b, out=jnp.int32)
        assert_equal(out, body(jnp.float32(a) @ jnp.float32(b)))

    def test_a_scalar_of_fp8_is_loaded(self):
        @jtile.kernel(jtile.Levels.leaf({M: 64, N: 64}).blocks(M, N), s=(), x=(M, N), out=(M, N))
        def scaled(s, x, out):
            out.store(x.load() * s.load().astype(x.dtype))

        x = integers((64, 64))
        with running_on(HOPPER):
            assert_equal(scaled(jnp.float8_e4m3fn(-1.5), x, out=x.dtype), -1.5 * f64(x))


class ReducersTest(parameterized.TestCase):
    @harness.cases(
        dict(levels=WGMMA.blocks(M, N)),
        dict(levels=WGMMA.cluster({M: 2}).blocks(M, N, persistent=True)),
        dict(
            levels=jtile.Levels.leaf({M: 64, N: 32, K: 64})
            .walk_every(K)
            .warpgroups({N: 2})
            .blocks(M, N)
        ),
        dict(levels=jtile.Levels.leaf({M: 24, N: 64, K: 64}).walk_every(K).blocks(M, N)),
    )
    def test_any_monoid_beside_wgmma_merges_across_every_level(self, backend, levels):
        @jtile.kernel(levels, a=(M, K), b=(K, N), sums=N, least=M, place=M, peak=())
        def folded(a, b, sums, least, place, peak):
            acc = jtile.accumulator(M, N)
            jtile.pipelined(a, b)(acc.mma)
            for outs, monoid, value in (
                ([sums], jtile.SUM, acc.value),
                ([least, place], jtile.ARGMIN, (acc.value, jtile.coordinates(M, N)[1])),
                ([peak], jtile.MAX, acc.value - 1000),
            ):
                reducer = outs[0].reducer(monoid, (M, N))
                reducer.add(value)
                reducer.drain_into(outs)

        a, b, types = (
            integers((140, 64)),
            integers((64, 136)),
            dict.fromkeys(["sums", "least", "peak"], "f4"),
        )
        with running_on(backend):
            actual = folded(a, b, place=jnp.int32, **types)
        y = f64(a) @ f64(b)
        for pair in zip(actual, (y.sum(0), y.min(1), y.argmin(1), y.max() - 1000), strict=True):
            assert_equal(*pair)


class ToolsTest(parameterized.TestCase):
    def test_the_interpreter_warns_once_in_hoppers_words(self):
        kernel, x = after_a_product(jnp.sort), integers((128, 128))
        with self.assertRaisesRegex(
            NotImplementedError, "'sort', for sort at bodies_test.py"
        ) as refusal:
            jax.eval_shape(functools.partial(kernel, backend="hopper"), x, x)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            out = kernel(x, x, backend="interpret", out=jnp.float32)
            kernel(x[:64], x, backend="interpret")
        assert_equal(out, np.sort(f64(x) @ f64(x)))
        (warning,) = (each for each in caught if "sort" in str(each.message))
        self.assertStartsWith(str(warning.message), str(refusal.exception).splitlines()[0])

    @parameterized.parameters(LANES.blocks(M, N), jtile.Levels.leaf({M: 64, N: 8}).blocks(M, N))
    def test_a_body_prints(self, levels):
        @jtile.kernel(levels, x=(M, N), out=(M, N))
        def printing(x, out):
            jax.debug.print(
                "from {}, {name} {:.1f}%", jtile.span(M)[0], x.load()[1, :3], name="row"
            )
            out.store(x.load())

        x = np.arange(32 * 8, dtype=np.float32).reshape(32, 8)
        if harness.HAS_COMPILER:
            self.assertIn("vprintf", harness.compiled(printing, x, may_spill=256)[0].ptx)
        with self.subTest("interpreted"), contextlib.redirect_stdout(io.StringIO()) as printed:
            plain = jtile.kernel(levels, x=(M, N), out=(M, N))(
                lambda x, out: (
                    jax.debug.print("row {}", x.load()[1, :3], ordered=True),
                    out.store(0),
                )[0]
            )
            plain(x, backend="interpret").block_until_ready()
            jax.effects_barrier()
            self.assertEqual(printed.getvalue(), "row [ 8.  9. 10.]\n")
        with harness.captured_stdout() as printed, running_on(HOPPER, may_spill=256):
            assert_equal(printing(x), x)
        lines = [f"from 0, row {8 + n}.0% at [{n}]" for n in range(3)]
        self.assertCountEqual(printed[0].splitlines(), lines)

    @harness.needs_compiler
    def test_explain_gives_the_plan_the_registers_and_the_code(self):
        kernel, x = after_a_product(lambda x: jnp.roll(x, 1, (0, 1))), integers((256, 256))
        folder = self.enter_context(tempfile.TemporaryDirectory())
        with jtile.use_backend("hopper"):
            report = harness.explained(kernel, x, x, in_detail=True, assembly=folder)
        for line in (
            "ring of 4: a 128x64 by TMA",
            "by shuffles",
            "through shared memory",
            "0 bytes spilled",
        ):
            self.assertIn(line, report)
        for suffix, word in (("ptx", "wgmma.mma_async"), ("sass", "HGMMA")):
            with open(f"{folder}/1_kernel.{suffix}") as file:
                self.assertIn(word, file.read())

    @harness.needs_compiler
    def test_explain_says_which_stages_consumers_change(self):
        @jtile.kernel(WGMMA.blocks(M, N), a=(M, K), b=(K, N), out=(M, N))
        def kernel(a, b, out):
            acc = out.accumulator(a, b)
            jtile.pipelined(a.map(jnp.abs), b.within(K, 0, 100))(acc.mma)
            acc.drain_into(out)

        with jtile.use_backend("hopper"):
            report = harness.explained(kernel, *[integers((256, 256))] * 2, in_detail=True)
        self.assertIn("a: consumers rewrite it in shared memory, at every step", report)
        self.assertIn("b: consumers clear rows of it in shared memory, where a bound cuts", report)


if __name__ == "__main__":
    absltest.main()
