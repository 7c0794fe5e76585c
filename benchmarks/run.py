"""Checks jtile's results on a Hopper GPU, then times them beside XLA and other installed peers."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import importlib.util
import json
import pathlib
import re
import statistics
import sys
from collections.abc import Iterator, Sequence

import jax
import tqdm
from absl import app, flags

from benchmarks import cases, measure, report, turns
from benchmarks.measure import Result

_SUITES = flags.DEFINE_multi_enum("suite", list(cases.SUITES), list(cases.SUITES), "Suites to run.")
_MATCH = flags.DEFINE_string("match", "", "Runs only the cases whose names match this expression.")
_PEERS = flags.DEFINE_list(
    "peers", ["torch", "tokamax", "fla", "liger_kernel"], "Peers beside XLA, if they are installed."
)
_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns that each contender takes.", lower_bound=1)
_CALLS = flags.DEFINE_integer("calls", 12, "The least calls in a turn.", lower_bound=1)
_JSON = flags.DEFINE_string("json", None, "A file to write the results to.")
_PLOT = flags.DEFINE_string("plot", None, "An SVG or PNG file to plot the ratios in.")
_JOBS = flags.DEFINE_integer("jobs", 1, "Processes that compile at once.", lower_bound=1)


type Key = tuple[str, int]  # A suite, and a case's place in it.


def run(
    keys: Sequence[Key], peers: Sequence[str], rounds: int, calls: int
) -> dict[Key, Result | str]:
    """One process's share: the result of each case, or what went wrong with it."""
    chosen, compiled, outcomes = {key: cases.SUITES[key[0]][key[1]] for key in keys}, {}, {}

    @contextlib.contextmanager
    def noting_faults(key: Key) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # One case, or one peer, must not lose the others' figures.
            outcomes[key] = f"{chosen[key].name}: {error!r}"

    with turns.compiling():
        for key, case in chosen.items():
            with noting_faults(key):
                compiled[key] = measure.compile_case(case, "hopper", peers)
                measure.warm_up(case, compiled[key])
    with turns.timing():
        for key, contenders in compiled.items():
            with noting_faults(key):
                measure.check(chosen[key], contenders, measure.inputs(chosen[key], 0))
                outcomes[key] = result = measure.measure(chosen[key], contenders, rounds, calls)
                times = {name: round(us, 1) for name, us in result.microseconds.items()}
                print(result.case, times, file=sys.stderr)  # A run that is cut short keeps these.
    return outcomes


def _outcomes(keys: Sequence[Key]) -> dict[Key, Result | str]:
    peers = [name for name in _PEERS.value if importlib.util.find_spec(name)]
    work = functools.partial(run, peers=peers, rounds=_ROUNDS.value, calls=_CALLS.value)
    jobs = min(_JOBS.value, len(keys))
    # Each process ends with its share, which frees its memory for the next.
    with concurrent.futures.ProcessPoolExecutor(jobs, max_tasks_per_child=1) as pool:
        shares = pool.map(work, [keys[job::jobs] for job in range(jobs)])
        bar = tqdm.tqdm(shares, "timing", jobs, leave=False, disable=None)
        return {key: outcome for share in bar for key, outcome in share.items()}


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; name suites with --suite.")
    if jax.default_backend() != "gpu":
        raise app.UsageError("The benchmarks need a Hopper GPU; `./run demo` also runs on a CPU.")
    keys = [
        (suite, number)
        for suite in _SUITES.value
        for number, case in enumerate(cases.SUITES[suite])
        if re.search(_MATCH.value, case.name)
    ]
    if not keys:
        raise app.UsageError(f"No case matches {_MATCH.value!r}.")
    outcomes, suites = _outcomes(keys), collections.defaultdict(list)
    for key in (key for key in keys if isinstance(outcomes[key], Result)):
        suites[key[0]].append(outcomes[key])
    for suite, results in suites.items():
        mean = statistics.geometric_mean(result.ratio for result in results)
        print(f"\n{suite}: geometric mean {mean:.3f}\n{report.table(results)}")
    if _JSON.value:
        content = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "suites": suites}
        pathlib.Path(_JSON.value).write_text(json.dumps(content, indent=2, default=vars))
    if _PLOT.value:
        report.plot(suites, _PLOT.value)
    if faults := [outcome for outcome in outcomes.values() if isinstance(outcome, str)]:
        raise SystemExit("\n".join(["These cases were not timed:", *faults]))


if __name__ == "__main__":
    app.run(main)
