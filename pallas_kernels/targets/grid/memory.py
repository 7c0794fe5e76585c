"""What one step of the grid holds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space import indices
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import Index
from pallas_kernels.space.partition import Digit
from pallas_kernels.targets import ir


@dataclasses.dataclass(frozen=True)
class Memory:
    """One grid step's refs. `starts` says where along each axis the operands' blocks begin."""

    refs: Mapping[ir.Operand, Any]
    starts: Mapping[Axis, Index]
    accumulators: Mapping[ir.Accumulator, Any]
    merged: Mapping[ir.Accumulator, Any]  # Running totals of partials, by the `members`.
    members: tuple[Digit, ...]
    can_gather: bool  # A TPU cannot.

    def entries(self, table: ir.Operand, index: Any) -> jax.Array:
        """A table's element at an index, or at each of an array of them."""
        ref, shape = self.refs[table], jnp.shape(index)
        if not shape or self.can_gather:
            return ref[...][index] if shape else ref[index]
        cells = [lax.broadcasted_iota(jnp.int32, shape, dim) for dim in range(len(shape))]

        def take(number: Index, values: jax.Array) -> jax.Array:
            is_here = indices.ravel(cells, shape) == number
            return jnp.where(is_here, ref[jnp.where(is_here, index, 0).sum()], values)

        return lax.fori_loop(0, math.prod(shape), take, jnp.zeros(shape, ref.dtype))

    def start(self, origin: Index, part: ir.Operand, axis: Axis, held: int) -> Index:
        """Where an index of the problem lies in the block of an operand, or of one of its parts."""
        is_whole = held == part.shape[(part.axes or ()).index(axis)]
        return origin - (0 if is_whole else self.starts[axis])
