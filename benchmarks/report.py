"""Results as a table and as a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tabulate

from benchmarks.measure import Result


def table(results: Sequence[Result]) -> str:
    rows = [
        {
            "case": result.case,
            **{f"{name} µs": f"{us:.1f}" for name, us in result.microseconds.items()},
            "TFLOP/s": f"{result.teraflops:.0f}",
            "GB": f"{result.gigabytes:.2f}",
            "best peer / jtile": f"{result.ratio:.3f}",
            "floor": f"{result.floor or ''}" + " MISSED" * (result.ratio < (result.floor or 0)),
        }
        for result in results
    ]
    return tabulate.tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def plot(suites: Mapping[str, Sequence[Result]], file: str) -> None:
    """A row for each suite, and in it a dot for each case."""
    from matplotlib.figure import Figure  # Only `--plot` needs the plot extra.

    figure = Figure((8, 1 + len(suites) / 3), layout="constrained")
    axes = figure.add_subplot()
    for name, results in suites.items():
        ratios = [result.ratio for result in results]
        colours = ["tab:red" if ratio < 1 else "tab:blue" for ratio in ratios]
        axes.scatter(ratios, [name] * len(ratios), c=colours, alpha=0.6, linewidths=0)
    axes.set_xscale("log")
    ticks = [0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.7)
    axes.grid(alpha=0.3)
    axes.invert_yaxis()
    axes.set_xlabel("the best peer's time over jtile's; losses are red")
    figure.savefig(file)
