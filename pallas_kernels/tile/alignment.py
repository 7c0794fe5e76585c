"""Refuses a body that lays one axis's values along another.

Arrays in registers have positions and no names, so on a square tile `out.store(x.load())` would
pass though `out` lists the axes the other way round, and put every tile but the diagonal ones in
the wrong place. Here each dimension is followed from the load that made it. Where that trail is
lost, nothing is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.targets import elementwise, evaluator, ir

type Trail = dict[int, Axis]  # The axis along each dimension that has one.


def check(program: ir.Program) -> None:
    _Tracker(program).run(program.body, ())


def _of(tile: Space) -> Trail:
    return {dim: axis for dim, (axis, extent) in enumerate(tile.items()) if extent > 1}


def _trail(value: Any) -> Trail:
    return value if isinstance(value, dict) else {}


class _Tracker(evaluator.Interpreter):
    """Runs a body on trails."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program

    def clash(self, *axes: Axis) -> bool:
        """A whole axis may stand for a tile's places along a cut one, unless an input has both.

        Even then it may, if the body has renamed one of them to the other.
        """
        are_cut = [bool(self.program.partition.levels._cuts_of(axis)) for axis in axes]
        are_apart = any(set(axes) <= set(operand.axes or ()) for operand in self.program.inputs)
        are_apart &= all(set(view.swapped) != set(axes) for _, view in self.program.reads)
        return all(are_cut) or (any(are_cut) and are_apart)

    def join(self, what: str, *values: Any) -> Trail:
        joined: Trail = {}
        for dim, axis in (pair for value in values for pair in _trail(value).items()):
            other = joined.setdefault(dim, axis)
            if other != axis and self.clash(axis, other):
                raise ValueError(
                    f"{self.program.name}: {what} lays values along {axis} over values along "
                    f"{other}. Arrays in registers have positions, not names; name the axes in "
                    "order, as in rows.load(M, N), or transpose the array."
                )
        return joined

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, params, first = equation.primitive.name, equation.params, _trail(next(iter(args), 0))
        if equation.primitive is ir.tile_p:
            return self.operation(ir.operation_of(equation, args)) or [{}] * len(equation.outvars)
        if name == "cond":
            each = zip(*(self.call_jaxpr(b, args[1:]) for b in params["branches"]), strict=True)
            return [self.join("lax.cond", *results) for results in each]
        if elementwise.is_supported(equation):
            return [self.join(f"the primitive {name!r}", *args)]
        if name == "broadcast_in_dim":
            return [{params["broadcast_dimensions"][dim]: axis for dim, axis in first.items()}]
        if name in ("slice", "split", "concatenate", "rev"):  # Other dimensions keep their axes.
            shapes = zip(*map(ir.shape_of, (*equation.invars, *equation.outvars)), strict=True)
            same = {dim for dim, extents in enumerate(shapes) if len(set(extents)) == 1}
            kept = ({dim: axis for dim, axis in _trail(x).items() if dim in same} for x in args)
            return [self.join(f"the primitive {name!r}", *kept)] * len(equation.outvars)
        if name == "transpose":
            return [{params["permutation"].index(dim): axis for dim, axis in first.items()}]
        if name in ("reshape", "squeeze") or name.startswith("reduce"):
            folded = params.get("axes", params["dimensions"] if name == "reduce" else ())
            before, after = ir.shape_of(equation.invars[0]), ir.shape_of(equation.outvars[0])
            old = [dim for dim, n in enumerate(before) if n > 1 and dim not in folded]
            new = [dim for dim, n in enumerate(after) if n > 1]
            if [before[dim] for dim in old] == [after[dim] for dim in new]:
                moved = {to: first[dim] for dim, to in zip(old, new, strict=True) if dim in first}
                return [moved] * len(equation.outvars)
        return [{}] * len(equation.outvars)

    def operation(self, operation: Any) -> Sequence[Any] | None:
        match operation:
            case ir.Load():
                return [_of(operation.view.named_tile)]
            case ir.Read():
                return [_of(operation.accumulator.tile)]
            case ir.Coordinates():
                return [_of(Space({operation.axis: operation.extent}))]
            case ir.Loop():
                ends = self.call(operation.step, *operation.carry)
                return [
                    self.join("a carry", *pair) for pair in zip(operation.carry, ends, strict=True)
                ]
            case ir.Write():
                self.join(
                    "setting an accumulator", _of(operation.accumulator.tile), operation.value
                )
            case ir.Put():
                self.join("staged", _of(operation.view.tile), operation.value)
            case ir.Mma():
                contracted = operation.rhs.rename(operation.axis)
                self.join(
                    "mma", {0: operation.accumulator.tile.axes[0], 1: contracted}, operation.lhs
                )
            case ir.Fold():
                self.join("Reducer.add", _of(operation.frame), *operation.values)
            case ir.Drain():
                out = operation.outs[0]
                self.join(f"writing {out.operand.name!r}", _of(out.tile), *operation.sources)
        return None
