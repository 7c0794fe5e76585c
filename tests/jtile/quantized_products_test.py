import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from jtile import QuantizedArray
from jtile._products import numerics
from jtile._quantized import formats
from tests import harness, kernels
from tests.harness import assert_equal, by_rows, f64, integers, normal, running_on

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def exact(shape, format, block=None, axis=-2, zeros=False, dtype=BF16, seed=0):
    """Random codes under scales that are powers of two and differ by block, so sums are exact."""
    rng, code = np.random.default_rng([seed, *shape]), formats.FORMATS[format].code
    values = (
        rng.integers(0, 16, shape)
        if format == "nf4"
        else rng.choice(code.numbers or range(-4, 5), shape)
    )
    like = jax.eval_shape(lambda: jtile.quantize(jnp.zeros(shape), format, block=block, axis=axis))
    blocks = formats.scales_shape(shape, like.block)
    return QuantizedArray.from_values(
        values,
        (2.0 ** rng.integers(-2, 2, blocks)).astype(dtype),
        format,
        block=block,
        axis=axis,
        zero_points=rng.integers(-2, 2, blocks) if zeros else None,
        tensor_scale=2.0 ** rng.integers(-2, 2, (*shape[:-2], 1, 1)) if format == "nvfp4" else None,
        signed=True,
        dtype=dtype,
    )


def dense(q):
    return f64(jtile.dequantize(q))


def assert_close(actual, expected):
    np.testing.assert_allclose(f64(actual), expected, atol=2**-7 * np.abs(expected).max())


WEIGHTS = (
    dict(format="int4", block=128),
    dict(format="int4", block=32, zeros=True, dtype=F16),
    dict(format="int2", block=64, dtype=F32),
    dict(format="nf4", block=64),
    dict(format="mxfp4"),
    dict(format="nvfp4"),
    dict(format="int8"),
    dict(format="fp8_e4m3", block=(128, 128)),
    *(
        dict(format="int4"),
        dict(format="int4", block=(None, None)),
        dict(format="int4", block=24),
        dict(format="int4", block=(16, 8), dtype=F32),
        dict(format="int2", block=16, zeros=True),
        dict(format="int8", block=64, zeros=True),
        dict(format="nf4", block=64, dtype=F16),
        dict(format="mxfp4", dtype=F16),
        dict(format="nvfp4", dtype=F32),
        dict(format="mxfp8"),
        dict(format="fp8_e5m2", block=64, dtype=F16),
    )
    * harness.ON_HOPPER,
)


