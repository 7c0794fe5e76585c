"""Primitives that are lowered as others. Each is written here in JAX, and traced once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.targets import elementwise, ir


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


def _bitcast(equation: core.JaxprEqn, x: jax.Array) -> Sequence[jax.Array]:
    """Between widths, where the narrow parts of a word lie along the last dimension."""
    dtype = equation.params["new_dtype"]
    own, wanted = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    bits = lax.bitcast_convert_type(x, f"uint{own}").astype(jnp.uint32)
    if own > wanted:
        bits = jnp.stack([bits >> shift for shift in range(0, own, wanted)], -1)
    else:
        bits = sum(bits[..., n] << n * own for n in range(wanted // own))
    return [lax.bitcast_convert_type(jnp.uint32(bits).astype(f"uint{wanted}"), dtype)]


def _window(
    equation: core.JaxprEqn, x: jax.Array, index: jax.Array, dims: Sequence[int], sizes: Any
) -> tuple[list[Any], Any]:
    """Where the one slice of a gather or a scatter starts, and whether it counts."""
    starts = dict(zip(dims, index.reshape(-1).astype(jnp.int32), strict=True))
    inside = [(at >= 0) & (at <= x.shape[dim] - sizes[dim]) for dim, at in starts.items()]
    drops = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    counts = functools.reduce(jnp.logical_and, inside, True) if drops else True
    return [jnp.maximum(starts.get(dim, 0), 0) for dim in range(x.ndim)], counts


def _gather(equation: core.JaxprEqn, x: jax.Array, index: jax.Array) -> Sequence[jax.Array]:
    params = equation.params
    dims, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    starts, counts = _window(equation, x, index, dims, sizes)
    part = lax.dynamic_slice(x, starts, sizes).reshape(ir.shape_of(equation.outvars[0]))
    return [part if counts is True else jnp.where(counts, part, params["fill_value"])]


def _scatter(
    equation: core.JaxprEqn, x: jax.Array, index: jax.Array, update: jax.Array
) -> Sequence[jax.Array]:
    numbers = equation.params["dimension_numbers"]
    update = update.reshape([update.shape[dim] for dim in numbers.update_window_dims])
    update = lax.expand_dims(update, numbers.inserted_window_dims)
    starts, counts = _window(equation, x, index, numbers.scatter_dims_to_operand_dims, update.shape)
    old = lax.dynamic_slice(x, starts, update.shape)
    new = _UPDATES[equation.primitive.name](old, update)
    return [lax.dynamic_update_slice(x, jnp.where(counts, new, old), starts)]


_UPDATES: dict[str, Callable[..., jax.Array]] = {
    "scatter": lambda _, new: new,
    **{f"scatter-{name}": getattr(lax, name) for name in ("add", "sub", "mul", "min", "max")},
}
_RULES: dict[str, Callable[..., Sequence[jax.Array]]] = {
    **dict.fromkeys(_UPDATES, _scatter),
    "bitcast_convert_type": _bitcast,
    "gather": _gather,
    "optimization_barrier": lambda _, *xs: xs,
    "scan": _scan,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "unstack": _unstack,
}


def applies(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "gather" or name in _UPDATES:  # Only with one index, which makes it a slice.
        return (
            math.prod(ir.shape_of(equation.invars[1])[:-1]) == 1
            and not equation.params["dimension_numbers"].operand_batching_dims
        )
    return name in _RULES and not elementwise.is_supported(equation)


# The plan knows a loop by its equation, so that must not change.
@functools.lru_cache(maxsize=4096)
def decomposed(equation: core.JaxprEqn) -> ir.Function:
    rule = functools.partial(_RULES[equation.primitive.name], equation)
    with jax.enable_x64(False):
        return ir.trace(rule, *(atom.aval for atom in equation.invars))[0]
