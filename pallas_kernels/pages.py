"""Writes tokens' rows into pools of pages, in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.rope import FEATURE, FRAME, HEAD, TOKEN
from pallas_kernels.tile import Kernel, Levels

(ROW,) = tile.axes("row")  # Of a pool's pages, end to end.


def row_of(position: Any, entry: Callable[[Any], Any], width: int, pages: int, page: int) -> Any:
    """Where a position lies in the pool, or -1. `entry(n)` reads a table of that `width`."""
    found = entry(lax.div(position, jnp.int32(page)))
    is_inside = (position >= 0) & (position < width * page) & (found >= 0) & (found < pages)
    return jnp.where(is_inside, found * page + lax.rem(position, jnp.int32(page)), -1)


def stored(x: jax.Array, scale: Any, dtype: Any) -> jax.Array:
    """As a pool holds it. fp8 saturates, for it has no room to spare and may lack infinities."""
    x = x if scale is None else x.astype(jnp.promote_types(x.dtype, scale.dtype)) / scale
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1 < x.dtype.itemsize:
        x = jnp.clip(x, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))
    return x.astype(dtype)


def write_pages(levels: Levels, pools: int, page: int, has_scales: bool) -> Kernel:
    """`x0` goes to `pool0`, divided by any `scale0`, and so on."""
    kinds = {"x": FRAME, **({"scale": HEAD} if has_scales else {}), "pool": (HEAD, ROW, FEATURE)}
    operands = {f"{name}{n}": axes for name, axes in kinds.items() for n in range(pools)}

    @tile.kernel(levels, table=tile.TABLE, positions=tile.TABLE, **operands)
    def write_pages(table: tile.Table, positions: tile.Table, **given: Any) -> None:
        def place(token: jax.Array) -> Any:
            sequence, own = lax.div(token, positions.shape[1]), lax.rem(token, positions.shape[1])
            sizes = table.shape[1], given["pool0"].size(ROW) // page, page
            return {ROW: row_of(positions[sequence, own], lambda n: table[sequence, n], *sizes)}

        for n in range(pools):
            pool, scale = given[f"pool{n}"], given[f"scale{n}"].load(*FRAME) if has_scales else None
            values = stored(given[f"x{n}"].load(*FRAME), scale, pool.dtype)
            pool.project(TOKEN, place).store(values, *FRAME)

    return write_pages
