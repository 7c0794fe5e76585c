"""JAX's primitives that rearrange an array, on arrays that are spread over threads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, AxisLayout, lift, made

type Rule = Callable[[Arrays, core.JaxprEqn, list[Any]], Sequence[Any]]


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def require_uncut(name: str, array: Array, dim: int) -> None:
    if (spread := array.spreads[dim]) and spread.cuts:
        raise NotImplementedError(
            f"kernel: the body uses {name!r} along dimension {dim} of an array, which the levels "
            "cut over threads; give that axis to the leaf or to a walk."
        )


def _broadcast(_: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    array, dims = lift(args[0], 0), equation.params["broadcast_dimensions"]
    spreads = dict(zip(dims, array.spreads, strict=True))
    return [made(array.registers, tuple(map(spreads.get, range(len(equation.params["shape"])))))]


def _reshape(_: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    array, before, after = lift(args[0], 0), *map(shape_of, (*equation.invars, *equation.outvars))
    permutes = equation.primitive.name == "reshape" and equation.params["dimensions"]
    if permutes or [n for n in before if n > 1] != [n for n in after if n > 1]:
        raise NotImplementedError(
            f"kernel: the hopper backend cannot reshape {before} to {after} in registers; "
            "only axes of extent 1 can be added or dropped."
        )
    kept = (spread for spread, extent in zip(array.spreads, before, strict=True) if extent > 1)
    return [made(array.registers, tuple(next(kept) if extent > 1 else None for extent in after))]


def _transpose(arrays: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    return [arrays.transposed(args[0], equation.params["permutation"])]


def _iota(arrays: Arrays, equation: core.JaxprEqn, _: list[Any]) -> Sequence[Any]:
    spreads = tuple(map(AxisLayout.whole, equation.params["shape"]))
    numbers = arrays.indices(0, spreads, equation.params["dimension"])
    return [arrays.map(lambda x: jnp.asarray(x, equation.params["dtype"]), numbers)]


def part(arrays: Arrays, name: str, array: Array, dim: int, places: Sequence[int]) -> Array:
    require_uncut(name, array, dim)
    return arrays.taken(array, dim, places)


def _slice(arrays: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    (array,), params, shape = args, equation.params, shape_of(equation.invars[0])
    steps = params["strides"] or [1] * len(shape)
    for dim, places in enumerate(
        map(range, params["start_indices"], params["limit_indices"], steps)
    ):
        array = array if len(places) == shape[dim] else part(arrays, "slice", array, dim, places)
    return [array]


def _reverse(arrays: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    (array,), shape = args, shape_of(equation.invars[0])
    for dim in equation.params["dimensions"]:
        array = part(arrays, "rev", array, dim, range(shape[dim])[::-1])
    return [array]


def _split(arrays: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    ends = itertools.accumulate(map(int, equation.params["sizes"]), initial=0)
    ranges = itertools.starmap(range, itertools.pairwise(ends))
    return [part(arrays, "split", args[0], equation.params["axis"], each) for each in ranges]


def _concatenate(arrays: Arrays, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    dim = equation.params["dimension"]
    for array in args:
        require_uncut("concatenate", array, dim)
    return [arrays.joined(args, [shape_of(atom)[dim] for atom in equation.invars], dim)]


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "iota": _iota,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "transpose": _transpose,
}
