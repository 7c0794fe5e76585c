"""Times many plans for products of random shapes, as the data that `fit_costs` fits.

    python -m benchmarks.time_plans --seed 100 --jobs 15

It adds its rows to the file, and skips the plans that are there already. So after a fit, a second
run times just the plans that the new constants rank first.
"""

from __future__ import annotations

import collections
import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import multiprocessing
import pathlib
import random
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tqdm
from absl import app, flags

import jtile
from benchmarks import cases, clock, gpus, measure, turns
from jtile import _dispatch, _explain
from jtile._products import costs, planner
from jtile._products.problems import Problem
from pallas_kernels.space.device import Device
from pallas_kernels.space.indices import round_up
from pallas_kernels.targets import hopper

TIMES = flags.DEFINE_string(
    "times", str(pathlib.Path(__file__).with_name("plan_times.csv")), "The file of measured times."
)
_SEED = flags.DEFINE_integer("seed", 100, "Draws the shapes. Avoid 8, the `unseen` suite's.")
_SHAPES = flags.DEFINE_integer("shapes", 200, "How many shapes to time.", lower_bound=1)
_PLANS = flags.DEFINE_integer("plans", 12, "How many plans to time for each.", lower_bound=1)
_ALIGNED = flags.DEFINE_bool("aligned", False, "Rounds N and K up to whole cache lines.")
_JOBS = flags.DEFINE_integer("jobs", 1, "Processes that compile at once.", lower_bound=1)

_COLUMNS = ["gpu", "shape", "microseconds", *(x.name for x in dataclasses.fields(jtile.MatmulPlan))]
_NEAR = 1.35  # A plan that the model puts further behind the first is not worth timing.
_SHARE = 4  # Shapes. A process keeps the GPU memory that it has used, so it ends after so many.
_ROUNDS, _CALLS = 3, 6

type Shape = tuple[int, int, int]
type Times = dict[jtile.MatmulPlan, float]  # In microseconds.
type Table = dict[tuple[str, Shape], Times]  # By the GPU's name, and the shape.


def read(file: pathlib.Path) -> Table:
    """The file has semicolons between its cells, and each but the GPU's name is JSON."""
    timed = collections.defaultdict(dict)
    rows = csv.DictReader(file.read_text("utf-8-sig").lower().splitlines(), delimiter=";")
    if missing := [name for name in _COLUMNS if name not in (rows.fieldnames or ())]:
        raise app.UsageError(f"The first line of {file} lacks the columns {missing}; add them.")
    for row in rows:
        try:
            if (gpu := row.pop("gpu")) not in gpus.BANDWIDTHS:
                raise ValueError(f"the GPU is {gpu}, and not one of {[*gpus.BANDWIDTHS]}")
            fields = {name: json.loads(text) for name, text in row.items()}
            (m, n, k), microseconds = fields.pop("shape"), fields.pop("microseconds")
            if not microseconds > 0:
                raise ValueError(f"the time is {microseconds}")
            timed[gpu, (m, n, k)][jtile.MatmulPlan(**fields)] = microseconds
        except (KeyError, TypeError, ValueError) as error:
            raise app.UsageError(
                f"Line {rows.line_num} of {file} is not as time_plans wrote it ({error}). "
                "Cells are JSON, with semicolons between them; mend the line or delete it."
            ) from None
    return dict(timed)


def write(file: pathlib.Path, timed: Table) -> None:
    draft = file.with_suffix(".part")  # A run that is stopped leaves the file whole.
    with draft.open("w", newline="") as rows:
        writer = csv.writer(rows, delimiter=";", lineterminator="\n")
        writer.writerow(_COLUMNS)
        for (gpu, shape), times in sorted(timed.items()):
            for plan, microseconds in times.items():
                cells = shape, round(microseconds, 2), *dataclasses.astuple(plan)
                writer.writerow([gpu, *(json.dumps(x, separators=(",", ":")) for x in cells)])
    draft.replace(file)


def problem_of(m: int, n: int, k: int) -> Problem:
    """What the planner is asked, for a bfloat16 product of that shape."""
    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    ((dispatch, arrays),) = _explain.calls(
        functools.partial(jtile.matmul, backend="hopper"), *types
    )
    (problem,) = _dispatch.rehearse(dispatch, "hopper", arrays).choices
    assert isinstance(problem, Problem)
    return problem


