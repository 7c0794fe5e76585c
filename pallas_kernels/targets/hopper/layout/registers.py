"""A body's arrays in a warpgroup's registers.

Authors write ordinary `jnp` on arrays of up to two axes. Here each is one of three things: a scalar
(for any array whose cells are all equal), a `Line`, or a tile in wgmma's layout. So broadcasts cost
nothing, and nobody names a layout.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.targets import elementwise, evaluator
from pallas_kernels.targets.hopper.block.machine import LINES, TILE
from pallas_kernels.targets.hopper.block.memory import Block
from pallas_kernels.targets.hopper.layout.arithmetic import Arithmetic, splat
from pallas_kernels.targets.hopper.plan.stages import ATOM, WGMMA_ROWS

type Value = Any  # A scalar, a Line, or an array with two axes.
type Shape = tuple[int, ...]

_MULTIPLES = (WGMMA_ROWS, ATOM)


@dataclasses.dataclass(frozen=True)
class Line:
    """An array that varies along one side of a tile: 0 for the rows, 1 for the columns.

    A vector has no `side` until it is broadcast, and is only then made, in that side's layout.
    """

    make: Callable[[int], jax.Array]
    side: int | None = None

    @classmethod
    def of(cls, vector: jax.Array, side: int) -> Line:
        return cls(lambda _: vector, side)

    def along(self, side: int) -> jax.Array:
        if self.side not in (None, side):
            raise NotImplementedError(
                "kernel: a vector that lies along one axis of a tile is used along the other, "
                "which the hopper backend cannot do in registers; reduce with keepdims=True."
            )
        return self.make(side)


def require_fits(shape: Sequence[int | None]) -> None:
    """Refuses rows or columns that the layout cannot deal out to threads."""
    if any(
        extent and extent % multiple for extent, multiple in zip(shape, _MULTIPLES, strict=True)
    ):
        raise NotImplementedError(
            f"kernel: a tile of shape {tuple(n or 1 for n in shape)} is in registers, where the "
            f"hopper backend needs multiples of {_MULTIPLES}; change the leaf, or pad an axis "
            "that is not in it."
        )


def vector(value: Value, extent: int, side: int) -> jax.Array:
    require_fits((None, extent) if side else (extent, None))
    return value.along(side) if isinstance(value, Line) else splat(value, (extent,), LINES[side])


def tile(value: Value, shape: Shape) -> jax.Array:
    """The value with a register for every cell."""
    require_fits(shape)
    if not isinstance(value, Line):
        return value if jnp.ndim(value) else splat(value, shape, TILE)
    assert value.side is not None
    line = value.along(value.side)
    return plgpu.layout_cast(lax.broadcast_in_dim(line, shape, (value.side,)), TILE)


def iota(extent: int, start: Any = 0, dtype: Any = jnp.int32) -> Line:
    def make(side: int) -> jax.Array:
        require_fits((None, extent) if side else (extent, None))
        return plgpu.broadcasted_iota(jnp.int32, (extent,), 0, layout=LINES[side]) + start

    return Line(lambda side: make(side).astype(dtype))


def _type(atom: Any) -> Any:
    return atom.aval


def side_of(shape: Shape, value: Value = None) -> int | None:
    """The side along which an array of this shape is a vector, if it is one."""
    if len(shape) == 1 and shape != (1,):
        fixed = value.side if isinstance(value, Line) else None
        return int(shape[0] % WGMMA_ROWS != 0) if fixed is None else fixed
    return shape.index(max(shape)) if len(shape) == 2 and shape.count(1) == 1 else None


def pack(value: Value, shape: Shape, side: int | None) -> jax.Array:
    """The one array that stands for a value where Mosaic needs a fixed type: round a loop, say."""
    if side is not None:
        return vector(value, max(shape), side)
    return tile(value, shape) if any(extent > 1 for extent in shape) else jnp.asarray(value)


def unpack(packed: jax.Array, side: int | None) -> Value:
    return packed if side is None else Line.of(packed, side)


def elementwise_in(block: Block, layout: Any) -> Arithmetic:
    return Arithmetic(block.machine.function, block.plan.program.allows_fast_math, layout)


def apply(block: Block, equation: core.JaxprEqn, args: list[Value]) -> Value:
    """Evaluates one of JAX's own equations."""
    name = equation.primitive.name
    avals = [_type(atom) for atom in (*equation.outvars, *equation.invars)]
    rule = (
        functools.partial(_pointwise, block)
        if elementwise.is_supported(equation)
        else _RULES.get(name)
    )
    if rule is None or any(aval.ndim > 2 for aval in avals):
        raise NotImplementedError(
            f"{block.plan.program.name}: the body uses the primitive {name!r} on "
            f"{', '.join(map(str, avals[1:]))}; the hopper backend runs elementwise arithmetic, "
            "broadcasts, aligned slices and reductions of rows, on arrays of at most two axes."
        )
    return rule(equation, args, avals[0].shape)


