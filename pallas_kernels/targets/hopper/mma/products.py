"""The ways to add one product to an accumulator."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import algebra, indices
from pallas_kernels.space.axes import Space
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import WGMMA_ROWS
from pallas_kernels.targets.hopper.loads import access, packed
from pallas_kernels.targets.hopper.plan import resources
from pallas_kernels.targets.hopper.worker import fragments
from pallas_kernels.targets.hopper.worker.machine import Held, Shared
from pallas_kernels.targets.hopper.worker.role import Role

_UNROLL = 4  # Indices of the contracted axis in one pass: a 16-byte load of float32.
_CHUNK = 64  # Indices of the contracted axis that are decoded at a time. More is no faster.


class Product:
    """One `Mma` of a consumer. `rows` and `columns` are the sides that give registers those."""

    def __init__(self, role: Role, mma: ir.Mma, slot: Callable[[ir.View], Index]) -> None:
        self.role, self.machine, self.mma, self.slot = role, role.block.machine, mma, slot
        self.frame, self.depth = role.plan.frames[mma.accumulator], mma.rhs.tile[mma.axis]
        self.swapped = self.frame.axes != mma.accumulator.tile.axes
        self.rows, self.columns = (mma.lhs, role.right_operand(mma))[:: -1 if self.swapped else 1]

    def _shared(self, view: ir.View) -> Shared:
        tile = access.shared(self.role, view, self.slot(view), self.mma.contracted(view))
        if not self.role.plan.pools(self.mma.accumulator):
            return tile
        whole = dataclasses.replace(tile, start=(0, 0))
        return whole.part((0, tile.sides[0]), (0, self.depth * self.role.roles.readers))

    def start(self, held: Held, when: Any = None) -> jax.Array:
        """Issues it to the tensor cores. `when` is a condition, for a left operand in registers."""
        if self.mma.decoded:
            return self._decoding(held)
        if isinstance(self.rows, ir.View):
            return self.machine.wgmma(held, self._shared(self.rows), self._shared(self.columns))
        return self.machine.wgmma(held, self.rows, self._shared(self.columns), when)

    def _decoding(self, held: Any) -> jax.Array:
        """Decodes the rows a chunk at a time, each while the product of the one before runs."""
        role, view, axis = self.role, self.rows, self.mma.axis
        (kept, rows), dense = next(iter(self.frame.items())), self._shared(self.columns)
        chunk = math.gcd(self.depth, _CHUNK)
        bounds = {a: b for a, b in view.bounds.items() if a == axis or a != view.grouped}
        for number, first in enumerate(range(0, self.depth, chunk)):
            if number > 1:
                plgpu.wgmma_wait(1)  # Frees the registers of the chunk before last.
            extents = Space({kept: rows, axis: chunk})
            part = packed.Part(role, view, self.slot(view), Space({axis: first}), extents)
            lhs = part.clipped(part.decoded(self.mma.dtype), bounds)
            held = self.machine.wgmma(held, lhs, dense.part((0, dense.sides[0]), (first, chunk)))
        return held

    def promoted(self, total: jax.Array) -> jax.Array:
        """Makes partial sums a pass at a time, and adds each to `total` times its scales."""
        every, (rows, columns), axis = self.mma.accumulator.promotion, total.shape, self.mma.axis
        assert every is not None
        width = resources.promoted_columns(columns)
        corners = list(itertools.product(range(0, rows, WGMMA_ROWS), range(0, columns, width)))
        totals = {(r, c): total[r : r + WGMMA_ROWS, c : c + width] for r, c in corners}
        extents = Space(zip(self.frame, (WGMMA_ROWS, width), strict=True))
        dtype = np.int32 if self.mma.dtype.kind in "iu" else np.float32

        @functools.cache
        def scales(side: int, at: int, first: int) -> list[jax.Array]:
            """Passes share them: a scale for each column is dear, since every warp loads it."""
            view = (self.rows, self.columns)[side]
            start = Space({self.frame.axes[side]: at, axis: first})
            part = packed.Part(self.role, view, self.slot(view), start, extents)
            return [part.spread(scale, total.dtype) for scale in view.scales]

        for first, corner in itertools.product(range(0, self.depth, every), corners):
            # These loads have until the product is done.
            factors = [x for side, at in enumerate(corner) for x in scales(side, at, first)]
            lhs, rhs = (
                self._shared(view).part((at, extent), (first, every))
                for view, at, extent in zip(
                    (self.rows, self.columns), corner, extents.shape, strict=True
                )
            )
            held = self.machine.wgmma(jax.ShapeDtypeStruct(extents.shape, dtype), lhs, rhs)
            self.machine.settle()  # Else ptxas waits for the scales in the middle of the product.
            plgpu.wgmma_wait(0)
            partial = self.machine.sums(held).astype(total.dtype)
            totals[corner] += (
                partial * functools.reduce(operator.mul, factors) if factors else partial
            )
            (totals[corner],) = self.machine.settle(totals[corner])
        return fragments.joined(list(totals.values()), total.shape)

    def outer(self, sums: jax.Array) -> jax.Array:
        """By ordinary arithmetic: one outer product for each index of the contracted axis."""
        mma, semiring = self.mma, self.mma.accumulator.semiring

        counts = functools.partial(self.role.contributes, ir.views_read(mma), mma.axis)

        def few(number: Index, sums: jax.Array, is_whole: bool = True) -> jax.Array:
            first = number * _UNROLL
            lines = [
                self.machine.lines(self._shared(view), first, _UNROLL, side)
                for side, view in enumerate((self.rows, self.columns))
            ]
            for k, pair in enumerate(zip(*lines, strict=True)):
                factors = [
                    fragments.spread(line.astype(sums.dtype), side, sums.shape)
                    for side, line in enumerate(pair)
                ]
                term = semiring.multiply(*factors[:: -1 if self.swapped else 1])
                total = semiring.add.combine(sums, term)
                sums = total if is_whole else lax.select(counts(first + k), total, sums)
            return sums

        passes = self.depth // _UNROLL
        # Stages hold zeros past an edge, which only a sum of products ignores.
        is_inside = semiring == algebra.SUM_PROD or counts(0) & counts(self.depth - 1)
        if is_inside is not True:
            whole = indices.select(is_inside, passes, 0)
            sums = lax.fori_loop(0, whole, few, sums)
            return lax.fori_loop(whole, passes, functools.partial(few, is_whole=False), sums)
        if semiring != algebra.SUM_PROD or not jnp.issubdtype(sums.dtype, jnp.floating):
            return lax.fori_loop(0, passes, few, sums)
        # Summing each step apart makes rounding errors several times smaller over a long axis.
        zeros = fragments.filled(jnp.zeros((), sums.dtype), sums.shape)
        return sums + lax.fori_loop(0, passes, few, zeros)
