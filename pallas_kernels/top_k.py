"""The largest values of rows that are held in registers, found one after another."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.space.algebra import MAX, MIN
from pallas_kernels.tile import Kernel, Levels, Tile

ROW, COLUMN, PLACE = tile.axes("row column place")
_LOWEST, _NOWHERE = -(2**31), 2**31 - 1

type Left = tuple[jax.Array, jax.Array]  # The keys and columns that have not been taken.


def _flipped(bits: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Turns bits into an int32 that sorts as the value does, NaN last; and back again."""
    if jnp.issubdtype(dtype, jnp.floating):
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return bits ^ _LOWEST if dtype == jnp.uint32 else bits


def top_k(levels: Levels) -> Kernel:
    @tile.kernel(levels, x=(ROW, COLUMN), values=(ROW, PLACE), indices=(ROW, PLACE))
    def top_k(x: Tile, values: Tile, indices: Tile) -> None:
        wide = jnp.dtype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
        keys = _flipped(
            lax.bitcast_convert_type(x.load(ROW, COLUMN).astype(wide), jnp.int32), x.dtype
        )
        inside, columns = x.mask(ROW, COLUMN), tile.coordinates(ROW, COLUMN)[1]

        def without(gone: jax.Array, keys: jax.Array, columns: jax.Array) -> Left:
            return jnp.where(gone, _LOWEST, keys), jnp.where(gone, _NOWHERE, columns)

        @tile.pipelined(
            values, indices, carry=without(*jnp.broadcast_arrays(~inside, keys, columns))
        )
        def _(values: Tile, indices: Tile, left: Left) -> Left:
            keys, columns = left
            key = tile.fold(keys, MAX, 1)
            index = tile.fold(columns, MIN, 1, where=keys == key)
            values.store(lax.bitcast_convert_type(_flipped(key, x.dtype), wide), ROW, COLUMN)
            indices.store(index, ROW, COLUMN)
            return without(columns == index, keys, columns)

    return top_k
