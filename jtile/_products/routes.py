"""Routes: which rows of a ragged product belong to which tokens. With no `target`, by plain JAX."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtile._targets import Target
from pallas_kernels import routing
from pallas_kernels.routing import CHOICE, CHUNK, FEATURE, OTHER, SLOT, TOKEN
from pallas_kernels.space.indices import cdiv
from pallas_kernels.tile import Levels

_ONE_CHUNK = 4096  # Up to so many slots, each is compared with all the others, in one launch.
_CHUNK = 256


class Routes(NamedTuple):
    """Tokens' choices of experts, sorted by expert. Those that name no expert come last.

    Attributes:
        sizes: How many rows each expert has.
        places: `[tokens, choices]`: the row of each choice, or -1 if it names no expert.
        slots: For each row, its choice's index among all of them,
        tokens: and its token.
    """

    sizes: jax.Array
    places: jax.Array
    slots: jax.Array
    tokens: jax.Array


def sort(target: Target | None, choices: jax.Array, experts: int) -> Routes:
    """`choices` is an int32 array `[tokens, choices]`. The sort is stable."""
    count, each = choices.size, choices.shape[1]
    length = count if count <= _ONE_CHUNK else _CHUNK
    spare = cdiv(count, length) * length - count
    chunks = jnp.pad(choices.ravel(), (0, spare), constant_values=-1).reshape(-1, length)
    keys = jnp.where((chunks >= 0) & (chunks < experts), chunks, experts)
    if target is None or target.backend == "tpu":
        keys, numbers = keys.ravel()[:count], lax.iota(jnp.int32, count)
        slots = lax.sort_key_val(keys, numbers)[1]
        places = jnp.where(keys < experts, lax.sort_key_val(slots, numbers)[1], -1)
        sizes = _counts(keys, experts)
        return Routes(sizes, places.reshape(choices.shape), slots, slots // each)
    if len(chunks) == 1:
        sizes, offsets = _counts(chunks[0], experts), []
    else:
        counts = _counts(keys, experts + 1)
        totals = counts.sum(0, jnp.int32)
        # The kernel counts within a chunk. Also before a slot come the slots of lower experts in
        # all the other chunks, and those of its own expert in earlier chunks.
        sizes, offsets = totals[:-1], [_before(totals - counts, 1) + _before(counts, 0)]
    kernel = routing.sort(_sorting(target, length, bool(offsets)), experts, each, bool(offsets))
    rows = jax.ShapeDtypeStruct((count,), jnp.int32)
    places, *by_row = target.launch(kernel, [chunks, chunks, *offsets], slots=rows, tokens=rows)
    return Routes(sizes, places.ravel()[:count].reshape(choices.shape), *by_row)


def _counts(keys: jax.Array, count: int) -> jax.Array:
    return (keys[..., None] == lax.iota(jnp.int32, count)).sum(-2, jnp.int32)


def _before(counts: jax.Array, axis: int) -> jax.Array:
    return lax.cumsum(counts, axis) - counts


def _sorting(target: Target, length: int, is_chunked: bool) -> Levels:
    """Few slots get a warp each, for the least latency; and many a thread each."""
    single = {CHUNK: 1, SLOT: 1}
    if target.backend != "hopper":
        return Levels.leaf({**single, OTHER: length}).walk_every(OTHER).blocks(CHUNK, SLOT)
    if is_chunked:
        return Levels.leaf({**single, OTHER: 32}).walk_every(OTHER).lanes(CHUNK, SLOT, spanning=256)
    levels = Levels.leaf({**single, OTHER: 8}).lanes({OTHER: 32}).walk_every(OTHER)
    return levels.warps(CHUNK, SLOT, spanning=4)


def summed(
    target: Target | None, rows: jax.Array, places: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    """For each token, the sum of the `rows` at its `places`, each times any weight."""
    (tokens, each), width = places.shape, rows.shape[1]
    if target is None or target.backend == "tpu":
        terms = rows.at[places].get(mode="clip", wrap_negative_indices=False)
        terms = terms.astype(jnp.promote_types(rows.dtype, jnp.float32))
        terms = terms if weights is None else terms * weights[..., None]
        return jnp.where(places[..., None] >= 0, terms, 0).sum(1).astype(rows.dtype)
    if target.backend == "hopper":
        leaf = {TOKEN: 1, CHOICE: min(each, 8), FEATURE: 16 // rows.dtype.itemsize}
        levels = Levels.leaf(leaf).lanes({FEATURE: 32}).walk_every(CHOICE, stages=1)
        levels = levels.warps(TOKEN, FEATURE, spanning=4)
    else:
        levels = (
            Levels.leaf({TOKEN: 128, CHOICE: 1, FEATURE: width}).walk_every(CHOICE).blocks(TOKEN)
        )
    kernel = routing.sums(levels, each, weights is not None)
    inputs = [places, rows] if weights is None else [places, rows, weights]
    return target.launch(kernel, inputs, out=jax.ShapeDtypeStruct((tokens, width), rows.dtype))[0]
