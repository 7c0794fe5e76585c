"""What jtile costs on the host: compiling products and attention, and an eager call."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tabulate
from absl import app

import jtile
from benchmarks import attention


def _seconds_to_compile(fn: Callable[..., Any], *shapes: Any) -> float:
    start = time.perf_counter()
    jax.jit(fn).lower(*shapes).compile()
    return time.perf_counter() - start


def compile_seconds(matmul: Callable[..., Any], layers: int, width: int) -> float:
    """Tracing and compiling a stack of layers, of a `width` that nothing has compiled yet."""

    def model(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
        for weight in weights:
            x = matmul(x, weight)
        return x

    x, weight = (jax.ShapeDtypeStruct((rows, width), jnp.bfloat16) for rows in (4096, width))
    return _seconds_to_compile(model, x, [weight] * layers)


def eager_microseconds(matmul: Callable[..., Any], calls: int = 500) -> float:
    x = jnp.ones((64, 64), jnp.bfloat16)
    matmul(x, x).block_until_ready()
    return (
        1e6 * statistics.median(timeit.repeat(lambda: matmul(x, x), number=calls, repeat=9)) / calls
    )


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    jnp.ones(1).block_until_ready()
    rows = []
    for name, matmul in (("jtile", jtile.matmul), ("jnp", jnp.matmul)):
        seconds = [compile_seconds(matmul, *each) for each in ((1, 4096), (1, 2048), (32, 6144))]
        rows.append((name, *seconds, eager_microseconds(matmul)))
    headers = ("", "first compile, s", "1 layer, s", "32 layers, s", "eager call, µs")
    print(tabulate.tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
    for case in attention.TRAINING:
        shapes = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes)
        print(f"compiling {case.name}: {_seconds_to_compile(case.ours, *shapes):.2f} s")


if __name__ == "__main__":
    app.run(main)
