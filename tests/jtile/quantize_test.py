"""`quantize`, `dequantize` and `QuantizedArray`, against definitions written in numpy."""

import functools
import statistics

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from jtile import QuantizedArray, dequantize, quantize
from jtile._quantized.formats import FORMATS
from tests.harness import assert_equal, f64, normal

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
# The largest error, as a part of the block's largest magnitude.
ERRORS = {
    "int8": 1 / 254,
    "int4": 1 / 14,
    "int2": 1 / 2,
    "nf4": 0.152,
    "fp8_e4m3": 1 / 28,
    "fp8_e5m2": 1 / 14,
    "mxfp8": 1 / 8,
    "mxfp4": 1 / 4,
    "nvfp4": 0.18,
}
KINDS = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}


def varied(shape, block=32, spread=4):
    """Normal values, whose magnitude differs by column and by block of rows."""
    *stack, rows, columns = shape
    powers = np.random.default_rng(1).uniform(-spread, spread, (*stack, -(-rows // block), columns))
    return (normal(shape) * np.repeat(2**powers, block, -2)[..., :rows, :]).astype(np.float32)


def peaks(x, block):
    """For each element, the largest magnitude in its block of rows."""
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, len(x), block))
    return np.repeat(largest, block, 0)[: len(x)]


def rounded(x, dtype):
    """To the nearest, ties to even, saturating."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(np.float32)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(assert_equal, actual, expected)


class FormatsTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS)
    def test_errors_are_small_in_every_block_even_a_short_last_one(self, format):
        x, block = varied((200, 5)), FORMATS[format].block or 128
        q = quantize(x, format, block=block)
        self.assertEqual((q.shape, q.dtype, q.block), (x.shape, x.dtype, (block, 1)))
        errors = np.abs(f64(dequantize(q)) - x) / peaks(x, block)
        self.assertBetween(errors.max(), ERRORS[format] / 4, ERRORS[format] * 1.001)

    @parameterized.parameters(*((f, False) for f in FORMATS), ("int8", True), ("int4", True))
    def test_zeros_stay_zero_and_tiny_values_stay_finite(self, format, zero_point):
        block = FORMATS[format].block or 128
        for size in (0, 1e-36, 1):
            x = normal((200, 5)) * np.float32(size)
            x[:128, 0] = x[::7] = 0
            q = quantize(x, format, block=block, zero_point=zero_point)
            y = np.asarray(dequantize(q))
            self.assertTrue(all(np.isfinite(f64(leaf)).all() for leaf in jax.tree.leaves(q)))
            np.testing.assert_array_equal(y[x == 0], 0)
            self.assertLessEqual(np.abs(y - x).max(), np.abs(x).max() * 0.51)

    @parameterized.parameters(*FORMATS)
    def test_an_infinity_or_a_nan_spoils_its_own_block_alone(self, format):
        x, block = normal((200, 5)), FORMATS[format].block or 128
        x[3, 1], x[199, 2] = np.inf, np.nan
        y = dequantize(quantize(x, format, block=block))
        np.testing.assert_array_equal(np.isnan(y), ~np.isfinite(peaks(x, block)))

    @parameterized.parameters(("mxfp8", E4M3, 8), ("mxfp4", E2M1, 2))
    def test_mx_formats_follow_the_ocp_specification(self, format, element, emax):
        x = varied((200, 5), spread=60)
        x[:32, 0] = np.arange(-16, 16) / 4  # Ties.
        x[:32, 1] = np.linspace(-511, 511, 32)  # Past the largest code.
        scale = 2 ** (np.floor(np.log2(f64(peaks(x, 32)))) - emax)
        q = quantize(x, format)
        assert_equal(q.scales, scale[::32])
        assert_equal(dequantize(q), rounded(x / scale, element) * scale)

    def test_nvfp4_has_an_e4m3_scale_for_16_elements_under_one_in_float32(self):
        x = varied((200, 5), 16)
        tensor = np.abs(x).max() / np.float32(6 * 448)
        scale = rounded(peaks(x, 16) / 6 / tensor, E4M3)
        q = quantize(x, "nvfp4")
        np.testing.assert_allclose(q.tensor_scale, [[tensor]], rtol=1e-6)
        assert_equal(q.scales, scale[::16])
        assert_equal(q.values, rounded(x / (scale * tensor), E2M1))
        np.testing.assert_allclose(dequantize(q), q.values * scale * tensor, rtol=1e-6)

    def test_nf4_takes_the_nearest_of_qloras_normal_quantiles(self):
        quantile = np.vectorize(statistics.NormalDist().inv_cdf)
        top = 1 - (1 / 30 + 1 / 32) / 2
        below, above = quantile(np.linspace(1 - top, 0.5, 8)), quantile(np.linspace(0.5, top, 9))
        levels = np.append(below, above[1:]) / above[-1]
        x = varied((200, 5), 64)
        nearest = np.abs((x / peaks(x, 64))[..., None] - levels).argmin(-1)
        self.assertLen(np.unique(nearest), 16)
        y = dequantize(quantize(x, "nf4", block=64))
        np.testing.assert_allclose(y, levels[nearest] * peaks(x, 64), rtol=1e-5)

    @parameterized.parameters(("int8", 255), ("int4", 15), ("int2", 3))
    def test_zero_points_spread_the_codes_over_a_blocks_range(self, format, steps):
        x = varied((64, 5), 64) + np.float32([0, 1, -1, 30, -30])
        step = (np.maximum(x.max(0), 0) - np.minimum(x.min(0), 0)) / steps
        q = quantize(x, format, zero_point=True)
        np.testing.assert_allclose(q.scales[0], step, rtol=1e-5)
        np.testing.assert_array_less(np.abs(dequantize(q) - x) / step, 0.501)

    @parameterized.parameters(
        ((16, 8), -2, (2, 3, 3)),
        ((None, None), -2, (2, 1, 1)),
        (8, -1, (2, 40, 3)),
        (None, 0, (1, 40, 20)),
    )
    def test_a_block_may_have_any_shape_and_axis(self, block, axis, scales):
        x = varied((2, 40, 20))
        q = quantize(x, "int4", block=block, axis=axis)
        self.assertEqual(q.scales.shape, scales)
        index = np.ix_(*(np.arange(n) // (b or n) for n, b in zip(x.shape, q.block, strict=True)))
        largest = np.zeros(scales, np.float32)
        np.maximum.at(largest, index, np.abs(x))
        step = largest[index] / 7
        np.testing.assert_allclose(dequantize(q), np.round(x / step) * step, rtol=1e-5)

    def test_four_bit_codes_take_half_a_byte(self):
        q = jax.eval_shape(lambda: quantize(jnp.ones((256, 8), jnp.bfloat16), "int4", block=128))
        self.assertEqual(q.nbytes, 256 * 8 // 2 + 2 * 8 * 2)


class FromValuesTest(parameterized.TestCase):
    @parameterized.parameters(("int4", 16), ("int8", 256), ("int2", 4))
    def test_unsigned_codes_and_zero_points_mean_what_they_do_in_gptq_and_awq(self, format, count):
        rng = np.random.default_rng(0)
        values, zeros = (rng.integers(0, count, (n, 5), np.uint8) for n in (200, 2))
        scales = rng.uniform(0.01, 1, (2, 5)).astype(np.float16)
        q = QuantizedArray.from_values(values, scales, format, block=128, zero_points=zeros)
        group = np.arange(200) // 128
        self.assertEqual(q.dtype, np.float16)
        assert_equal(dequantize(q), (f64(values) - zeros[group]) * scales[group])

    @parameterized.parameters("int8", "int4", "fp8_e4m3", "mxfp8", "nvfp4")
    def test_an_arrays_values_and_scales_make_it_again(self, format):
        block = FORMATS[format].block or 128
        q = quantize(varied((200, 5)), format, block=block)
        again = QuantizedArray.from_values(
            q.values, q.scales, format, block=block, tensor_scale=q.tensor_scale, dtype=q.dtype
        )
        assert_same(again, q)

    def test_mxfp4_may_come_as_bit_patterns(self):
        patterns = np.arange(64, dtype=np.uint8).reshape(2, 32) % 16
        q = QuantizedArray.from_values(patterns, np.uint8([[120], [130]]), "mxfp4", axis=-1)
        assert_equal(dequantize(q), f64(patterns.view(E2M1)) * [[2**-7], [2**3]])

    def test_a_scalar_is_one_scale_for_a_matrix(self):
        values = normal((8, 4)).astype(E5M2)
        assert_equal(
            dequantize(QuantizedArray.from_values(values, 0.5, "fp8_e5m2")), f64(values) / 2
        )


class TransformationsTest(parameterized.TestCase):
    @parameterized.parameters("fp8_e4m3", "fp8_e5m2", "mxfp8", "nvfp4")
    def test_a_round_trip_inside_one_program_still_rounds(self, format):
        x = varied((64, 64))
        fused = jax.jit(lambda x: jtile.dequantize(jtile.quantize(x, format)))(x)
        np.testing.assert_allclose(fused, jtile.dequantize(jtile.quantize(x, format)), rtol=1e-6)

    @parameterized.parameters("int8", "nvfp4")
    def test_jit_vmap_and_scan_see_a_stack_of_matrices(self, format):
        x, make = varied((3, 40, 5)), functools.partial(quantize, format=format, block=16)
        q = make(x)
        assert_same(jax.jit(jax.vmap(make))(x), q)
        assert_same(jax.lax.map(make, x), q)
        assert_equal(jax.vmap(dequantize)(q), dequantize(q))
        assert_equal(jax.lax.map(dequantize, q), dequantize(q))

    @parameterized.parameters("int4", "mxfp8", "nvfp4")
    def test_x64_mode_changes_no_code_or_scale(self, format):
        x, block = varied((200, 5)), FORMATS[format].block or 128
        q = quantize(x, format, block=block)
        with jax.enable_x64():
            wide = quantize(f64(x), format, block=block)
            self.assertEqual(dequantize(wide).dtype, np.float64)
            again = QuantizedArray.from_state(wide.to_state()).astype(np.float32)
        self.assertEqual(*([leaf.dtype for leaf in jax.tree.leaves(y)] for y in (again, q)))
        assert_same(again, q)

    @parameterized.product(format=["int8", "nvfp4"], shape=[(0, 4), (32, 0), (0, 32, 4)])
    def test_any_size_may_be_zero(self, format, shape):
        q = QuantizedArray.from_state(quantize(np.zeros(shape, np.float32), format).to_state())
        self.assertEqual((q.shape, dequantize(q).shape), (shape, shape))

    def test_no_gradient_flows_through_quantize(self):
        gradient = jax.grad(lambda x: dequantize(quantize(x, "fp8_e4m3")).sum())(normal((8, 4)))
        assert_equal(gradient, np.zeros((8, 4)))

    def test_astype_keeps_the_codes(self):
        q = quantize(normal((8, 4)), "int8")
        narrow = q.astype(jnp.bfloat16)
        self.assertIs(jax.tree.leaves(narrow)[0], jax.tree.leaves(q)[0])
        self.assertEqual(dequantize(narrow).dtype, jnp.bfloat16)


class ShardingTest(parameterized.TestCase):
    def placed(self, x, kind):
        mesh = jax.make_mesh((2, 2), ("k", "n"), (KINDS[kind],) * 2, devices=jax.devices("cpu"))
        return jax.device_put(x, NamedSharding(mesh, P("k", "n")))

    @parameterized.product(
        [
            {"format": "int4", "block": 32, "rows": 128, "shard": (16, 3)},
            {"format": "int4", "block": 16, "rows": 96, "shard": (24, 3)},  # Three groups.
            {"format": "int8", "block": 128, "rows": 200, "shard": (3, 200)},
            {"format": "nvfp4", "block": 16, "rows": 128, "shard": (16, 3)},
        ],
        kind=list(KINDS),
    )
    def test_a_shard_holds_whole_groups_and_blocks(self, format, block, rows, shard, kind):
        x = varied((rows, 6))
        q, whole = (quantize(y, format, block=block) for y in (self.placed(x, kind), x))
        self.assertEqual(jax.tree.leaves(q)[0].addressable_shards[0].data.shape, shard)
        np.testing.assert_allclose(dequantize(q), dequantize(whole), rtol=1e-6)
        assert_equal(q.values, whole.values)
        assert_same(QuantizedArray.from_state(q.to_state()), q)

    @parameterized.parameters(*KINDS)
    def test_whole_blocks_are_converted_with_no_communication(self, kind):
        x = self.placed(varied((128, 6)), kind)
        with jax.set_mesh(x.sharding.mesh):
            both = jax.jit(lambda x: dequantize(quantize(x, "int4", block=32))).lower(x).compile()
            self.assertEqual(both(x).sharding.spec, P("k", "n"))
        self.assertNotRegex(both.as_text(), "all-gather|all-reduce|all-to-all|collective-permute")

    @parameterized.parameters("int8", "int4")
    def test_each_shard_is_an_array_of_its_own_in_shard_map(self, format):
        x = self.placed(varied((128, 6)), "explicit")
        q, spec = quantize(x, format, block=32, zero_point=True), P("k", "n")
        each = jax.shard_map(
            dequantize, mesh=x.sharding.mesh, in_specs=(q.shardings(spec),), out_specs=spec
        )
        assert_equal(jax.jit(each)(q), dequantize(q))

    @parameterized.parameters(*KINDS)
    def test_values_from_elsewhere_may_be_sharded(self, kind):
        values, scales = np.arange(96 * 6).reshape(96, 6) % 15 - 7, varied((6, 6))
        q = QuantizedArray.from_values(*self.placed((values, scales), kind), "int4", block=16)
        assert_equal(dequantize(q), values * f64(scales).repeat(16, 0))


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"format": "int3"}, "unknown format 'int3'; choose from int8"),
        ({"format": "int4", "block": 0}, "block is 0"),
        ({"format": "int4", "block": (1, 2, 3)}, "block is"),
        ({"format": "int4", "axis": 2}, "axis is 2"),
        ({"format": "mxfp4", "block": 16}, "defined with blocks of 32"),
        ({"format": "nf4", "zero_point": True}, "nf4 has no zero points"),
    )
    def test_quantize_says_what_is_wrong(self, keywords, message):
        with self.assertRaisesRegex(ValueError, f"quantize: .*{message}"):
            quantize(normal((64, 4)), **keywords)

    @parameterized.parameters(
        ({"scales": np.ones((4, 2))}, r"scales has shape \(4, 2\).*need \(2, 4\)"),
        ({"zero_points": np.ones(4, int)}, r"zero_points has shape \(4,\)"),
        ({"format": "q4"}, "unknown format"),
        ({"values": np.full((64, 4), 8)}, "no codes of int4, which here run from -8 to 7"),
        ({"values": np.ones((64, 4), np.uint8)}, "unsigned values need zero_points"),
        ({"format": "mxfp4", "scales": np.full((2, 4), 3.0)}, "powers of two"),
        ({"tensor_scale": 2.0}, "int4 has no tensor_scale"),
    )
    def test_from_values_says_what_is_wrong(self, changes, message):
        good = {"values": np.ones((64, 4), int), "scales": np.ones((2, 4)), "format": "int4"}
        with self.assertRaisesRegex(ValueError, f"from_values: .*{message}"):
            QuantizedArray.from_values(**good | changes, block=32)

    def test_only_floats_are_quantised_and_only_once(self):
        q = quantize(normal((8, 4)), "int8")
        self.assertRaisesRegex(TypeError, "already quantised", quantize, q, "int4")
        self.assertRaisesRegex(TypeError, "int32", quantize, np.ones((8, 4), np.int32), "int4")
        self.assertRaisesRegex(TypeError, "give a jtile.QuantizedArray", jtile.dequantize, 1.0)

    def test_mapping_an_axis_of_the_block_is_refused(self):
        with self.assertRaisesRegex(ValueError, "map only the axes before"):
            jax.vmap(dequantize)(quantize(normal((8, 4)), "int4", block=1))


if __name__ == "__main__":
    absltest.main()
