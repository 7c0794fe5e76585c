"""The benchmark's cases, by suite."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jtile

type Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work, by jtile and by its peers.

    Attributes:
        name: The table's label. Sizes are MxNxK.
        shapes: The inputs, which are drawn from a normal distribution.
        flops: The arithmetic that any implementation must do.
        ours: The jtile call.
        xla: The plain-JAX definition, which ours is checked against.
        floor: The least that the best peer's time over ours should be.
        peers: Further peers, by the name of the package that they need; each takes that package first.
        dtype: The inputs' dtype.
        tolerance: How far from XLA the result may be, in units of two bfloat16 roundings.
    """

    name: str
    shapes: tuple[tuple[int, ...], ...]
    flops: float
    ours: Function
    xla: Function
    floor: float | None = None
    peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    dtype: Any = jnp.bfloat16
    tolerance: float = 1


def dense(m: int, n: int, k: int, floor: float | None = None) -> Case:
    peers = {"torch": lambda torch, a, b: torch.matmul(a, b)}
    return Case(
        f"{m}x{n}x{k}", ((m, k), (k, n)), 2 * m * n * k, jtile.matmul, jnp.matmul, floor, peers
    )


def typed(size: int, dtype: Any, **options: Any) -> Case:
    """A cube in another dtype, with B as [N, K], the layout in which wgmma reads any dtype."""
    wide = jnp.int32 if dtype == jnp.int8 else dtype
    return Case(
        " ".join([f"{size}x{size}x{size}", jnp.dtype(dtype).name, *options.values()]),
        ((size, size),) * 2,
        2 * size**3,
        functools.partial(jtile.matmul, transpose_b=True, out_dtype=wide, **options),
        lambda a, b: jnp.matmul(a, b.T, preferred_element_type=wide, **options),
        dtype=dtype,
    )


def training(m: int, n: int, k: int, floor: float) -> Case:
    def step(matmul: Function, x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
        y, pull_back = jax.vjp(matmul, x, w)
        return y, *pull_back(dy)

    ours, xla = (functools.partial(step, matmul) for matmul in (jtile.matmul, jnp.matmul))
    return Case(
        f"forward + backward {m}x{n}x{k}", ((m, k), (k, n), (m, n)), 6 * m * n * k, ours, xla, floor
    )


SUITES: dict[str, list[Case]] = {
    "large": [
        *(dense(size, size, size, 0.98) for size in (8192, 4096, 2048)),
        *(
            dense(8192, n, k, 0.97)
            for n, k in ((14336, 4096), (4096, 14336), (6144, 4096), (3072, 768))
        ),
        dense(3000, 5000, 4104, 0.93),
    ],
    "dtypes": [
        typed(4096, jnp.float16),
        typed(4096, jnp.int8),
        typed(4096, jnp.float32),
        typed(4096, jnp.float32, precision="highest"),
    ],
    "training": [training(8192, 14336, 4096, 0.97), training(8192, 3072, 768, 0.97)],
}
