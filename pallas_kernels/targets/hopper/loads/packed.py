"""Packed operands in registers: codes from a stage, and scales from wherever those are."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.loads import access
from pallas_kernels.targets.hopper.worker import fragments
from pallas_kernels.targets.hopper.worker.machine import Coarse
from pallas_kernels.targets.hopper.worker.role import Role


@dataclasses.dataclass(frozen=True)
class Part:
    """Some cells of a staged view: from `start` in it, with `extents` for rows and then columns."""

    role: Role
    view: ir.View
    slot: Index
    start: Space
    extents: Space

    def decoded(self, dtype: np.dtype) -> jax.Array:
        """The values. Those past the array's edge are finite, but need not be zero."""
        packing, scales = self.view.operand.packing, self.view.scales
        assert packing is not None
        rows, columns = self.extents
        tile = access.shared(self.role, self.view, self.slot, columns)
        tile = tile.part(*((self.start.get(axis, 0), n) for axis, n in self.extents.items()))
        # Every code is exact in either of these, but for a codebook's, which tf32 rounds as much.
        exact = np.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float16)
        fits = dtype == jnp.bfloat16 or all(scale.dtype == dtype for scale in scales)
        fits &= packing.zeros is None or packing.zeros.dtype.itemsize == 2
        wide = dtype if fits else np.dtype(np.float32)
        value = self.role.block.machine.codes(tile, packing.code, packing.axis == rows, exact)
        value = value.astype(wide)
        if packing.zeros:
            value -= self.spread(packing.zeros, wide)
        for scale in scales:
            value *= self.spread(scale, wide)
        return value.astype(dtype)

    def clipped(self, value: jax.Array, limits: partitions.Bounds) -> jax.Array:
        """`value`, with zeros outside those of `limits` that lie along its axes."""
        relative = []
        for axis in self.extents:
            origin = self.role.origin(self.view, axis) + self.start.get(axis, 0)
            relative.append(tuple(end - origin for end in limits[axis]) if axis in limits else None)
        return fragments.zero_outside(value, relative)

    def spread(self, scale: ir.Operand, dtype: np.dtype) -> jax.Array:
        """The scale of each cell. An axis of the extents that the view lacks is broadcast."""
        role, view = self.role, self.view
        if buffer := role.plan.scale_buffers.get((view.stage, scale)):
            ref, axes = role.block.smem[buffer].at[self.slot], buffer.extents.axes
            origin = [role.start_in_stage(axis) for axis in axes]
        else:
            ref, axes = role.block.gmem[scale], scale.axes or ()
            origin = [role.origin(view, axis) for axis in axes]
        start = [self.start.get(axis, 0) for axis in axes]
        per = tuple(scale.per.get(axis, 1) for axis in axes)
        dims, runs = [], []
        for axis in self.extents:
            varies = axis in axes and ref.shape[axes.index(axis)] > 1
            dims.append(axes.index(axis) if varies else None)
            run = math.gcd(
                scale.per.get(axis, 1), role.partition.tile[axis], self.start.get(axis, 0)
            )
            runs.append(1 if role.partition.is_ragged(axis) else run)
        index = tuple(a + b for a, b in zip(origin, start, strict=True))
        coarse = Coarse(
            ref, index or (0,), per or (1,), tuple(dims), tuple(runs), self.extents.shape
        )
        return role.block.machine.spread(coarse, dtype)


def load(role: Role, view: ir.View, slot: Index) -> jax.Array:
    """A whole staged view."""
    part = Part(role, view, slot, Space(), view.tile)
    limits, placed = role.limits(view), access.is_placed(role, view)
    if placed is not True:
        axis = view.tile.axes[0]
        low, high = limits.get(axis, (0, role.partition.sizes[axis]))
        limits = {**limits, axis: (low, indices.select(placed, high, low))}
    return part.clipped(part.decoded(view.operand.value_dtype), limits)
