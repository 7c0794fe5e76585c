"""A block's memory and barriers, and the protocol of its rings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import Layout, Piece, Ring
from pallas_kernels.targets.hopper.machine import Machine
from pallas_kernels.targets.hopper.storage import WGMMA_ROWS


@dataclasses.dataclass(frozen=True)
class Barriers:
    """A ring's barriers. `count` numbers the ring's fills from the launch on.

    A thread must see every phase of a barrier that it waits on, so consumers that take turns
    each have their own `full` barriers.
    """

    ring: Ring
    full: Any
    empty: Any

    def slot(self, count: Index) -> Index:
        return indices.rem(count, self.ring.depth)

    def filled(self, count: Index, turn: Index) -> Any:
        """The barrier that completes when fill `count` has landed."""
        return self.full.at[turn * self.ring.depth + self.slot(count)]

    def await_empty(self, count: Index) -> None:
        pl.when(count >= self.ring.depth)(
            lambda: plgpu.barrier_wait(self.empty.at[self.slot(count)])
        )

    def release(self, count: Index, predicate: Any = None) -> None:
        plgpu.barrier_arrive(self.empty.at[self.slot(count)], predicate=predicate)

    def close(self, count: Index) -> None:
        """Waits out the last releases: a block must outlive its cluster's signals to it."""
        last = indices.minimum(count, self.ring.depth)
        lax.fori_loop(0, last, lambda slot, _: plgpu.barrier_wait(self.empty.at[slot]), None)


@dataclasses.dataclass(frozen=True)
class Block:
    layout: Layout
    machine: Machine
    gmem: Mapping[ir.Operand, Any]
    smem: Mapping[ir.Stage, Any]
    barriers: Mapping[Ring, Barriers]
    pieces: Mapping[Piece, Any]
    meeting: Any

    @classmethod
    def of(
        cls, layout: Layout, machine: Machine, gmem: Mapping[ir.Operand, Any], scratch: Any
    ) -> Block:
        """The block whose refs were allocated as `scratch_types(layout)`."""
        stages, barriers, pieces, meeting = scratch
        return cls(
            layout,
            machine,
            gmem,
            dict(
                zip((stage for ring in layout.rings for stage in ring.stages), stages, strict=True)
            ),
            {
                ring: Barriers(ring, *pair)
                for ring, pair in zip(layout.rings, barriers, strict=True)
            },
            dict(zip(layout.pieces, pieces, strict=True)),
            meeting,
        )

    def meet(self) -> None:
        """Waits for the other consumers that read this one's stages."""
        if self.layout.team.readers > 1:
            plgpu.barrier_arrive(self.meeting)
            plgpu.barrier_wait(self.meeting)


def scratch_types(layout: Layout) -> list[Any]:
    team = layout.team

    def swizzled(shape: tuple[int, ...], of: Any) -> Any:
        return plgpu.SMEM(shape, of.dtype, transforms=(plgpu.SwizzleTransform(of.swizzle),))

    def barriers(ring: Ring) -> tuple[Any, Any]:
        full = plgpu.Barrier(
            num_barriers=ring.depth * team.turns, num_arrivals=layout.copies_of(ring)
        )
        counts = {"num_barriers": ring.depth, "num_arrivals": team.readers}
        if ring.multicast:  # A copy lands in every block, so all of them must have let go.
            return full, plgpu.ClusterBarrier(collective_axes=ring.multicast, **counts)
        return full, plgpu.Barrier(**counts)

    staged = [(ring.depth, layout.panels[stage]) for ring in layout.rings for stage in ring.stages]
    return [
        [swizzled((depth, *panels.shape), panels) for depth, panels in staged],
        [barriers(ring) for ring in layout.rings],
        [
            swizzled((team.consumers, layout.piece_slots, WGMMA_ROWS, p.width), p)
            for p in layout.pieces
        ],
        plgpu.Barrier(num_arrivals=team.readers),
    ]
