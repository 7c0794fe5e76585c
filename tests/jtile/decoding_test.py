"""`rope`, `write_pages` and `write_qkv`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from tests import harness
from tests.harness import KERNEL, assert_equal, f64, integers, normal, running_on
from tests.jtile.sharding_test import KINDS, collectives, mesh_of

SINE_STACK = 64  # Bytes, in which a large angle is reduced.


def rotated(x, positions, frequencies, interleaved):
    """By complex numbers, in float64 but for the angles."""
    x, n = f64(x), len(frequencies)
    first, second = (
        (np.s_[: 2 * n : 2], np.s_[1 : 2 * n : 2]) if interleaved else (np.s_[:n], np.s_[n : 2 * n])
    )
    angles = f64(np.float32(positions)[..., None, None] * np.float32(frequencies))
    z = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x[..., first], x[..., second] = z.real, z.imag
    return x


class RopeTest(parameterized.TestCase):
    @harness.cases(
        {"shape": (2, 3, 5, 128)},
        {"shape": (1, 5, 3, 64), "interleaved": True, "dtype": np.float32},
        {"shape": (7, 2, 80), "pairs": 10},
        {"shape": (2, 3, 2, 7), "pairs": 3, "interleaved": True},
        {"shape": (40, 9, 96), "pairs": 24},
        {"shape": (300, 30, 64), "dtype": jnp.float16},
    )
    def test_large_angles_have_their_true_sines_both_ways(
        self, backend, shape, pairs=None, interleaved=False, dtype=jnp.bfloat16
    ):
        x, positions = normal(shape, dtype), np.int32(np.linspace(0, 10**6, shape[-3]))
        frequencies = 500.0 ** -np.linspace(0, 1, pairs or shape[-1] // 2, endpoint=False)
        options = {"frequencies": frequencies} if pairs else {"base": 500}
        rope = functools.partial(
            jtile.rope, positions=positions, interleaved=interleaved, **options
        )
        with running_on(backend, may_spill=SINE_STACK):
            y, pullback = jax.vjp(rope, x)
            (back,) = pullback(x)
        for actual, sign in ((y, 1), (back, -1)):
            expected = rotated(x, sign * positions, frequencies, interleaved)
            np.testing.assert_allclose(f64(actual), expected, float(jnp.finfo(dtype).eps), 2e-6)

    def test_frequencies_have_gradients_and_may_be_mapped(self):
        x, frequencies = normal((2, 3, 2, 8)), np.float32([[1, 0.1], [0.5, 0.3]])

        def loss(frequencies):
            return (jtile.rope(x, jnp.arange(3), frequencies=frequencies, backend=KERNEL) * x).sum()

        def exact(frequencies):
            return (rotated(x, np.arange(3), frequencies, False) * x).sum()

        expected = [
            [(exact(f + h) - exact(f - h)) * 500 for h in np.eye(2) / 1e3] for f in frequencies
        ]
        np.testing.assert_allclose(jax.vmap(jax.grad(loss))(frequencies), expected, rtol=1e-3)

    @parameterized.parameters(
        ((3, 8), {}, r"x is float32\[3, 8\]"),
        ((4, 2, 8), {}, r"positions has shape \(3,\)"),
        ((3, 2, 7), {}, "a head has 7 features"),
        ((3, 2, 8), {"frequencies": np.ones(5)}, "frequencies has shape .* at most 4"),
    )
    def test_a_wrong_argument_is_named(self, shape, options, message):
        with self.assertRaisesRegex(ValueError, f"rope: {message}"):
            jtile.rope(normal(shape), np.arange(3), **options)


TABLE = np.array([[4, 0, -1], [2, 9, 1]])
POSITIONS = np.array([[-1, 7, 8, 16, 2**31 - 1], [0, 9, 23, 24, -(2**31)]])


def written(pool, x):
    pool = f64(pool)
    for (b, t), (page, row) in {
        (0, 1): (4, 7),
        (0, 2): (0, 0),
        (1, 0): (2, 0),
        (1, 2): (1, 7),
    }.items():
        pool[:, page, row] = f64(x)[b, t]
    return pool


class WritePagesTest(parameterized.TestCase):
    @harness.cases({"d": 64}, {"d": 7}, {"d": 576}, backends=(*harness.BACKENDS, "xla"))
    def test_only_places_inside_the_table_and_the_pool_are_written(self, backend, d):
        pool, x = integers((3, 5, 8, d)), integers((2, 5, 3, d), seed=1)
        with running_on(backend):
            keys, values = jtile.write_pages((pool, -pool), (x, -x), TABLE, POSITIONS)
        assert_equal(keys, written(pool, x))
        assert_equal(values, -written(pool, x))

    @harness.cases({}, backends=(*harness.BACKENDS, "xla"))
    def test_an_fp8_pool_is_scaled_and_saturates(self, backend):
        pool, x = integers((3, 5, 8, 32), jnp.float8_e4m3fn), integers((2, 5, 3, 32), seed=1)
        scale = np.float32([2, 0.5, 2**-8])
        with running_on(backend):
            out = jtile.write_pages(pool, x, TABLE, POSITIONS, scale=scale)
        assert_equal(out, written(pool, np.clip(f64(x) / scale[:, None], -448, 448)))

    @harness.needs_hopper
    def test_a_donated_pool_is_not_copied(self):
        pool, x = jnp.zeros((3, 500, 8, 64), jnp.bfloat16), integers((2, 5, 3, 64))
        write = jax.jit(jtile.write_pages, donate_argnums=0).lower(pool, x, TABLE, POSITIONS)
        self.assertNotRegex(write.compile().as_text(), r"bf16\[3,(500,8|4000),64\]\S* copy\(")

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @parameterized.parameters(list(KINDS))
    def test_both_split_heads_with_no_collective(self, kind):
        mesh, pool, x = mesh_of(KINDS[kind]), integers((2, 5, 8, 16)), integers((2, 5, 2, 16))
        write = jax.jit(lambda pool, x: jtile.write_pages(pool, jtile.rope(x, 0), TABLE, POSITIONS))
        placed = jax.device_put(
            (pool, x), tuple(NamedSharding(mesh, s) for s in (P("t"), P(None, None, "t")))
        )
        with jax.set_mesh(mesh), jtile.use_backend(KERNEL):
            compiled = write.lower(*placed).compile()
        assert_equal(compiled(*placed), written(pool, x))
        self.assertEmpty(collectives(compiled))

    def test_a_wrong_argument_is_named(self):
        pool, x = integers((3, 5, 8, 16)), integers((2, 5, 3, 16))
        with self.assertRaisesRegex(ValueError, "write_pages: pool and x have shapes"):
            jtile.write_pages(pool, x[:, :, :2], TABLE, POSITIONS)
        with self.assertRaisesRegex(ValueError, r"positions is int32\[2\]"):
            jtile.write_pages(pool, x, TABLE, POSITIONS[:, 0])
        with self.assertRaisesRegex(TypeError, "write_pages: .* tuples of one length"):
            jtile.write_pages((pool, pool), x, TABLE, POSITIONS)


class WriteQKVTest(parameterized.TestCase):
    @harness.cases(
        {"d": 64, "pairs": 32, "interleaved": False},
        {"d": 78, "pairs": 6, "interleaved": True},
        {"d": 16, "pairs": 0, "interleaved": False},
        backends=(*harness.BACKENDS, "xla"),
    )
    def test_queries_and_keys_turn_and_values_do_not(self, backend, d, pairs, interleaved):
        pool, qkv = integers((3, 5, 8, d), jnp.float32), normal((2, 5, 12, d), jnp.float32)
        positions = np.clip(POSITIONS, -1, 99)
        options = {"frequencies": 0.7 ** np.arange(pairs), "interleaved": interleaved}
        with running_on(backend):
            q, (keys, values) = jtile.write_qkv((pool, -pool), qkv, TABLE, positions, **options)
        turned = rotated(qkv, positions, **options)
        np.testing.assert_allclose(q, turned[:, :, :6], atol=2e-5)
        np.testing.assert_allclose(keys, written(pool, turned[:, :, 6:9]), atol=2e-5)
        assert_equal(values, written(-pool, qkv[:, :, 9:]))

    @harness.cases({}, backends=(*harness.BACKENDS, "xla"))
    def test_each_fp8_pool_has_its_own_scale(self, backend):
        pool, qkv = integers((3, 5, 8, 32), jnp.float8_e4m3fn), integers((2, 5, 9, 32), seed=1)
        scale = np.float32([2, 0.5, 2**-8])
        with running_on(backend):
            q, pools = jtile.write_qkv(
                (pool, pool), qkv, TABLE, POSITIONS, frequencies=None, scale=(scale, 4)
            )
        assert_equal(q, qkv[:, :, :3])
        keys = np.clip(f64(qkv[:, :, 3:6]) / scale[:, None], -448, 448)
        assert_equal(pools[0], written(pool, keys))
        assert_equal(pools[1], written(pool, f64(qkv[:, :, 6:]) / 4))

    def test_it_can_be_mapped_and_differentiated(self):
        pools, qkv = (integers((3, 5, 8, 16)),) * 2, integers((2, 2, 5, 9, 16))
        with running_on(KERNEL):
            write = jax.vmap(
                lambda qkv: jtile.write_qkv(pools, qkv, TABLE, POSITIONS, frequencies=None)[0]
            )
            q, pull_back = jax.vjp(write, qkv)
        assert_equal(pull_back(q)[0], f64(qkv) * (np.arange(9) < 3)[:, None])

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @parameterized.parameters(list(KINDS))
    def test_pools_stay_split_by_heads(self, kind):
        mesh, pool, qkv = (
            mesh_of(KINDS[kind]),
            integers((2, 5, 8, 16)),
            integers((2, 5, 8, 16), seed=1),
        )
        options = {"table": TABLE, "positions": POSITIONS, "frequencies": None}
        write = jax.jit(
            functools.partial(jtile.write_qkv, **options, scale=(np.float32([1, 2]), 1))
        )
        pools = jax.device_put((pool, pool), NamedSharding(mesh, P("t")))
        with jax.set_mesh(mesh), jtile.use_backend(KERNEL):
            compiled = write.lower(pools, qkv).compile()
        q, (keys, values) = compiled(pools, qkv)
        assert_equal(q, qkv[:, :, :4])
        assert_equal(keys, written(pool, f64(qkv[:, :, 4:6]) / [[1], [2]]))
        assert_equal(values, written(pool, qkv[:, :, 6:]))
        self.assertEmpty(collectives(compiled))

    @parameterized.parameters(
        ("pools", lambda x: x[0], "pools is not a pair"),
        ("pools", lambda x: (x[0], None), "pools is not a pair"),
        ("pools", lambda x: (x[0][:0],) * 2, "at least one head"),
        ("pools", lambda x: (np.int8(x[0]),) * 2, "the pools are int8"),
        ("scale", lambda _: 0.5, "scale is not a pair"),
        ("qkv", lambda x: (x, x, x), "qkv is a tuple; join"),
        ("qkv", lambda x: x[:, :, :6], r"heads \+ 2 \* kv_heads"),
        ("qkv", lambda x: x[:, :, :8], "a multiple of kv_heads"),
        ("positions", lambda x: x.tolist(), "positions is a list"),
        ("positions", lambda x: x[:, 0], r"positions is int32\[2\]"),
        ("frequencies", lambda _: np.ones(9), "frequencies .* at most 8"),
    )
    def test_a_wrong_argument_is_named(self, name, change, message):
        given = {"pools": (integers((3, 5, 8, 16)),) * 2, "qkv": integers((2, 5, 9, 16))}
        given |= {"table": TABLE, "positions": POSITIONS, "frequencies": None, "scale": None}
        with self.assertRaisesRegex((TypeError, ValueError), f"write_qkv: .*{message}"):
            jtile.write_qkv(**given | {name: change(given[name])})


if __name__ == "__main__":
    absltest.main()