class QuantizedWeightsTest(parameterized.TestCase):
    @harness.cases(*WEIGHTS)
    def test_a_product_and_its_gradient_are_those_of_the_dequantised_weights(self, backend, **kind):
        w = exact((200, 136), **kind)
        x, dy = integers((5, 200), w.dtype), integers((5, 136), w.dtype)
        with running_on(backend):
            y, pull_back = jax.vjp(lambda x: jtile.matmul(x, w), x)
            (dx,) = pull_back(dy)
        check = assert_close if w.format == "nf4" else assert_equal
        check(y, f64(x) @ dense(w))
        check(dx, f64(dy) @ dense(w).T)

    @harness.cases(
        dict(plan=dict(tile=(8, 64, 64), warpgroups=(1, 2, 2))),
        dict(plan=dict(tile=(16, 128, 64), warpgroups=(1, 1, 1), split_k=4)),
        dict(plan=dict(tile=(64, 64, 256), warpgroups=(1, 2, 1), stages=2, cluster=(2, 1, 1))),
    )
    def test_a_split_may_be_narrower_than_a_block(self, backend, plan):
        x, w, bias = integers((70, 256)), exact((256, 136), "int4", 128), integers((136,))
        with running_on(backend):
            y = jtile.matmul(x, w, bias=bias, plan=jtile.MatmulPlan(**plan))
        assert_equal(y, f64(x) @ dense(w) + f64(bias))

    @harness.cases(dict(format="int4", n=33), dict(format="int8", n=64))
    def test_weights_may_be_transposed_or_on_the_left(self, backend, format, n):
        x, w = integers((3, 100)), exact((n, 100), format, 32, axis=-1)
        with running_on(backend):
            right, left = jtile.matmul(x, w, transpose_b=True), jtile.matmul(w, x.T)
        assert_equal(right, f64(x) @ dense(w).T)
        assert_equal(left, dense(w) @ f64(x).T)

    @harness.cases(dict(format="int4", block=64), dict(format="int8"))
    def test_gated_experts(self, backend, **kind):
        x, sizes = integers((40, 128), bound=1), np.int32([7, 0, 21])
        gate, up = (exact((3, 128, 72), seed=seed, **kind) for seed in range(2))
        with running_on(backend):
            y = jtile.gated_matmul(x, gate, up, activation=jax.nn.relu, group_sizes=sizes)
            dx = jax.grad(lambda x: jtile.ragged_dot(x, up, sizes).astype(F32).sum())(x)
        assert_equal(
            y, np.maximum(by_rows(x, dense(gate), sizes), 0) * by_rows(x, dense(up), sizes)
        )
        assert_equal(dx, by_rows(np.ones((40, 72)), dense(up).swapaxes(1, 2), sizes))

    @harness.on_every_backend
    def test_an_unchanged_kernel_takes_packed_operands(self, backend):
        x, w = integers((70, 200)), exact((200, 72), "nvfp4")
        bounds = np.int32([[3, 66], [8, 70], [21, 150]])
        with running_on(backend):
            y = kernels.bounded_gemm(bounds, x, w, out=jnp.zeros((70, 72), F32))
        expected = np.zeros((70, 72))
        expected[3:66, 8:70] = f64(x)[3:66, 21:150] @ dense(w)[21:150, 8:70]
        assert_equal(y, expected)

    @harness.on_every_backend
    def test_a_kernel_loads_a_packed_stage(self, backend):
        rows, columns = jtile.axes("r c")
        levels = jtile.Levels.leaf({rows: 64, columns: 64}).blocks(rows, columns)

        @jtile.kernel(levels, w=(rows, columns), out=(rows, columns))
        def unpack(w, out):
            out.store(w.resident().load())

        w = exact((100, 72), "int4", 16, zeros=True)
        with running_on(backend):
            assert_equal(unpack(w), dense(w))

    def test_einsum_vmap_and_scan_take_quantised_weights(self):
        x, w = integers((2, 3, 64)), exact((2, 64, 64), "int4", 32)
        with running_on(harness.KERNEL):
            ys = (
                jtile.einsum("bmk,bkn->bmn", x, w),
                jax.vmap(jtile.matmul)(x, w),
                jtile.matmul(x, w),
            )
            _, scanned = jax.lax.scan(lambda _, pair: (0, jtile.matmul(*pair)), 0, (x, w))
        for y in (*ys, scanned):
            assert_equal(y, f64(x) @ dense(w))

    @harness.on_every_backend
    def test_the_scales_of_rows_after_the_last_group_never_matter(self, backend):
        x, w, sizes = integers((16, 128)), integers((3, 128, 64)), np.int32([5, 0, 7])
        x[12:] = np.nan
        with running_on(backend):
            y = jtile.ragged_dot(jtile.quantize(x, "int8", axis=-1), w, sizes)
        self.assertTrue(np.isfinite(f64(y)).all())
        assert_equal(y[12:], np.zeros((4, 64)))

    def test_weights_beyond_float16_meet_float16_activations(self):
        x, w = integers((4, 128), F16), jtile.quantize(normal((128, 64)) * 1e6, "int4", block=32)
        with running_on(harness.KERNEL):
            assert_close(jtile.matmul(x, w), f64(x) @ dense(w))

    def test_a_layer_with_one_output_has_a_gradient(self):
        w = exact((128, 1), "int8")
        with running_on(harness.KERNEL):
            assert_equal(
                jax.grad(lambda x: jtile.matmul(x, w).sum())(integers((1, 128))), dense(w).T
            )

    @parameterized.parameters(
        ((128, 4096, 24), ("fp8_e4m3", 128), ("fp8_e4m3", (128, 128)), {}),
        (
            (17, 14336, 14336),
            ("fp8_e5m2", (128, 128)),
            ("mxfp8", None),
            dict(out_format="fp8_e4m3", out_block=64),
        ),
        ((40, 512, 72), ("int8", 1), ("int4", 1), {}),
    )
    def test_awkward_blocks_have_a_plan(self, sizes, left, right, options):
        def product(a, b):
            a, b = (
                jtile.quantize(a, left[0], block=left[1], axis=-1),
                jtile.quantize(b, right[0], block=right[1]),
            )
            return jtile.matmul(a, b, backend="hopper", **options)

        shapes = (jax.ShapeDtypeStruct(shape, BF16) for shape in (sizes[:2], sizes[1:]))
        self.assertIn("kernel matmul", harness.explained(product, *shapes))

    def test_scales_have_gradients(self):
        x, w = integers((3, 64), F32), exact((64, 16), "int4", 32, dtype=F32)
        with running_on(harness.KERNEL):
            ours = jax.grad(lambda w: jtile.matmul(x, w).sum(), allow_int=True)(w)
        plain = jax.grad(lambda w: (x @ jtile.dequantize(w)).sum(), allow_int=True)(w)
        assert_equal(ours.scales, plain.scales)

    @parameterized.product(format=list(formats.FORMATS), rows=(1, 128))
    def test_no_dequantised_copy_is_made(self, format, rows):
        w = jax.eval_shape(lambda: jtile.quantize(jnp.zeros((4096, 1024), BF16), format))
        x = jax.ShapeDtypeStruct((rows, 4096), BF16)
        step = jax.value_and_grad(lambda x, w: jtile.matmul(x, w, backend="hopper").sum())
        self.assertEqual(harness.explained(step, x, w).count("copies: none"), 2)


