"""`softmax`, `rms_norm` and `layer_norm`, with their backward kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests.harness import BACKENDS, cases, explained, f64, normal, on_every_backend, running_on


def layer_norm(x, scale=1, bias=0, centred=True, axis=-1):
    x = x - x.mean(axis, keepdims=True) if centred else x
    return x / jnp.sqrt((x * x).mean(axis, keepdims=True) + 1e-6) * scale + bias


def with_gradients(function, arrays, cotangent):
    out, pull_back = jax.vjp(function, *arrays)
    return out, *pull_back(cotangent)


def assert_close(ours, plain, arrays, backend):
    """The result and its gradients are within a rounding of the largest float64 value."""
    cotangent = normal(arrays[0].shape, arrays[0].dtype, seed=9)
    with running_on(backend):
        actual = with_gradients(ours, arrays, cotangent)
    with jax.enable_x64():
        exact = with_gradients(plain, list(map(f64, arrays)), f64(cotangent))
    for got, wanted, like in zip(actual, map(f64, exact), (arrays[0], *arrays), strict=True):
        assert (got.shape, got.dtype) == (like.shape, like.dtype)
        bound = max(float(jnp.finfo(got.dtype).eps), 2e-6) * max(np.abs(wanted).max(), 1e-2)
        np.testing.assert_allclose(f64(got), wanted, atol=bound, rtol=0)


class SoftmaxTest(parameterized.TestCase):
    @cases(
        dict(shape=(70, 10), axis=-1, dtype=np.float32),
        dict(shape=(13, 1003), axis=-1, dtype=jnp.bfloat16),
        dict(shape=(2, 70000), axis=1, dtype=jnp.bfloat16),  # Held by a cluster.
        dict(shape=(1, 300000), axis=1, dtype=np.float32),  # Too long for one.
        dict(shape=(3, 50, 24), axis=1, dtype=np.float16),
        dict(shape=(3, 5, 8), axis=(0, 2), dtype=np.float32),
        dict(shape=(4, 1), axis=1, dtype=np.float32),
    )
    def test_it_and_its_gradient_equal_those_of_jax(self, backend, shape, axis, dtype):
        x = (3 * normal(shape) - 50).astype(dtype)
        x.flat[1] = -np.inf if shape[-1] > 1 else 0
        ours, plain = (functools.partial(f, axis=axis) for f in (jtile.softmax, jax.nn.softmax))
        assert_close(ours, plain, [x], backend)

    @on_every_backend
    def test_masked_places_are_zero_whatever_they_hold(self, backend):
        x, where = normal((3, 6, 40)), normal((6, 40), seed=1) > 0
        where[2] = False
        plain = with_gradients(
            lambda x: jax.nn.softmax(x, where=where | ~where.any(1)[:, None]) * where, [x], x
        )
        with running_on(backend):
            ours = with_gradients(
                lambda x: jtile.softmax(x, where=where), [np.where(where, x, np.nan)], x
            )
        np.testing.assert_allclose(ours, plain, atol=1e-6)

    @parameterized.parameters(*BACKENDS, "xla")
    def test_a_masked_place_is_zero_even_in_a_row_of_nans(self, backend):
        with running_on(backend):
            out = jtile.softmax(np.float32([-np.inf, 1]), where=np.array([True, False]))
        np.testing.assert_array_equal(out, [np.nan, 0])

    def test_a_long_row_is_one_kernel_on_a_cluster(self):
        x = jax.ShapeDtypeStruct((4096, 131072), jnp.bfloat16)
        report = explained(lambda x: jtile.softmax(x, backend="hopper"), x)
        self.assertEqual(report.count("kernel softmax"), 1)
        self.assertIn("cluster", report)


class NormsTest(parameterized.TestCase):
    @cases(
        dict(name="layer_norm", shapes=[(3, 90, 264), (264,), (264,)], dtype=jnp.bfloat16),
        dict(name="layer_norm", shapes=[(4, 6, 33), (4, 1, 33), ()], dtype=np.float32),
        dict(name="layer_norm", shapes=[(77,)], dtype=np.float32),
        dict(name="rms_norm", shapes=[(50, 4096), (4096,)], dtype=jnp.bfloat16),
        dict(name="rms_norm", shapes=[(2, 300000), (300000,)], dtype=np.float32),
    )
    def test_they_and_their_gradients_equal_the_definition(self, backend, name, shapes, dtype):
        arrays = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
        plain = functools.partial(layer_norm, centred=name == "layer_norm")
        assert_close(getattr(jtile, name), plain, arrays, backend)

    @parameterized.product(name=("layer_norm", "rms_norm"), length=(1, 5, 264, 9000))
    def test_xlas_single_pass_is_as_accurate_beside_an_outlier(self, name, length):
        x, scale = normal((6, length)), normal((length,))
        x[0, 0], x[1, length // 2] = 1000, -1000
        plain = functools.partial(layer_norm, centred=name == "layer_norm")
        assert_close(getattr(jtile, name), plain, [x, scale], "xla")

    @parameterized.parameters(*BACKENDS, "xla")
    def test_a_large_mean_and_a_small_spread_lose_nothing(self, backend):
        assert_close(jtile.layer_norm, layer_norm, [normal((5, 1000)) / 100 + 10000], backend)

    def test_the_backward_pass_is_one_kernel(self):
        x, scale = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8192, 4096), (4096,)))
        norm = functools.partial(jtile.layer_norm, backend="hopper")
        report = explained(lambda x, w: with_gradients(norm, (x, w, w), x)[1:], x, scale)
        self.assertEqual(report.count("kernel layer_norm"), 1)


class AxisAndResidualTest(parameterized.TestCase):
    @cases(
        dict(axis=1, own=(50, 1), centred=True),
        dict(axis=(0, 2), own=(3, 1, 24), centred=True),
        dict(axis=(1, 2), own=(24,), centred=False),
        dict(axis=None, own=(), centred=False),
    )
    def test_any_axes_are_normalised(self, backend, axis, own, centred):
        ours = functools.partial(jtile.layer_norm if centred else jtile.rms_norm, axis=axis)
        plain = functools.partial(layer_norm, centred=centred, axis=axis)
        arrays = [normal((3, 50, 24)) + 2, np.float32(normal(own, seed=1))]
        for each in (backend, "xla"):
            assert_close(ours, plain, arrays, each)

    @cases(
        dict(dtype=jnp.bfloat16, stream=jnp.bfloat16, centred=False),
        dict(dtype=jnp.bfloat16, stream=np.float32, centred=True),
    )
    def test_a_residual_is_added_first(self, backend, dtype, stream, centred):
        norm = jtile.layer_norm if centred else jtile.rms_norm
        arrays = normal((9, 200), dtype), normal((9, 200), stream, seed=1), normal((200,), seed=2)
        cotangents = tuple(normal((9, 200), stream, seed=n) for n in (3, 4))

        def plain(x, residual, scale):
            both = x.astype(stream) + residual
            return layer_norm(both.astype(np.float32), scale, 0, centred).astype(stream), both

        wanted = jax.tree.leaves(with_gradients(plain, arrays, cotangents))
        for each in (backend, "xla"):
            with running_on(each):
                got = with_gradients(lambda x, r, s: norm(x, s, residual=r), arrays, cotangents)
            for a, b in zip(jax.tree.leaves(got), wanted, strict=True):
                self.assertEqual(a.dtype, b.dtype)
                bound = max(float(jnp.finfo(a.dtype).eps), 2e-6) * np.abs(f64(b)).max()
                np.testing.assert_allclose(f64(a), f64(b), atol=bound)

    def test_with_a_residual_each_pass_is_one_kernel(self):
        norm = functools.partial(jtile.rms_norm, backend="hopper")
        report = explained(
            lambda x, s: with_gradients(lambda x, r: norm(x, s, residual=r), (x, -x), (x, x)),
            jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16),
            jax.ShapeDtypeStruct((4096,), jnp.bfloat16),
        )
        self.assertEqual(report.count("kernel rms_norm"), 2)

    def test_misshapen_operands_are_refused(self):
        with self.assertRaisesRegex(ValueError, r"rms_norm: residual has shape \(4,\)"):
            jtile.rms_norm(np.ones((3, 4)), residual=np.ones(4))
        with self.assertRaisesRegex(ValueError, r"layer_norm: .* such as \(3, 1\)"):
            jtile.layer_norm(np.ones((2, 3, 4)), np.ones(3), axis=1)


if __name__ == "__main__":
    absltest.main()
