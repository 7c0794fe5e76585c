"""The benchmark's cases, by suite."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jtile
from benchmarks import (
    attention,
    examples,
    experts,
    losses,
    masks,
    quantized,
    recurrent,
    reductions,
    windows,
)
from benchmarks.case import Case, Function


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


def gelu(m: int, n: int, k: int, floor: float) -> Case:
    return Case(
        f"bias + GELU {m}x{n}x{k}",
        ((m, k), (k, n), (n,)),
        2 * m * n * k,
        lambda a, b, bias: jtile.matmul(a, b, bias=bias, activation=jax.nn.gelu),
        lambda a, b, bias: jax.nn.gelu(a @ b + bias),
        floor,
    )


def swiglu(m: int, n: int, k: int, floor: float) -> Case:
    def peer(tokamax: Any, x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
        return tokamax.gated_linear_unit(x, (gate, up), activation=jax.nn.silu)

    return Case(
        f"SwiGLU {m}x{n}x{k}",
        ((m, k), (k, n), (k, n)),
        4 * m * n * k,
        functools.partial(jtile.gated_matmul, activation=jax.nn.silu),
        lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up),
        floor,
        {"tokamax": peer},
        tolerance=2,
    )


def batched(batch: int, m: int, n: int, k: int) -> Case:
    shapes = (batch, m, k), (batch, k, n)
    return Case(f"{batch} of {m}x{n}x{k}", shapes, 2 * batch * m * n * k, jtile.matmul, jnp.matmul)


def random_shapes(seed: int, count: int = 40) -> list[tuple[int, int, int]]:
    """Sizes are log-uniform from 1 to 32768. One in four stays as drawn; the rest round up to 8s.

    A shape is kept if its flops at 800 TFLOP/s, or its bytes at 3 TB/s, take 10 µs to 4 ms.
    """
    rng, shapes = np.random.default_rng(seed), []
    while len(shapes) < count:
        sizes = np.exp(rng.uniform(0, np.log(32768), 3)).astype(int)
        m, n, k = np.where(rng.random(3) < 0.25, sizes, -(-sizes // 8) * 8).tolist()
        if 10 <= max(2 * m * n * k / 800e6, 2 * (m * k + k * n + m * n) / 3e6) <= 4000:
            shapes.append((m, n, k))
    return shapes


def random(seed: int) -> list[Case]:
    return [dataclasses.replace(dense(*shape, 0.95), peers={}) for shape in random_shapes(seed)]


SUITES: dict[str, list[Case]] = {
    "large": [
        *(dense(size, size, size, 0.99) for size in (8192, 4096, 2048)),
        *(
            dense(8192, n, k, 0.99)
            for n, k in ((14336, 4096), (4096, 14336), (6144, 4096), (3072, 768))
        ),
        dense(3000, 5000, 4104, 0.99),
    ],
    "awkward": [
        dense(1024, 1024, 1024, 0.99),
        dense(16, 14336, 4096, 0.99),
        dense(128, 4096, 14336, 0.99),
        dense(512, 512, 65536, 0.99),
        dense(4096, 50257, 768, 1.2),
        batched(4096, 64, 64, 64),
        batched(16384, 32, 32, 32),
    ],
    "fused": [
        gelu(8192, 3072, 768, 1.45),
        gelu(8192, 14336, 4096, 1.07),
        swiglu(8192, 3072, 768, 1.0),
        swiglu(8192, 14336, 4096, 1.0),
    ],
    "training": [training(8192, 14336, 4096, 0.99), training(8192, 3072, 768, 0.99)],
    "dtypes": [
        typed(4096, jnp.float16),
        typed(4096, jnp.int8),
        typed(4096, jnp.float32),
        typed(4096, jnp.float32, precision="highest"),
    ],
    "ragged": experts.CASES,
    "fp8": quantized.FP8,
    "weights": quantized.WEIGHTS,
    "attention": attention.DENSE,
    "masks": masks.CASES,
    "paged": attention.PAGED,
    "recurrent": recurrent.CASES,
    "losses": losses.CASES,
    "semirings": reductions.SEMIRINGS,
    "norms": reductions.NORMS,
    "reductions": reductions.REDUCTIONS,
    "sampling": reductions.SAMPLING,
    "convolution": windows.CONVOLUTION,
    "images": windows.IMAGES,
    "examples": examples.CASES,
    "random": random(seed=0),
    "unseen": random(seed=8),  # Never used to fit the cost model.
}
