"""Primitives that are lowered as others. Each is written here in JAX, and traced once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.targets import ir


def _split(equation: core.JaxprEqn, x: jax.Array) -> Sequence[jax.Array]:
    ends = itertools.pairwise(itertools.accumulate(map(int, equation.params["sizes"]), initial=0))
    return [lax.slice_in_dim(x, *each, axis=equation.params["axis"]) for each in ends]


def _stack(equation: core.JaxprEqn, *xs: jax.Array) -> Sequence[jax.Array]:
    axis = equation.params["axis"]
    return [lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)]


def _unstack(equation: core.JaxprEqn, x: jax.Array) -> Sequence[jax.Array]:
    axis = equation.params["axis"]
    return [lax.index_in_dim(x, n, axis, keepdims=False) for n in range(x.shape[axis])]


def _tile(equation: core.JaxprEqn, x: jax.Array) -> Sequence[jax.Array]:
    for axis, count in enumerate(equation.params["reps"]):
        x = lax.concatenate([x] * count, axis)
    return [x]


def _scan(equation: core.JaxprEqn, *args: jax.Array) -> Sequence[jax.Array]:
    """As a while loop, or written out if it is to be unrolled whole."""
    jaxpr, length, reverse = map(equation.params.__getitem__, ("jaxpr", "length", "reverse"))
    outs: list[Any] = [out.aval for out in equation.outvars]
    # What is scanned over, or stacked, has one dimension more outside the step than in it.
    carried = sum(x.ndim == y.aval.ndim for x, y in zip(outs, jaxpr.outvars, strict=True))
    fixed = sum(x.ndim == y.aval.ndim for x, y in zip(args, jaxpr.invars, strict=True))
    consts, carry, xs = args[: fixed - carried], list(args[fixed - carried : fixed]), args[fixed:]
    run = functools.partial(core.jaxpr_as_fun(jaxpr), *consts)
    if equation.params["unroll"] >= length:
        rows = []
        for n in range(length)[:: -1 if reverse else 1]:
            results = run(*carry, *(x[n] for x in xs))
            carry, rows = results[:carried], [*rows, results[carried:]]
        stacks = zip(*rows[:: -1 if reverse else 1], strict=True)
        return [*carry, *map(jnp.stack, stacks)]

    def step(state: Any) -> Any:
        number, carry, ys = state
        at = length - 1 - number if reverse else number
        rows = [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in xs]
        results = run(*carry, *rows)
        ys = map(
            lambda y, row: lax.dynamic_update_index_in_dim(y, row, at, 0), ys, results[carried:]
        )
        return number + 1, results[:carried], list(ys)

    start = jnp.int32(0), carry, [jnp.zeros(y.shape, y.dtype) for y in outs[carried:]]
    _, carry, ys = lax.while_loop(lambda state: state[0] < length, step, start)
    return [*carry, *ys]


RULES: dict[str, Callable[..., Sequence[jax.Array]]] = {
    "scan": _scan,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "unstack": _unstack,
}


@functools.lru_cache(
    maxsize=4096
)  # The plan knows a loop by its equation, so that must not change.
def decomposed(equation: core.JaxprEqn) -> ir.Function:
    rule = functools.partial(RULES[equation.primitive.name], equation)
    with jax.enable_x64(False):
        return ir.trace(rule, *(atom.aval for atom in equation.invars))[0]
