"""Tiles: windows on a kernel's operands."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.space import algebra, indices
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Bounds
from pallas_kernels.targets import ir
from pallas_kernels.tile import accumulators, drains, packing, projections, reducers, scopes
from pallas_kernels.tile.accumulators import Accumulator
from pallas_kernels.tile.functions import trace_elementwise
from pallas_kernels.tile.windows import Window


class Tile(Window):
    """A window on this worker's share of an operand.

    Reads past the array's edge or outside its bounds give zero, and writes there are dropped.
    """

    def _refuse_arithmetic(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"Tile: {self.name} is a window on memory, not an array; read it with load(), write it "
            "with store(), and narrow it with at() or within()."
        )

    __getitem__ = __setitem__ = __array__ = __neg__ = _refuse_arithmetic
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse_arithmetic

    def at(self, region: Mapping[Axis, Index | slice]) -> Tile:
        """Narrows the window: a static slice keeps its axis, a run-time index drops it.

        A window narrows along axes that no level cuts; a stage, by slices, along any.
        """
        tile, offsets, part = dict(self._view.tile), dict(self._view.offsets), dict(self._view.part)
        for axis, index in region.items():
            self._require_own("at", axis, self.axes)
            if self._view.projection and axis in self._view.projection.axes:
                raise ValueError(f"at: {self.name} is projected along {axis}; narrow it there.")
            packing.require_narrowable(self._view, axis, index)
            if self._view.stage is None and self._scope.partition.levels._cuts_of(axis):
                raise ValueError(
                    f"at: the levels cut {axis}, so they place {self.name} along it; "
                    "bound it with within(), or narrow one stage of it."
                )
            if isinstance(index, slice):
                start, tile[axis] = _static_slice(index, tile[axis])
            elif self._view.stage is not None:
                raise ValueError(f"at: {self.name} is already staged; pick the index before that.")
            else:
                start, extent = scalar("at", index), tile.pop(axis)
                if indices.is_static(start) and not 0 <= start < extent:
                    raise IndexError(f"at: index {start} is outside the {extent} of {axis}.")
            offsets[axis] = offsets.get(axis, 0) + start
            if self._view.stage is not None:
                part[axis] = part.get(axis, 0) + start
        return self._with(tile=Space(tile), offsets=offsets, part=Space(part))

    def within(self, axis: Axis, start: Index, stop: Index) -> Tile:
        """Bounds the window to `start <= index < stop` of the whole axis.

        The bounds may be run-time values, unaligned, empty or past the array. A walk takes only
        the steps that touch them, and bounds every window that it is given in the same way.
        """
        self._require_own("within", axis, self._view.axes)
        self._require_window("within")
        low, high = self._view.bounds.get(axis, (0, self.size(axis)))
        start, stop = (
            indices.minimum(indices.maximum(scalar("within", end), low), high)
            for end in (start, stop)
        )
        grouped = None if axis == self._view.grouped else self._view.grouped
        return self._with(bounds={**self._view.bounds, axis: (start, stop)}, grouped=grouped)

    def project(
        self, axes: Axis | Sequence[Axis], index: Callable[..., Mapping[Axis, Any]]
    ) -> Tile:
        """Reads or writes the operand at computed indices: `x.project(M, lambda m: {T: rows[m]})`.

        `index` takes a scalar coordinate along each of `axes`, which replace the axes that it
        gives indices for. It may read tables, and use any elementwise function. An index outside
        the array reads zero and writes nothing, and `mask` is False there. If several cells are
        stored at one index, any of them may land; to sum them, pass `add=True`.
        """
        self._require_window("project")
        axes = (axes,) if isinstance(axes, Axis) else tuple(axes)
        scope = scopes.current("project", self._scope)
        return Tile(projections.projected(self._view, scope, axes, index), scope)

    def map(self, *functions: Callable[[jax.Array], ArrayLike]) -> Tile:
        """Reads the operand through elementwise functions. The dtype stays, and edges stay zero."""
        self._require_window("map")
        if functions and self._view.operand.is_output:
            raise ValueError(f"map: {self.name} is an output; map what load() gives instead.")
        if functions and self._view.operand.packing:
            raise NotImplementedError(f"map: {self.name} is packed; load() it, and map that.")
        reads = (trace_elementwise("map", f, [self.dtype], [self.dtype]) for f in functions)
        return self._with(reads=(*self._view.reads, *reads))

    def resident(self) -> Tile:
        """Stages the tile once, for all the steps that follow."""
        scope = self._require_placed("resident")
        scope.require_unconditional("resident")
        self._require_window("resident")
        self._require_readable("resident")
        if scope.outer is not None or len(self.axes) != 2:
            raise ValueError(
                f"resident: {self!r} must have two axes and be staged outside any step; "
                "use load() for a vector, and pipelined() inside a step."
            )
        staged = self._with(stage=ir.Stage(self._view.tile))
        ir.emit(ir.Fetch(staged._view))
        return staged

    def renamed(self, axis: Axis, name: Axis) -> Window:
        """The same cells, to load or to multiply, with one `axis` going by another `name`.

        It lets a product pair a tile's rows with each other: `scores.mma(x, x.renamed(M, N))`.
        The two axes must have one extent. If the tile has both, they exchange their names.
        """
        scope = self._require_placed("renamed")
        self._require_own("renamed", axis, self.axes)
        scope.require_axis("renamed", name)
        if self._view.tile[axis] != scope.partition.tile[name]:
            raise ValueError(
                f"renamed: {self!r} cannot call {axis} {name}, whose tile has an extent of "
                f"{scope.partition.tile[name]}; make the two equal."
            )
        if self._view.operand.packing or scope.partition.is_by_threads:
            raise NotImplementedError(
                f"renamed: {self.name} is packed, or lanes or warps give each axis its own layout; "
                "load() it, and transpose or reshape that."
            )
        return Window(dataclasses.replace(self._view, swapped=(axis, name)), scope)

    def astype(self, dtype: DTypeLike) -> Tile:
        """A stage's values as another dtype, in a stage of this warpgroup's own."""
        if self._view.stage is None:
            raise ValueError(f"astype: {self.name} is not staged; cast what load() gives instead.")
        if self.dtype == dtype:
            return self
        if self._view.operand.packing or self._view.part:
            return staged(self.load().astype(dtype), *self.axes)
        return _put(self._require_placed("astype"), self._view.tile, jnp.dtype(dtype), self._view)

    def store(self, value: ArrayLike, *frame: Axis, add: bool = False) -> None:
        """Casts and writes `value`, which broadcasts to the tile's shape, or is over `frame`.

        `frame` is as for `load`. Along its axes that the tile lacks, the value has extent 1.
        `add` is as for `Accumulator.drain_into`.
        """
        if frame and jnp.ndim(value):
            shape = tuple(self._view.tile.get(axis, 1) for axis in frame)
            if not set(self.axes) <= set(frame):
                raise ValueError(f"store: {frame} lacks an axis of {self!r}; name them all.")
            own = self._view.tile.only(frame)
            value = drains.broadcast("store", value, shape).reshape(own.shape)
            value = value.transpose([own.axes.index(axis) for axis in self.axes])
        drains.drain("store", (value,), None, (self,), add)

    def add_product(self, lhs: Tile, rhs: Tile) -> None:
        """Adds a product of stages to this float32 output, which was given as an array.

        Any number of workers and steps may add to the same cells, in no fixed order. If `lhs` was
        `staged` in this step, and warpgroups cut its first axis, they take turns to multiply for
        all, so that there is less to add.
        """
        accumulators.add_product(self, lhs, rhs)

    def accumulator(
        self,
        lhs: Tile,
        rhs: Tile,
        instruction: ir.Instruction = "wgmma",
        semiring: algebra.Semiring = algebra.SUM_PROD,
        *,
        promote_every: int | None = None,
    ) -> Accumulator:
        """Opens an accumulator over this tile's axes for products of `lhs` and `rhs`.

        Scales of theirs that are the same all along the contracted axes are applied once, when
        the sums are read. The keywords are as in `jtile.accumulator`.
        """
        kept = self._scope.partition.told_by(self._view.axes)
        deferred = [scale for side in (lhs, rhs) for scale in packing.deferrable(side._view, kept)]
        promotion = packing.promotion((lhs._view, rhs._view), kept, promote_every)
        stored = (side._view.operand.dtype for side in (lhs, rhs))
        integers = packing.are_plain(lhs._view, rhs._view) and all(t.kind in "iu" for t in stored)
        dtype: DTypeLike = jnp.int32 if integers and not promotion else jnp.float32
        is_ordered = semiring != algebra.SUM_PROD and lhs.dtype == jnp.uint32
        dtype = jnp.uint32 if is_ordered else dtype
        scales = tuple(Tile(view, self._scope) for view in deferred)
        return accumulators.open_over(
            self._view.tile, dtype, instruction, semiring, promotion, scales
        )

    def reducer(
        self, monoid: algebra.Monoid, axes: Axis | Sequence[Axis], *, dtype: DTypeLike | None = None
    ) -> reducers.Reducer:
        """Opens a reducer for values over `axes`. It folds those of them that this tile lacks.

        Values are folded in `dtype`: by default 32 bits of this tile's kind.
        """
        wide = jnp.float32 if jnp.issubdtype(self.dtype, jnp.floating) else f"{self.dtype.kind}4"
        axes = (axes,) if isinstance(axes, Axis) else tuple(axes)
        return reducers.open_over(self._view.tile, monoid, axes, wide if dtype is None else dtype)

    def _require_own(self, call: str, axis: Axis, axes: tuple[Axis, ...]) -> None:
        if axis not in axes:
            raise ValueError(f"{call}: {self.name} has no axis {axis!r}; its axes are {axes}.")

    def _require_window(self, call: str) -> None:
        if self._view.stage is not None:
            raise ValueError(
                f"{call}: {self.name} is already staged; call it before pipelined() or resident()."
            )

    def _with(self, **changes: Any) -> Tile:
        return Tile(
            dataclasses.replace(self._view, ahead=None, **changes),
            scopes.current("Tile", self._scope),
        )


@dataclasses.dataclass(frozen=True)
class Table:
    """An operand that is read by index, and not by tiles: `lengths[batch]`."""

    _operand: ir.Operand
    _prefix: tuple[Index, ...] = ()  # The indices along axes that `vmap` has added.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._operand.shape[len(self._prefix) :]

    def __getitem__(self, index: Index | tuple[Index, ...]) -> jax.Array:
        """An element, or one for each cell of integer arrays. Indices are clamped to the table."""
        scopes.current("Table")
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape):
            raise IndexError(
                f"{self._operand.name}[...]: the table has shape {self.shape}; "
                f"give {len(self.shape)} indices."
            )
        clamped = (
            indices.minimum(indices.maximum(_integers(self._operand.name, i), 0), size - 1)
            for i, size in zip(index, self.shape, strict=True)
        )
        place = indices.ravel((*self._prefix, *clamped), self._operand.shape)
        return ir.Lookup(self._operand, place).emit()[0]


def staged(value: jax.Array, *axes: Axis) -> Tile:
    """Puts a tile over two `axes` in this warpgroup's own stage, as either side of a product."""
    scope = scopes.current("staged")
    for axis in axes:
        scope.require_axis("staged", axis)
    tile = scope.partition.tile.only(axes)
    if len(tile) != 2 or jnp.shape(value) != tile.shape:
        raise ValueError(
            f"staged: the value has shape {jnp.shape(value)}; "
            f"give a tile of [{tile}], over two axes."
        )
    return _put(scope, tile, value.dtype, value)


