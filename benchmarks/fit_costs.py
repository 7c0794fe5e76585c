"""Fits the cost model's constants to the times that `time_plans` measured. It needs no GPU.

    python -m benchmarks.fit_costs

It fits the logarithms of the times by least squares, and prints new constants for
`jtile/_products/constants.py`. The planner only ranks the plans of one shape. So an error that
they all share counts for less than the differences between them, and slow plans count for less
than fast ones.
"""

from __future__ import annotations

import dataclasses
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize
import tabulate
from absl import app, flags

import jtile
from benchmarks import time_plans
from jtile._products import costs
from jtile._products.constants import H100, STRADDLING, Constants
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device

flags.declare_key_flag("times")

_LEAST_SHAPES = 50  # With fewer, a fit follows the noise.
_COMMON = 0.3  # The weight of the error that all of a shape's plans share.
_PRIOR = 0.03  # Holds a constant that no timed plan depends on at its present value.
_TIE = 0.015  # Plans whose modelled times are this close are about as likely to be chosen.
_NUDGE = 1e-5  # Of a constant's logarithm, to find the slope.
# These are the hardware's peak rates, and its power limit, which only long runs meet.
_KEPT = ("tensor", "shared", "power", "energy", "fetch", "sideways")

type Timed = tuple[Problem, list[jtile.MatmulPlan], np.ndarray]  # The times are microseconds.


def _modelled(timed: Timed, constants: Constants) -> np.ndarray:
    """The logarithm of each plan's time. If the constants are arrays, each plan has a row."""
    problem, plans, _ = timed
    return np.log([costs.microseconds(problem, plan, Device(), constants) for plan in plans])


def _residuals(timed: Timed, constants: Constants) -> np.ndarray:
    """Each plan's error, and then how much the plan that the model chooses is likely to lose."""
    modelled, times = _modelled(timed, constants), timed[2][:, None]
    errors, weights = modelled - np.log(times), (times.min() / times) ** 2
    errors -= (1 - _COMMON) * (weights * errors).sum(0) / weights.sum()
    odds = np.exp((modelled.min(0) - modelled) / _TIE)
    loss = (odds * np.log(times / times.min())).sum(0) / odds.sum(0)
    return np.vstack([weights * errors, loss])


def fit(timed: Sequence[Timed], start: Constants, steps: int = 40) -> Constants:
    """Each constant is scaled by a factor, so none changes its sign."""
    values = {name: x for name, x in dataclasses.asdict(start).items() if name not in _KEPT}

    def scaled(logs: Any) -> Constants:
        pairs = zip(values.items(), logs, strict=True)
        return dataclasses.replace(start, **{name: x * np.exp(log) for (name, x), log in pairs})

    def residuals(logs: np.ndarray) -> np.ndarray:
        """For each column of `logs`."""
        return np.vstack([*(_residuals(each, scaled(logs)) for each in timed), _PRIOR * logs])

    def slopes(logs: np.ndarray) -> np.ndarray:
        nudged = residuals(logs[:, None] + _NUDGE * np.eye(len(logs), len(logs) + 1, 1))
        return (nudged[:, 1:] - nudged[:, :1]) / _NUDGE

    options: Any = {"jac": slopes, "bounds": (-2, 2), "loss": "soft_l1", "f_scale": 0.1}
    found = scipy.optimize.least_squares(
        lambda logs: residuals(logs[:, None])[:, 0],
        np.zeros(len(values)),
        max_nfev=steps,
        **options,
    )
    return scaled(found.x)


def quality(timed: Sequence[Timed], constants: Constants) -> dict[str, float]:
    """The typical error in time, and how much slower the chosen plans are than the best timed."""
    pairs = [(_modelled(each, constants), each[2]) for each in timed]
    errors = np.concatenate([modelled - np.log(times) for modelled, times in pairs])
    lost = [times[np.argmin(modelled)] / times.min() for modelled, times in pairs]
    return {
        "rms error": float(np.sqrt(np.mean(errors**2))),
        "chosen plan over the best timed: mean": statistics.geometric_mean(lost),
        "chosen plan over the best timed: worst": max(lost),
    }


def _report(name: str, present: Constants, timed: Sequence[Timed]) -> str:
    if len(timed) < _LEAST_SHAPES:
        return f"{name} is not fitted: it has {len(timed)} shapes, and needs {_LEAST_SHAPES}."
    fitted = fit(timed, present)
    before, after = quality(timed, present), quality(timed, fitted)
    rows = [(key, before[key], after[key]) for key in before]
    table = tabulate.tabulate(rows, (f"{len(timed)} shapes", "present", "fitted"), floatfmt=".3f")
    fields = (f"{key}={x:.3g}" for key, x in dataclasses.asdict(fitted).items())
    return f"{table}\n\n{name} = Constants({', '.join(fields)})"


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; name the file with --times.")
    if not (file := pathlib.Path(time_plans.TIMES.value)).exists():
        raise app.UsageError(f"There is no {file}; make it with benchmarks.time_plans.")
    timed = [
        (time_plans.problem_of(*shape), list(times), np.array(list(times.values())))
        for shape, times in time_plans.read(file).items()
    ]
    for name, present in (("H100", H100), ("STRADDLING", STRADDLING)):
        own = [each for each in timed if costs.constants_for(each[0]) is present]
        print(_report(name, present, own), end="\n\n")


if __name__ == "__main__":
    app.run(main)
