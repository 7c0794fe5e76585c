import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from pallas_kernels.targets.hopper import offline
from tests import harness
from tests.harness import assert_equal, cases, f64, integers, normal, running_on

BF16, F16, F32, I8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8
TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]


def operands(m, n, k, dtype, transposes=(False, False), make=integers):
    """The operands as they are passed, and their exact product."""
    a, b = make((m, k), dtype), make((k, n), dtype, seed=1)
    passed = (
        np.ascontiguousarray(x.T) if t else x for x, t in zip((a, b), transposes, strict=True)
    )
    return *passed, f64(a) @ f64(b)


class MatmulTest(parameterized.TestCase):
    @harness.combinations(dtype=[BF16, F32, I8], transposes=TRANSPOSES, backend=harness.BACKENDS)
    def test_either_operand_may_be_transposed(self, dtype, transposes, backend):
        a, b, expected = operands(144, 176, 208, dtype, transposes)
        wide = jnp.int32 if dtype == I8 else F32
        with running_on(backend):
            out = jtile.matmul(
                a, b, transpose_a=transposes[0], transpose_b=transposes[1], out_dtype=wide
            )
        self.assertEqual(out.dtype, wide)
        assert_equal(out, expected)

    @harness.combinations(
        shape=[(1, 33, 60), (7, 4, 1001), (129, 257, 65), (1, 1, 1), (70, 1, 9), (3, 200, 1)],
        backend=harness.BACKENDS,
    )
    def test_sizes_need_not_be_aligned(self, shape, backend):
        a, b, expected = operands(*shape, BF16)
        # A filler that loads two unaligned operands is short of registers.
        with running_on(backend, may_spill=32 * (shape == (129, 257, 65))):
            assert_equal(jtile.matmul(a, b), expected)

    @parameterized.product(shape=[(0, 8, 8), (8, 0, 8), (8, 8, 0)], backend=[harness.KERNEL, "xla"])
    def test_an_empty_product_is_zeros(self, shape, backend):
        a, b, expected = operands(*shape, BF16)
        assert_equal(jtile.matmul(a, b, backend=backend), expected)

    @harness.combinations(
        shapes=[
            ((40,), (40,)),
            ((40,), (2, 40, 24)),
            ((3, 16, 40), (40,)),
            ((3, 16, 40), (3, 40, 24)),
            ((2, 1, 16, 40), (3, 40, 24)),
            ((16, 40), (1, 2, 40, 24)),
        ],
        backend=harness.BACKENDS,
    )
    def test_batches_broadcast_as_in_jnp(self, shapes, backend):
        a, b = map(integers, shapes)
        with running_on(backend):
            assert_equal(jtile.matmul(a, b), f64(a) @ f64(b))

    @cases(
        *({"dtypes": pair} for pair in [(F16, F16), (I8, I8), (BF16, F32), (I8, BF16)]),
        *({"dtypes": (t, t)} for t in (jnp.uint8, jnp.int16, jnp.int32)),
    )
    def test_the_result_has_the_dtype_and_wrapping_of_jnp(self, dtypes, backend):
        a, b = (integers(s, t, bound=7) for s, t in zip([(24, 96), (96, 48)], dtypes, strict=True))
        with running_on(backend):
            out = jtile.matmul(a, b)
        self.assertEqual(out.dtype, jnp.result_type(*dtypes))
        assert_equal(out, (f64(a) @ f64(b)).astype(np.int64))

    @parameterized.product(
        [
            {"dtype": BF16, "precision": None},
            {"dtype": F16, "precision": "highest"},
            {"dtype": F32, "precision": None},
            {"dtype": F32, "precision": "highest"},
            {"dtype": F32, "precision": lax.DotAlgorithmPreset.F32_F32_F32},
        ],
        transposes=TRANSPOSES[1:3],
    )
    def test_it_is_as_accurate_as_jnp(self, dtype, precision, transposes):
        size = 1024 if harness.ON_HOPPER else 200
        a, b, _ = operands(size, size, size, dtype, transposes, normal)
        out = jtile.matmul(
            a,
            b,
            transpose_a=transposes[0],
            transpose_b=transposes[1],
            precision=precision,
            backend=harness.KERNEL,
        )
        harness.assert_as_accurate(
            out, a.T if transposes[0] else a, b.T if transposes[1] else b, precision
        )

    @harness.on_every_backend
    def test_highest_precision_keeps_every_bit_of_float32(self, backend):
        a, b = normal((70, 40)), np.eye(40, dtype=np.float32)
        with running_on(backend), jax.default_matmul_precision("highest"):
            assert_equal(jtile.matmul(a, b), a)

    @harness.on_every_backend
    def test_infinities_and_nans_stay_in_their_rows(self, backend):
        a, b = np.ones((8, 40), np.float32), np.ones((40, 8), np.float32)
        a[1, 3], a[2, 5] = np.inf, np.int32(0x7FFFFFFF).view(np.float32)
        with running_on(backend):
            assert_equal(jtile.matmul(a, b), f64(a) @ f64(b))

    def test_seeded_random_problems_match_numpy(self):
        rng = np.random.default_rng(0)
        for _ in range(12):
            m, n, k = (int(size) for size in np.exp(rng.uniform(0, np.log(700), 3)))
            transposes = TRANSPOSES[rng.integers(4)]
            a, b, expected = operands(m, n, k, [BF16, F16, F32][rng.integers(3)], transposes)
            out = jtile.matmul(
                a, b, transpose_a=transposes[0], transpose_b=transposes[1], backend=harness.KERNEL
            )
            assert_equal(out, expected)

    @absltest.skipIf(harness.ON_HOPPER, "the grid target is checked on the CPU")
    def test_the_grid_target_passes_the_tpu_interpreters_checks(self):
        a, b, expected = operands(136, 200, 300, BF16)
        with running_on("checked"):
            assert_equal(jtile.matmul(a, b), expected)

    @parameterized.product(dtype=[BF16, F32, I8], transpose_b=[False, True])
    def test_the_grid_target_lowers_for_tpu(self, dtype, transpose_b):
        x = jax.ShapeDtypeStruct((3, 1000, 1000), dtype)
        call = jax.jit(functools.partial(jtile.matmul, transpose_b=transpose_b, backend="tpu"))
        self.assertIn(
            "tpu_custom_call", call.trace(x, x).lower(lowering_platforms=("tpu",)).as_text()
        )

    @harness.needs_compiler
    @parameterized.parameters((BF16, "HGMMA"), (F16, "HGMMA"), (F32, "HGMMA"), (I8, "IGMMA"))
    def test_a_large_product_compiles_to_wgmma_and_tma(self, dtype, opcode):
        x = jax.ShapeDtypeStruct((8192, 8192), dtype)
        (report,) = harness.compiled(jtile.matmul, x, x)
        for expected in (opcode, "UTMALDG", "UTMASTG"):
            self.assertGreater(report.opcodes[expected], 0, expected)

    @harness.needs_compiler
    @parameterized.parameters((200, 4096), (40, 512), (1000, 72))
    def test_integer_plans_use_only_the_widths_that_wgmma_has(self, m, n):
        a, b = (jax.ShapeDtypeStruct(shape, I8) for shape in ((m, 256), (256, n)))
        self.assertGreater(harness.compiled(jtile.matmul, a, b)[0].opcodes["IGMMA"], 0)
        plan = jtile.MatmulPlan(tile=(40, 64, 128), warpgroups=(1, 1, 1))
        with self.assertRaisesRegex(ValueError, "multiple of 16 columns, not 40"):
            jax.eval_shape(functools.partial(jtile.matmul, plan=plan, backend="hopper"), a, b)

    @harness.needs_hopper
    def test_repeated_runs_give_the_same_bits(self):
        a, b = (jnp.asarray(normal(shape, BF16)) for shape in ((3000, 4104), (4104, 5000)))
        first = jtile.matmul(a, b)
        for _ in range(50):
            self.assertTrue(jnp.array_equal(jtile.matmul(a, b), first))

    @harness.needs_hopper
    @parameterized.parameters((64, 8), (8, 64), (8, 65))
    def test_an_array_may_have_more_than_2_to_the_31_elements(self, k, n):
        rows = 2**25 + 100
        a = jax.jit(lambda: (jnp.arange(rows)[:, None] % 5 + jnp.arange(k) % 3).astype(BF16))()
        b = integers((k, n))
        out = jtile.matmul(a, b, backend="hopper")
        for part in (slice(0, 200), slice(-200, None)):
            assert_equal(out[part], f64(a[part]) @ f64(b))

    @parameterized.parameters(
        ((8, 60), (64, 32), r"matmul: a has shape \(8, 60\) .* 60 and 64 must be equal"),
        ((2, 8, 4), (3, 4, 8), "batch sizes 2 and 3"),
        ((), (4, 4), "at least one axis"),
    )
    def test_mismatched_shapes_are_refused(self, a, b, message):
        with self.assertRaisesRegex(ValueError, message):
            jtile.matmul(jnp.ones(a), jnp.ones(b))

    @cases(
        {"tile": (40, 64, 64), "warpgroups": (1, 3, 1), "cluster": (2, 1, 1)},
        {"tile": (64, 80, 64), "warpgroups": (3, 1, 1), "cluster": (1, 3, 1)},
        {"tile": (40, 64, 64), "warpgroups": (1, 1, 1), "cluster": (1, 5, 1)},
        {"tile": (64, 16, 64), "warpgroups": (1, 1, 1), "cluster": (4, 2, 1)},
    )
    def test_three_consumers_and_odd_clusters_cover_every_cell(self, backend, **fields):
        a, b, expected = operands(200, 296, 328, BF16)
        with running_on(backend):
            assert_equal(
                jtile.matmul(a, b, plan=jtile.MatmulPlan(**fields), out_dtype=F32), expected
            )

    @parameterized.product(
        shape=[(5264, 296, 3792), (160, 10392, 1000), (7950, 136, 4616), (664, 11256, 3184)],
        transposes=TRANSPOSES[::3],
    )
    def test_long_rows_may_begin_inside_cache_lines(self, shape, transposes):
        """These get plans of their own. Without a GPU, they are only lowered."""
        (m, n, k), (flip_a, flip_b) = shape, transposes
        shapes = (m, k)[:: 1 - 2 * flip_a], (k, n)[:: 1 - 2 * flip_b]
        options = {"transpose_a": flip_a, "transpose_b": flip_b, "out_dtype": F32}
        product = functools.partial(jtile.matmul, **options, backend="hopper")
        types = [jax.ShapeDtypeStruct(each, BF16) for each in shapes]
        self.assertIn("mosaic_gpu", offline.lower_for_sm90(product, *types).as_text())
        if harness.ON_HOPPER:
            a, b, expected = operands(*shape, BF16, transposes)
            assert_equal(product(a, b), expected)

    def test_a_seeded_random_plan_either_lowers_or_is_named_in_the_error(self):
        rng, x = np.random.default_rng(0), jax.ShapeDtypeStruct((520, 520), BF16)
        for _ in range(16):
            plan = jtile.MatmulPlan(
                tile=tuple(rng.choice([8, 48, 64, 64, 64, 128, 192], 3).tolist()),
                warpgroups=tuple(rng.choice([1, 1, 1, 2], 3).tolist()),
                cluster=tuple(rng.permutation([1, 1, rng.integers(1, 7)]).tolist()),
            )
            product = functools.partial(jtile.matmul, plan=plan, backend="hopper")
            try:
                outcome = offline.lower_for_sm90(product, x, x).as_text()
            except (ValueError, NotImplementedError) as error:
                outcome = str(error)
            self.assertRegex(outcome, "mosaic_gpu|^matmul: the plan does not fit", plan)

    @parameterized.parameters(
        ({"stages": 8}, "bytes of shared memory, and the NVIDIA"),
        ({"tile": (128, 256, 64)}, "a thread needs 288 registers"),
        ({"cluster": (4, 4, 1)}, "the counts multiply to 16, and the most is 8"),
        ({"tile": (48, 48, 64)}, "multiple of 64"),
        ({"tile": (64, 64, 8)}, "multiple of 16"),
        ({"tile": (1, 1, 1)}, r"the plan does not fit: .* MatmulPlan\(tile=\(1, 1, 1\)\)"),
        ({"cluster": (3, 1, 1)}, "the plan does not fit: 3 blocks of a cluster share"),
    )
    def test_a_plan_that_does_not_fit_is_refused_at_trace_time(self, fields, message):
        x = jax.ShapeDtypeStruct((512, 512), BF16)
        with self.assertRaisesRegex(ValueError, f"matmul: .*{message}"):
            jax.eval_shape(functools.partial(jtile.matmul, plan=jtile.MatmulPlan(**fields)), x, x)

    @parameterized.parameters({"tile": (64, 64)}, {"stages": 0})
    def test_a_nonsensical_plan_is_refused_when_it_is_made(self, **fields):
        with self.assertRaises(ValueError):
            jtile.MatmulPlan(**fields)


if __name__ == "__main__":
    absltest.main()
