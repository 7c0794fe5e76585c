"""Times each benchmark under this checkout of jtile and under another, side by side in one run.

git worktree add ../before COMMIT
python -m benchmarks.compare --other ../before --jobs 15
"""

from __future__ import annotations

import concurrent.futures
import functools
import importlib
import pathlib
import re
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import jax
import tabulate
from absl import app, flags

from benchmarks import clock, turns

_OTHER = flags.DEFINE_string("other", None, "The other checkout's folder.")
_MATCH = flags.DEFINE_string("match", "", "Runs only the cases whose suite/name matches this.")
_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns that each side takes.", lower_bound=1)
_JOBS = flags.DEFINE_integer("jobs", 1, "Processes that compile at once.", lower_bound=1)

_PACKAGES = ("jtile", "pallas_kernels", "benchmarks", "examples")
_CALLS = 12


def _cases(folder: str) -> tuple[dict[str, Any], Any]:
    """A checkout's cases by name, and its module `measure`. It replaces any that was imported."""
    for name in [name for name in sys.modules if name.split(".")[0] in _PACKAGES]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    suites = importlib.import_module("benchmarks.cases").SUITES
    named = {f"{suite}/{case.name}": case for suite, each in suites.items() for case in each}
    return named, importlib.import_module("benchmarks.measure")


def _compiled(case: Any, measure: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    prepared = jax.eval_shape(case.preparation("jtile"), *shapes)
    with measure.jtile.use_backend("hopper"):
        return jax.jit(case.ours).lower(*prepared).compile()


def share(job: int, jobs: int, folders: Sequence[str], match: str, rounds: int) -> list[Any]:
    """One process's cases: each one's name, its two times, and how far its results differ."""
    sides, rows = [], []
    with turns.compiling():
        cases, measure = _cases(folders[0])
        names = [name for name in cases if re.search(match, name)][job::jobs]
        sides.append({name: _compiled(cases[name], measure) for name in names})
        cases, measure = _cases(folders[1])
        sides.append({name: _compiled(cases[name], measure) for name in names if name in cases})
        for name, compiled in sides[1].items():
            measure.warm_up(cases[name], {"jtile": compiled, "xla": compiled})
    with turns.timing():
        for name in sides[1]:
            case, calls = cases[name], {}
            sets = [measure.prepared(case, "jtile", x) for x in measure.input_sets(case)]
            for key, side in zip(("other", "this"), sides, strict=True):
                tree = side[name].in_tree  # Each checkout has its own classes of arrays.
                own = [tree.unflatten(jax.tree.leaves(each))[0] for each in sets]
                calls[key] = lambda n, f=side[name], own=own: f(*own[n % len(own)])
            pairs = zip(*(jax.tree.leaves(call(0)) for call in calls.values()), strict=True)
            excess = max(float(measure._excess(*pair)) for pair in pairs) / case.tolerance
            times = clock.race(calls, rounds, max(_CALLS, len(sets)))
            print(f"{name}: {times['other']:.1f} and {times['this']:.1f} µs", file=sys.stderr)
            rows.append(
                (name, times["other"], times["this"], times["this"] / times["other"], excess)
            )
    return rows


def main(_: Sequence[str]) -> None:
    if not _OTHER.value or not pathlib.Path(_OTHER.value, "jtile").is_dir():
        raise app.UsageError("Name the folder of another checkout of jtile with --other.")
    folders = [str(pathlib.Path(_OTHER.value).resolve()), str(pathlib.Path(__file__).parents[1])]
    work = functools.partial(
        share, jobs=_JOBS.value, folders=folders, match=_MATCH.value, rounds=_ROUNDS.value
    )
    with concurrent.futures.ProcessPoolExecutor(_JOBS.value, max_tasks_per_child=1) as pool:
        rows = sorted(row for each in pool.map(work, range(_JOBS.value)) for row in each)
    headers = ("case", "other µs", "this µs", "this / other", "difference, in tolerances")
    print(tabulate.tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".3f", ".2f")))
    slower = [row[3] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(slower):.3f}, worst {max(slower):.3f}")


if __name__ == "__main__":
    app.run(main)