def _put(scope: scopes.Scope, tile: Space, dtype: np.dtype, value: Any) -> Tile:
    return Tile(ir.put(tile, dtype, value), scope)


def window(operand: ir.Operand, scope: scopes.Scope, bounds: Bounds) -> Tile | Table:
    """What a kernel's body is given for an operand. `bounds` are the current group's, if any."""
    if operand.axes is None:
        return Table(operand)
    partition = scope.partition
    tile = scope.tile_over(operand.extents)
    packing.require_whole_groups(operand, partition)
    own = {axis: bound for axis, bound in bounds.items() if axis in operand.axes}
    grouped = next(iter(own), None)
    if operand.paging:  # Past the table's end, some page would be read again.
        own.setdefault(axis := operand.paging.pages.axis, (0, partition.sizes[axis]))
    scales = operand.packing.scales if operand.packing else ()
    return Tile(ir.View(operand, tile, {}, own, (), scales=scales, grouped=grouped), scope)


def _integers(call: str, index: Any) -> Index:
    if isinstance(index, int | np.integer):
        return operator.index(index)
    if not isinstance(index, jax.Array) or not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{call}: got {index!r}; an index must be an integer scalar.")
    return index.astype(jnp.int32)


def scalar(call: str, index: Any) -> Index:
    if getattr(index, "shape", ()):
        raise TypeError(f"{call}: got {index!r}; an index must be an integer scalar.")
    return _integers(call, index)


def _static_slice(index: slice, extent: int) -> tuple[int, int]:
    if not all(end is None or isinstance(end, int) for end in (index.start, index.stop)):
        raise TypeError("at: a slice must be static; bound a window at run time with within().")
    start, stop, step = index.indices(extent)
    if step != 1 or start >= stop:
        raise ValueError(f"at: {index} is empty or strided; give a contiguous part of {extent}.")
    return start, stop - start
