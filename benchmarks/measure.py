"""Checks one case's result, and times it beside its peers."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

import jtile
from benchmarks import clock
from benchmarks.case import Case

_ROTATED_BYTES = 128 * 2**20  # Inputs rotate through this much, so that none is found in L2.
_MAX_SETS = 32
_IN_TORCH = ("torch", "fla", "liger_kernel")  # The peers that take PyTorch's tensors.


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    microseconds: dict[str, float]
    best_peer: str
    ratio: float  # The best peer's time over ours.
    floor: float | None
    teraflops: float
    gigabytes: float  # Of our temporaries.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    scale = 30 if jnp.issubdtype(dtype, jnp.integer) else 1
    return (scale * jax.random.normal(key, shape)).astype(dtype)


def inputs(case: Case, number: int) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(number), len(case.shapes))
    return [_draw(key, shape, case.dtype) for key, shape in zip(keys, case.shapes, strict=True)]


def compile_draws(case: Case) -> None:
    for shape in case.shapes:
        _draw.lower(jax.random.key(0), shape, case.dtype).compile()


def input_sets(case: Case) -> list[list[jax.Array]]:
    ours = jax.tree.leaves(case.argument_types("jtile"))
    size = sum(x.size * x.dtype.itemsize for x in ours)
    return [
        inputs(case, n) for n in range(min(_MAX_SETS, max(2, math.ceil(_ROTATED_BYTES / size))))
    ]


def compile_case(
    case: Case, backend: Any, packages: Sequence[str] = ()
) -> dict[str, Callable[..., Any]]:
    """The contenders, with those that JAX runs compiled."""
    functions = {"jtile": case.ours, "xla": case.xla}
    for name, peer in case.peers.items():
        if (package := name.split()[0]) in (*packages, "jax", "jtile"):
            functions[name] = functools.partial(peer, importlib.import_module(package))
    with jtile.use_backend(backend):
        return {
            name: f if name in _IN_TORCH else jax.jit(f).lower(*case.argument_types(name)).compile()
            for name, f in functions.items()
        }


@jax.jit
def _excess(ours: jax.Array, xla: jax.Array) -> jax.Array:
    """The largest difference, in units of two bfloat16 roundings of the value or a typical one."""
    ours, xla = ours.astype(jnp.float32), xla.astype(jnp.float32)
    typical = jnp.sqrt(jnp.maximum(jnp.mean(xla**2), jnp.mean(xla**2, -1, keepdims=True)))
    return jnp.max(jnp.abs(ours - xla) / (2**-6 * (jnp.abs(xla) + typical)))


def warm_up(case: Case, contenders: Mapping[str, Any]) -> None:
    """Compiles what makes inputs and checks results, which then need not hold up other timings."""
    compile_draws(case)
    for prepare in set(map(case.preparation, contenders)) if case.prepare else ():
        jax.jit(prepare).lower(*case.types).compile()
    outs = (jax.tree.leaves(contenders[name].out_info) for name in ("jtile", "xla"))
    for pair in zip(*outs, strict=True):
        _excess.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in pair)).compile()
    for name in contenders.keys() & _IN_TORCH:  # These compile in their first call.
        contenders[name](*prepared(case, name, inputs(case, 0)))
        importlib.import_module("torch").cuda.empty_cache()


def prepared(case: Case, contender: str, arrays: Sequence[jax.Array]) -> Any:
    own = jax.jit(case.preparation(contender))(*arrays) if case.prepare else arrays
    is_torch = contender in _IN_TORCH
    return jax.tree.map(importlib.import_module("torch").from_dlpack, own) if is_torch else own


def check(
    case: Case, contenders: dict[str, Callable[..., Any]], arrays: Sequence[jax.Array]
) -> None:
    ours, xla = (
        jax.tree.leaves(contenders[name](*prepared(case, name, arrays)))
        for name in ("jtile", "xla")
    )
    for excess in map(_excess, ours, xla):
        if not excess <= case.tolerance:
            raise ArithmeticError(f"jtile's result is {excess:.3g} tolerances from XLA's.")


def measure(
    case: Case, contenders: dict[str, Callable[..., Any]], rounds: int, calls: int
) -> Result:
    sets = input_sets(case)

    def rotating(name: str) -> clock.Call:
        own = [prepared(case, name, arrays) for arrays in sets]
        return lambda number: contenders[name](*own[number % len(own)])

    timed = [name for name in contenders if name != "xla" or case.is_xla_timed]
    if len(timed) < 2:  # No other peer is installed.
        timed = list(contenders)
    times = clock.race({name: rotating(name) for name in timed}, rounds, max(calls, len(sets)))
    best = min(times.keys() - {"jtile"}, key=times.__getitem__)
    ours, compiled = times["jtile"], cast(Any, contenders["jtile"])
    sizes = case.flops / ours / 1e6, compiled.memory_analysis().temp_size_in_bytes / 1e9
    return Result(case.name, times, best, times[best] / ours, case.floor, *sizes)
