"""Products of two fp8 factors, and of bfloat16 activations with quantised weights."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jtile
from benchmarks.case import Case


def fp8(m: int, n: int, k: int, floor: float, in_blocks: bool) -> Case:
    """One scale for each factor; or one for 1x128 of the activations and 128x128 of the weights."""
    blocks = ((1, 128), (128, 128)) if in_blocks else ((None, None),) * 2

    def packed(a: jax.Array, b: jax.Array) -> Any:
        each = zip((a, b), blocks, (-1, -2), strict=True)
        return [jtile.quantize(x, "fp8_e4m3", block=block, axis=axis) for x, block, axis in each]

    def parts(*arrays: jax.Array) -> Any:
        a, b = packed(*arrays)
        return (
            a.values.astype(jnp.float8_e4m3fn),
            b.values.T.astype(jnp.float8_e4m3fn),
            a.scales.T,
            b.scales.T,
        )

    def as_bytes(*arrays: jax.Array) -> Any:
        a, b, *scales = parts(*arrays)
        return *(lax.bitcast_convert_type(x, jnp.uint8) for x in (a, b)), *scales

    def scaled(torch: Any, a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
        a, b = (x.view(torch.float8_e4m3fn) for x in (a, b))
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": not in_blocks}
        return torch._scaled_mm(a, b.t(), a_scales.t(), b_scales.t(), **options)

    def unscaled(_: Any, a: jax.Array, b: jax.Array, *scales: jax.Array) -> jax.Array:
        return jnp.matmul(a, b.T, preferred_element_type=jnp.bfloat16)

    return Case(
        f"{m}x{n}x{k}, {'scales in blocks of 128' if in_blocks else 'one scale'}",
        ((m, k), (k, n)),
        2 * m * n * k,
        jtile.matmul,
        lambda a, b: jtile.dequantize(a) @ jtile.dequantize(b),
        floor,
        {"torch": scaled} | ({} if in_blocks else {"jax unscaled": unscaled}),
        tolerance=2,
        prepare={"": packed, "torch": as_bytes, "jax unscaled": parts},
        is_xla_timed=False,
    )


def weights(
    format: str, block: int | None, m: int, n: int, k: int, floor: float | None = None
) -> Case:
    """Against XLA on the same weights in bfloat16."""

    def packed(x: jax.Array, w: jax.Array) -> Any:
        return x, jtile.quantize(w, format, block=block)

    return Case(
        f"{format} {m}x{n}x{k}",
        ((m, k), (k, n)),
        2 * m * n * k,
        jtile.matmul,
        jnp.matmul,
        floor,
        prepare={"jtile": packed, "xla": lambda x, w: (x, jtile.dequantize(packed(x, w)[1]))},
    )


FP8 = [
    fp8(*shape, floor, in_blocks)
    for floor, in_blocks in ((0.95, False), (1.0, True))
    for shape in ((8192, 8192, 8192), (4096, 7168, 2048))
]
WEIGHTS = [
    weights("int4", 128, 1, 14336, 4096, 2.8),
    weights("int4", 128, 16, 28672, 8192, 3.2),
    weights("int4", 128, 128, 28672, 8192, 1.2),
    weights("int4", 128, 4096, 14336, 4096, 0.9),
    *(weights(format, 64, 16, 28672, 8192) for format in ("int2", "nf4")),
    *(weights(format, None, 16, 28672, 8192) for format in ("mxfp4", "nvfp4", "int8", "fp8_e4m3")),
]
