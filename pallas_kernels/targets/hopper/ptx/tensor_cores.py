"""wgmma on stages that are laid out in panels.

`plgpu.wgmma` reads tiled refs only, and TMA fills those only from arrays whose sizes are multiples
of the tiling. The hardware's descriptors can step from panel to panel, so we write them ourselves.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.arch import ATOM, WGMMA_DEPTH, WGMMA_ROWS
from pallas_kernels.targets.hopper.ptx import ptx
from pallas_kernels.targets.hopper.worker.machine import TILE, Held, Shared

# wgmma's layout with one scalar to a register. Were pairs carried round a loop, LLVM would pack
# and unpack them there, and ptxas would then serialise the products.
_HELD = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
TYPES = {
    np.dtype(jnp.bfloat16): "bf16",
    np.dtype(jnp.float16): "f16",
    np.dtype(jnp.float32): "tf32",
    np.dtype(jnp.float8_e4m3fn): "e4m3",
    np.dtype(jnp.float8_e5m2): "e5m2",
    np.dtype(jnp.int8): "s8",
    np.dtype(jnp.uint8): "u8",
}


def hold(value: jax.Array) -> jax.Array:
    return _pinned(value, TILE, _HELD)


def sums(held: jax.Array) -> jax.Array:
    return _pinned(held, _HELD, TILE)


def _pinned(value: jax.Array, source: Any, target: Any) -> jax.Array:
    """Changes layout through an empty volatile statement, which no arithmetic can cross."""
    gives = ptx.typed(value, target)
    return ptx.inline(
        lambda arrays, _: ptx.assemble(ptx.updating("", ptx.elements(arrays[0])), gives),
        [(value, source)],
        gives=gives,
    )


def settle(*tiles: jax.Array) -> list[jax.Array]:
    """ptxas moves no instruction across `pmevent`, which does nothing unless a profiler listens."""
    pinned = [_pinned(tile, TILE, TILE) for tile in tiles]
    ptx.inline(lambda *_: ptx.asm("pmevent 0;") or None, [])
    return pinned


def _offset(tile: Shared, row: Index, column: Index) -> Index:
    """The bytes from a slot's start to an element, before swizzling."""
    panels = tile.panels
    panel, within = indices.div(column, panels.width), indices.rem(column, panels.width)
    return (panel * panels.rows + row) * panels.swizzle + within * panels.dtype.itemsize


def _descriptor(tile: Shared, name: str, base: str, kept: int, contracted: int) -> str:
    """PTX that sets `name` to describe the operand from index (`kept`, `contracted`) of a tile."""
    panels = tile.panels
    offset = _offset(tile, *((kept, contracted) if tile.contracted else (contracted, kept)))
    # The leading offset steps between panels; it is read only when they lie along the kept axis.
    leading = 0 if tile.contracted else panels.rows * panels.swizzle >> 4
    high = (ATOM * panels.swizzle >> 4) | _SWIZZLE_CODES[panels.swizzle] << 30
    return (
        f"add.u32 low, {base}, {(offset >> 4) + (leading << 16)}; mov.b64 {name}, {{low, {high}}};"
    )


