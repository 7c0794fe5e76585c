"""Convolution, pooling and resizing, with their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax import lax

import jtile
from jtile._windows.windows import Window
from tests.harness import (
    BACKENDS,
    KERNEL,
    assert_equal,
    cases,
    explained,
    f64,
    integers,
    normal,
    running_on,
)

LAST = {3: ("NWC", "WIO", "NWC"), 4: ("NHWC", "HWIO", "NHWC"), 5: ("NDHWC", "DHWIO", "NDHWC")}


def with_gradients(function, *arrays):
    out, pull_back = jax.vjp(function, *arrays)
    return out, *pull_back(integers(out.shape, out.dtype, seed=5, bound=1))


def on_cpu(function, *arrays):
    """cuDNN's algorithms need not be exact on small integers."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, function(*arrays))


def assert_convolves(backend, x, w, dtype=jnp.bfloat16, plan=None, may_spill=0, **options):
    options = (
        dict(window_strides=(1,) * (len(x) - 2), padding="SAME", dimension_numbers=LAST[len(x)])
        | options
    )
    x, w = integers(x, dtype), integers(w, dtype)
    with running_on(backend, may_spill):
        ours = with_gradients(
            functools.partial(jtile.conv_general_dilated, **options, plan=plan), x, w
        )
    plain = functools.partial(
        with_gradients, functools.partial(lax.conv_general_dilated, **options)
    )
    for actual, expected in zip(ours, on_cpu(plain, np.float32(x), np.float32(w)), strict=True):
        assert_equal(actual, expected)


class ConvolutionTest(parameterized.TestCase):
    @cases(
        dict(x=(2, 9, 7, 72), w=(3, 2, 72, 40), window_strides=(2, 1)),
        dict(x=(3, 20, 3), w=(3, 3, 5), padding=[(-1, 4)], lhs_dilation=(2,), rhs_dilation=(3,)),
        dict(x=(1, 4, 5, 3, 32), w=(2, 1, 2, 16, 48), feature_group_count=2, dtype=np.float32),
        dict(x=(2, 9, 8, 24), w=(3, 3, 1, 24), feature_group_count=24, window_strides=(1, 2)),
        dict(x=(2, 11, 5), w=(4, 1, 10), feature_group_count=5, rhs_dilation=(2,)),
    )
    def test_it_and_both_gradients_equal_those_of_lax(self, backend, **case):
        assert_convolves(backend, **case)

    @parameterized.product(
        backend=[KERNEL, "xla"],
        case=[
            dict(x=(4, 6, 5, 7), w=(8, 6, 3, 3), dimension_numbers=None, padding="VALID"),
            dict(x=(4, 7, 6), w=(2, 6, 8), batch_group_count=2, padding="SAME_LOWER"),
            dict(
                x=(2, 8, 8), w=(2, 8, 8), window_strides=(3,), padding=[(1, 0)], lhs_dilation=(2,)
            ),
            dict(x=(2, 3, 8), w=(5, 8, 8), padding="VALID"),
        ],
    )
    def test_other_layouts_and_empty_results(self, backend, case):
        assert_convolves(backend, **case)

    @cases(
        dict(plan=jtile.MatmulPlan(tile=(136, 64, 32), warpgroups=(1, 2, 1), cluster=(2, 1, 1))),
        dict(plan=jtile.MatmulPlan(tile=(64, 64, 16), pingpong=True, stages=3, split_k=2)),
    )
    def test_any_plan_gathers_the_same_rows(self, backend, plan):
        x, w = integers((3, 90, 32)), integers((2, 32, 72))
        options = dict(window_strides=(1,), padding="SAME", dimension_numbers=LAST[3])
        with running_on(backend):
            out = jtile.conv_general_dilated(x, w, **options, plan=plan)
        assert_equal(
            out, f64(x) @ f64(w[0]) + np.pad(f64(x)[:, 1:], ((0, 0), (0, 1), (0, 0))) @ f64(w[1])
        )

    def test_int8_sums_into_int32(self):
        x, w = integers((2, 9, 32), np.int8, bound=100), integers((1, 32, 16), np.int8, bound=100)
        options = dict(dimension_numbers=LAST[3], preferred_element_type=jnp.int32, backend=KERNEL)
        assert_equal(jtile.conv_general_dilated(x, w, (1,), "SAME", **options), f64(x) @ f64(w[0]))

    def test_no_copy_is_made_and_explain_says_when_cudnn_is_faster(self):
        x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((8, 28, 28, 128), (3, 3, 128, 128)))
        conv = functools.partial(jtile.conv_general_dilated, window_strides=(1, 1), padding="SAME")
        self.assertIn(
            "copies: none", explained(conv, x, w, dimension_numbers=LAST[4], backend="hopper")
        )
        self.assertIn(
            "xla (cuDNN", explained(conv, x, w, dimension_numbers=("NHWC", "HWIO", "NCHW"))
        )

    @parameterized.parameters(
        (dict(window_strides=(0,)), r"window_strides is \(0,\)"),
        (dict(padding="FULL"), "padding is 'FULL'"),
        (dict(lhs_dilation=(2,)), "ambiguous"),
        (dict(feature_group_count=2), "lhs needs 8 features, not 4"),
    )
    def test_bad_arguments_are_named(self, options, cause):
        x, given = jnp.ones((4, 4, 4)), dict(window_strides=(1,), padding="SAME") | options
        with self.assertRaisesRegex(ValueError, f"conv_general_dilated: .*{cause}"):
            jtile.conv_general_dilated(x, x, **given)


