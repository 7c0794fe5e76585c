"""Makes the `Gates` of a call's `g` and `beta`, and takes their gradients back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import tile
from pallas_kernels.linear_attention.axes import CHUNK, M, V
from pallas_kernels.tile import Kernel, Levels, Tile

# Two to this power is zero in float32. A lower log, or -inf, would only cost a running sum digits.
_LEAST = -192


def _loaded(x: Tile | None) -> Any:
    return x.load(V, M).astype(jnp.float32) if x else 1.0


def _logs(g: Tile) -> jax.Array:
    return jnp.maximum(_loaded(g) * math.log2(math.e), _LEAST)


def gates(levels: Levels, scale: float, operands: Mapping[str, Any]) -> Kernel:
    """Any `q_norm` and `k_norm` are what queries and keys are multiplied by, to normalise them."""

    @tile.kernel(levels, **operands)
    def chunks_gates(*, g: Tile, **given: Tile) -> None:
        beta, q_norm, k_norm = (_loaded(given.get(name)) for name in ("beta", "q_norm", "k_norm"))
        logs = _logs(g)
        before = logs.cumsum(axis=1)
        made = {"before": before, "after": before[:, -1:] - before, "q_scale": scale * q_norm}
        for name, x in (made | {"k_scale": k_norm, "strength": beta * k_norm}).items():
            if name in given:
                given[name].store(x, V, M)

    return chunks_gates


def gradients(levels: Levels, operands: Mapping[str, Any]) -> Kernel:
    """`dg` sums `dlog` over the later tokens of a chunk, up to any whose decay is zero."""

    def later(x: jax.Array, distance: int) -> jax.Array:
        return jnp.pad(x[:, distance:], ((0, 0), (0, distance)))

    @tile.kernel(levels, **operands)
    def chunks_dgates(*, g: Tile, dlog: Tile, dg: Tile, **given: Tile) -> None:
        is_kept = jnp.where(_logs(g) == _LEAST, 0.0, 1.0)
        total, reaches = _loaded(dlog), later(is_kept, 1)
        for distance in (1 << n for n in range(CHUNK.bit_length() - 1)):
            total, reaches = (
                total + reaches * later(total, distance),
                reaches * later(reaches, distance),
            )
        dg.store(is_kept * total, V, M)
        if "dbeta" in given:
            given["dbeta"].store(_loaded(given["dstrength"]) * _loaded(given.get("k_scale")), V, M)

    return chunks_dgates