class EightBitTest(parameterized.TestCase):
    @harness.cases(
        dict(left=("fp8_e4m3", (None, None)), right=("fp8_e5m2", None)),
        dict(left=("fp8_e4m3", 128), right=("fp8_e4m3", (128, 128))),
        dict(left=("mxfp8", None), right=("mxfp8", None)),
        dict(left=("int8", None), right=("int8", None)),
        dict(left=("int8", 64), right=("int8", 128)),
        dict(left=("int8", None), right=("int4", 64)),
    )
    def test_both_factors_may_be_quantised(self, backend, left, right):
        a, b = exact((70, 300), *left, axis=-1), exact((300, 264), *right)
        with running_on(backend):
            assert_equal(jtile.matmul(a, b, out_dtype=F32), dense(a) @ dense(b))

    @harness.on_every_backend
    def test_three_consumers_apply_a_scale_of_each_row_and_each_column(self, backend):
        a, b = exact((200, 300), "fp8_e4m3", 128, axis=-1), exact((300, 264), "fp8_e4m3", 128)
        plan = jtile.MatmulPlan(
            tile=(64, 112, 128), warpgroups=(3, 1, 1), stages=1 + harness.ON_HOPPER
        )
        with running_on(backend):
            assert_equal(jtile.matmul(a, b, out_dtype=F32, plan=plan), dense(a) @ dense(b))

    def test_plain_fp8_is_a_factor_beside_quantised_fp8(self):
        a, b = integers((8, 64), jnp.float8_e5m2), exact((64, 16), "fp8_e4m3")
        with running_on(harness.KERNEL):
            assert_equal(jtile.matmul(a, b, activation=jnp.abs), np.abs(f64(a) @ dense(b)))

    @harness.on_every_backend
    def test_ragged_rows_have_their_own_scales(self, backend):
        a, b = (
            exact((90, 256), "fp8_e4m3", 128, axis=-1),
            exact((3, 256, 136), "fp8_e4m3", (128, 128)),
        )
        sizes = np.int32([7, 0, 70])
        with running_on(backend):
            assert_equal(jtile.ragged_dot(a, b, sizes), by_rows(dense(a), dense(b), sizes))

    @harness.cases(
        dict(precision="highest"),
        dict(precision="high"),
        dict(precision=("default", "high")),
        dict(precision="F32_F32_F32"),
        dict(precision="ANY_F8_ANY_F8_F32"),
    )
    def test_any_precision_above_the_default_sums_fp8_in_float32(self, backend, precision):
        a, b = (
            np.abs(normal((64, 4096 if harness.ON_HOPPER else 512))),
            np.abs(normal((64, 4096 if harness.ON_HOPPER else 512), seed=1)),
        )
        a, b = a.astype(jnp.float8_e4m3fn), b.astype(jnp.float8_e5m2)
        with running_on(backend):
            y = jtile.matmul(a, b, transpose_b=True, out_dtype=F32, precision=precision)
        np.testing.assert_allclose(y, f64(a) @ f64(b).T, rtol=2**-10)
        # A CPU sums in float32 whatever is asked, so there only the choice shows the difference.
        fast, chosen = (
            numerics.choose([a.dtype, b.dtype], np.dtype(F32), numerics.canonical_precision("", p))
            for p in (None, precision)
        )
        self.assertNotEqual(chosen, fast)

    @harness.cases(dict(), backends=(harness.KERNEL, "xla"))
    def test_an_fp8_bias_joins_the_sums_in_float32(self, backend):
        a, bias = integers((32, 32), jnp.float8_e4m3fn, bound=1), integers((32,), jnp.float8_e4m3fn)
        with running_on(backend):
            assert_equal(jtile.matmul(a, a, bias=bias), f64(a) @ f64(a) + f64(bias))

    @harness.cases(
        dict(format="fp8_e4m3", block=128),
        dict(format="int8", block=64),
        dict(format="mxfp8", block=None),
        dict(format="int4", block=32),
    )
    def test_a_drain_quantises_its_output(self, backend, format, block):
        a, b = normal((70, 64), BF16), normal((64, 208), BF16)
        with running_on(backend):
            q = jtile.matmul(a, b, activation=lambda y: y - 9, out_format=format, out_block=block)
        result = (f64(a) @ f64(b) - 9).astype(F32)
        expected = jtile.quantize(result, format, block=block, axis=-1)
        self.assertEqual((q.format, q.block, q.dtype), (format, expected.block, BF16))
        np.testing.assert_allclose(q.scales, expected.scales, rtol=2**-7)
        errors = [np.abs(f64(jtile.dequantize(x, F32)) - result).max() for x in (q, expected)]
        self.assertLess(errors[0], 1.1 * errors[1])


if __name__ == "__main__":
    absltest.main()
