"""Scales: from global to shared memory, and from either into wgmma's layout."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import codes as number_codes
from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.ptx import ptx
from pallas_kernels.targets.hopper.ptx.ptx import Int, Register
from pallas_kernels.targets.hopper.worker.machine import TILE, Coarse, Window


def spread(coarse: Coarse, dtype: np.dtype) -> jax.Array:
    gives = plgpu.ShapeDtypeStruct(coarse.shape, dtype, layout=TILE)
    shape, stored = coarse.ref.shape, np.dtype(coarse.ref.dtype)
    strides = [math.prod(shape[dim + 1 :]) * stored.itemsize for dim in range(len(shape))]

    def emit(arrays: list[Any], index: list[Int]) -> Any:
        is_shared, corner = utils.is_smem_ref(arrays[0]), ptx.corner()

        def offset(dim: int, at: Int) -> Int:
            at //= coarse.per[dim]
            return (
                at * strides[dim]
                if is_shared
                else at.clamp(0, shape[dim] - 1).wide() * strides[dim]
            )

        base = ptx.address(arrays[0], 32 if is_shared else 64)
        for dim in (dim for dim in range(len(shape)) if dim not in coarse.dims and shape[dim] > 1):
            base += offset(dim, index[dim])

        @functools.cache
        def scale(*cell: int | None) -> Register:
            address = base
            for side, (dim, at) in enumerate(zip(coarse.dims, cell, strict=True)):
                if dim is not None and at is not None:
                    first = index[dim] + at
                    is_uniform = coarse.runs[side] % (8 if side else 64) == 0
                    address += offset(dim, first if is_uniform else first + corner[side])
            return _converted(address, is_shared, stored, dtype)

        def shared_with(side: int, at: int) -> int | None:
            """The first of this thread's cells along a side that is sure to have the same scale."""
            run, (whole, own) = coarse.runs[side], (8, 2) if side else (64, 16)
            run = run if run % whole == 0 else own if run % own == 0 else 1
            return None if coarse.dims[side] is None else at // run * run

        cells = ptx.cells(*coarse.shape)
        return ptx.assemble([scale(shared_with(0, r), shared_with(1, c)) for r, c in cells], gives)

    return ptx.inline(emit, [(coarse.ref, ptx.READ_ONLY)], coarse.index, gives)


_TO_FLOAT32 = {
    np.dtype(np.float32): "mov.b32 f, x;",
    np.dtype(jnp.bfloat16): "cvt.f32.bf16 f, x;",
    np.dtype(np.float16): "cvt.f32.f16 f, x;",
    np.dtype(jnp.float8_e4m3fn): "cvt.rn.f16x2.e4m3x2 t, x; cvt.u16.u32 x, t; cvt.f32.f16 f, x;",
    number_codes.EXPONENT: """cvt.u32.u16 t, x; shl.b32 t, t, 23; max.u32 t, t, 0x400000;
        mov.b32 f, t; fma.rn.f32 f, f, 0f00000000, f;""",  # Zero times infinity is 255's NaN.
}


def _converted(address: Int, is_shared: bool, stored: np.dtype, dtype: np.dtype) -> Register:
    bits, held = 8 * dtype.itemsize, max(16, 8 * stored.itemsize)
    space, pointer = ("shared", "r") if is_shared else ("global.nc", "l")
    (word,) = ptx.asm(
        f"ld.{space}.b{8 * stored.itemsize} $0, [$1];",
        [(pointer, address.value)],
        [(ptx.constraint(held), ptx.integer(held))],
    )
    if stored != dtype:
        narrowed = f"cvt.rn.{ptx.HALVES[dtype]}.f32" if dtype in ptx.HALVES else "mov.b32"
        text = f"""{{ .reg .b{held} x; .reg .b32 t; .reg .f32 f; mov.b{held} x, $1;
            {_TO_FLOAT32[stored]} {narrowed} $0, f; }}"""
        operands: Sequence[Any] = [(ptx.constraint(held), word)]
        (word,) = ptx.asm(text, operands, [(ptx.constraint(bits), ptx.integer(bits))], False)
    return ptx.unpack(word, dtype)[0]


def gather(windows: Sequence[Window]) -> None:
    def emit(refs: list[Any], scalars: list[Int]) -> None:
        origins, stores = iter(scalars), []
        for each, (source, target) in zip(windows, itertools.batched(refs, 2), strict=True):
            origin, count = [next(origins) for _ in each.origin], math.prod(each.extents)
            size, shape = each.ref.dtype.itemsize, each.ref.shape
            held = max(16, 8 * size)
            for first in range(0, count, THREADS):
                # Spare threads repeat the last element.
                number = (ptx.thread() + first).clamp(0, count - 1)
                address, inside = ptx.address(source, 64), ptx.constant(1, bits=1)
                for dim, (at, extent) in enumerate(zip(origin, each.extents, strict=True)):
                    index = at + number // math.prod(each.extents[dim + 1 :]) % extent
                    address += index.wide() * (math.prod(shape[dim + 1 :]) * size)
                    inside &= (index >= 0) & (index < shape[dim])
                result = ptx.constraint(held)
                (word,) = ptx.asm(
                    f"mov.b{held} $0, 0; @$2 ld.global.nc.b{8 * size} $0, [$1];",
                    [("l", address.value), ("b", inside.value)],
                    [("&" + result, ptx.integer(held))],
                )
                operands = [("r", (ptx.address(target, 32) + number * size).value), (result, word)]
                stores.append((f"st.shared.b{8 * size} [$0], $1;", operands))
        for store in stores:
            ptx.asm(*store)

    refs = [
        p for each in windows for p in ((each.ref, ptx.READ_ONLY), (each.target, plgpu.RefType()))
    ]
    ptx.inline(emit, refs, [at for each in windows for at in each.origin])
