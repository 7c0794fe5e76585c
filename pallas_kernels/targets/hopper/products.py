"""Products by ordinary arithmetic: the `registers` instruction."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space import algebra
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper import registers
from pallas_kernels.targets.hopper.machine import Shared
from pallas_kernels.targets.hopper.registers import Line
from pallas_kernels.targets.hopper.role import Role

_UNROLL = 4  # Indices of the contracted axis in one pass: a 16-byte load of float32.


def outer_products(
    role: Role, mma: ir.Mma, sums: jax.Array, rows: Shared, columns: Shared
) -> jax.Array:
    """Folds into `sums` one outer product for each index of the contracted axis."""
    semiring = mma.accumulator.semiring
    swapped = role.layout.frames[mma.accumulator] != mma.accumulator.tile

    def few(number: Index, sums: jax.Array) -> jax.Array:
        first = number * _UNROLL
        lines = [
            role.block.machine.lines(tile, first, _UNROLL, side)
            for side, tile in enumerate((rows, columns))
        ]
        for k, pair in enumerate(zip(*lines, strict=True)):
            factors = [
                registers.tile(Line.of(line.astype(sums.dtype), side), sums.shape)
                for side, line in enumerate(pair)
            ]
            total = semiring.add.combine(sums, semiring.multiply(*factors[:: -1 if swapped else 1]))
            # Stages hold zeros past an edge, which only a sum of products ignores.
            counts = semiring == algebra.SUM_PROD or role.contributes(
                ir.views_read(mma), mma.axis, first + k
            )
            sums = total if counts is True else lax.select(counts, total, sums)
        return sums

    passes = rows.shape[rows.contracted] // _UNROLL
    if semiring != algebra.SUM_PROD or not jnp.issubdtype(sums.dtype, jnp.floating):
        return lax.fori_loop(0, passes, few, sums)
    # Summing each step apart makes rounding errors several times smaller over a long axis.
    return sums + lax.fori_loop(
        0, passes, few, registers.tile(jnp.zeros((), sums.dtype), sums.shape)
    )
