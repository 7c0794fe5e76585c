"""The formats by name, and the blocks that share a scale."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import codes
from pallas_kernels.space.codes import Code
from pallas_kernels.space.indices import cdiv

# Extents along an array's last axes; None is the whole axis. Along earlier axes they are 1.
type Block = tuple[int | None, ...]
type BlockLike = int | Sequence[int | None] | None


@dataclasses.dataclass(frozen=True)
class Format:
    """A code and, where the format's definition fixes them, its scales' block and dtype."""

    code: Code
    block: int | None = None
    scale: np.dtype | None = None
    has_tensor_scale: bool = False


FORMATS = {
    "int8": Format(codes.INT8),
    "int4": Format(codes.INT4),
    "int2": Format(codes.INT2),
    "nf4": Format(codes.NF4),
    "fp8_e4m3": Format(codes.E4M3),
    "fp8_e5m2": Format(codes.E5M2),
    "mxfp8": Format(codes.E4M3, 32, codes.EXPONENT),
    "mxfp4": Format(codes.E2M1, 32, codes.EXPONENT),
    "nvfp4": Format(codes.E2M1, 16, np.dtype(jnp.float8_e4m3fn), has_tensor_scale=True),
}


def named(call: str, name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{call}: unknown format {name!r}; choose from {', '.join(FORMATS)}.")
    return FORMATS[name]


def from_the_end(call: str, axis: int, shape: Sequence[int]) -> int:
    """An axis as a negative number, which stays right when `vmap` or `scan` drops the first."""
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"{call}: axis is {axis!r} for an array of shape {tuple(shape)}; "
            "name the axis that products will contract."
        )
    return int(axis) % len(shape) - len(shape)


def block_of(call: str, name: str, block: BlockLike, axis: int, shape: Sequence[int]) -> Block:
    """The block that a caller's `block` describes."""
    fixed = named(call, name).block
    given = block if isinstance(block, Sequence) else (block or fixed, *[1] * (-axis - 1))
    try:
        extents = [None if n is None else operator.index(n) for n in given]
    except TypeError:
        extents = [0]
    if block == 0 or len(extents) > len(shape) or any(n is not None and n < 1 for n in extents):
        raise ValueError(
            f"{call}: block is {block!r} for an array of shape {tuple(shape)}; give a positive "
            "integer, None, or a tuple of those for the last axes."
        )
    extents = [1] * (-axis - len(extents)) + extents
    while len(extents) > -axis and extents[0] == 1:
        del extents[0]
    if fixed and extents != [fixed, *[1] * (-axis - 1)]:
        raise ValueError(
            f"{call}: {name} is defined with blocks of {fixed} along the contracted axis, "
            f"and block is {block!r}; leave it out."
        )
    return tuple(extents)


def full(block: Block, rank: int) -> Block:
    return (*[1] * (rank - len(block)), *block)


def scales_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    pairs = zip(shape, full(block, len(shape)), strict=True)
    return tuple(1 if extent is None else cdiv(size, extent) for size, extent in pairs)
