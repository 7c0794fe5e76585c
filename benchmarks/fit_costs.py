"""Fits the constants of the cost model for products, in `jtile/_products/costs.py`.

    python -m benchmarks.fit_costs --times times.json --measure   # on a Hopper GPU
    python -m benchmarks.fit_costs --times times.json             # anywhere; prints the constants

It times several plans for each of many random shapes, and then fits the logarithms of those times
by least squares. The planner only ranks the plans of one shape, so an error that is common to all
of them counts for less than the differences between them.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import tabulate
import tqdm
from absl import app, flags

import jtile
from benchmarks import cases
from jtile import _autotune, _dispatch, _explain
from jtile._products import costs, planner
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.targets import hopper

_TIMES = flags.DEFINE_string("times", "times.json", "The file of measured times.")
_MEASURE = flags.DEFINE_bool("measure", False, "Measures the times first, and writes that file.")
_SEED = flags.DEFINE_integer("seed", 0, "Draws the shapes. Seed 6 is kept for judging the model.")
_SHAPES = flags.DEFINE_integer("shapes", 80, "How many shapes to time.", lower_bound=1)
_PLANS = flags.DEFINE_integer("plans", 16, "How many plans to time for each.", lower_bound=2)

_COMMON = 0.3  # The weight of the error that all of a shape's plans share.
_PRIOR = 0.02  # Holds a constant that no timed plan depends on at its present value.

type Timed = tuple[Problem, list[jtile.MatmulPlan], np.ndarray]  # The times are microseconds.


def problem_of(m: int, n: int, k: int) -> Problem:
    """What the planner is asked, for a bfloat16 product of that shape."""
    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    ((dispatch, arrays),) = _explain.calls(
        functools.partial(jtile.matmul, backend="hopper"), *types
    )
    (problem,) = _dispatch.rehearse(dispatch, "hopper", arrays).choices
    assert isinstance(problem, Problem)
    return problem


def measure(shape: tuple[int, int, int], count: int) -> dict[str, Any]:
    (m, n, k), entries = shape, []
    a, b = (jax.random.normal(jax.random.key(0), s, jnp.bfloat16) for s in ((m, k), (k, n)))
    for plan in _autotune.varied(planner.candidates(problem_of(*shape), "hopper", Device()), count):
        try:
            product = jax.jit(functools.partial(jtile.matmul, plan=plan)).lower(a, b).compile()
        except hopper.SharedMemoryError:
            continue
        times = hopper.microseconds(product, (a, b), 12)
        entries.append({"plan": dataclasses.asdict(plan), "microseconds": statistics.median(times)})
    return {"shape": shape, "plans": entries}


def errors(timed: Sequence[Timed], constants: costs.Constants) -> list[np.ndarray]:
    """For each shape, the logarithm of each plan's modelled time over its measured one."""
    return [
        np.log([costs.microseconds(problem, plan, Device(), constants) for plan in plans] / times)
        for problem, plans, times in timed
    ]


def fit(timed: Sequence[Timed], start: costs.Constants, steps: int = 30) -> costs.Constants:
    """Each constant is scaled by a factor, so none changes its sign."""
    values = np.array(dataclasses.astuple(start))

    def constants(logs: np.ndarray) -> costs.Constants:
        return costs.Constants(*(values * np.exp(logs)).tolist())

    def residuals(logs: np.ndarray) -> np.ndarray:
        each = (x - (1 - _COMMON) * x.mean() for x in errors(timed, constants(logs)))
        return np.concatenate([*each, _PRIOR * logs])

    found = scipy.optimize.least_squares(
        residuals,
        np.zeros(len(values)),
        bounds=(-2, 2),
        loss="soft_l1",
        f_scale=0.1,
        max_nfev=steps,
    )
    return constants(found.x)


def quality(timed: Sequence[Timed], constants: costs.Constants) -> dict[str, float]:
    """The typical error in time, and how much slower the chosen plans are than the best timed."""
    each = errors(timed, constants)
    lost = [t[np.argmin(x + np.log(t))] / t.min() for x, (*_, t) in zip(each, timed, strict=True)]
    return {
        "rms error": float(np.sqrt(np.mean(np.concatenate(each) ** 2))),
        "mean choice": statistics.geometric_mean(lost),
        "worst choice": max(lost),
    }


def main(_: Sequence[str]) -> None:
    file = pathlib.Path(_TIMES.value)
    if _MEASURE.value:
        if jax.default_backend() != "gpu":
            raise app.UsageError("--measure needs a Hopper GPU.")
        shapes = tqdm.tqdm(cases.random_shapes(_SEED.value, _SHAPES.value), "timing", disable=None)
        file.write_text(json.dumps([measure(shape, _PLANS.value) for shape in shapes]))
    if not file.exists():
        raise app.UsageError(f"There is no {file}; make it with --measure, on a Hopper GPU.")
    timed = [
        (
            problem_of(*entry["shape"]),
            [jtile.MatmulPlan(**each["plan"]) for each in entry["plans"]],
            np.array([each["microseconds"] for each in entry["plans"]]),
        )
        for entry in json.loads(file.read_text())
    ]
    for name, present in (("H100", costs.H100), ("STRADDLING", costs.STRADDLING)):
        if own := [each for each in timed if costs.constants_for(each[0]) is present]:
            sets = [dataclasses.asdict(x) | quality(own, x) for x in (present, fit(own, present))]
            rows = [(key, sets[0][key], sets[1][key]) for key in sets[0]]
            print(tabulate.tabulate(rows, (name, "present", "fitted"), floatfmt=".3g"))


if __name__ == "__main__":
    app.run(main)
