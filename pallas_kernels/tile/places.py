"""Where the current tile lies in the problem."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from pallas_kernels.space.axes import Axis, require_distinct
from pallas_kernels.targets import ir
from pallas_kernels.tile import scopes

_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


def span(axis: Axis) -> tuple[jax.Array, jax.Array]:
    """The `(start, stop)` along `axis` of the block's tile, or of its current step.

    It is the same for all the warpgroups and blocks that share stages, so bounds made from it
    are too. Along a batch axis, `start` is the batch's index.
    """
    scopes.current("span").require_axis("span", axis)
    start, stop = ir.emit(ir.Span(axis), _INDEX, _INDEX)
    return start, stop


def group_range() -> tuple[jax.Array, jax.Array]:
    start, stop = ir.emit(ir.GroupRange(), _INDEX, _INDEX)
    return start, stop


def coordinates(*axes: Axis) -> tuple[jax.Array, ...]:
    """The indices of the current tile's cells along each axis, as `jnp.ogrid` shapes them.

    `rows, columns = coordinates(M, N)` have shapes `(m, 1)` and `(1, n)`.
    """
    scope = scopes.current("coordinates")
    require_distinct("coordinates", axes)
    for axis in axes:
        scope.require_axis("coordinates", axis)
        scope.require_placed("coordinates", f"axis {axis}", (axis,))
    return tuple(along(axis, scope.partition.tile[axis], axes) for axis in axes)


def origin(axis: Axis) -> jax.Array:
    """The first of the tile's `coordinates`. Unlike `span`, it differs between warpgroups."""
    return along(axis, 1, ())


def along(axis: Axis, extent: int, frame: tuple[Axis, ...]) -> jax.Array:
    """`extent` indices along `axis`, shaped to broadcast over the axes of `frame`."""
    (index,) = ir.emit(ir.Coordinates(axis, extent), jax.ShapeDtypeStruct((extent,), jnp.int32))
    return index.reshape([extent if other == axis else 1 for other in frame])
