"""`pipelined`: a loop over the steps of a walk, with operands fetched ahead of their use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Lists, Walk
from pallas_kernels.targets import ir
from pallas_kernels.tile import projections, scopes
from pallas_kernels.tile.tiles import Tile, scalar


def pipelined(
    *windows: Any, carry: Any = None, tiles: Lists | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Runs the decorated function at each step of the outermost walk over the windows' axes.

    The function takes one step's tile of each window. Inputs with two axes arrive as stages,
    fetched ahead; vectors and outputs arrive as narrower windows.

    Args:
        windows: The operands to walk, or pytrees of them; so None is passed on as it is. The walk
            takes the steps that lie within all their bounds.
        carry: A pytree of arrays. If given, the function takes it last and returns its next
            value, and the decorator returns the final one. A scalar stands for a full array.
        tiles: `{axis: (count, f)}` takes `count` steps along that axis, whatever the bounds. Step n
            visits tile number `f(n)`, clamped to the axis. `f` may read tables.
    """
    scope = scopes.current("pipelined")
    walked, structure = jax.tree.flatten(windows)
    walk = _next_walk(scope, walked)
    bounds = _common_bounds(walk, walked)
    if not isinstance(tiles, Mapping | None):
        raise TypeError(f"pipelined: tiles is {tiles!r}; give {{axis: (count, function)}}.")
    listings = tuple(_listing(walk, axis, each) for axis, each in (tiles or {}).items())

    def decorate(step: Callable[..., Any]) -> Any:
        scope.require_unconditional("pipelined")
        inner = scopes.Scope(scope.partition, walk, scope)
        views = [_narrowed(window._view, bounds, inner) for window in walked]

        def body(state: Any) -> Any:
            with scopes.entered(scopes.Scope(scope.partition, walk, scope, bounds)) as entered:
                own = structure.unflatten([Tile(view, entered) for view in views])
                return step(*own) if carry is None else step(*own, state)

        start = jax.tree.map(jnp.asarray, carry)
        function, end = ir.trace(body, start)
        if _types(start) != _types(end):
            start = _widened(start, end)
            function, end = ir.trace(body, start)
            if _types(start) != _types(end):
                raise _carry_error(start, end)
        leaves, tree = jax.tree.flatten(start)
        staged = tuple(view for view in views if view.stage is not None)
        vectors = tuple(view for view in views if view.ahead is not None)
        number = scope.partition.walks.index(walk)
        loop = ir.Loop(number, bounds, staged, function, tuple(leaves), vectors, listings)
        _check_late(loop)
        return jax.tree.unflatten(tree, ir.emit(loop, *leaves))

    return decorate


def _next_walk(scope: scopes.Scope, windows: Sequence[Tile]) -> Walk:
    if not windows or not all(isinstance(window, Tile) for window in windows):
        raise TypeError("pipelined: give the windows to walk, as in @jtile.pipelined(a, b).")
    for window in windows:
        scopes.current("pipelined", window._scope)
        if window._view.stage is not None:
            raise ValueError(
                f"pipelined: {window.name} is already staged; use it in the step as it is."
            )
    axes = tuple(axis for window in windows for axis in window._view.axes)
    if not (waiting := scope.waiting(axes)):
        raise ValueError(
            f"pipelined: no walk is left over any axis of {', '.join(w.name for w in windows)}; "
            "add walk_every(axis) to the levels, or use resident()."
        )
    return waiting[0]


def _listing(walk: Walk, axis: Axis, given: Any) -> ir.Listing:
    if not isinstance(given, tuple) or len(given) != 2 or not callable(given[1]):
        raise TypeError(
            f"pipelined: the tiles along {axis!r} are {given!r}; give their count, and a function "
            "from a step's number to its tile's."
        )
    if axis not in walk.level.axes:
        raise ValueError(
            f"pipelined: tiles are listed along {axis!r}, which this loop does not walk; list them "
            f"along one of {walk.level.axes}."
        )
    partition, (count, entry) = walk.partition, given
    above = [d for d in partition.digits if d.axis == axis and d.depth > walk.digits[0].depth]
    is_shared = any(level.shared_by for level in partition.levels._levels)
    if above or is_shared or partition.is_ragged(axis):
        raise ValueError(
            f"pipelined: tiles are listed along {axis!r}, so this walk must take all of that axis "
            "by itself; use walk_every, with no split above it, no groups and no shared_by."
        )
    function = projections.traced("pipelined", lambda n: [scalar("pipelined", entry(n))], 1)
    return ir.Listing(axis, scalar("pipelined", count), function)


