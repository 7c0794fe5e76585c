"""Attention. Names give the batch, the length, query and key heads, and the head size."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jtile
from benchmarks.case import Case

_cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def forward(b: int, t: int, heads: int, kv_heads: int, d: int, causal: bool) -> Case:
    """XLA's entry is cuDNN."""
    return Case(
        f"{'causal ' * causal}{b}, {t}, {heads}/{kv_heads}, {d}",
        tuple((b, t, n, d) for n in (heads, kv_heads, kv_heads)),
        4 * b * t * t * heads * d / (1 + causal),
        functools.partial(jtile.dot_product_attention, is_causal=causal),
        functools.partial(_cudnn, is_causal=causal),
        1.0,
        {"tokamax": lambda tokamax, *xs: tokamax.dot_product_attention(*xs, is_causal=causal)},
    )


def training(case: Case, deterministic: bool = False) -> Case:
    def step(attend: Any, *arrays: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return out, *pull_back(arrays[3])

    return Case(
        f"forward + backward{', deterministic,' * deterministic} {case.name}",
        (*case.shapes, case.shapes[0]),
        3.5 * case.flops,
        functools.partial(step, functools.partial(case.ours, deterministic=deterministic)),
        functools.partial(step, case.xla),
        None if deterministic else 1.0,
        tolerance=8,  # The first queries' gradients are differences of far larger terms.
    )


def window(case: Case, size: int) -> Case:
    """Against jtile's own causal attention."""
    local = {"local_window_size": (size - 1, 0)}
    return dataclasses.replace(
        case,
        name=f"window of {size}, {case.name}",
        flops=case.flops * 2 * size / case.shapes[0][1],
        ours=functools.partial(case.ours, **local),
        xla=functools.partial(case.xla, **local),
        floor=5,
        peers={"jtile causal": lambda _, *arrays: case.ours(*arrays)},
        is_xla_timed=False,
    )


def padded(case: Case) -> Case:
    """With sequences from a quarter of the length to all of it."""
    b, t, *_ = case.shapes[0]
    lengths = np.linspace(t / 4, t, b).astype(np.int32)
    options = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), lengths)

    def xla(*arrays: jax.Array) -> jax.Array:
        return case.xla(*arrays, **{name: jnp.asarray(x) for name, x in options.items()})

    return dataclasses.replace(
        case,
        name=f"with lengths, {case.name}",
        flops=case.flops * float(np.mean((lengths / t) ** 2)),
        ours=functools.partial(case.ours, **options),
        xla=xla,
        floor=0.98,
        peers={},
    )


def _pallas(splits: int, keys: int, _: Any, q: Any, k: Any, *rest: Any) -> jax.Array:
    module = importlib.import_module("jax.experimental.pallas.ops.gpu.paged_attention")
    blocks = {"k_splits": splits, "pages_per_compute_block": keys // k.shape[2]}
    return module.paged_attention(q * q.shape[-1] ** -0.5, k, *rest, **blocks)


def paged(b: int, length: int, page: int, floor: float | None, variant: str = "") -> Case:
    """Decoding with 32/8 heads of 128 from shuffled pages, against JAX's kernel set three ways."""
    rng, width = np.random.default_rng(0), length // page
    table = rng.permutation(b * width).reshape(b, width).astype(np.int32)
    lengths = (rng.random(b) ** 4 if variant == "uneven" else np.ones(b)) * length

    def arguments(dtype: Any, q: jax.Array, *pools: jax.Array) -> Any:
        pools = tuple(x.astype(jnp.float8_e4m3fn) if variant == "fp8" else x for x in pools)
        pools = jax.lax.optimization_barrier(pools)  # Or XLA drops the rounding.
        return (
            q,
            *(x.astype(dtype or x.dtype) for x in pools),
            jnp.asarray(table),
            jnp.int32(np.ceil(lengths)),
        )

    splits = max(1, 16 // b)
    settings = ((splits, 128), (4 * splits, 128), (4 * splits, 64))
    return Case(
        f"{b}x{length}, pages of {page}" + f", {variant}" * bool(variant),
        ((b, 32, 128), *[(8, b * width, page, 128)] * 2),
        4 * 32 * 128 * lengths.sum(),
        jtile.paged_attention,
        functools.partial(jtile.paged_attention, backend="xla"),
        floor,
        {f"jax {n}x{keys}": functools.partial(_pallas, n, keys) for n, keys in settings},
        tolerance=2,
        prepare={
            "": functools.partial(arguments, jnp.bfloat16),
            "jtile": functools.partial(arguments, None),
        },
        is_xla_timed=False,
    )


def _shuffled(b: int, length: int, page: int) -> tuple[jax.Array, jax.Array]:
    table = np.random.default_rng(0).permutation(b * length // page).reshape(b, -1)
    return jnp.asarray(table, jnp.int32), jnp.full(b, length, jnp.int32)


def latent(b: int, length: int, heads: int) -> Case:
    """Decoding with keys of 576 and values of 512, in pages of 64. No peer is installed for it."""
    attend = functools.partial(jtile.paged_attention, value_size=512)
    return Case(
        f"latent {b}x{length}, {heads} heads",
        ((b, heads, 576), (1, b * length // 64, 64, 576)),
        2 * b * length * heads * (576 + 512),
        attend,
        functools.partial(attend, backend="xla"),
        tolerance=2,
        prepare={"": lambda q, pool: (q, pool, None, *_shuffled(b, length, 64))},
    )


def prompt(tokens: int, length: int, page: int) -> Case:
    """The last `tokens` of one sequence, against jtile's dense kernel on the same keys."""

    def ours(*arrays: jax.Array, backend: Any = None) -> jax.Array:
        return jtile.paged_attention(*arrays[:-1], query_lengths=arrays[-1], backend=backend)

    def dense(_: Any, *arrays: jax.Array) -> jax.Array:
        return jtile.dot_product_attention(*arrays, local_window_size=(2**30, length - tokens))

    return Case(
        f"a prompt of {tokens} after {length - tokens}, pages of {page}",
        ((tokens, 32, 128), *[(8, length // page, page, 128)] * 2),
        4 * 32 * 128 * tokens * (length - tokens / 2),
        ours,
        functools.partial(ours, backend="xla"),
        0.85,
        {"jtile dense": dense},
        tolerance=2,
        prepare={
            "": lambda *xs: (*xs, *_shuffled(1, length, page), jnp.array([tokens])),
            "jtile dense": lambda q, *pools: (q, *(x.reshape(length, 8, 128) for x in pools)),
        },
        is_xla_timed=False,
    )


_FORWARD = [
    forward(2, 8192, 16, 16, 128, causal=False),
    forward(2, 8192, 32, 8, 128, causal=True),
    forward(8, 2048, 32, 32, 64, causal=True),
]
TRAINING = list(map(training, _FORWARD))
DENSE = [
    *_FORWARD,
    *TRAINING,
    training(_FORWARD[0], deterministic=True),
    window(forward(1, 16384, 32, 8, 128, causal=True), 1024),
    padded(forward(8, 4096, 16, 16, 128, causal=False)),
]
PAGED = [
    paged(64, 4096, 16, 1.1),
    paged(1, 65536, 64, 1.2),
    paged(64, 4096, 16, None, "fp8"),
    paged(64, 8192, 16, None, "uneven"),
    latent(64, 4096, 16),
    latent(64, 4096, 128),
    prompt(2048, 4096, 64),
]
