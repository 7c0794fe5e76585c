"""Draws a token from a row of logits that is held in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import selection, tile
from pallas_kernels.selection import ROW
from pallas_kernels.tile import Kernel, Levels, Table, Tile


def draw(
    logits: jax.Array,
    inside: Any,
    uniform: Any,
    temperature: Any,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
) -> jax.Array:
    """The place at which the running sum of the kept weights passes a `uniform` share of them.

    Only places that are `inside` count. Weights are relative to the likeliest token's, which is 1.
    """
    logits = jnp.where(logits == 0, 0, logits)  # So that the two zeros tie.
    keys, places = selection.keys_of(logits), lax.iota(jnp.int32, len(logits))
    peak = jnp.where(inside, keys, selection.LOWEST).max()
    below = logits.astype(jnp.float32) - selection.values_of(peak, logits.dtype)
    is_possible = (below < 0) & (below > -jnp.inf) & (temperature > 0)
    weights = jnp.where(is_possible, jnp.exp(below / temperature), 0)
    weights = jnp.where(inside, jnp.where((keys == peak) | (below == 0), 1, weights), 0)
    if top_k is not None:
        counts = jnp.broadcast_to(inside, keys.shape).astype(jnp.int32)
        goal = jnp.where(top_k > 0, top_k, len(logits))
        weights = jnp.where(selection.leading(keys, counts, goal, logits.dtype), weights, 0)
    if top_p is not None:  # Any goal from 0 to 1 keeps just the likeliest token.
        goal = jnp.where(top_p < 1, jnp.maximum(top_p * weights.sum(), 0.5), jnp.inf)
        weights = jnp.where(selection.leading(keys, weights, goal, logits.dtype), weights, 0)
    if min_p is not None:
        weights = jnp.where(weights < jnp.minimum(min_p, 1), 0, weights)
    # The last token that starts at or before the mark; sums that round cannot make that a cut one.
    mark = jnp.where(temperature > 0, uniform * weights.sum(), 0)
    return jnp.where((weights > 0) & (weights.cumsum() - weights <= mark), places, 0).max()


def sample(
    levels: Levels, count: int, size: int, fixed: dict[str, Any], names: Sequence[str]
) -> Kernel:
    """The arguments of `draw` are `fixed`, or are in tables of those `names`, one for each row."""
    sizes, rows = selection.row_operands(count, size)

    @tile.kernel(levels, sizes, **rows, **dict.fromkeys(names, tile.TABLE), out=ROW)
    def sample(x: Tile, groups: Table | None = None, *, out: Tile, **tables: Table) -> None:
        x, column_of = selection.candidates(x, groups, size)
        own = {name: table[tile.span(ROW)[0]] for name, table in tables.items()}
        out.store(column_of(draw(x.load(), x.mask(), **fixed, **own)))

    return sample
