"""Fits the cost model's constants to the times that `time_plans` measured. It needs no GPU.

    python -m benchmarks.fit_costs

It prints new constants for `jtile/_products/constants.py`. The fit has two stages:

1. Least squares on the logarithms of the times. The planner only ranks the plans of one shape. So
   an error that they all share counts for less than the differences between them, and slow plans
   count for less than fast ones.
2. Many constants fit almost equally well. Among those, CMA-ES looks for the ones that choose the
   fastest plans, and that slow no shape of the `random` suite.
"""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize
import tabulate
import tqdm
from absl import app, flags

import jtile
from benchmarks import cases, gpus, time_plans
from jtile._products import costs, planner
from jtile._products.constants import H100, STRADDLING, Constants
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device

flags.declare_key_flag("times")
_GENERATIONS = flags.DEFINE_integer("generations", 100, "Of the second stage.", lower_bound=0)

_LEAST_SHAPES = 50  # With fewer, a fit follows the noise.
_COMMON = 0.3  # The weight of the error that all of a shape's plans share.
_PRIOR = 0.03  # Holds a constant near its present value, where the times say little about it.
_OUTLIER = 0.1  # Errors over this count by their size, and not by its square.
_TIE = 0.003  # Plans whose modelled times are this close are about as likely to be chosen.
_NOISE = 1.02  # A plan that is this much slower than another is not known to be slower.
# The second stage's penalties, in the units of the first's loss:
_PER_LOSS = 0.05  # for each unit of the logarithm by which a chosen plan is slower than the best;
_LARGE, _PER_SQUARE = 0.06, 0.5  # for the square of what that is over 6%;
_OVER_LIMIT, _PER_GAP = 0.04, 25  # and for a plan over its limit, and for how far it leads.
_NUDGE = 1e-5  # Of a constant's logarithm, to find the slope.
# The hardware's peak rates, and a factor that the times can hardly tell from `power`.
_KEPT = ("tensor", "shared", "sideways")
_MEAN = "chosen plan over the best timed: mean"
_RANDOM_SUITE = cases.random_shapes(seed=0)


@dataclasses.dataclass(frozen=True)
class Timed:
    """One shape's plans, and their `times` in microseconds on a `gpu`.

    If it has a `limit`, no fit may choose a slower plan, nor one of the `untimed`.
    """

    problem: Problem
    plans: Sequence[jtile.MatmulPlan]
    times: np.ndarray
    gpu: str = "h100"
    limit: float | None = None
    untimed: Sequence[jtile.MatmulPlan] = ()

    def modelled(self, constants: Constants) -> np.ndarray:
        """The logarithm of each plan's cost. If the constants are arrays, each plan has a row."""
        plans = *self.plans, *self.untimed
        return np.log([costs.microseconds(self.problem, x, Device(), constants) for x in plans])

    def errors(self, constants: Constants) -> np.ndarray:
        """Of the model, with the memory of the GPU that the plans were timed on."""
        faster = gpus.BANDWIDTHS[self.gpu] / gpus.BANDWIDTHS["h100"]
        rates = {"memory": faster * constants.memory, "pad": faster * constants.pad}
        modelled = self.modelled(dataclasses.replace(constants, **rates))[: len(self.plans)]
        return (modelled.T - np.log(self.times)).T

    def penalty(self, constants: Constants) -> np.ndarray:
        """For what the chosen plan is likely to lose, and much more if it is over the limit."""
        every, lost = self.modelled(constants), np.log(self.times / self.times.min())
        modelled = every[: len(self.plans)]
        odds = np.exp((modelled.min(0) - modelled) / _TIE)
        likely = lost @ odds / odds.sum(0)
        penalty = _PER_LOSS * likely + _PER_SQUARE * np.maximum(0, likely - _LARGE) ** 2
        if self.limit is None:
            return penalty
        allowed = np.flatnonzero(self.times <= self.limit)
        others = np.delete(every, allowed, 0).min(0, initial=np.inf)
        # The margin keeps the choice when the constants are rounded.
        behind = np.maximum(0, every[allowed].min(0) - others + _TIE / 4)
        return penalty + _OVER_LIMIT * (behind > 0) + _PER_GAP * behind


@dataclasses.dataclass(frozen=True)
class _Search:
    """Constants are `start`'s, each scaled by a factor. A column of `logs` has their logarithms."""

    timed: Sequence[Timed]
    start: Constants
    names: Sequence[str]

    @classmethod
    def of(cls, timed: Sequence[Timed], start: Constants) -> _Search:
        """It leaves out the constants that no timed plan depends on."""
        names = [name for name in vars(start) if name not in _KEPT]
        slopes = cls(timed, start, names).slopes(np.zeros(len(names)))[len(names) :]
        return cls(timed, start, list(itertools.compress(names, slopes.any(0))))

    def scaled(self, logs: Any) -> Constants:
        pairs = zip(self.names, np.exp(logs), strict=True)
        return dataclasses.replace(self.start, **{n: vars(self.start)[n] * x for n, x in pairs})

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        """A row for each constant's distance from the start, and then one for each plan."""
        constants, rows = self.scaled(logs), [_PRIOR * logs]
        for each in self.timed:
            errors, weights = each.errors(constants), (each.times.min() / each.times) ** 2
            rows.append(
                weights[:, None] * (errors - (1 - _COMMON) * weights @ errors / sum(weights))
            )
        return np.vstack(rows)

    def slopes(self, logs: np.ndarray) -> np.ndarray:
        """The Jacobian. The first column is `logs`, and each other has one constant nudged."""
        nudged = self.residuals(logs[:, None] + _NUDGE * np.eye(len(logs), len(logs) + 1, 1))
        return (nudged[:, 1:] - nudged[:, :1]) / _NUDGE

    def loss(self, logs: np.ndarray) -> np.ndarray:
        """The first stage's `soft_l1` loss, and the penalties."""
        errors = _OUTLIER * (np.hypot(self.residuals(logs), _OUTLIER) - _OUTLIER)
        constants = self.scaled(logs)
        return errors.sum(0) + sum(each.penalty(constants) for each in self.timed)


