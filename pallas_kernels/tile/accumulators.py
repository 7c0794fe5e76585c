"""Accumulators: tiles in registers that products are added into."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.space import algebra, codes
from pallas_kernels.space.axes import Axis, Space, require_distinct
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import ir
from pallas_kernels.tile import drains, packing, scopes
from pallas_kernels.tile.windows import Window

_FP8 = {np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)}
_WGMMA_ACCUMULATES = {
    **{np.dtype(t): np.dtype(jnp.float32) for t in (jnp.bfloat16, jnp.float16, jnp.float32, *_FP8)},
    **{np.dtype(t): np.dtype(jnp.int32) for t in (jnp.int8, jnp.uint8)},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """A tile of sums that starts at zero (at the identity, for another semiring)."""

    _cell: ir.Accumulator = dataclasses.field(repr=False)
    _scope: scopes.Scope = dataclasses.field(repr=False)
    _scales: tuple[Window, ...] = dataclasses.field(default=(), repr=False)  # Owed by the sums.

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self._cell.tile.axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self._cell.tile.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self._scales else self._cell.dtype

    def mma(
        self,
        lhs: Window | Accumulator | jax.Array,
        rhs: Window | Accumulator,
        *,
        late: bool = False,
        columns: Axis | None = None,
    ) -> None:
        """Adds the product of two stages, contracting the axis that the accumulator lacks.

        `lhs` may instead be an array in registers, of shape (first axis, contracted axis). Such
        a product, at the end of a step, may be `late`: it then runs during the next step's
        arithmetic, behind that step's first product. The result is the same.

        Either side may be an accumulator, whose sums are then rounded to the other side's dtype.
        On the left they stay in registers; on the right they are staged.

        `columns` names an axis of `rhs` that no level cuts, whose first elements then stand for the
        accumulator's second axis. So one stage can serve as keys and as values.
        """
        scope = scopes.current("mma", self._scope)
        if late and (scope.outer is None or not scope.is_unconditional):
            raise ValueError("mma: a late product waits for the next step; put it directly in one.")
        rows, second = self.axes
        if isinstance(rhs, jax.Array):
            raise TypeError(
                "mma: only the left operand can be in registers; give a stage as rhs, such as "
                "jtile.staged(array, *axes)."
            )
        if not isinstance(lhs, jax.Array) and rows in rhs.axes and second not in rhs.axes:
            lhs, rhs = rhs, lhs
        if isinstance(rhs, Accumulator):
            rhs = rhs._staged(lhs.dtype)
        if isinstance(lhs, Accumulator):
            lhs = lhs.value.astype(rhs.dtype) if lhs.axes[0] == rows else lhs._staged(rhs.dtype)
        rhs, kept = (_as_columns(rhs, columns, second), columns) if columns else (rhs, second)
        contracted = [axis for axis in rhs.axes if axis != kept]
        # An array has no names, so it may have the rows' axis twice.
        is_array = isinstance(lhs, jax.Array) and not scope.partition.is_by_threads
        if len(contracted) != 1 or kept not in rhs.axes or (rows in rhs.axes and not is_array):
            raise ValueError(
                f"mma: the accumulator has axes {self.axes}, so {rhs!r} must have {kept} and "
                "one axis to contract; give any other a leaf extent of 1, or pick it with at()."
            )
        (axis,) = contracted
        depth = rhs._view.named_tile[axis]
        left = _operand(lhs, (rows, axis), (self.shape[0], depth))
        right = _operand(rhs, (axis, kept), (depth, self.shape[1]))
        sides = packing.without([left, right], [scale._view.operand for scale in self._scales])
        mma = ir.Mma(self._cell, rhs._view.rename(axis), *sides, late=late, columns=columns)
        views = ir.views_read(mma)
        if any(view.swapped for view in views) and (
            columns or not self._cell.is_in_place or any(view.operand.packing for view in views)
        ):
            raise NotImplementedError(
                "mma: a renamed stage goes only into a plain wgmma; drop columns, promote_every, "
                "packed operands and any other instruction."
            )
        packing.check_product(mma)
        dtypes = [
            side.dtype if isinstance(side, jax.Array) else side.operand.dtype for side in sides
        ]
        self._check_dtypes(*([mma.dtype] * 2 if mma.decoded else dtypes))
        ir.emit(mma)

    def _staged(self, dtype: np.dtype) -> Window:
        view = ir.put(self._cell.tile, dtype, self.value.astype(dtype))
        return Window(view, scopes.current("mma"))

    def _check_dtypes(self, lhs: np.dtype, rhs: np.dtype) -> None:
        if lhs != rhs and not {lhs, rhs} <= _FP8:
            raise TypeError(f"mma: the operands are {lhs} and {rhs}; cast them to one dtype.")
        summed = _WGMMA_ACCUMULATES.get(lhs)
        summed = np.dtype(np.float32) if self._cell.promotion and summed else summed
        if self._cell.instruction != "registers" and summed != self._cell.dtype:
            raise TypeError(
                f"mma: {self._cell.instruction} cannot add products of {lhs} into {self.dtype}; it "
                "takes bfloat16, float16, float32 or fp8 into float32, and 8-bit integers into "
                "int32. instruction='registers' takes any dtype."
            )

    @property
    def value(self) -> jax.Array:
        """The sums so far, in registers."""
        scopes.current("Accumulator.value", self._scope)
        (sums,) = ir.emit(ir.Read(self._cell), jax.ShapeDtypeStruct(self.shape, self._cell.dtype))
        for scale in self._scales:
            sums = sums * codes.factor(scale.load(*self.axes))
        return sums

    def set(self, value: ArrayLike) -> None:
        """Replaces the sums with `value`, which must broadcast to the accumulator's shape."""
        scopes.current("Accumulator.set", self._scope)
        if self._scales:
            raise ValueError(
                "set: these sums are yet to be multiplied by their operands' scales; open the "
                "accumulator with jtile.accumulator(...), which applies scales at each step."
            )
        ir.emit(ir.Write(self._cell, drains.broadcast("set", value, self.shape).astype(self.dtype)))

    def zero(self) -> None:
        """Starts again from the identity."""
        scopes.current("Accumulator.zero", self._scope)
        ir.emit(ir.Write(self._cell, None))

    def scale(self, factor: ArrayLike) -> None:
        """Multiplies by a scalar, by rows `(m, 1)`, by columns `(1, n)` or cell by cell."""
        self.set(self.value * factor)

    def drain_into(
        self,
        out: Window | Sequence[Window | drains.Folding],
        epilogue: Callable[..., Any] | None = None,
        *args: Any,
        add: drains.Add = False,
        via: ir.Via | None = None,
    ) -> None:
        """Writes `epilogue(sums, *args)` to `out`: merged if partial, cast, and clipped at edges.

        Args:
            out: An output, or several for an epilogue that returns a tuple. Beside an output
                there may be reducers, each of which folds in its result.
            epilogue: Any elementwise JAX function. It runs once, on merged sums.
            args: Other accumulators, tiles (broadcast by their axes), or arrays.
            add: Adds to a float32 or int32 output that was given as an array. Nothing is merged:
                each worker adds its own sums, in no fixed order. With "in_turns", a block's
                warpgroups each add a different chunk in each round, so their order is fixed.
            via: "straight" from registers, or through scratch, in "pieces" or "whole". By
                default the backend chooses.
        """
        outs = out if isinstance(out, Sequence) else (out,)
        drains.drain("drain_into", (self, *args), epilogue, outs, add, via)


