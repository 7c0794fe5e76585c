"""Time and memory at ten times the work, for each family of kernels. Neither should grow faster."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tabulate
from absl import app

import jtile
from benchmarks import (
    attention,
    cases,
    clock,
    experts,
    losses,
    measure,
    quantized,
    recurrent,
    reductions,
    turns,
    windows,
)
from benchmarks.case import Case

FAMILIES: dict[str, Callable[[int], Case]] = {
    "matmul": lambda n: cases.dense(4096 * n, 4096, 4096, None),
    "min-plus": lambda n: reductions.min_plus(round(16 * n ** (1 / 3)) * 128, "float32", None),
    "ragged": lambda n: experts.forward(8, 8192 * n, 4096, 2048, 1),
    "int4": lambda n: quantized.weights("int4", 128, 16, 14336 * n, 4096),
    "attention": lambda n: attention.forward(n, 4096, 32, 8, 128, causal=True),
    "paged": lambda n: attention.paged(8, 4096 * n, 64, None),
    "delta rule": lambda n: recurrent.case(True, (1, 8192 * n, 16, 32, 128), None, True),
    "loss": lambda n: losses.case(4096 * n, 128256, 2048, 1),
    "layer_norm": lambda n: reductions.norm("layer_norm", (8192 * n, 4096)),
    "sum": lambda n: reductions.total((4, 2**23 * n), 1),
    "recurrence": lambda n: reductions.recurrence((8, 1024 * n, 2048)),
    "convolution": lambda n: windows.convolution(16 * n, 64, 256, 256),
    "max_pool": lambda n: windows.pool("max_pool", (64 * n, 112, 112, 64), 3, 2),
}


def _compiled(case: Case) -> Any:
    with jtile.use_backend("hopper"):
        return jax.jit(case.ours).lower(*case.argument_types("jtile")).compile()


def _costs(case: Case, compiled: Any) -> tuple[float, float, float]:
    """Its work, time and memory."""
    arrays, sizes = (
        measure.prepared(case, "jtile", measure.inputs(case, 0)),
        compiled.memory_analysis(),
    )
    (time,) = clock.race({"": lambda _: compiled(*arrays)}, 3, 4).values()
    return (
        case.flops,
        time,
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes,
    )


def main(_: Sequence[str]) -> None:
    if jax.default_backend() != "gpu":
        raise app.UsageError("The benchmarks need a Hopper GPU.")
    chosen = [make(n) for make in FAMILIES.values() for n in (1, 10)]
    with turns.compiling(), concurrent.futures.ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(_compiled, chosen))
    with turns.timing():
        costs = list(map(_costs, chosen, compiled))
    rows = [
        (name, *(after / before for before, after in zip(usual, large, strict=True)))
        for name, usual, large in zip(FAMILIES, costs[::2], costs[1::2], strict=True)
    ]
    print(
        tabulate.tabulate(rows, ("growth of", "work", "time", "memory"), "github", floatfmt=".2f")
    )


if __name__ == "__main__":
    app.run(main)
