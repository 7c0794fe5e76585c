"""The part of a `Tile` that only describes and reads it, which accumulators and drains build on."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.space.axes import Axis
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.tile import places, projections, scopes


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    _view: ir.View = dataclasses.field(repr=False)
    _scope: scopes.Scope = dataclasses.field(repr=False)

    def __repr__(self) -> str:
        return f"Tile({self.name}: {self.dtype}[{self._view.named_tile}])"

    @property
    def name(self) -> str:
        return self._view.operand.name

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The operand's axes, less those of which the tile has a single index."""
        return self._view.named_tile.axes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one step's tile."""
        return self._view.tile.shape

    @property
    def dtype(self) -> np.dtype:
        return self._view.operand.value_dtype

    def size(self, axis: Axis) -> int:
        """The size of the whole problem along `axis`."""
        self._scope.require_axis("size", axis)
        return self._scope.partition.sizes[axis]

    def load(self, *frame: Axis) -> jax.Array:
        """The tile's values, in registers: by its own axes, or shaped to broadcast over `frame`."""
        self._require_placed("load")
        self._require_readable("load")
        if (self._view.operand.packing or self._view.operand.paging) and self._view.stage is None:
            raise ValueError(
                f"load: {self.name} is packed or paged, so it must be staged; pass it through "
                f"jtile.pipelined, or use {self.name}.resident()."
            )
        if frame and not set(self.axes) <= set(frame):
            raise ValueError(f"load: {self!r} does not broadcast over {frame}; name all its axes.")
        frame = tuple(map(self._view.rename, frame))
        view = dataclasses.replace(self._view, tile=self._view.tile.only(frame or self._view.tile))
        (value,) = ir.emit(ir.Load(view), jax.ShapeDtypeStruct(view.tile.shape, self.dtype))
        return value.reshape([view.tile.get(axis, 1) for axis in frame]) if frame else value

    def mask(self, *frame: Axis) -> jax.Array:
        """Which cells are inside the array and the bounds, shaped to broadcast over `frame`.

        `keys.mask(M, N)` masks scores over (M, N). The default frame is the tile's own axes.
        """
        self._require_placed("mask")
        frame = tuple(map(self._view.rename, frame or self.axes))
        inside = [jnp.ones((1,) * len(frame), bool)]
        for axis in (axis for axis in frame if axis in self._view.tile):
            if axis in self._view.bounds or self._scope.partition.overhangs(axis):
                index = places.along(axis, self._view.tile[axis], frame)
                limit = self._view.bounds.get(axis, (0, self.size(axis)))
                inside.append(evaluator.inside(index + self._view.offsets.get(axis, 0), limit))
        if self._view.projection:
            inside += projections.inside(self._view, self._scope, frame)
        return evaluator.conjunction(inside)

    def _require_placed(self, call: str) -> scopes.Scope:
        scope = scopes.current(call, self._scope)
        scope.require_placed(call, self.name, self._view.axes)
        return scope

    def _require_readable(self, call: str) -> None:
        if self._view.operand.is_output and not self._view.operand.is_initialised:
            raise ValueError(
                f"{call}: {self.name} is an output that starts from nothing, so it cannot be read; "
                f"to update an array in place, pass it as {self.name}=."
            )
