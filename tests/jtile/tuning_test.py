"""Default plans, `autotune` and its file."""

import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import app
from absl.testing import absltest, parameterized

import jtile
from benchmarks import fit_costs, time_plans
from jtile import _autotune, _dispatch, _explain, _tuning_file
from jtile._products import constants, costs, planner
from jtile._products.constants import STRADDLING
from jtile._products.contraction import Contraction
from pallas_kernels.space.device import Device
from pallas_kernels.targets import hopper
from tests import harness, kernels
from tests.harness import assert_equal, explained, f64, integers
from tests.kernels import K, M, N

X = integers((300, 300))
matmul = functools.partial(jtile.matmul, backend=harness.KERNEL)


def layouts(fn, *shapes, dtype=jnp.bfloat16):
    with jtile.use_backend("hopper"):
        ((dispatch, arrays),) = _explain.calls(
            fn, *(jax.ShapeDtypeStruct(s, dtype) for s in shapes)
        )
    return [
        hopper.plan_kernel(p, dispatch.device)
        for p in _dispatch.rehearse(dispatch, "hopper", arrays).programs
    ]


def random_problems(seed, count, largest):
    """Sizes, a dtype, and keywords for `matmul`."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        sizes = np.exp(rng.uniform(0, np.log(largest), 3)).astype(int)
        m, n, k = np.where(rng.random(3) < 0.4, sizes, -(-sizes // 8) * 8).tolist()
        flags = (rng.random(3) < 0.4).tolist()
        shapes = (m, k)[:: 1 - 2 * flags[0]], (k, n)[:: 1 - 2 * flags[1]]
        keywords = {
            "transpose_a": flags[0],
            "transpose_b": flags[1],
            "activation": jax.nn.relu if flags[2] else None,
        }
        yield shapes, [jnp.bfloat16, jnp.bfloat16, jnp.float32, jnp.int8][rng.integers(4)], keywords


class PlannerTest(parameterized.TestCase):
    @parameterized.parameters(range(2))
    def test_default_plans_fit_and_neither_wait_on_other_blocks_nor_add_atomically(self, seed):
        for shapes, dtype, keywords in random_problems(seed, 40, 40000):
            (layout,) = layouts(functools.partial(jtile.matmul, **keywords), *shapes, dtype=dtype)
            self.assertNoCommonElements(
                [m.method for m in layout.merged.values()], ["relay", "atomic"]
            )

    @parameterized.parameters(
        (16, 14336, 4096), (128, 4096, 14336), (512, 512, 65536), (8, 8, 2**20)
    )
    def test_a_small_output_still_fills_most_of_the_gpu(self, m, n, k):
        (layout,) = layouts(jtile.matmul, (m, k), (k, n))
        self.assertGreater(layout.schedule.waves, 0.4)

    @parameterized.parameters((1, 132), (2, 66), (3, 39), (4, 30), (8, 15))
    def test_only_as_many_clusters_persist_as_run_at_once(self, size, clusters):
        plan = jtile.MatmulPlan(tile=(64, 64, 64), warpgroups=(1, 1, 1), cluster=(1, 1, size))
        (layout,) = layouts(functools.partial(jtile.matmul, plan=plan), *[(1024, 1024)] * 2)
        self.assertEqual(layout.schedule.workers, clusters)

    def test_a_large_products_pieces_leave_during_the_next_tile(self):
        (layout,) = layouts(jtile.matmul, (4096, 4096), (4096, 4096))
        self.assertEqual(layout.deferral.pieces, range(4))

    @harness.needs_hopper
    @parameterized.parameters(range(8))
    def test_default_plans_are_right_on_seeded_random_problems(self, seed):
        for shapes, dtype, keywords in random_problems(seed, 6, 6000):
            a, b = (integers(shape, dtype, bound=2) for shape in shapes)
            out = matmul(a, b, **keywords)
            expected = f64(a.T if keywords["transpose_a"] else a) @ f64(
                b.T if keywords["transpose_b"] else b
            )
            assert_equal(
                out,
                (np.maximum(expected, 0) if keywords["activation"] else expected).astype(np.int64),
            )


class FitTest(parameterized.TestCase):
    @parameterized.parameters(("h100", 1), ("h200", 4.8 / 3.35))
    def test_fitting_finds_the_constants_that_made_the_times(self, gpu, faster):
        truth, timed = dataclasses.replace(constants.H100, memory=2e6 * faster, launch=3.0), []
        for shape in ((16, 4096, 4096), (512, 512, 512), (8192, 64, 256)):
            problem = time_plans.problem_of(*shape)
            plans = _autotune.varied(planner.candidates(problem, "hopper", Device()), 8)
            times = [costs.microseconds(problem, plan, Device(), truth) for plan in plans]
            timed.append(fit_costs.Timed(problem, plans, np.array(times), gpu))
        fitted = fit_costs.fit(timed, constants.H100, steps=8)
        self.assertGreater(fit_costs.quality(timed, constants.H100)["rms error"], 0.2)
        self.assertLess(fit_costs.quality(timed, fitted)["rms error"], 0.02)
        self.assertAlmostEqual(fitted.memory / 2e6, 1, delta=0.1)
        self.assertEqual(fitted.promotion, truth.promotion)  # Only fp8 plans depend on it.

    def test_refining_keeps_a_shape_within_its_limit(self):
        problem = time_plans.problem_of(600, 56, 31832)
        plans = planner.candidates(problem, "hopper", Device())[:6]
        times = np.array([costs.microseconds(problem, x, Device(), STRADDLING) for x in plans])
        times[-1] = 0.97 * times[0]
        timed = [fit_costs.Timed(problem, plans, times, limit=1.01 * times[-1])]
        slowed = "of those, the ones that may be over it"
        self.assertEqual(fit_costs.quality(timed, STRADDLING)[slowed], 1)
        self.assertEqual(
            fit_costs.quality(timed, fit_costs.refine(timed, STRADDLING, 20))[slowed], 0
        )


class PlanTimesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.file = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "times.csv")
        times = {jtile.MatmulPlan(): 2.5, jtile.MatmulPlan(split_k=2): 3.25}
        self.timed = {("h200", (8, 16, 24)): times}
        time_plans.write(self.file, self.timed)

    def test_times_come_back_even_through_a_spreadsheet(self):
        self.assertEqual(time_plans.read(self.file), self.timed)
        text = self.file.read_text().replace("false", "FALSE")
        self.file.write_text(text, "utf-8-sig", newline="\r\n")
        self.assertEqual(time_plans.read(self.file), self.timed)

    def test_a_missing_column_is_named(self):
        self.file.write_text(self.file.read_text().replace("gpu;", "").replace("h200;", ""))
        with self.assertRaisesRegex(app.UsageError, r"lacks the columns \['gpu'\]"):
            time_plans.read(self.file)

    def test_the_projects_own_times_open(self):
        timed = time_plans.read(pathlib.Path(time_plans.TIMES.default))
        self.assertEqual({gpu for gpu, _ in timed}, {"h100", "h200"})

    @parameterized.parameters(
        ("3.25", "3,25"),
        ("3.25", "0"),
        ("3.25;", ""),
        ("16,24];3", "16];3"),
        ("h200;[8,16,24];3", "a100;[8,16,24];3"),
    )
    def test_a_damaged_line_is_named(self, good, bad):
        self.file.write_text(self.file.read_text().replace(good, bad))
        with self.assertRaisesRegex(app.UsageError, "Line 3 of .*times.csv"):
            time_plans.read(self.file)


def save_some(file, writer):
    os.environ["JTILE_TUNING_FILE"] = file
    for number in range(20):
        _tuning_file.save("device", {f"{writer} {number}": (jtile.MatmulPlan(), 1.0)})


class AutotuneTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.file = pathlib.Path(
            self.enter_context(tempfile.TemporaryDirectory()), "new", "tuning.json"
        )
        self.enter_context(mock.patch.dict(os.environ, JTILE_TUNING_FILE=str(self.file)))
        self.addCleanup(jax.clear_caches)

    def test_the_fastest_plan_of_each_call_is_saved_and_then_used(self):
        def model(x):
            return matmul(matmul(x, x), x[:, :200], activation=jax.nn.relu)

        before, times = (
            explained(model, X),
            iter(range(1000, 0, -1)),
        )  # The last plan is the fastest.
        with mock.patch.object(_autotune, "_time", lambda *_: [next(times)]):
            winners = jtile.autotune(model, X, candidates=2)
        content = json.loads(self.file.read_text())
        (entries,) = content["devices"].values()
        self.assertEqual((content["version"], len(winners)), (1, 2))
        self.assertEqual(
            {key: jtile.MatmulPlan(**entry["plan"]) for key, entry in entries.items()}, winners
        )
        self.assertNotEqual(explained(model, X), before)
        assert_equal(matmul(X, X), f64(X) @ f64(X))

    def test_attention_is_tuned_both_ways_and_ignores_a_plan_that_does_not_fit(self):
        def step(q):
            attend = functools.partial(jtile.dot_product_attention, backend=harness.KERNEL)
            return jax.grad(lambda q: attend(q, q, q, is_causal=True).astype("f4").sum())(q)

        q = harness.normal((1, 200, 2, 64), jnp.bfloat16)
        expected, winners = step(q), jtile.autotune(step, q, candidates=3)
        self.assertEqual(
            [problem.partition(":")[0] for problem in winners],
            ["attention to out lse peak", "attention to dq", "attention to dk dv"],
        )
        np.testing.assert_allclose(f64(step(q)), f64(expected), atol=0.05)
        self.file.write_text(re.sub(r'"stages": \d+', '"stages": 99', self.file.read_text()))
        with self.assertWarnsRegex(UserWarning, "attention to .* does not fit"):
            explained(step, q)

    def test_an_authors_kernel_is_tuned_among_the_levels_that_it_lists(self):
        unfit = jtile.Levels.leaf({M: 64, N: 64, K: 64})  # It covers one tile.
        first, second = (unfit.walk_every(K, stages=n).blocks(M, N) for n in (2, 3))
        gemm = kernels.gemm.with_levels([first, unfit, second])
        self.assertIn("2 stages", explained(gemm, X, X))
        times = iter(range(1000, 0, -1))  # The last levels are the fastest.
        with (
            mock.patch.object(_autotune, "_time", lambda *_: [next(times)]),
            self.assertWarnsRegex(UserWarning, "is left out, for levels: they cover 64 of"),
        ):
            (winner,) = jtile.autotune(gemm, X, X).values()
        self.assertIn("3 stages", str(winner))
        self.assertIn("3 stages", explained(gemm, X, X))
        self.assertIn("2 stages", explained(gemm, X[:200], X))
        assert_equal(jax.vmap(gemm, (0, None))(X[None], X)[0], f64(X) @ f64(X))
        with self.assertWarnsRegex(UserWarning, "levels that the kernel does not list"):
            self.assertIn("2 stages", explained(gemm.with_levels([first, unfit]), X, X))

    def test_a_plan_whose_result_is_wrong_is_rejected(self):
        plans, run = [], Contraction.run

        def faulty(self, target, *arrays):
            plans.extend([target.plan] if hasattr(target, "plan") else [])
            return [out + (len(plans) == 1) for out in run(self, target, *arrays)]

        with (
            mock.patch.object(Contraction, "run", faulty),
            self.assertWarnsRegex(UserWarning, "rejected"),
        ):
            (winner,) = jtile.autotune(matmul, X, X, candidates=2).values()
        self.assertEqual(winner, plans[1])

    @parameterized.parameters(
        ('{"version": 1, "devi', "is damaged"),
        ('{"version": 1, "devices": {"a": {"b": 3}}}', "is damaged"),
        ("[]", "is damaged"),
        ('{"version": 2}', "has format version 2"),
    )
    def test_a_damaged_or_newer_file_is_named_and_never_overwritten(self, text, message):
        self.file.parent.mkdir()
        self.file.write_text(text)
        with self.assertRaisesRegex(ValueError, f"autotune: the tuning file {self.file} {message}"):
            jtile.autotune(matmul, X, X)
        with self.assertWarnsRegex(
            UserWarning, f"default plans: the tuning file {self.file} {message}"
        ):
            assert_equal(matmul(X, X), f64(X) @ f64(X))
        self.assertEqual(self.file.read_text(), text)

    @parameterized.parameters(
        ({"tile": [1, 2]}, "is damaged"),
        ({"colour": 3}, "is damaged"),
        ({"cluster": [8, 8, 8]}, "is damaged"),
        ({"tile": [1, 1, 1]}, "does not fit"),
        ({"tile": [256, 256, 64]}, "does not fit"),
    )
    def test_an_unusable_entry_gives_way_to_the_default_plan(self, plan, fault):
        backend = harness.KERNEL if fault == "is damaged" else "hopper"
        product = functools.partial(jtile.matmul, backend=backend)
        with mock.patch.object(_tuning_file, "lookup", wraps=_tuning_file.lookup) as lookup:
            default = explained(product, X, X)
        device, problem, _ = lookup.call_args.args
        _tuning_file.save(device, {problem: (jtile.MatmulPlan(), 1.0)})
        content = json.loads(self.file.read_text())
        content["devices"][device][problem]["plan"] |= plan
        self.file.write_text(json.dumps(content))
        with self.assertWarnsRegex(UserWarning, f"{self.file} {fault}"):
            self.assertEqual(explained(product, X, X), default)

    def test_processes_that_write_at_once_lose_nothing(self):
        with concurrent.futures.ProcessPoolExecutor(
            3, multiprocessing.get_context("spawn")
        ) as pool:
            list(pool.map(save_some, [str(self.file)] * 3, range(3)))
        self.assertLen(_tuning_file.read(self.file)["device"], 60)


class RaggedTuningTest(absltest.TestCase):
    def test_quantised_experts_are_tuned_on_typical_groups(self):
        w = jtile.quantize(harness.normal((2, 128, 128), jnp.bfloat16), "int4", block=64)
        arrays = harness.integers((40, 128)), w, jnp.array([1, 2])
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, JTILE_TUNING_FILE=f"{folder}/tuning.json"),
            jtile.use_backend(harness.KERNEL),
        ):
            (problem,) = jtile.autotune(jtile.ragged_dot, *arrays, candidates=2)
        self.assertRegex(problem, "as int4 .* m in 2 groups")


if __name__ == "__main__":
    absltest.main()