def fit(timed: Sequence[Timed], start: Constants, steps: int = 20) -> Constants:
    """The first stage."""
    search = _Search.of(timed, start)
    options: Any = {"jac": search.slopes, "bounds": (-2, 2), "loss": "soft_l1", "f_scale": _OUTLIER}
    found = scipy.optimize.least_squares(
        lambda logs: search.residuals(logs[:, None])[:, 0],
        np.zeros(len(search.names)),
        max_nfev=steps,
        **options,
    )
    return search.scaled(found.x)


def refine(timed: Sequence[Timed], start: Constants, generations: int) -> Constants:
    """The second stage. Its steps are longest in the directions that change the times least."""
    cma = importlib.import_module("cma")  # pyright never finishes inferring its types.
    search = _Search.of(timed, start)
    origin = np.zeros(len(search.names))
    slopes = search.slopes(origin)
    curvature = slopes.T @ slopes + 0.02 * np.eye(len(origin))  # No direction is quite flat.
    axes = np.linalg.cholesky(np.linalg.inv(curvature))
    strategy = cma.CMAEvolutionStrategy(origin, 0.06, {"popsize": 160, "seed": 1, "verbose": -9})
    for _ in tqdm.trange(generations, desc="refining", disable=None):
        points = strategy.ask()
        strategy.tell(points, search.loss(axes @ np.transpose(points)).tolist())
    return search.scaled(axes @ strategy.mean)


def quality(timed: Sequence[Timed], constants: Constants) -> dict[str, float]:
    """The typical error in time, and how much slower the chosen plans are than the best timed."""
    errors, lost, slowed = np.concatenate([each.errors(constants) for each in timed]), [], 0
    for each in timed:
        modelled = each.modelled(constants)
        time = each.times[np.argmin(modelled[: len(each.plans)])]
        lost.append(time / each.times.min())
        slowed += bool(each.limit and (time > each.limit or np.argmin(modelled) >= len(each.plans)))
    return {
        "rms error": float(np.sqrt(np.mean(errors**2))),
        _MEAN: statistics.geometric_mean(lost),
        "chosen plan over the best timed: worst": max(lost),
        "shapes with a limit": sum(each.limit is not None for each in timed),
        "of those, the ones that may be over it": slowed,
    }


def _timed(gpu: str, shape: time_plans.Shape, times: time_plans.Times) -> Timed:
    """A shape of the `random` suite has a limit: about the time of the plan that it has now."""
    timed = Timed(time_plans.problem_of(*shape), list(times), np.array([*times.values()]), gpu)
    if shape not in _RANDOM_SUITE:
        return timed
    firsts = planner.candidates(timed.problem, "hopper", Device())[:16]
    limit = _NOISE * times[firsts[0]] if firsts[0] in times else None
    return dataclasses.replace(timed, limit=limit, untimed=[x for x in firsts if x not in times])


def _report(name: str, present: Constants, timed: Sequence[Timed]) -> str:
    if len(timed) < _LEAST_SHAPES:
        return f"{name} is not fitted: it has {len(timed)} shapes, and needs {_LEAST_SHAPES}."
    found = refine(timed, fit(timed, present), _GENERATIONS.value)
    fields = {key: float(f"{x:.4g}") for key, x in vars(found).items()}
    before, after = quality(timed, present), quality(timed, Constants(**fields))
    rows = [(key, before[key], after[key]) for key in before]
    table = tabulate.tabulate(rows, (f"{len(timed)} shapes", "present", "fitted"), floatfmt=".3f")
    if after[_MEAN] >= before[_MEAN]:
        return f"{table}\n\nThe fit chooses no better plans, so keep {name} as it is."
    return f"{table}\n\n{name} = Constants({', '.join(f'{k}={x:g}' for k, x in fields.items())})"


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; name the file with --times.")
    if not (file := pathlib.Path(time_plans.TIMES.value)).is_file():
        raise app.UsageError(f"There is no file {file}; make it with benchmarks.time_plans.")
    timed = [_timed(*key, times) for key, times in time_plans.read(file).items()]
    for name, present in (("H100", H100), ("STRADDLING", STRADDLING)):
        own = [each for each in timed if costs.constants_for(each.problem) is present]
        print(_report(name, present, own), end="\n\n")


if __name__ == "__main__":
    app.run(main)
