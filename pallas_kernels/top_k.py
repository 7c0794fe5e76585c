"""The largest values of rows that are held in registers, found one after another."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.space.algebra import MAX, MIN
from pallas_kernels.tile import Kernel, Levels, Tile

ROW, COLUMN, PLACE = tile.axes("row column place")


def _flipped(bits: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Turns bits into an int32 that sorts as the value does, NaN last; and back again."""
    if jnp.issubdtype(dtype, jnp.floating):
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return bits ^ jnp.int32(-(2**31)) if dtype == jnp.uint32 else bits


def top_k(levels: Levels) -> Kernel:
    @tile.kernel(levels, x=(ROW, COLUMN), values=(ROW, PLACE), indices=(ROW, PLACE))
    def top_k(x: Tile, values: Tile, indices: Tile) -> None:
        wide = jnp.dtype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
        keys = _flipped(lax.bitcast_convert_type(x.load(ROW, COLUMN).astype(wide), jnp.int32), x.dtype)
        columns, inside = tile.coordinates(ROW, COLUMN)[1], x.mask(ROW, COLUMN)

        @tile.pipelined(values, indices, carry=(2**31 - 1, -1))
        def _(values: Tile, indices: Tile, last: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            left = inside & ((keys < last[0]) | ((keys == last[0]) & (columns > last[1])))
            key = tile.fold(MAX, keys, 1, where=left)
            index = tile.fold(MIN, columns, 1, where=left & (keys == key))
            values.store(lax.bitcast_convert_type(_flipped(key, x.dtype), wide), ROW, COLUMN)
            indices.store(index, ROW, COLUMN)
            return key, index

    return top_k
