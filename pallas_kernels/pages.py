"""Writes tokens' rows into pools of pages, in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.rope import FEATURE, FRAME, HEAD, TOKEN, turned
from pallas_kernels.tile import Kernel, Levels, Table, Tile

(ROW,) = tile.axes("row")  # Of a pool's pages, end to end.
Q_HEAD, KV_HEAD = tile.axes("q_head kv_head")


def row_of(position: Any, entry: Callable[[Any], Any], width: int, pages: int, page: int) -> Any:
    """Where a position lies in the pool, or -1. `entry(n)` reads a table of that `width`."""
    found = entry(lax.div(position, jnp.int32(page)))
    is_inside = (position >= 0) & (position < width * page) & (found >= 0) & (found < pages)
    return jnp.where(is_inside, found * page + lax.rem(position, jnp.int32(page)), -1)


def _position(positions: Table, token: jax.Array) -> jax.Array:
    return positions[lax.div(token, positions.shape[1]), lax.rem(token, positions.shape[1])]


def _row(table: Table, positions: Table, token: jax.Array, pool: Tile, page: int) -> jax.Array:
    """`row_of` for a token, where all the sequences' tokens are numbered in turn."""
    sequence, sizes = lax.div(token, positions.shape[1]), (table.shape[1], pool.size(ROW) // page)
    return row_of(_position(positions, token), lambda n: table[sequence, n], *sizes, page)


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
    def write_pages(table: Table, positions: Table, **given: Any) -> None:
        def place(token: jax.Array) -> Any:
            return {ROW: _row(table, positions, token, given["pool0"], page)}

        for n in range(pools):
            pool, scale = given[f"pool{n}"], given[f"scale{n}"].load(*FRAME) if has_scales else None
            values = stored(given[f"x{n}"].load(*FRAME), scale, pool.dtype)
            pool.project(TOKEN, place).store(values, *FRAME)

    return write_pages


def write_qkv(levels: Levels, page: int, pairs: int, interleaved: bool, has_scales: bool) -> Kernel:
    """`rates` are as in `rope`.

    A store outside an array is dropped. So each head goes to all three outputs, less the number of
    that output's first head, and lands in only one.
    """
    pool = KV_HEAD, ROW, FEATURE
    scales = {"k_scale": KV_HEAD, "v_scale": KV_HEAD} if has_scales else {}

    @tile.kernel(
        levels, table=tile.TABLE, positions=tile.TABLE, qkv=FRAME, rates=FEATURE, **scales,
        q=(TOKEN, Q_HEAD, FEATURE), keys=pool, values=pool,
    )  # fmt: skip
    def write_qkv(
        table: Table, positions: Table, qkv: Tile, rates: Tile,
        k_scale: Tile | None = None, v_scale: Tile | None = None,
        *, q: Tile, keys: Tile, values: Tile,
    ) -> None:  # fmt: skip
        def write(pool: Tile, x: jax.Array, scale: Tile | None, first: int) -> None:
            def place(token: jax.Array, head: jax.Array) -> Any:
                return {KV_HEAD: head - first, ROW: _row(table, positions, token, pool, page)}

            by = None
            if scale is not None:
                by = scale.project(HEAD, lambda head: {KV_HEAD: head - first}).load(*FRAME)
            pool.project((TOKEN, HEAD), place).store(stored(x, by, pool.dtype), *FRAME)

        x = qk = qkv.load(*FRAME)
        if pairs:
            at = _position(positions, tile.coordinates(*FRAME)[0]).astype(jnp.float32)
            qk = turned(x.astype(jnp.float32), at * rates.load(*FRAME), pairs, interleaved)
        q.project(HEAD, lambda head: {Q_HEAD: head}).store(qk, *FRAME)
        write(keys, qk.astype(x.dtype), k_scale, q.size(Q_HEAD))
        write(values, x, v_scale, q.size(Q_HEAD) + keys.size(KV_HEAD))

    return write_qkv
