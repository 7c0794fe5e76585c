"""Checks jtile's results on a Hopper GPU, then times them beside XLA and other installed peers."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import importlib.util
import json
import pathlib
import re
import statistics
from collections.abc import Sequence

import jax
import tabulate
import tqdm
from absl import app, flags

from benchmarks import cases, measure
from benchmarks.case import Case
from benchmarks.measure import Result

_SUITES = flags.DEFINE_multi_enum("suite", list(cases.SUITES), list(cases.SUITES), "Suites to run.")
_MATCH = flags.DEFINE_string("match", "", "Runs only the cases whose names match this expression.")
_PEERS = flags.DEFINE_list(
    "peers", ["torch", "tokamax"], "Peers beside XLA, if they are installed."
)
_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns that each contender takes.", lower_bound=1)
_CALLS = flags.DEFINE_integer("calls", 12, "The least calls in a turn.", lower_bound=1)
_JSON = flags.DEFINE_string("json", None, "A file to write the results to.")


def run(
    chosen: Sequence[Case], peers: Sequence[str], rounds: int, calls: int
) -> tuple[list[Result], list[str]]:
    """The results of the cases that agree with XLA, and a message for each that does not."""
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        compiling = pool.map(lambda case: measure.compile_case(case, "hopper", peers), chosen)
        compiled = list(tqdm.tqdm(compiling, "compiling", len(chosen), leave=False, disable=None))
    pairs = tqdm.tqdm(list(zip(chosen, compiled, strict=True)), "timing", leave=False, disable=None)
    results, faults = [], []
    for case, contenders in pairs:
        try:
            results.append(measure.measure(case, contenders, rounds, calls))
        except ArithmeticError as error:
            faults.append(str(error))
    return results, faults


def table(results: Sequence[Result]) -> str:
    rows = [
        {
            "case": result.case,
            **{f"{name} µs": f"{us:.1f}" for name, us in result.microseconds.items()},
            "TFLOP/s": f"{result.teraflops:.0f}",
            "best peer / jtile": f"{result.ratio:.3f}",
            "floor": f"{result.floor or ''}" + " MISSED" * (result.ratio < (result.floor or 0)),
        }
        for result in results
    ]
    return tabulate.tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; name suites with --suite.")
    if jax.default_backend() != "gpu":
        raise app.UsageError("The benchmarks need a Hopper GPU; `./run demo` also runs on a CPU.")
    peers = [name for name in _PEERS.value if importlib.util.find_spec(name)]
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "suites": {}}
    faults: list[str] = []
    for suite in _SUITES.value:
        chosen = [case for case in cases.SUITES[suite] if re.search(_MATCH.value, case.name)]
        results, wrong = run(chosen, peers, _ROUNDS.value, _CALLS.value)
        faults += wrong
        if results:
            mean = statistics.geometric_mean(result.ratio for result in results)
            print(f"\n{suite}: geometric mean {mean:.3f}\n{table(results)}", flush=True)
            report["suites"][suite] = [dataclasses.asdict(result) for result in results]
            if _JSON.value:
                pathlib.Path(_JSON.value).write_text(json.dumps(report, indent=2))
    if faults:
        raise SystemExit("\n".join(["These cases were not timed:", *faults]))
    if not report["suites"]:
        raise app.UsageError(f"No case matches {_MATCH.value!r}.")


if __name__ == "__main__":
    app.run(main)