def wgmma(held: Held, lhs: Shared | jax.Array, rhs: Shared, when: Any = None) -> jax.Array:
    rows, columns = held.shape
    dtype, depth = rhs.panels.dtype, rhs.shape[rhs.contracted]
    step, count = WGMMA_DEPTH // dtype.itemsize, columns // 2
    staged = [side for side in (rhs, lhs) if isinstance(side, Shared)]
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    lhs_dtype = lhs.panels.dtype if isinstance(lhs, Shared) else lhs.dtype
    opcode = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{step}."
        f"{'s32' if is_integer else 'f32'}.{TYPES[lhs_dtype]}.{TYPES[dtype]}"
    )
    is_fresh = isinstance(held, jax.ShapeDtypeStruct)
    flags = [] if is_integer else ["1", "1"]  # Negate neither operand.
    if dtype.itemsize == 2:
        flags += [str(1 - side.contracted) for side in reversed(staged)]
    first_operand = count if is_fresh else 2 * count
    rhs_base, lhs_first = f"${first_operand}", first_operand + 1

    def block(row: int) -> str:
        text = ["{ .reg .b32 low; .reg .b64 a, b; .reg .pred p;"]
        if when is not None:  # It is the last operand.
            text.append(f"setp.eq.u32 p, ${lhs_first + 4 * depth // step}, 0; @p bra.uni skip;")
        for number, k in enumerate(range(0, depth, step)):
            text.append(_descriptor(rhs, "b", rhs_base, 0, k))
            if isinstance(lhs, Shared):
                text.append(_descriptor(lhs, "a", f"${lhs_first}", row, k))
            a = "a" if isinstance(lhs, Shared) else ptx.listed(lhs_first + 4 * number, 4)
            adds = "0" if is_fresh and not k else "1"
            text.append(f"{opcode} {ptx.listed(0, count)}, {a}, b, {', '.join([adds, *flags])};")
        # Each path commits for itself: after they join, ptxas would count one group more.
        commit = "wgmma.commit_group.sync.aligned;" * (row + WGMMA_ROWS == rows)
        text += [commit] if when is None else [commit, "bra.uni done; skip:", commit, "done:"]
        return "\n".join([*text, "}"])

    def emit(arrays: list[Any], offsets: list[ptx.Int]) -> Any:
        refs = arrays[: len(staged)]
        bases = [
            ((ptx.address(r, 32) + at) & 0x3FFFF) // 16
            for r, at in zip(refs, offsets, strict=False)
        ]
        words = []
        if not isinstance(lhs, Shared):
            scalars, packing = ptx.elements(arrays[1]), 4 // dtype.itemsize
            words = [ptx.pack(scalars[i : i + packing]) for i in range(0, len(scalars), packing)]
            words = _as_tf32(words) if packing == 1 else words
            words = ptx.updating("", words)  # They must be ready before the fence.
        ptx.asm("wgmma.fence.sync.aligned;")
        before = [] if is_fresh else ptx.elements(arrays[-1])
        totals = []
        per_block = 4 * depth // step
        for number, row in enumerate(range(0, rows, WGMMA_ROWS)):
            operands = [base.value for base in bases] + words[number * per_block :][:per_block]
            operands = [("r", x) for x in (*operands, *(at.value for at in offsets[len(refs) :]))]
            if is_fresh:
                result = ("&r", ptx.integer(32)) if is_integer else ("&f", ptx.float32())
                totals += ptx.asm(block(row), operands, [result] * count)
            else:
                totals += ptx.updating(block(row), before[number * count :][:count], operands)
        return ptx.assemble(totals, gives)

    gives = ptx.typed(held, _HELD)
    arrays: list[Any] = [(side.ref, ptx.swizzled(side.panels.swizzle)) for side in staged]
    if not isinstance(lhs, Shared):
        layout = TILE if dtype.itemsize > 1 else plgpu.Layout.WGMMA_8BIT
        arrays.append((plgpu.layout_cast(lhs, layout), layout))
    arrays += [] if is_fresh else [(held, _HELD)]
    offsets = [side.slot * side.panels.bytes + _offset(side, *side.start) for side in staged]
    return ptx.inline(emit, arrays, offsets + [when] * (when is not None), gives)


def _as_tf32(words: list[Any]) -> list[Any]:
    """Rounds a left operand. A lane holds columns 2t and 2t + 1, and wgmma wants t and t + 4."""
    lane, moved = ptx.thread() % 32, []
    source = lane // 4 * 4 + lane % 4 // 2
    text = """{ .reg .b32 even, odd; .reg .pred p; setp.ne.u32 p, $4, 0;
        shfl.sync.idx.b32 even, $1, $3, 31, -1; shfl.sync.idx.b32 odd, $2, $3, 31, -1;
        selp.b32 even, odd, even, p; cvt.rna.tf32.f32 $0, even; }"""
    for four in itertools.batched(words, 4):
        for half, row in itertools.product((0, 2), (0, 2)):
            operands = [*four[row : row + 2], (source + half).value, (lane % 2).value]
            moved += ptx.asm(text, [("r", x) for x in operands], [("r", ptx.integer(32))])
    return moved
