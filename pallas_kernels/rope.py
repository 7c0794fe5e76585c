"""Rotary positions. A thread takes the sines of its own features once, for several heads."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.tile import Kernel, Levels, Tile

TOKEN, HEAD, FEATURE = FRAME = tile.axes("token head feature")


def turned(x: jax.Array, angles: jax.Array, pairs: int, interleaved: bool) -> jax.Array:
    """Turns the first `pairs` of features. The first of a pair has the negative of its angle."""
    first, rest = jnp.split(x, [2 * pairs], axis=-1)
    shape = (pairs, 2) if interleaved else (2, pairs)
    partners = jnp.flip(first.reshape(*x.shape[:-1], *shape), -1 if interleaved else -2)
    partners = jnp.concatenate([partners.reshape(first.shape), jnp.zeros_like(rest)], axis=-1)
    return x * jnp.cos(angles) + partners * jnp.sin(angles)


def rope(levels: Levels, pairs: int, interleaved: bool) -> Kernel:
    """`rates` has each feature's signed frequency, or zero."""

    @tile.kernel(levels, x=FRAME, positions=TOKEN, rates=FEATURE, out=FRAME)
    def rope(x: Tile, positions: Tile, rates: Tile, out: Tile) -> None:
        angles = positions.load(*FRAME).astype(jnp.float32) * rates.load(*FRAME)
        out.store(turned(x.load(*FRAME).astype(jnp.float32), angles, pairs, interleaved), *FRAME)

    return rope
