"""Projections: operands read or written at indices computed from the tile's coordinates."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.space.axes import Axis, Space, require_distinct
from pallas_kernels.targets import elementwise, evaluator, ir
from pallas_kernels.tile import places, scopes


def projected(
    view: ir.View, scope: scopes.Scope, axes: tuple[Axis, ...], index: Callable[..., Any]
) -> ir.View:
    """See `Tile.project`."""
    name, targets = view.operand.name, []
    if view.projection or view.operand.packing or view.operand.paging:
        raise NotImplementedError(
            f"project: {name} is already projected, packed or paged; project a plain window."
        )
    require_distinct("project", axes)
    for axis in axes:
        scope.require_axis("project", axis)

    def indices(*coordinates: jax.Array) -> list[jax.Array]:
        found = index(*coordinates)
        if not isinstance(found, Mapping) or not all(map(_is_index, found.values())):
            raise TypeError(
                f"project: the function gives {found!r}; give a mapping from axes of {name} to "
                "integer scalars."
            )
        targets.extend(found)
        return [jnp.asarray(at, jnp.int32) for at in found.values()]

    function = traced("project", indices, len(axes))
    for axis in targets:
        is_free = axis in view.axes and axis not in {*axes, *view.bounds, *view.offsets}
        if not is_free or axis in scope.partition.levels.tile:
            raise ValueError(
                f"project: the function gives an index along {axis!r}; that must be an axis of "
                f"{name} that no level names, no bound narrows and the function does not take."
            )
    if narrowed := [axis for axis in axes if axis in view.offsets]:
        raise ValueError(f"project: {name} is narrowed along {narrowed[0]}; project it first.")
    direct = {axis: extent for axis, extent in view.tile.items() if axis not in targets}
    own = scope.tile_over(axis for axis in axes if axis not in direct)
    projection = ir.Projection(axes, tuple(targets), function)
    view = dataclasses.replace(
        view, tile=Space({**own, **direct}), projection=projection, ahead=None
    )
    groups = scope.partition.groups
    if groups and groups.axis in axes and groups.axis not in view.bounds:
        bounds = {**view.bounds, groups.axis: scope.chain[0].group}
        return dataclasses.replace(view, bounds=bounds, grouped=groups.axis)
    return view


def traced(call: str, index: Callable[..., Any], count: int) -> ir.Function:
    """A function of `count` indices that is elementwise, but for reading tables."""
    function, _ = ir.trace(index, *[jax.ShapeDtypeStruct((), jnp.int32)] * count)
    if not all(isinstance(operation, ir.Lookup) for operation in function.code.operations()):
        raise NotImplementedError(
            f"{call}: the function reads a tile or a span; read it beforehand, and close over it."
        )
    elementwise.require_supported(call, function.code, also=[ir.tile_p])
    return function


def inside(view: ir.View, scope: scopes.Scope, frame: tuple[Axis, ...]) -> list[jax.Array]:
    """For each projected index, whether it is inside the array, over the axes of `frame`."""
    projection = view.projection
    assert projection is not None
    if lacking := [axis for axis in projection.axes if axis in view.tile and axis not in frame]:
        raise ValueError(f"mask: {view.operand.name} is projected along {lacking[0]}; name it too.")
    coordinates = [places.along(axis, view.tile.get(axis, 1), frame) for axis in projection.axes]
    found = evaluator.Broadcasting().call(projection.function, *coordinates)
    pairs = zip(projection.targets, found, strict=True)
    return [evaluator.inside(at, (0, scope.partition.sizes[axis])) for axis, at in pairs]


def _is_index(value: Any) -> bool:
    return not jnp.ndim(value) and jnp.issubdtype(jnp.result_type(value), jnp.integer)