def _common_bounds(walk: Walk, windows: Sequence[Tile]) -> dict[Axis, tuple[Index, Index]]:
    bounds: dict[Axis, tuple[Index, Index]] = {}
    for window in windows:
        for axis, own in window._view.bounds.items():
            if axis in bounds:
                start, stop = bounds[axis]
                bounds[axis] = indices.maximum(own[0], start), indices.minimum(own[1], stop)
            elif axis in walk.level.axes:
                bounds[axis] = own
    return bounds


def _narrowed(
    view: ir.View, bounds: dict[Axis, tuple[Index, Index]], scope: scopes.Scope
) -> ir.View:
    axes, rank = view.axes, len(view.tile)
    is_fetched = not view.operand.is_output and not scope.waiting(axes)
    is_staged = rank == 2 or (rank > 2 and scope.partition.is_by_threads)
    is_narrowed = view.grouped in bounds and bounds[view.grouped] is not view.bounds[view.grouped]
    return dataclasses.replace(
        view,
        grouped=None if is_narrowed else view.grouped,
        bounds={**view.bounds, **{axis: bounds[axis] for axis in axes if axis in bounds}},
        stage=ir.Stage(view.tile) if is_fetched and is_staged else None,
        ahead=ir.Stage(view.tile) if is_fetched and rank == 1 and not view.reads else None,
    )


def _check_late(loop: ir.Loop) -> None:
    """Refuses a late product that the step could tell from a prompt one."""
    operations = list(loop.step.code.operations())
    if not (late := [op for op in operations if isinstance(op, ir.Mma) and op.late]):
        return
    direct = loop.step.code.own_operations()
    first = next(op for op in operations if isinstance(op, ir.Mma))
    before = operations[: operations.index(first) + 1]
    after = [op for op in operations[operations.index(late[0]) :] if op not in late]
    stages = [view.stage for op in operations for view in ir.views_read(op)]
    for mma in late:
        zeroed = (
            op.accumulator for op in operations if isinstance(op, ir.Write) and op.value is None
        )
        faults = {
            "its left operand is not an array": isinstance(mma.lhs, ir.View),
            "its right operand is not a stage of this step alone": stages.count(mma.rhs.stage) > 1
            or not any(view.stage is mma.rhs.stage for view in loop.staged),
            "the step holds another loop": any(isinstance(op, ir.Loop) for op in operations),
            "the step does not begin its products with a prompt one": first.late
            or not any(
                isinstance(op, ir.Mma) and op.accumulator is first.accumulator for op in direct
            ),
            "its accumulator is opened or zeroed in the step": mma.accumulator in zeroed,
            "its accumulator is used after it, or before the step's first product": any(
                mma.accumulator in ir.accumulators_used(op) for op in before + after
            ),
        }
        if fault := next((text for text, applies in faults.items() if applies), None):
            raise ValueError(
                f"mma: a product is late, but {fault}; change that, or drop late=True."
            )


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def _widened(start: Any, end: Any) -> Any:
    """The first carry, with each scalar grown to what the step makes of it."""
    if jax.tree.structure(start) != jax.tree.structure(end):
        raise _carry_error(start, end)
    return jax.tree.map(lambda x, y: x if x.shape else jnp.full(y.shape, x, y.dtype), start, end)


def _carry_error(start: Any, end: Any) -> TypeError:
    return TypeError(
        f"pipelined: the step takes a carry of {_types(start)} and returns {_types(end)}; "
        "they must be the same."
    )
