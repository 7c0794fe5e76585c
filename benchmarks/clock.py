"""Device time of JAX and PyTorch calls on one clock: CUPTI's kernel times."""

from __future__ import annotations

import collections
import importlib
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src.lib import mosaic_gpu  # Its public profiler takes JAX functions only.

type Call = Callable[[int], Any]  # Runs once, on the input set of that number.


def _finish(result: Any) -> None:
    if isinstance(result, jax.Array | tuple):
        jax.block_until_ready(result)
    else:
        importlib.import_module("torch").cuda.synchronize()


def kernel_times(call: Call, calls: int) -> list[tuple[str, float]]:
    """The name and microseconds of every kernel that `calls` calls launch."""
    cupti = mosaic_gpu._mosaic_gpu_ext  # pyright: ignore
    cupti._cupti_init()
    try:
        for number in range(calls - 1):
            call(number)
        _finish(call(calls - 1))
    finally:
        kernels = cupti._cupti_get_timings(False)
    return [(name, 1e3 * milliseconds) for name, milliseconds in kernels]


def race(contenders: Mapping[str, Call], rounds: int, calls: int) -> dict[str, float]:
    """Each contender's median microseconds for a call.

    They take turns, and each round starts with the next one, so all meet the same clocks.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            _finish(contenders[name](calls))
            times[name].append(sum(us for _, us in kernel_times(contenders[name], calls)) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def profile(call: Call) -> list[tuple[str, int, float]]:
    """Each kernel of one call, the longest first: its name, its launches and its microseconds."""
    times = collections.defaultdict(list)
    for name, microseconds in kernel_times(call, 1):
        times[name[:48]].append(microseconds)
    return sorted(
        ((name, len(each), sum(each)) for name, each in times.items()), key=lambda row: -row[2]
    )
