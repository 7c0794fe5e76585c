"""Rounds a function of some matrices to 8-bit codes: along rows, columns or both, in one pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.space.algebra import MAX
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.codes import Code
from pallas_kernels.tile import Kernel, Levels, Tile

MATRIX, ROW, COLUMN = FRAME = tile.axes("matrix row column")
_TILES = tile.axes("rows_of_tiles columns_of_tiles")
SIDE = 128  # Of a block's tile.


def _levels(is_heavy: bool) -> Levels:
    """A thread has neighbours to store together in either direction.

    A tile that `is_heavy` takes all of an SM's registers, so it needs more threads to hide latency.
    """
    if is_heavy:
        leaf = Levels.leaf({MATRIX: 1, ROW: 4, COLUMN: 8}).lanes({ROW: 8, COLUMN: 4})
        return leaf.warps({COLUMN: 4}).warpgroups({ROW: 4}).blocks(*FRAME)
    leaf = Levels.leaf({MATRIX: 1, ROW: 8, COLUMN: 8}).lanes({ROW: 4, COLUMN: 8})
    return leaf.warps({ROW: 2, COLUMN: 2}).warpgroups({ROW: 2}).blocks(*FRAME)


@dataclasses.dataclass(frozen=True)
class Output:
    """The codes of `function`, which are stored with `axis` last.

    Along rows and along columns, a `block` has an extent of 1, and else either `SIDE` or None.
    None is a whole axis, which no tile sees, so the largest magnitudes come from a pass before.
    """

    function: Callable[..., jax.Array]
    axis: Axis
    block: tuple[int | None, ...]

    @property
    def is_local(self) -> bool:
        return None not in self.block


def scale_of(code: Code, peak: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(peak), code.scale_for(peak, jnp.float32), jnp.nan)


def _tiles_of_first_cells(dims: Sequence[int], *indices: jax.Array) -> dict[Axis, jax.Array]:
    """Every cell of a block has its scale, and only the first one stores it."""
    pairs = zip(dims, indices, strict=True)
    return {_TILES[dim]: jnp.where(i & SIDE - 1, -1, lax.div(i, SIDE)) for dim, i in pairs}


def quantize(
    inputs: Sequence[Sequence[Axis]], outputs: Sequence[Output], code: Code | None
) -> Kernel:
    """Each output has `codes` and `scales`, which are inputs if the outputs are not local.

    With no `code`, it is the pass before: `scales` get the largest magnitudes within each tile.
    """
    operands: dict[str, Any] = {f"x{n}": tuple(axes) for n, axes in enumerate(inputs)}
    for n, out in enumerate(outputs):
        each = zip(FRAME[1:], _TILES, out.block, strict=True)
        operands[f"scales{n}"] = (
            MATRIX,
            *(own if size == 1 else tiles for own, tiles, size in each if size or not code),
        )
    for n, out in enumerate(outputs if code else ()):
        operands[f"codes{n}"] = tuple(sorted(FRAME, key=lambda axis: axis == out.axis))

    is_heavy = code is not None and sum(ROW in axes and COLUMN in axes for axes in inputs) > 1

    @tile.kernel(_levels(is_heavy), **operands)
    def quantize(**given: Tile) -> None:
        x, loaded = given["x0"], [given[f"x{n}"].load(ROW, COLUMN) for n in range(len(inputs))]
        value_of = functools.cache(lambda function: function(*loaded).astype(jnp.float32))
        for n, out in enumerate(outputs):
            value, scales = value_of(out.function), given[f"scales{n}"]
            dims = [dim for dim in (0, 1) if out.block[dim] != 1]
            if code and not out.is_local:
                scale = scales.load(ROW, COLUMN)
            else:
                magnitudes = jnp.broadcast_to(jnp.abs(value), x.shape)
                peak = tile.fold(magnitudes, MAX, dims, where=x.mask())
                scale = scale_of(code, peak) if code else peak
                place = functools.partial(_tiles_of_first_cells, dims)
                scales.project([x.axes[dim] for dim in dims], place).store(scale, ROW, COLUMN)
            if code:  # Nothing passes the largest code by more than a rounding, so none is clipped.
                value *= 1 / scale
                codes = code.encode(value) if code.is_integer else value
                given[f"codes{n}"].store(codes, ROW, COLUMN)

    return quantize