def _pointwise(block: Block, equation: core.JaxprEqn, args: list[Value], shape: Shape) -> Value:
    def run(layout: Any, arrays: list[Any]) -> jax.Array:
        return elementwise_in(block, layout).primitive(equation, arrays)[0]

    lines = [arg for arg in args if isinstance(arg, Line)]
    sides = {line.side for line in lines if line.side is not None}
    is_full = any(not isinstance(arg, Line) and jnp.ndim(arg) for arg in args)
    if is_full or len(sides) == len(shape) == 2:
        return run(TILE, [tile(arg, shape) for arg in args])
    if not lines:
        return run(None, args)

    def make(side: int) -> jax.Array:
        extent = shape[side if len(shape) == 2 else 0]
        return run(LINES[side], [vector(arg, extent, side) for arg in args])

    return Line.of(make(side := sides.pop()), side) if sides else Line(make)


def _reshape(equation: core.JaxprEqn, args: list[Value], shape: Shape) -> Value:
    """Any primitive that only adds, drops or broadcasts axes."""
    value, before = args[0], _type(equation.invars[0]).shape
    if before == shape or not (isinstance(value, Line) or jnp.ndim(value)):
        return value
    kept = equation.params.get("broadcast_dimensions")
    if side_of(before) is None or (kept is None and side_of(shape) is None):
        raise NotImplementedError(
            f"kernel: the hopper backend cannot reshape {before} to {shape} in registers; "
            "only axes of extent 1 can be added or dropped."
        )
    if len(shape) == 1:
        return value
    side = shape.index(max(shape)) if kept is None else kept[before.index(max(before))]
    return Line.of(value.along(side), side)


def _iota(equation: core.JaxprEqn, _: list[Value], shape: Shape) -> Value:
    side, dtype = equation.params["dimension"], equation.params["dtype"]
    line = iota(shape[side], dtype=dtype)
    if shape[side] == 1:
        return jnp.zeros((), dtype)
    return line if len(shape) == 1 else Line.of(line.along(side), side)


def _reduce(equation: core.JaxprEqn, args: list[Value], _: Shape) -> Value:
    before = _type(equation.invars[0]).shape
    if len(before) != 2 or tuple(equation.params["axes"]) != (1,):
        raise NotImplementedError(
            f"kernel: the body reduces axes {equation.params['axes']} of a tile of shape {before}; "
            "the hopper backend reduces along the last of two axes only."
        )
    if before[1] == 1:
        return args[0]
    return Line.of(evaluator.bind(equation, [tile(args[0], before)])[0], 0)


def _slice(equation: core.JaxprEqn, args: list[Value], shape: Shape) -> Value:
    require_fits(equation.params["start_indices"] if len(shape) == 2 else (1, 1))
    require_fits(shape)
    return evaluator.bind(equation, [tile(args[0], _type(equation.invars[0]).shape)])[0]


def _concatenate(equation: core.JaxprEqn, args: list[Value], _: Shape) -> Value:
    tiles = [tile(arg, _type(atom).shape) for arg, atom in zip(args, equation.invars, strict=True)]
    return evaluator.bind(equation, tiles)[0]


_RULES: dict[str, Callable[[core.JaxprEqn, list[Value], Shape], Value]] = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze"), _reshape),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"), _reduce),
    "iota": _iota,
    "slice": _slice,
    "concatenate": _concatenate,
}
