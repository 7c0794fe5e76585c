"""Reducers: accumulators that fold values with a monoid."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.space import algebra
from pallas_kernels.space.axes import Axis, Space, require_distinct
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.tile import drains, functions, places, scopes
from pallas_kernels.tile.accumulators import Accumulator
from pallas_kernels.tile.windows import Window


@dataclasses.dataclass(frozen=True, eq=False)
class Reducer:
    """A monoid's running value for each cell of a tile. It starts at the identity."""

    _parts: tuple[Accumulator, ...] = dataclasses.field(repr=False)  # One for each of its arrays.
    _identity: Any
    _frame: Space
    _combine: ir.Code = dataclasses.field(repr=False)

    def add(self, value: Any, *, where: ArrayLike = True) -> None:
        """Folds in a tile, or arrays that broadcast over its axes, where `where` holds.

        Cells past the problem's edge, or outside a walk's or a tile's bounds, are the identity.
        """
        scope, axes = scopes.current("Reducer.add", self._parts[0]._scope), self._frame.axes
        scope.require_placed("Reducer.add", "the value", axes)
        if isinstance(value, Window):
            value, where = value.load(*axes), value.mask(*axes) & where
        if jax.tree.structure(value) != jax.tree.structure(self._identity):
            raise TypeError(
                f"Reducer.add: the monoid's values are like {self._identity}, and this one is "
                f"{value}; give arrays in the same structure."
            )
        for axis in filter(scope.partition.overhangs, axes):
            where &= places.along(axis, self._frame[axis], axes) < scope.partition.sizes[axis]
        for axis, ends in (pair for each in scope.chain for pair in each.bounds.items()):
            if axis in axes:
                where &= evaluator.inside(places.along(axis, self._frame[axis], axes), ends)
        values = []
        for x, nothing in zip(*map(jax.tree.leaves, (value, self._identity)), strict=True):
            x = _cast(jnp.asarray(x), nothing.dtype)
            x = x if where is True else jnp.where(where, x, nothing)
            values.append(drains.broadcast("Reducer.add", x, self._frame.shape))
        cells = tuple(part._cell for part in self._parts)
        ir.emit(ir.Fold(cells, self._frame, self._combine, tuple(values)))

    @property
    def _dtype(self) -> np.dtype:
        part, *others = self._parts
        if others:
            raise TypeError(
                "drain_into: this reducer's values are several arrays, and an epilogue gives it "
                "one; call its add() on the accumulator's value instead."
            )
        return part.dtype

    def _add_like(self, value: jax.Array, out: Window) -> None:
        """Folds in a value over the tile of `out`, where that tile is in bounds."""
        if dict(out._view.tile) != dict(self._frame):
            raise ValueError(
                f"drain_into: the reducer takes values over [{self._frame}], and the epilogue "
                f"gives them over [{out._view.tile}]; open it over those axes."
            )
        axes = self._frame.axes
        self.add(value.transpose(list(map(out.axes.index, axes))), where=out.mask(*axes))

    @property
    def value(self) -> Any:
        """The value so far, in registers."""
        return jax.tree.structure(self._identity).unflatten(part.value for part in self._parts)

    def drain_into(
        self,
        out: Window | Sequence[Window],
        epilogue: Callable[..., Any] | None = None,
        *args: Any,
        add: drains.Add = False,
    ) -> None:
        """As `Accumulator.drain_into`. With no epilogue, each array of the value has an output."""
        tree, count = jax.tree.structure(self._identity), len(self._parts)

        def finish(*scalars: jax.Array) -> Any:
            value = tree.unflatten(scalars[:count])
            return epilogue(value, *scalars[count:]) if epilogue else jax.tree.leaves(value)

        outs = out if isinstance(out, Sequence) else (out,)
        function = finish if epilogue or count > 1 else None
        drains.drain("drain_into", (*self._parts, *args), function, outs, add)


def open_over(
    tile: Space, monoid: algebra.Monoid, over: tuple[Axis, ...], dtype: DTypeLike
) -> Reducer:
    """See `Tile.reducer`."""
    scope = scopes.current("reducer")
    require_distinct("reducer", over)
    for axis in over:
        scope.require_axis("reducer", axis)
    if lacking := [axis for axis in tile if axis not in over]:
        raise ValueError(f"reducer: the values lack {lacking[0]}; add it to axes.")
    identity = _identity("reducer", monoid, dtype)
    leaves, tree = jax.tree.flatten(identity)
    dtypes = [leaf.dtype for leaf in leaves]

    def combine(*scalars: jax.Array) -> list[jax.Array]:
        halves = scalars[: len(leaves)], scalars[len(leaves) :]
        return jax.tree.leaves(monoid.combine(*map(tree.unflatten, halves)))

    function = functions.trace_elementwise("reducer", combine, dtypes * 2, dtypes)
    if function.closure:
        raise ValueError(f"reducer: {monoid.name} closes over an array; use Python's numbers.")
    parts = []
    for leaf in leaves:
        part = algebra.Monoid(monoid.name, lambda x, _: x, functools.partial(np.asarray, leaf))
        semiring = algebra.Semiring(monoid.name, part if len(leaves) > 1 else monoid, jnp.multiply)
        parts.append(Accumulator(ir.Accumulator(tile, leaf.dtype, "registers", semiring), scope))
        parts[-1].zero()
    return Reducer(tuple(parts), identity, Space({**scope.tile_over(over), **tile}), function.code)


def fold(
    value: Any, monoid: algebra.Monoid, axis: int | Sequence[int], *, where: Any = True
) -> Any:
    """Folds arrays of one shape along `axis`, which they keep with extent 1.

    It is `value.sum(axis, keepdims=True, where=where)` for any monoid. The cells may lie in any
    lanes, warps, warpgroups and blocks of a cluster, and all of those get the result.
    """
    leaves, tree = jax.tree.flatten(value)
    identity = _identity("fold", monoid, *map(jnp.result_type, leaves))
    rank, dims = max(map(jnp.ndim, leaves)), axis if isinstance(axis, Sequence) else [axis]
    if not all(isinstance(dim, int) and -rank <= dim < rank for dim in dims):
        raise ValueError(f"fold: axis is {axis!r}; give positions among the value's {rank} axes.")
    dims = [dim % rank for dim in dims]
    if where is not True:
        leaves = list(map(functools.partial(jnp.where, where), leaves, jax.tree.leaves(identity)))
    totals = lax.reduce(
        tree.unflatten(jnp.broadcast_arrays(*leaves)), identity, monoid.combine, dims
    )
    return jax.tree.map(lambda total: jnp.expand_dims(total, dims), totals)


def _cast(x: Any, dtype: np.dtype) -> jax.Array:
    kinds = {bool(jnp.issubdtype(each, jnp.floating)) for each in (x.dtype, dtype)}
    if len(kinds) > 1 and not x.weak_type and x.dtype != np.bool:
        raise TypeError(
            f"Reducer.add: the value is {x.dtype}, and the reducer folds {dtype}; cast the value, "
            "or open the reducer with another dtype."
        )
    return x.astype(dtype)


def _identity(call: str, monoid: algebra.Monoid, *dtypes: DTypeLike) -> Any:
    if not isinstance(monoid, algebra.Monoid):
        raise TypeError(f"{call}: {monoid!r} is not a monoid; give jtile.SUM, or a jtile.Monoid.")
    return monoid._identities(*dtypes)