def worth_timing(shape: Shape, count: int) -> list[jtile.MatmulPlan]:
    """A third are the planner's first, a quarter are random, and the rest each lead a kind."""
    problem, by_kind = problem_of(*shape), {}
    plans, constants = planner.candidates(problem, "hopper", Device()), costs.constants_for(problem)
    times = [costs.microseconds(problem, plan, Device(), constants) for plan in plans]
    near = [plan for plan, time in zip(plans, times, strict=True) if time < _NEAR * times[0]]
    for plan in near:
        by_kind.setdefault((plan._kind, plan._is_upright, plan.tile[2]), plan)
    chosen = list(dict.fromkeys([*near[: count // 3], *by_kind.values()]))[: count - count // 4]
    rest = random.Random(0).sample(near, len(near))
    return list(dict.fromkeys([*chosen, *rest]))[:count]


def race(shape: Shape, products: Sequence[Any]) -> list[float]:
    """Each product's microseconds.

    Starting the profiler takes longer than most products, so one profile holds all the turns. A
    kernel that no product launches, a cube root, marks the end of each.
    """
    marker = jax.jit(jnp.cbrt)
    marker(0.0)
    sets, calls = itertools.cycle(measure.input_sets(cases.dense(*shape))), []
    for product in [*products] * (1 + _ROUNDS):
        calls += [functools.partial(product, *next(sets)) for _ in range(_CALLS)]
        calls += [functools.partial(marker, 0.0)]
    kernels, totals = clock.kernel_times(lambda number: calls[number](), len(calls)), [0.0]
    for name, microseconds in kernels:
        if name == kernels[-1][0]:
            totals.append(0.0)
        else:
            totals[-1] += microseconds / _CALLS
    _, *rounds = itertools.batched(totals[:-1], len(products))  # The first round warms up.
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compiled(shape: Shape, plans: Iterable[jtile.MatmulPlan]) -> dict[jtile.MatmulPlan, Any]:
    """The product under each plan that fits in shared memory. It runs nothing, so needs no turn."""
    case, products = cases.dense(*shape), {}
    measure.compile_draws(case)
    for plan in plans:
        with contextlib.suppress(hopper.SharedMemoryError):
            product = jax.jit(functools.partial(jtile.matmul, plan=plan))
            products[plan] = product.lower(*case.types).compile()
    return products


def new_times(share: Sequence[tuple[Shape, Times]], count: int) -> dict[Shape, Times]:
    """The fastest known plan runs again, so that times from two runs can be put on one scale."""
    races, timed = [], {}
    for shape, known in share:
        anchors = sorted(known, key=known.__getitem__)[:1]
        plans = [plan for plan in worth_timing(shape, count) if plan not in known]
        if plans and (products := compiled(shape, [*anchors, *plans])):
            races.append((shape, known, [x for x in anchors if x in products], products))
    with turns.timing():
        for shape, known, anchors, products in races:
            times = dict(zip(products, race(shape, [*products.values()]), strict=True))
            scale = known[anchors[0]] / times[anchors[0]] if anchors else 1
            timed[shape] = known | {plan: time * scale for plan, time in times.items()}
    return timed


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; name the file with --times.")
    gpu, file = gpus.present(), pathlib.Path(TIMES.value)
    timed = read(file) if file.exists() else {}
    shapes = cases.random_shapes(_SEED.value, _SHAPES.value)
    if _ALIGNED.value:
        shapes = [(m, round_up(n, 64), round_up(k, 64)) for m, n, k in shapes]
    tasks = [(shape, timed.get((gpu, shape), {})) for shape in shapes]
    shares = list(itertools.batched(tasks, _SHARE))
    with multiprocessing.get_context("spawn").Pool(_JOBS.value, maxtasksperchild=1) as pool:
        results = pool.imap_unordered(functools.partial(new_times, count=_PLANS.value), shares)
        for each in tqdm.tqdm(results, "timing", len(shares), disable=None):
            timed |= {(gpu, shape): times for shape, times in each.items()}
            write(file, timed)


if __name__ == "__main__":
    app.run(main)
