"""Arrays that are computed an element at a time, so that indexing one reads just that element."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.targets import elementwise, evaluator, ir

type Place = tuple[Any, ...]  # An index along each axis: a Python integer, or a traced int32.

_MOST_FOLDED = 64  # Elements that one reduction may take, such as the coordinates of a point.
_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}

read_p = core.Primitive("read")  # An element of a numbered table. Its indices are clamped.
read_p.def_abstract_eval(lambda *_, table, dtype, shape: jax.core.ShapedArray((), dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An array that depends on a function's arguments. Any other value is known already."""

    shape: tuple[int, ...]
    at: Callable[[Place, Evaluation], Any]


@dataclasses.dataclass
class Evaluation:
    """One run of a function on `args`.

    Attributes:
        tables: The known arrays that have been read, which grows.
        nudges: What to add to each reading, to differentiate by it; or None for each.
        readings: The number and the indices of each read of a float table.
    """

    args: Sequence[Any]
    tables: list[Any]
    nudges: Iterator[Any]
    readings: list[tuple[int, Place]] = dataclasses.field(default_factory=list)
    _seen: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def element(self, value: Any, at: Place) -> Any:
        if not isinstance(value, Node | jax.Array) and not np.ndim(value):
            return value
        key = id(value), tuple(i if isinstance(i, int) else (id(i),) for i in at)
        if key not in self._seen:  # The entry keeps its indices alive, and so their ids apart.
            own = value.at(at, self) if isinstance(value, Node) else self._read(value, at)
            self._seen[key] = own, at
        return self._seen[key][0]

    def _read(self, array: Any, at: Place) -> jax.Array:
        if not any(table is array for table in self.tables):
            self.tables.append(array)
        number, dtype = (
            [table is array for table in self.tables].index(True),
            jnp.result_type(array),
        )
        at = tuple(jnp.asarray(i, jnp.int32) for i in at)
        value = read_p.bind(*at, table=number, dtype=dtype, shape=array.shape)
        if not jnp.issubdtype(dtype, jnp.floating):
            return value
        self.readings.append((number, at))
        return value if (nudge := next(self.nudges)) is None else value + nudge


def selected(which: Any, cases: Sequence[Any]) -> Node:
    def at(place: Place, run: Evaluation) -> Any:
        return lax.select_n(run.element(which, ()), *(run.element(x, place) for x in cases))

    return Node(np.shape(cases[0]), at)


def moving_if(which: Any, number: int, x: Any) -> Any:
    """An operand of a branch. Where that is not taken, its derivative must reach nothing."""

    def at(place: Place, run: Evaluation) -> Any:
        value = run.element(x, place)
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            return value
        return lax.select(run.element(which, ()) == number, value, lax.stop_gradient(value))

    is_fixed = not isinstance(x, Node) and not jnp.issubdtype(jnp.result_type(x), jnp.floating)
    return x if is_fixed else Node(np.shape(x), at)


def applied(equation: core.JaxprEqn, args: Sequence[Any]) -> list[Node]:
    """The results of an equation, some of whose arguments are nodes."""
    name, shapes = equation.primitive.name, list(map(ir.shape_of, equation.invars))
    is_scalar = not any(map(ir.shape_of, (*equation.invars, *equation.outvars)))
    has_code = any(core.jaxprs_in_params(equation.params)) and name not in elementwise.CALLS
    if name in ("unstack", "split"):
        return _parts(equation, args[0])
    rule = _RULES.get(name)
    if rule in (_folded, _place_of_best, _dot):
        if not shapes[0]:
            raise ValueError(f"it mixes elements with the primitive {name!r}, but has only one")
        if not 0 < math.prod(shapes[0]) <= _MOST_FOLDED:
            raise ValueError(f"its {name} takes {shapes[0]} elements, not 1 to {_MOST_FOLDED}")
    if not rule and (has_code or not (is_scalar or name in elementwise.PRIMITIVES)):
        raise ValueError(
            f"it mixes elements with {ir.described(equation)}; compute that beforehand for every "
            "index, and read the result"
        )

    def at(number: int, place: Place, run: Evaluation) -> Any:
        operands = [functools.partial(run.element, x) for x in args]
        if rule:
            return rule(equation, place, *operands)
        pairs = zip(operands, shapes, strict=True)
        values = [get(_stretched(place[: len(shape)], shape)) for get, shape in pairs]
        return evaluator.bind(equation, values)[number]

    outs = enumerate(map(ir.shape_of, equation.outvars))
    return [Node(shape, functools.partial(at, number)) for number, shape in outs]


def _parts(equation: core.JaxprEqn, x: Any) -> list[Node]:
    dim, is_unstacked = equation.params["axis"], equation.primitive.name == "unstack"
    sizes = [1] * len(equation.outvars) if is_unstacked else equation.params["sizes"]

    def at(first: int, place: Place, run: Evaluation) -> Any:
        index, after = (first, dim) if is_unstacked else (first + place[dim], dim + 1)
        return run.element(x, (*place[:dim], index, *place[after:]))

    firsts = itertools.accumulate(map(int, sizes), initial=0)
    pairs = zip(equation.outvars, firsts, strict=False)
    return [Node(ir.shape_of(out), functools.partial(at, first)) for out, first in pairs]


def _stretched(place: Sequence[Any], shape: Sequence[int]) -> Place:
    return tuple(0 if size == 1 else i for i, size in zip(place, shape, strict=True))


def _operand_shape(equation: core.JaxprEqn) -> tuple[int, ...]:
    return ir.shape_of(equation.invars[0])


def _plus(start: Any, offset: Any) -> Any:
    return start if isinstance(offset, int) and offset == 0 else start + offset


