"""Ragged products. Each row picks its group at random, so sizes are uneven and unaligned."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jtile
from benchmarks.case import Case


def forward(groups: int, m: int, n: int, k: int, floor: float) -> Case:
    sizes = np.random.default_rng(0).multinomial(m, np.ones(groups) / groups).astype(np.int32)

    def grouped(torch: Any, x: Any, w: Any, stops: Any) -> Any:
        return torch._grouped_mm(x, w.transpose(1, 2), offs=stops)

    def padded(x: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
        """The definition for large cases, on which `lax.ragged_dot` runs out of memory."""
        starts, group = np.cumsum(sizes) - sizes, np.repeat(np.arange(groups), sizes)
        rows = np.minimum(starts[:, None] + np.arange(sizes.max()), m - 1)
        return (x[rows] @ w)[group, np.arange(m) - starts[group]]

    return Case(
        f"{groups} groups {m}x{n}x{k}",
        ((m, k), (groups, k, n)),
        2 * m * n * k,
        jtile.ragged_dot,
        lax.ragged_dot if m < 1024 else padded,
        floor,
        {"torch": grouped, "tokamax": lambda tokamax, *arrays: tokamax.ragged_dot(*arrays)},
        prepare={
            "": lambda x, w: (x, w, jnp.asarray(sizes)),
            "torch": lambda x, w: (x, w.mT, jnp.cumsum(sizes)),
        },
        is_xla_timed=m < 1024,
    )


def backward(groups: int, m: int, n: int, k: int) -> Case:
    """Both gradients, against two forward products, which do as much arithmetic."""
    case, peer = forward(groups, m, n, k, 0.9), "jtile forward twice"

    def gradients(dot: Any, x: jax.Array, w: jax.Array, sizes: jax.Array, dy: jax.Array) -> Any:
        return jax.vjp(lambda x, w: dot(x, w, sizes), x, w)[1](dy)

    return dataclasses.replace(
        case,
        name=f"backward, {case.name}",
        shapes=(*case.shapes, (m, n)),
        flops=2 * case.flops,
        ours=lambda *arrays: gradients(jtile.ragged_dot, *arrays),
        xla=lambda *arrays: gradients(case.xla, *arrays),
        peers={peer: lambda _, x, w, sizes, y: [jtile.ragged_dot(a, w, sizes) for a in (x, y)]},
        prepare={
            "": lambda x, w, dy: (*case.prepare[""](x, w), dy),
            peer: lambda x, w, _: (*case.prepare[""](x, w), -x),
        },
    )


def int4(groups: int, m: int, n: int, k: int) -> Case:
    case = forward(groups, m, n, k, 2.5)

    def packed(x: jax.Array, w: jax.Array) -> Any:
        return case.prepare[""](x, jtile.quantize(w, "int4", block=128))

    def unpacked(x: jax.Array, w: jax.Array) -> Any:
        return case.prepare[""](x, jtile.dequantize(packed(x, w)[1]))

    return dataclasses.replace(
        case,
        name=f"int4, {case.name}",
        peers={"jtile bf16": lambda _, *arrays: jtile.ragged_dot(*arrays)},
        prepare={"": unpacked, "jtile": packed},
    )


CASES = [
    forward(8, 16384, 14336, 4096, 0.98),
    forward(128, 32768, 1536, 2048, 0.98),
    forward(128, 512, 1536, 2048, 0.97),
    backward(8, 16384, 14336, 4096),
    backward(128, 32768, 1536, 2048),
    int4(128, 512, 1536, 2048),
]
