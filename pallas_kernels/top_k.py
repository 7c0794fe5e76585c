"""The largest values of rows that are held in registers, found one after another."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from pallas_kernels import selection, tile
from pallas_kernels.selection import COLUMN, LOWEST, PLACE, ROW
from pallas_kernels.space.algebra import MAX, MIN
from pallas_kernels.tile import Kernel, Levels, Table, Tile

_NOWHERE = 2**31 - 1

type Left = tuple[jax.Array, jax.Array]  # The keys and columns that have not been taken.


def top_k(levels: Levels, count: int = 0, size: int = 0) -> Kernel:
    """Of whole rows, or of `count` groups of `size` columns in each."""
    sizes, rows = selection.row_operands(count, size)

    @tile.kernel(levels, sizes, **rows, values=(ROW, PLACE), indices=(ROW, PLACE))
    def top_k(x: Tile, groups: Table | None = None, *, values: Tile, indices: Tile) -> None:
        x, column_of = selection.candidates(x, groups, size)
        keys = selection.keys_of(x.load(ROW, COLUMN))
        inside, columns = x.mask(ROW, COLUMN), tile.coordinates(ROW, COLUMN)[1]

        def without(gone: jax.Array, keys: jax.Array, columns: jax.Array) -> Left:
            return jnp.where(gone, LOWEST, keys), jnp.where(gone, _NOWHERE, columns)

        @tile.pipelined(
            values, indices, carry=without(*jnp.broadcast_arrays(~inside, keys, columns))
        )
        def _(values: Tile, indices: Tile, left: Left) -> Left:
            keys, columns = left
            key = tile.fold(keys, MAX, 1)
            index = tile.fold(columns, MIN, 1, where=keys == key)
            values.store(selection.values_of(key, x.dtype), ROW, COLUMN)
            indices.store(column_of(index), ROW, COLUMN)
            return without(columns == index, keys, columns)

    return top_k
