"""The one lowering of each of JAX's primitives, for arrays in any layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.space import algebra
from pallas_kernels.targets import elementwise, evaluator, ir
from pallas_kernels.targets.hopper.layout import (
    convert,
    layouts,
    printing,
    reductions,
    scans,
    shapes,
)
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, Vector, common, lift

type Rule = Callable[[Lowering, core.JaxprEqn, list[Any]], Sequence[Any]]

_MOST_REGISTERS = 1024  # For one array. Beyond 255 it is already in local memory.
_ALL = algebra.Monoid("and", lax.bitwise_and, lambda dtype: np.array(-1).astype(dtype))
_ANY = algebra.Monoid("or", lax.bitwise_or, 0)
_MONOIDS = {
    **dict.fromkeys(("reduce_sum", "cumsum"), algebra.SUM),
    **dict.fromkeys(("reduce_prod", "cumprod"), algebra.PRODUCT),
    **dict.fromkeys(("reduce_max", "cummax"), algebra.MAX),
    **dict.fromkeys(("reduce_min", "cummin"), algebra.MIN),
    "reduce_and": _ALL,
    "reduce_or": _ANY,
    "reduce_xor": algebra.Monoid("xor", lax.bitwise_xor, 0),
    "cumlogsumexp": algebra.Monoid("logsumexp", jnp.logaddexp, -np.inf),
    "argmax": algebra.ARGMAX,
    "argmin": algebra.ARGMIN,
}
_REMEDIES = {
    "dot_general": "multiply with an accumulator's mma()",
    "gather": "index with slices or scalars, or read the operand through project()",
    "scatter": "update one slice at a time, or use jnp.where",
    "sort": "keep the largest values with jtile.largest(k), or sort outside the kernel",
    "top_k": "keep the largest values with jtile.largest(k)",
}


class Lowering(evaluator.Interpreter):
    """Runs equations that have no tile operation and no control flow, for the kernel `name`."""

    def __init__(self, name: str, arrays: Arrays) -> None:
        self.name, self.arrays = name, arrays

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        with self.arrays.lowering(equation):
            if elementwise.is_supported(equation):
                return [self._elementwise(equation, args)]
            return self._by_rule(equation, args)

    def _by_rule(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if (name := equation.primitive.name) not in _RULES:
            remedy = _REMEDIES.get(name.partition("-")[0], "apply it outside the kernel")
            raise NotImplementedError(
                f"{self.name}: the body uses the primitive {name!r}, for {self.arrays.cause}, "
                f"which the hopper backend cannot run in registers; {remedy}."
            )
        if name not in _ON_VECTORS:
            args = [convert.settled(self.arrays, arg) for arg in args]
        results = _RULES[name](self, equation, args)
        for result, out in zip(results, equation.outvars, strict=True):
            self.require_room(result, ir.shape_of(out))
        return results

    def require_room(self, value: Any, shape: Sequence[int]) -> None:
        if isinstance(value, Array) and value.numbers.size > _MOST_REGISTERS:
            raise ValueError(
                f"{self.name}: an array of shape {tuple(shape)} takes {value.numbers.size} "
                f"registers in each thread, and the most is {_MOST_REGISTERS}; use a smaller tile."
            )

    def _elementwise(self, equation: core.JaxprEqn, args: list[Any]) -> Any:
        vectors = [arg for arg in args if isinstance(arg, Vector)]
        if not vectors or any(isinstance(x, Array) and any(x.layout) for x in args):
            return self.arrays.elementwise(equation, convert.aligned(self.arrays, args))

        def make(axis: layouts.AxisLayout | None) -> Array:
            laid = [convert.convert_layout(self.arrays, arg, (axis,)) for arg in args]
            return self.arrays.elementwise(equation, laid)

        return Vector(vectors[0].extent, make)

    def combining(self, code: ir.Code) -> reductions.Combine:
        return functools.partial(self.run, code)

    def cast(self, value: Any, dtype: Any) -> Any:
        value = convert.settled(self.arrays, value)
        return self.run(_casting(lift(value).dtype, np.dtype(dtype)), [value])[0]

    def reduced(
        self, code: ir.Code, values: list[Any], identity: Any, shape: Any, dims: Sequence[int]
    ) -> list[Any]:
        """Folds a monoid's arrays of `shape` along `dims`."""
        arrays, combine = self.arrays, self.combining(code)
        if 0 in shape:
            return [
                shapes.broadcast(arrays, x, [1] * (len(shape) - len(dims)), []) for x in identity
            ]
        values = convert.aligned(arrays, values)
        layout = self._along(common([x.layout for x in values]), shape, dims)
        values = [
            reductions.unpadded(arrays, *pair, layout, dims)
            for pair in zip(values, identity, strict=True)
        ]
        cuts = layouts.cuts_of(layout[dim] for dim in dims)
        own = reductions.in_thread(arrays, combine, values, dims)
        return reductions.across(arrays, combine, own, cuts)

    def _along(self, layout: layouts.Layout, shape: Any, dims: Sequence[int]) -> layouts.Layout:
        """`layout`, with registers along `dims` even where all cells are equal."""
        extents = [extent if dim in dims else 1 for dim, extent in enumerate(shape)]
        return self.arrays.threads.natural(extents, layout)


@functools.cache
def _casting(source: np.dtype, target: np.dtype) -> ir.Code:
    return ir.on_scalars(lambda x: x.astype(target), source)


