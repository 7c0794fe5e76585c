"""Joins the runs into which a long sequence is cut, so that they can be walked side by side."""

from __future__ import annotations

from pallas_kernels import tile
from pallas_kernels.linear_attention.axes import B, C, D, E, N, V
from pallas_kernels.tile import Kernel, Levels, Tile


def joined(levels: Levels, is_scalar: bool) -> Kernel:
    """Run C takes a state `S` to `gains @ S + ends`. This gives the state at which each `starts`.

    Without the delta rule, a gain `is_scalar`.
    """
    each, gains = (B, C, V, D, E), (B, C, V) if is_scalar else (B, C, V, D, N)

    @tile.kernel(levels, start=(B, V, D, E), gains=gains, ends=each, starts=each)
    def join_runs(start: Tile, gains: Tile, ends: Tile, starts: Tile) -> None:
        state = tile.accumulator(E, D)
        state.set(start.load(E, D))

        @tile.pipelined(gains, ends, starts)
        def _(gains: Tile, ends: Tile, starts: Tile) -> None:
            state.drain_into(starts)
            before = state.value
            if is_scalar:
                state.set(ends.load(E, D) + gains.load() * before)
            else:
                state.set(ends.load(E, D))
                state.mma(before, gains)

    return join_runs
