"""`quantize` as a kernel: both orientations at once, and prologues."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests.harness import cases, explained, f64, normal, running_on


def assert_alike(actual, wanted):
    """The kernel multiplies by a reciprocal, so a tie may go to the other neighbour."""
    assert jax.tree.structure(actual) == jax.tree.structure(wanted)
    np.testing.assert_allclose(actual.scales, wanted.scales, rtol=2e-6)
    is_finite = np.isfinite(f64(jtile.dequantize(wanted)))
    np.testing.assert_array_equal(np.isfinite(f64(jtile.dequantize(actual))), is_finite)
    got, exact = f64(actual.values)[is_finite], f64(wanted.values)[is_finite]
    assert (got != exact).mean() < 0.02
    np.testing.assert_allclose(got, exact, rtol=0.26, atol=1 if actual.format == "int8" else 0.002)


def plain(x, format, **options):
    return jtile.quantize(x, format, **options, backend="xla")


class QuantizeKernelTest(parameterized.TestCase):
    @cases(
        dict(shape=(256, 128), format="fp8_e4m3", block=128, dtype=jnp.bfloat16),
        dict(shape=(2, 130, 201), format="fp8_e5m2", block=128, dtype=np.float32),
        dict(shape=(200, 264), format="fp8_e4m3", block=(128, 128), dtype=np.float16),
        dict(shape=(136, 300), format="fp8_e4m3", block=None, dtype=jnp.bfloat16),
        dict(shape=(3, 5, 140), format="int8", block=(None, None), dtype=np.float32),
        dict(shape=(1, 1), format="int8", block=None, dtype=np.float32),
    )
    def test_both_orientations_equal_the_plain_definition(
        self, backend, shape, format, block, dtype
    ):
        x = (normal(shape) * np.exp(normal(shape, seed=1))).astype(dtype)
        with running_on(backend):
            both = jtile.quantize(x, format, block=block, axis=(-1, -2))
        for q, axis in zip(both, (-1, -2), strict=True):
            assert_alike(q, plain(x, format, block=block, axis=axis))

    @cases(dict(block=128), dict(block=None))
    def test_zeros_stay_and_what_is_not_finite_spoils_only_its_blocks(self, backend, block):
        x = normal((130, 140))
        x[0], x[5, 7], x[129, 139] = 0, np.inf, np.nan
        with running_on(backend):
            both = jtile.quantize(x, "fp8_e4m3", block=block, axis=(-1, -2))
        for q, axis in zip(both, (-1, -2), strict=True):
            assert_alike(q, plain(x, "fp8_e4m3", block=block, axis=axis))

    @cases(dict(block=128), dict(block=None))
    def test_prologues_take_arrays_that_broadcast(self, backend, block):
        """Neither function is zero at zero, so cells past the edge would show in the scales."""
        x, shapes = normal((2, 70, 136)), [(2, 70, 136), (2, 70, 1), (136,), ()]
        args = [np.float32(normal(shape, seed=1)) for shape in shapes]
        functions = lambda x, u, r, c, s: 9 - x * x * u * u, lambda x, u, r, c, s: r * c + s + 5
        options = dict(block=block, axis=-2, prologue=functions, prologue_args=args)
        for each in (backend, "xla"):
            with running_on(each):
                made = jtile.quantize(x, "fp8_e4m3", **options)
            for q, function in zip(made, functions, strict=True):
                assert_alike(q, plain(function(x, *args), "fp8_e4m3", block=block))

    @cases(dict())
    def test_under_vmap_a_prologue_may_close_over_a_scalar(self, backend):
        x, gains = normal((40, 136)), np.float32([2, 300])

        def scaled(gain):
            return jtile.quantize(x, "int8", block=128, axis=-1, prologue=lambda x: x * gain)

        with running_on(backend):
            q = jax.vmap(scaled)(gains)
        assert_alike(q, plain(gains[:, None, None] * x, "int8", block=128, axis=-1))

    def test_blocks_take_one_pass_and_whole_axes_two(self):
        x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        for block, passes in ((128, 1), (None, 2)):
            both = functools.partial(jtile.quantize, block=block, axis=(-1, -2), backend="hopper")
            report = explained(functools.partial(both, format="fp8_e4m3"), x)
            self.assertEqual(report.count("kernel quantize"), passes)

    @parameterized.product(
        kind=(jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto), block=(128, None)
    )
    def test_shards_exchange_only_their_largest_magnitudes(self, kind, block):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu")[:4])
        x, options = normal((256, 256)), dict(format="fp8_e4m3", block=block, axis=(-1, -2))
        both = jax.jit(functools.partial(jtile.quantize, **options, backend="interpret"))
        with jax.set_mesh(mesh):
            placed = jax.device_put(x, jax.P("a", "b"))
            made, text = both(placed), both.lower(placed).compile().as_text()
        gathered = re.findall(r"\[(\d+),(\d+)\]\S* all-gather", text)  # XLA may gather scales.
        self.assertEmpty([shape for shape in gathered if min(map(int, shape)) > 2])
        self.assertEqual("all-reduce" in text, block is None)
        for pair in zip(jax.device_get(made), plain(x, **options), strict=True):
            assert_alike(*pair)

    @parameterized.parameters(
        (dict(prologue=3), TypeError, "give a function"),
        (dict(prologue_args=(1.0,)), TypeError, "only with a prologue"),
        (dict(prologue=jnp.add, prologue_args=(np.ones(3),)), ValueError, "broadcast to x"),
        (dict(prologue=lambda x: x - x.mean()), ValueError, "elementwise"),
        (dict(axis=()), ValueError, r"axis is \(\)"),
    )
    def test_bad_arguments_are_refused(self, options, error, message):
        with self.assertRaisesRegex(error, f"quantize: .*{message}"):
            jtile.quantize(np.ones((4, 8), np.float32), "int8", **options)


if __name__ == "__main__":
    absltest.main()