def add_product(out: Window, lhs: Window, rhs: Window) -> None:
    """See `Tile.add_product`."""
    scope = out._require_placed("add_product")
    scope.require_unconditional("add_product")
    if not out._view.operand.is_initialised or out.dtype != np.float32 or len(out.axes) != 2:
        raise ValueError(
            f"add_product: {out!r} must be a float32 output with two axes that starts from "
            f"something; pass {out.name}=jnp.zeros(...)."
        )
    cut = [axis for level in scope.partition.levels._of(Scope.WARPGROUPS) for axis in level.axes]
    # Each warpgroup has just put its own rows of lhs, and all have the whole of rhs.
    is_put = bool(scope.walk and lhs._view.stage and lhs._view.stage.is_put and lhs._scope is scope)
    is_whole = not (
        rhs._view.part or lhs._view.part or (rhs._view.stage and rhs._view.stage.is_put)
    )
    pooled = is_put and is_whole and cut == list(lhs.axes[:1]) and cut[0] not in out.axes
    cell = ir.Accumulator(out._view.tile, out.dtype, "wgmma", algebra.SUM_PROD, pooled=pooled)

    def add() -> None:
        sums = Accumulator(cell, scope)
        sums.zero()
        sums.mma(lhs, rhs)
        drains.drain("add_product", (sums,), None, (out,), add=True)

    lax.cond(ir.emit(ir.IsOwner(cell), jax.ShapeDtypeStruct((), bool))[0], add, lambda: None)


