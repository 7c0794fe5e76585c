"""Times JAX and PyTorch calls alike: by CUPTI's kernel times, or by the wall clock."""

from __future__ import annotations

import collections
import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import tabulate

type Call = Callable[[int], Any]  # Runs once, on the input set of that number.


def _finish(result: Any) -> None:
    if isinstance(result, jax.Array | tuple):
        jax.block_until_ready(result)
    else:
        importlib.import_module("torch").cuda.synchronize()


def _run(call: Call, calls: int) -> None:
    """Queues all the calls, and then waits for the last."""
    for number in range(calls - 1):
        call(number)
    _finish(call(calls - 1))


def kernel_times(call: Call, calls: int) -> list[tuple[str, float]]:
    """The name and microseconds of every kernel that `calls` calls launch."""
    # JAX's public profiler takes JAX functions only. This module exists only beside a GPU plugin.
    cupti = importlib.import_module("jax._src.lib.mosaic_gpu")._mosaic_gpu_ext
    cupti._cupti_init()
    try:
        _run(call, calls)
    finally:
        kernels = cupti._cupti_get_timings(False)
    return [(name, 1e3 * milliseconds) for name, milliseconds in kernels]


def on_device(call: Call, calls: int) -> float:
    """The microseconds that kernels run for. It leaves out the gaps between them."""
    return sum(microseconds for _, microseconds in kernel_times(call, calls))


def on_the_wall(call: Call, calls: int) -> float:
    """The microseconds that pass, with the gaps, the host's work and any throttling."""
    start = time.perf_counter()
    _run(call, calls)
    return 1e6 * (time.perf_counter() - start)


def race(
    contenders: Mapping[str, Call],
    rounds: int,
    calls: int,
    clock: Callable[[Call, int], float] = on_device,
) -> dict[str, float]:
    """Each contender's median microseconds for a call.

    They take turns, and each round starts with the next one, so all meet the same clocks.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            _finish(contenders[name](calls))
            times[name].append(clock(contenders[name], calls) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def print_profile(title: str, call: Call, most: int | None = None) -> None:
    """Lists the kernels of one call, the longest first: all of them, or at `most` so many."""
    times = collections.defaultdict(list)
    for name, microseconds in kernel_times(call, 1):
        times[name[:48]].append(microseconds)
    rows = [(name, len(each), sum(each)) for name, each in times.items()]
    rows.sort(key=lambda row: -row[2])
    print(tabulate.tabulate(rows[:most], (title, "launches", "µs")), flush=True)