@functools.cache
def _combine(name: str, dtype: np.dtype) -> ir.Code:
    combine = _MONOIDS[name].combine
    if name.startswith("arg"):
        return ir.on_scalars(lambda *xs: combine(xs[:2], xs[2:]), *[dtype, jnp.int32] * 2)
    return ir.on_scalars(combine, dtype, dtype)


def _reduce(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    dims = equation.params["axes"]
    shape = ir.shape_of(equation.invars[0])
    if not dims:
        return args
    dtype = args[0].dtype
    identity = _MONOIDS[name]._identities(dtype)
    if not name.startswith("arg"):
        return lowering.reduced(_combine(name, dtype), args, [identity], shape, dims)
    index = lowering.arrays.indices(0, lowering._along(args[0].layout, shape, dims), dims[0])
    _, index = lowering.reduced(_combine(name, dtype), [*args, index], identity, shape, dims)
    return [lowering.cast(index, equation.params["index_dtype"])]


def _fold(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    code = ir.Code.of(equation.params["jaxpr"])
    half = len(args) // 2
    dims = equation.params["dimensions"]
    totals = lowering.reduced(code, args[:half], args[half:], ir.shape_of(equation.invars[0]), dims)
    return lowering.run(code, [*args[half:], *totals])


def _cumulate(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    arrays = lowering.arrays
    name = equation.primitive.name
    dim = equation.params["axis"]
    (array,) = args
    identity = _MONOIDS[name]._identities(array.dtype)
    layout = lowering._along(array.layout, ir.shape_of(equation.invars[0]), [dim])
    combine = lowering.combining(_combine(name, array.dtype))
    array = reductions.unpadded(arrays, array, identity, layout, [dim])
    return [scans.scan(arrays, combine, identity, array, dim, equation.params["reverse"])]


def _broadcast(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    shape, dims = equation.params["shape"], equation.params["broadcast_dimensions"]
    return [shapes.broadcast(lowering.arrays, args[0], shape, dims)]


def _iota(lowering: Lowering, equation: core.JaxprEqn, _: list[Any]) -> Sequence[Any]:
    shape, dim, dtype = map(equation.params.__getitem__, ("shape", "dimension", "dtype"))
    numbers = shapes.iota(lowering.arrays, 0, shape[dim])
    (numbers,) = lowering.run(_casting(np.dtype(np.int32), dtype), [numbers])
    return [shapes.broadcast(lowering.arrays, numbers, shape, [dim])]


def _reshape(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    value, before = args[0], ir.shape_of(equation.invars[0])
    if (
        equation.primitive.name == "reshape"
        and len(order := equation.params["dimensions"] or ()) > 1
    ):
        value, before = lowering.arrays.transposed(value, order), [before[dim] for dim in order]
    return [shapes.reshape(lowering.arrays, value, before, ir.shape_of(equation.outvars[0]))]


def _transpose(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    return [lowering.arrays.transposed(lift(args[0]), equation.params["permutation"])]


def _slice(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    (array,), params = args, equation.params
    steps = params["strides"] or [1] * len(params["start_indices"])
    for dim, places in enumerate(
        map(range, params["start_indices"], params["limit_indices"], steps)
    ):
        array = shapes.sliced(lowering.arrays, array, dim, places)
    return [array]


def _reverse(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    (array,), shape = args, ir.shape_of(equation.invars[0])
    for dim in equation.params["dimensions"]:
        array = shapes.sliced(lowering.arrays, array, dim, range(shape[dim])[::-1])
    return [array]


def _starts(starts: Sequence[Any], shape: Sequence[int], extents: Sequence[int]) -> list[Any]:
    """As in XLA, a part that would overhang is moved inside the array."""
    return [
        jnp.clip(jnp.int32(start), 0, size - extent) if extent < size else 0
        for start, size, extent in zip(starts, shape, extents, strict=True)
    ]


def _dynamic_slice(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    extents = equation.params["slice_sizes"]
    starts = _starts(args[1:], ir.shape_of(equation.invars[0]), extents)
    return [shapes.dynamic_slice(lowering.arrays, args[0], starts, extents)]


def _update(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    shape, extents = map(ir.shape_of, equation.invars[:2])
    starts = _starts(args[2:], shape, extents)
    return [shapes.updated(lowering.arrays, args[0], shape, args[1], extents, starts)]


def _concatenate(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    dim = equation.params["dimension"]
    extents = [ir.shape_of(atom)[dim] for atom in equation.invars]
    return [shapes.concatenate(lowering.arrays, args, extents, dim)]


def _pad(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    (array, value), shape = args, ir.shape_of(equation.invars[0])
    for dim, config in enumerate(equation.params["padding_config"]):
        array = shapes.pad(lowering.arrays, array, value, dim, shape[dim], list(map(int, config)))
    return [array]


def _print(lowering: Lowering, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    printing.debug_print(lowering.arrays, equation, args)
    return []


_ON_VECTORS = {"broadcast_in_dim": _broadcast, "reshape": _reshape, "squeeze": _reshape}
_RULES: dict[str, Rule] = {
    **{name: _cumulate if name.startswith("cum") else _reduce for name in _MONOIDS},
    **_ON_VECTORS,
    "concatenate": _concatenate,
    "debug_print": _print,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update,
    "iota": _iota,
    "pad": _pad,
    "reduce": _fold,
    "rev": _reverse,
    "slice": _slice,
    "transpose": _transpose,
}
