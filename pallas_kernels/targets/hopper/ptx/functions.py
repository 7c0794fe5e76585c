"""Elementwise functions that Mosaic lacks, from CUDA's math library; and faster ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.mlir.dialects import math

from pallas_kernels.targets.hopper.ptx import ptx, tensor_cores


def _approximate_division(a: Any, b: Any) -> Any:
    return ptx.asm(
        "div.full.ftz.f32 $0, $1, $2;", [("f", a), ("f", b)], [("f", a.type)], volatile=False
    )[0]


def _flushing_exp2(x: Any) -> Any:
    return ptx.asm("ex2.approx.ftz.f32 $0, $1;", [("f", x)], [("f", x.type)], volatile=False)[0]


def _approximate_logistic(x: Any) -> Any:
    text = """{ .reg .f32 t; mul.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t;
        add.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }"""  # The constants: -log2(e), 1.
    return ptx.asm(text, [("f", x)], [("f", x.type)], volatile=False)[0]


def _widen(fp8: Any) -> Any:
    kind = "e5m2" if "E5M2" in str(fp8.type) else "e4m3"
    text = f"""{{ .reg .b32 pair; .reg .b16 half; cvt.rn.f16x2.{kind}x2 pair, $1;
        cvt.u16.u32 half, pair; cvt.f32.f16 $0, half; }}"""
    return ptx.asm(text, [("h", ptx.resize(ptx.pack([fp8]), 16))], [("f", ptx.float32())], False)[0]


def narrowed(dtype: Any, values: Sequence[Any]) -> Iterator[Any]:
    """float32 to fp8, a word at a time. Mosaic takes three instructions for each single value."""
    convert = f"cvt.rn.satfinite.{tensor_cores.TYPES[dtype]}x2.f32"
    text = f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
    for four in itertools.batched(values, 4):
        (word,) = ptx.asm(text, [("f", x) for x in four], [("r", ptx.integer(32))], volatile=False)
        yield from ptx.unpack(word, dtype)


_FUNCTIONS = {
    "div": _approximate_division,
    "exp2": _flushing_exp2,
    "logistic": _approximate_logistic,
    "pow": math.powf,
    "widen": _widen,
    "opaque": lambda x: ptx.asm("mov.b32 $0, $1;", [("r", x)], [("r", x.type)], False)[0],
}


def function(name: str, arrays: Sequence[jax.Array], layout: Any) -> jax.Array:
    apply, layout = _FUNCTIONS.get(name) or getattr(math, name), layout or ptx.SCALAR
    dtype = "int32" if name == "opaque" else "float32"
    gives = ptx.typed(jax.ShapeDtypeStruct(arrays[0].shape, dtype), layout)
    return ptx.inline(
        lambda values, _: ptx.assemble(list(map(apply, *map(ptx.elements, values))), gives),
        [(array, layout) for array in arrays],
        gives=gives,
    )
