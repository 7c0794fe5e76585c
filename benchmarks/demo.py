"""jtile.matmul: timed beside XLA on a Hopper GPU, and interpreted and checked anywhere else."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
from absl import app

import jtile
from benchmarks import cases, measure, report, run


def main(_: Sequence[str]) -> None:
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    case = cases.dense(4096, 4096, 4096) if on_hopper else cases.dense(300, 520, 200)
    arrays = measure.inputs(case, 0)
    jtile.explain(
        functools.partial(jtile.matmul, backend="hopper" if on_hopper else "interpret"), *arrays
    )
    if on_hopper:
        keys = [("large", number) for number in range(len(cases.SUITES["large"]))]
        outcomes = list(run.run(keys, peers=(), rounds=9, calls=12).values())
        if faults := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise SystemExit("\n".join(faults))
        print("\n" + report.table([each for each in outcomes if not isinstance(each, str)]))
    else:
        measure.check(case, measure.compile_case(case, "interpret"), arrays)
        print(
            "\nThere is no Hopper GPU here, so the kernel was interpreted: "
            f"{case.name} matches XLA."
        )


if __name__ == "__main__":
    app.run(main)