def accumulator(
    *axes: Axis,
    dtype: DTypeLike = jnp.float32,
    instruction: ir.Instruction = "wgmma",
    semiring: algebra.Semiring = algebra.SUM_PROD,
    promote_every: int | None = None,
) -> Accumulator:
    """Opens an accumulator over any two axes of the current tile. It needs no output.

    Args:
        axes: Its rows and columns.
        dtype: The type of the sums.
        instruction: "wgmma" for tensor cores, which read float32 as tf32; "mma" for the same on
            one warp's smaller tile; or "registers" for ordinary arithmetic in any dtype and
            semiring.
        semiring: What a product means.
        promote_every: Tensor cores sum this many products at a time, and each such sum is added
            in float32. They keep only about 14 bits of a sum of fp8 products.
    """
    scope = scopes.current("accumulator")
    require_distinct("accumulator", axes)
    for axis in axes:
        scope.require_axis("accumulator", axis)
    tile = scope.partition.tile.only(axes)
    return open_over(tile, dtype, instruction, semiring, promote_every)


def open_over(
    tile: Space,
    dtype: DTypeLike,
    instruction: ir.Instruction,
    semiring: algebra.Semiring,
    promotion: int | None,
    scales: tuple[Window, ...] = (),
) -> Accumulator:
    scope = scopes.current("accumulator")
    known = typing.get_args(ir.Instruction.__value__)
    if instruction not in known:
        raise ValueError(f"accumulator: unknown instruction {instruction!r}; choose from {known}.")
    if len(tile) != 2:
        raise ValueError(
            f"accumulator: the tile [{tile}] must have two axes; make any other a batch, "
            "or give it a leaf extent of 1."
        )
    levels = scope.partition.levels
    if instruction != "registers" and semiring != algebra.SUM_PROD:
        raise ValueError(
            f"accumulator: tensor cores compute sum-product only, not {semiring.name}; "
            "use instruction='registers'."
        )
    if instruction == "wgmma" and scope.partition.is_by_threads:
        raise ValueError(
            "accumulator: a wgmma tile is held by a whole warpgroup, but the levels cut it "
            "over lanes or warps; remove those levels, or use instruction='mma' or 'registers'."
        )
    if instruction == "mma" and (levels._of(Scope.LANES) or not levels._of(Scope.WARPS)):
        raise ValueError(
            "accumulator: an mma tile is held by a whole warp; make the leaf one warp's tile, "
            "with a warps level above it and no lanes level."
        )
    if promotion is not None and (instruction != "wgmma" or promotion < 1 or promotion % 32):
        raise ValueError(
            f"accumulator: sums would be promoted every {promotion} products by {instruction}; "
            "promote_every and the blocks of 8-bit operands must be multiples of 32, for wgmma."
        )
    cell = ir.Accumulator(tile, jnp.dtype(dtype), instruction, semiring, promotion)
    opened = Accumulator(cell, scope, scales)
    opened.zero()
    return opened


def _as_columns(stage: Window, own: Axis, columns: Axis) -> Window:
    """The stage, with a tile of `columns` for its extent along its `own` axis."""
    partition, view = stage._scope.partition, stage._view
    reach = partition.reach(columns, partition.digits)
    is_plain = not (view.operand.packing or partition.is_by_threads or own in view.offsets)
    if view.tile.get(own, 0) < reach or partition.levels._cuts_of(own) or not is_plain:
        raise ValueError(
            f"mma: {own!r} of {stage!r} is to stand for {columns}, whose tiles reach {reach}; give "
            "a plain stage with an uncut axis of at least that extent, and no lanes or warps."
        )
    tile = Space({**view.tile, own: partition.tile[columns]})
    return dataclasses.replace(stage, _view=dataclasses.replace(view, tile=tile))


def _operand(side: Window | jax.Array, axes: tuple[Axis, Axis], shape: tuple[int, int]) -> Any:
    """What the operation records for one side of a product, which must have that shape."""
    tile = Space(zip(axes, shape, strict=True))
    if isinstance(side, jax.Array):
        if side.shape != shape:
            raise ValueError(f"mma: lhs has shape {side.shape}; this product needs {shape}.")
        return side
    side._require_placed("mma")
    side._require_readable("mma")
    if dict(side._view.named_tile) != dict(tile):
        raise ValueError(f"mma: got {side!r}; this product needs [{tile}], in either order.")
    if side._view.stage is None:
        walk = "" if side._view.operand.is_output else "pass it through jtile.pipelined, or "
        raise ValueError(f"mma: {side.name} is not staged; {walk}use {side.name}.resident().")
    return side._view
