"""Kernel times on the GPU's own clock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic.gpu import profiler


def microseconds(compiled: Any, arrays: Sequence[Any], calls: int) -> list[float]:
    """For each of `calls` (two or more) calls, the summed time of the kernels that it launches."""
    _, times = profiler.Cupti(finalize=False).measure(compiled, iterations=calls)(*arrays)
    assert isinstance(times, list)
    return [1e3 * float(milliseconds) for milliseconds in times]  # pyright: ignore[reportArgumentType]
