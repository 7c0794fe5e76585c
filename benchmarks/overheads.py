"""What jtile costs on the host: compiling each kind of operation, and an eager call."""

from __future__ import annotations

import concurrent.futures
import os
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tabulate
from absl import app, flags

import jtile
from benchmarks import attention, losses, masks, recurrent, reductions
from benchmarks.case import Case, with_gradients

_JOBS = flags.DEFINE_integer("jobs", 1, "Processes that compile at once.", lower_bound=1)


def _experts(x: jax.Array, logits: jax.Array, *weights: jax.Array) -> jax.Array:
    likely, choices = jax.lax.top_k(logits, 8)
    return jtile.moe(x, choices, jax.nn.softmax(likely), *weights)


_QWEN = (16384, 2048), (16384, 128), (128, 2048, 768), (128, 2048, 768), (128, 768, 2048)
OPERATIONS = {  # Those that have a backward pass are compiled with it.
    "attention": attention.TRAINING[1],
    "attention with ALiBi": masks.CASES[7],
    "latent decoding": attention.PAGED[5],
    "experts": with_gradients(Case("", _QWEN, 0, _experts, _experts), _QWEN[0]),
    "delta rule": recurrent.case(True, (2, 8192, 32, 32, 128), None, has_backward=True),
    "scalar decay": recurrent.case(False, (2, 8192, 64, 64, 64), None, has_backward=True),
    "loss": losses.CASES[0],
    "sample": reductions.SAMPLING[1],
}


def _seconds_to_compile(fn: Callable[..., Any], *shapes: Any) -> float:
    jax.config.update("jax_enable_compilation_cache", False)
    jnp.ones(1).block_until_ready()  # Starts the backend.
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


def first_compile_seconds(operation: str) -> float:
    case = OPERATIONS[operation]
    return _seconds_to_compile(case.ours, *case.argument_types("jtile"))


def eager_microseconds(matmul: Callable[..., Any], calls: int = 500) -> float:
    x = jnp.ones((64, 64), jnp.bfloat16)
    matmul(x, x).block_until_ready()
    return (
        1e6 * statistics.median(timeit.repeat(lambda: matmul(x, x), number=calls, repeat=9)) / calls
    )


def main(_: Sequence[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    rows = []
    for name, matmul in (("jtile", jtile.matmul), ("jnp", jnp.matmul)):
        seconds = [compile_seconds(matmul, *each) for each in ((1, 4096), (1, 2048), (32, 6144))]
        rows.append((name, *seconds, eager_microseconds(matmul)))
    headers = ("", "first compile, s", "1 layer, s", "32 layers, s", "eager call, µs")
    print(tabulate.tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
    # Each has a new process, so that it finds nothing traced or loaded.
    with concurrent.futures.ProcessPoolExecutor(_JOBS.value, max_tasks_per_child=1) as pool:
        firsts = zip(OPERATIONS, pool.map(first_compile_seconds, OPERATIONS), strict=True)
        print(tabulate.tabulate(firsts, ("", "first compile, s"), "github", floatfmt=".1f"))


if __name__ == "__main__":
    app.run(main)
