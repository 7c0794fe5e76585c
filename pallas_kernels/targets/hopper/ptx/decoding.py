"""Codes, from a stage into wgmma's layout."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import codes as number_codes
from pallas_kernels.space import indices
from pallas_kernels.space.codes import GROUP_WORDS, Code
from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.ptx import memory, ptx
from pallas_kernels.targets.hopper.ptx.ptx import Int, Register
from pallas_kernels.targets.hopper.worker.machine import TILE, Shared

type Address = Callable[[Int, Int], Int]  # Of an element, from its kept and contracted indices.


def codes(tile: Shared, code: Code, along_rows: bool, dtype: np.dtype) -> jax.Array:
    panels, (rows, columns) = tile.panels, tile.sides
    gives = plgpu.ShapeDtypeStruct(
        (rows, columns), dtype if code.numbers else code.dtype, layout=TILE
    )

    def emit(arrays: list[Any], scalars: list[Int]) -> Any:
        slot, *start = scalars
        base = ptx.address(arrays[0], 32) + slot * panels.bytes

        def address(kept: Int, contracted: Int) -> Int:
            row, column = (kept, contracted) if tile.contracted else (contracted, kept)
            return base + memory.in_panels(panels, row + start[0], column + start[1])

        if not code.numbers:
            return ptx.assemble(_bytes(tile, address), gives)
        read = _words_along_rows if along_rows else _words_along_columns
        words = read(tile, code, address, functools.partial(_planes, code, dtype))
        order = ptx.cells(rows, columns)[::2]
        return ptx.assemble([x for cell in order for x in ptx.unpack(words[cell], dtype)], gives)

    # Warpgroups may start anywhere in a stage, but always at a whole word.
    start = [indices.div(at, per) for at, per in zip(tile.start, panels.per, strict=True)]
    ref = (tile.ref, ptx.swizzled(panels.swizzle))
    value = ptx.inline(emit, [ref], [tile.slot, *start], gives)
    # The hardware widens fp8 to float16 alone.
    is_fp8 = not code.numbers and not code.is_integer
    return (value.astype(jnp.float32) if is_fp8 and dtype != jnp.float16 else value).astype(dtype)


def _bytes(tile: Shared, address: Address) -> list[Register]:
    corner, length = ptx.corner(), 1 + tile.contracted
    return [
        element
        for row, column in ptx.cells(*tile.sides)[::length]
        for element in memory.read_shared(
            address(corner[0] + row, corner[1] + column), length, tile.panels.dtype
        )
    ]


def _matrices(tile: Shared, address: Address, corner: Callable[[Int], Any], count: int) -> Any:
    """Loads 8x8 blocks of words. `corner` gives the (kept, contracted) of the block of a number."""
    lane = ptx.thread() % 32
    kept, contracted = corner(lane // 8 % count)
    at = (
        address(kept + lane % 8, contracted)
        if tile.contracted
        else address(kept, contracted + lane % 8)
    )
    results = ", ".join(f"${number}" for number in range(count))
    shape = f"x{count}" + ".trans" * (not tile.contracted)
    return ptx.asm(
        f"ldmatrix.sync.aligned.m8n8.{shape}.shared.b16 {{{results}}}, [${count}];",
        [("r", at.value)],
        [("r", ptx.integer(32))] * count,
    )


def _words_along_columns(tile: Shared, code: Code, address: Address, planes: Any) -> dict[Any, Any]:
    """Each pair of cells, where a block of words is a warp's 8 rows of a whole group."""
    (rows, columns), warp, pairs = tile.sides, ptx.thread() // 32, {}
    groups = columns // code.group
    for row in range(0, rows, 64):
        for first in range(0, groups, 2):
            blocks = _matrices(
                tile,
                address,
                lambda n, r=row, g=first: (warp * 16 + n % 2 * 8 + r, (n // 2 + g) * GROUP_WORDS),
                2 * min(2, groups - first),
            )
            for number, word in enumerate(blocks):
                for plane, pair in enumerate(planes(word, code.per_word)):
                    pairs[row + number % 2 * 8, (first + number // 2) * code.group + 8 * plane] = (
                        pair
                    )
    return pairs


def _words_along_rows(tile: Shared, code: Code, address: Address, planes: Any) -> dict[Any, Any]:
    """Each pair of cells, where a warp's 16 rows are two planes of one group."""
    (rows, columns), first_row, pairs = tile.sides, ptx.thread() // 32 * 16, {}
    shift = first_row % code.group // 8 * code.bits
    for row in range(0, rows, 64):
        kept = (first_row + row) // code.group * GROUP_WORDS
        for column in range(0, columns, 32):
            count = math.gcd(4, (columns - column) // 8)
            for start in range(column, min(column + 32, columns), 8 * count):
                blocks = _matrices(tile, address, lambda n, k=kept, c=start: (k, n * 8 + c), count)
                for number, word in enumerate(blocks):
                    for plane, pair in enumerate(planes((Int(word) >> shift).value, 2)):
                        pairs[row + 8 * plane, start + 8 * number] = pair
    return pairs


def _bits(number: float, dtype: np.dtype) -> int:
    return int(np.asarray(number, dtype).view(np.uint16))


def _pure(text: str, word: Register, results: int = 1) -> list[Register]:
    return ptx.asm(text, [("r", word)], [("&r", ptx.integer(32))] * results, volatile=False)


def _planes(code: Code, dtype: np.dtype, word: Register, count: int) -> list[Register]:
    """The numbers of the first `count` planes of two words, as pairs of `dtype`."""
    if not code.is_integer and (code, dtype) != (number_codes.E2M1, jnp.bfloat16):
        return _pure(_lookup(code, dtype), word, 4)[:count]
    name, info, both = ptx.HALVES[dtype], jnp.finfo(dtype), 0x10001
    mask = (2**code.bits - 1) * both
    if code.is_integer:  # In the mantissa of this number, the last bit counts one.
        base = 2**info.nmant
        steps = f"""lop3.b32 t, t, {mask}, {_bits(base, dtype) * both}, 0xea;
            mov.b32 u, {_bits(base - code.numbers[0], dtype) * both}; sub.rn.{name}x2 $0, t, u;"""
    else:  # One multiplication moves the sign and the rest to their places; another mends the bias.
        low = info.nmant - 1
        steps = f"""and.b32 t, t, {mask}; mul.lo.u32 t, t, {2**12 + 2**low};
            and.b32 t, t, {(0x8000 | 7 << low) * both};
            mov.b32 u, {_bits(2.0**-info.minexp, dtype) * both}; mul.rn.{name}x2 $0, t, u;"""
    return [
        _pure(f"{{ .reg .b32 t, u; shr.u32 t, $1, {plane * code.bits}; {steps} }}", word)[0]
        for plane in range(count)
    ]


def _lookup(code: Code, dtype: np.dtype) -> str:
    """PTX that looks the eight nibbles of $4 up in a codebook, a byte at a time, by `prmt`."""
    table = np.asarray(code.numbers, dtype).view(np.uint8).reshape(16, 2).T.copy().view(np.uint32)
    text = ["{ .reg .b32 low, top, a, b, byte<2>, early<2>, late<2>;"]
    for half in range(2):
        text += [
            f"shr.u32 a, $4, {16 * half}; and.b32 low, a, 0x7777;",
            "shr.u32 a, a, 1; lop3.b32 top, a, 0x4444, 0x3210, 0xea;",
            *(
                f"prmt.b32 a, {w[0]}, {w[1]}, low; prmt.b32 b, {w[2]}, {w[3]}, low;"
                f"prmt.b32 byte{byte}, a, b, top;"
                for byte, w in enumerate(table)
            ),
            f"prmt.b32 early{half}, byte0, byte1, 0x5140; "
            f"prmt.b32 late{half}, byte0, byte1, 0x7362;",
        ]
    for number, source in enumerate(("early", "early", "late", "late")):
        text.append(
            f"prmt.b32 ${number}, {source}0, {source}1, {0x7632 if number % 2 else 0x5410};"
        )
    return "\n".join([*text, "}"])


def widen(source: Shared, target: Shared) -> None:
    rows, across = source.shape[0], source.shape[1] // 8
    name = "e4m3" if source.panels.dtype == jnp.float8_e4m3fn else "e5m2"
    casts = "".join(f"cvt.rn.f16x2.{name}x2 w{n}, h{n}; " for n in range(4))
    text = f"""{{ .reg .b16 h<4>; .reg .b32 w<4>; mov.b64 {{h0, h1, h2, h3}}, $1; {casts}
        st.shared.v4.b32 [$0], {{w0, w1, w2, w3}}; }}"""

    def emit(refs: list[Any], scalars: list[Int]) -> None:
        def address(side: int, number: Int) -> tuple[str, Any]:
            panels, (slot, row, column) = (source, target)[side].panels, scalars[3 * side :][:3]
            at = memory.in_panels(panels, row + number // across, column + number % across * 8)
            return "r", (ptx.address(refs[side], 32) + slot * panels.bytes + at).value

        numbers = [ptx.thread() + first for first in range(0, rows * across, THREADS)]
        for some in itertools.batched(numbers, 8):
            load, result = "ld.shared.b64 $0, [$1];", [("l", ptx.integer(64))]
            words = [ptx.asm(load, [address(0, number)], result)[0] for number in some]
            for number, word in zip(some, words, strict=True):
                ptx.asm(text, [address(1, number), ("l", word)])

    tiles = (source, target)
    refs = [(tile.ref, ptx.swizzled(tile.panels.swizzle)) for tile in tiles]
    ptx.inline(emit, refs, [at for tile in tiles for at in (tile.slot, *tile.start)])