class NeighboursTest(parameterized.TestCase):
    def assert_like(self, backend, ours, plain, x):
        with running_on(backend):
            actual = with_gradients(ours, x)
        for got, wanted in zip(
            actual, on_cpu(functools.partial(with_gradients, plain), np.float32(x)), strict=True
        ):
            self.assertEqual((got.shape, got.dtype), (wanted.shape, x.dtype))
            np.testing.assert_allclose(
                f64(got), wanted, atol=2e-5, rtol=float(jnp.finfo(x.dtype).eps)
            )

    @cases(
        dict(
            name="max_pool", shape=(2, 9, 8, 16), args=((3, 3), (2, 2), "SAME"), dtype=jnp.bfloat16
        ),
        dict(name="max_pool", shape=(11, 3), args=((2,), (3,), [(1, 0)]), dtype=np.float32),
        dict(
            name="avg_pool",
            shape=(2, 9, 8, 16),
            args=((3, 2), (2, 1), "SAME", False),
            dtype=np.float32,
        ),
        dict(
            name="avg_pool", shape=(2, 2, 4, 5, 6, 1), args=((2, 2, 3), (2, 2, 3)), dtype=np.float16
        ),
        backends=(*BACKENDS, "xla"),
    )
    def test_pools_and_their_gradients_equal_those_of_flax(self, backend, name, shape, args, dtype):
        ours, plain = (lambda x, m=module: getattr(m, name)(x, *args) for module in (jtile, nnx))
        self.assert_like(backend, ours, plain, integers(shape, dtype) - dtype(9))

    @cases(
        dict(shape=(2, 7, 9, 8), to=(2, 16, 5, 8), method="nearest"),
        dict(shape=(2, 7, 9, 8), to=(2, 14, 4, 8), method="bilinear"),
        dict(shape=(3, 13, 6), to=(3, 5, 11), method="cubic"),
        dict(shape=(31,), to=(7,), method="lanczos3", antialias=False),
    )
    def test_resize_and_its_gradient_equal_those_of_jax(self, backend, shape, to, **options):
        ours, plain = (functools.partial(m.resize, shape=to, **options) for m in (jtile, jax.image))
        self.assert_like(backend, ours, plain, normal(shape))

    @parameterized.parameters(*jax.image.ResizeMethod)
    def test_the_default_backend_takes_each_of_jaxs_methods(self, method):
        ours, plain = (
            functools.partial(m.resize, shape=(5, 12), method=method) for m in (jtile, jax.image)
        )
        self.assert_like(None, ours, plain, normal((10, 6)))

    def test_nearest_copies_integers_exactly(self):
        x = integers((3, 5), np.int32, bound=2**30)
        assert_equal(jtile.resize(x, (6, 5), "nearest", backend=KERNEL), x.repeat(2, 0))

    def test_the_covering_windows_have_every_place_that_reads_an_element(self):
        rng = np.random.default_rng(0)
        for taps, stride, divisor, offset in rng.integers((1, 1, 1, -9), 9, (300, 4)).tolist():
            window = Window(40, 40, taps, stride, offset, divisor=divisor)
            for place, tap in np.ndindex(12, taps):
                if (element := window.first(place) + tap) >= 0:
                    self.assertBetween(
                        place - window.covering.first(element), 0, window.covering.taps - 1
                    )

    @parameterized.parameters(
        (lambda x: jtile.max_pool(x, (2, 2)), "max_pool: .* a size for each spatial axis"),
        (lambda x: jtile.avg_pool(x, (2,), (1, 1)), r"avg_pool: strides is \(1, 1\)"),
        (lambda x: jtile.resize(x, (3,), "linear"), "resize: .* a size for each axis"),
        (lambda x: jtile.resize(x, (3, 3), "smooth"), "resize: method is 'smooth'"),
    )
    def test_bad_arguments_are_named(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            call(jnp.ones((4, 4)))


if __name__ == "__main__":
    absltest.main()