def _clamped(start: Any, size: int, length: int) -> Any:
    """Where a slice of that `length` starts, as `lax` has it."""
    return lax.clamp(np.int32(0), jnp.asarray(start).astype(jnp.int32), np.int32(size - length))


def _broadcast(equation: core.JaxprEqn, at: Place, x: Any) -> Any:
    dims = equation.params["broadcast_dimensions"]
    return x(_stretched([at[dim] for dim in dims], _operand_shape(equation)))


def _reshape(equation: core.JaxprEqn, at: Place, x: Any) -> Any:
    old, new = _operand_shape(equation), ir.shape_of(equation.outvars[0])
    if [n for n in old if n > 1] == [n for n in new if n > 1]:
        kept = (i for i, n in zip(at, new, strict=True) if n > 1)
        return x(tuple(next(kept) if n > 1 else 0 for n in old))
    flat = sum(i * math.prod(new[dim + 1 :]) for dim, i in enumerate(at))
    return x(tuple(flat // math.prod(old[dim + 1 :]) % n for dim, n in enumerate(old)))


def _transpose(equation: core.JaxprEqn, at: Place, x: Any) -> Any:
    return x(tuple(at[dim] for dim in np.argsort(equation.params["permutation"])))


def _slice(equation: core.JaxprEqn, at: Place, x: Any) -> Any:
    starts, strides = equation.params["start_indices"], equation.params["strides"] or [1] * len(at)
    return x(tuple(int(s) + i * int(n) for s, i, n in zip(starts, at, strides, strict=True)))


def _dynamic_slice(equation: core.JaxprEqn, at: Place, x: Any, *starts: Any) -> Any:
    each = zip(starts, _operand_shape(equation), equation.params["slice_sizes"], at, strict=True)
    return x(
        tuple(i if n == size else _plus(_clamped(s(()), size, n), i) for s, size, n, i in each)
    )


def _concatenate(equation: core.JaxprEqn, at: Place, *parts: Any) -> Any:
    dim, value, first = equation.params["dimension"], None, 0
    for part, atom in zip(parts, equation.invars, strict=True):
        i, size = at[dim] - first, ir.shape_of(atom)[dim]
        if not isinstance(i, int):
            own = part((*at[:dim], _clamped(i, size, 1), *at[dim + 1 :]))
            value = own if value is None else lax.select(i >= 0, own, value)
        elif 0 <= i < size:
            value = part((*at[:dim], i, *at[dim + 1 :]))
        first += size
    return value


def _stack(equation: core.JaxprEqn, at: Place, *parts: Any) -> Any:
    dim = equation.params["axis"]
    which, rest = at[dim], (*at[:dim], *at[dim + 1 :])
    if isinstance(which, int):
        return parts[which](rest)
    return lax.select_n(which, *(part(rest) for part in parts))


def _gather(equation: core.JaxprEqn, at: Place, x: Any, indices: Any) -> Any:
    params, shape = equation.params, _operand_shape(equation)
    numbers, lengths = params["dimension_numbers"], params["slice_sizes"]
    batch = [i for dim, i in enumerate(at) if dim not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    offsets = (at[dim] for dim in numbers.offset_dims)
    place: list[Any] = [0 if dim in dropped else next(offsets) for dim in range(len(shape))]
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for dim, own in batching:
        place[dim] = batch[own]
    inside = []
    for number, dim in enumerate(numbers.start_index_map):
        start = _clamped(wanted := indices((*batch, number)), shape[dim], lengths[dim])
        place[dim], inside = _plus(start, place[dim]), [*inside, start == wanted]
    value = x(tuple(place))
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return value
    return jnp.where(
        evaluator.conjunction(inside), value, np.array(params["fill_value"], value.dtype)
    )


def _terms(shape: Sequence[int], axes: Sequence[int], at: Place, x: Any) -> Iterator[Any]:
    """The elements along `axes`, at a place along the others."""
    for cell in np.ndindex(*(shape[dim] for dim in axes)):
        folded, kept = dict(zip(axes, cell, strict=True)), iter(at)
        yield x(tuple(folded[dim] if dim in folded else next(kept) for dim in range(len(shape))))


def _folded(equation: core.JaxprEqn, at: Place, x: Any) -> Any:
    terms = _terms(_operand_shape(equation), equation.params["axes"], at, x)
    return functools.reduce(_FOLDS[equation.primitive.name], terms)


def _place_of_best(equation: core.JaxprEqn, at: Place, x: Any) -> Any:
    best, *rest = _terms(_operand_shape(equation), equation.params["axes"], at, x)
    place = jnp.zeros((), equation.params["index_dtype"])
    for number, term in enumerate(rest, 1):
        is_better = term > best if equation.primitive.name == "argmax" else term < best
        best, place = jnp.where(is_better, term, best), jnp.where(is_better, number, place)
    return place


def _dot(equation: core.JaxprEqn, at: Place, x: Any, y: Any) -> Any:
    (contracted, batches), aval = equation.params["dimension_numbers"], equation.outvars[0].aval
    shapes = list(map(ir.shape_of, equation.invars))
    if batches[0]:
        raise ValueError("it has a batched product")
    cut = len(shapes[0]) - len(contracted[0])
    terms = map(_terms, shapes, contracted, (at[:cut], at[cut:]), (x, y))
    dtype = getattr(aval, "dtype", None)
    products = (jnp.astype(a, dtype) * jnp.astype(b, dtype) for a, b in zip(*terms, strict=True))
    return functools.reduce(lax.add, products)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_FOLDS, _folded),
    "argmax": _place_of_best,
    "argmin": _place_of_best,
    "dot_general": _dot,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
}
