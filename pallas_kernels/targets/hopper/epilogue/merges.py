"""Merges partial sums across warpgroups and blocks, and then finishes the drain once.

Every method but "atomic" folds the partials in the order of their ranks, whoever does it and
whenever, so the bits never vary. Only "relay" ever waits for a block outside its own cluster.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.indices import Index
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.epilogue.drains import Source, TileDrain
from pallas_kernels.targets.hopper.plan.store_plan import Merging
from pallas_kernels.targets.hopper.worker import fragments


@dataclasses.dataclass(frozen=True)
class _Peers:
    """The blocks that hold partial sums of one tile: this one is `rank` of `count`.

    The sums of rank r lie in slot `first + r * stride` of the workspace.
    """

    group: Index
    rank: Index
    count: Index
    first: Index
    stride: int = 1

    def slot(self, rank: Index) -> Index:
        return self.first + rank * self.stride


class Merge:
    """One consumer's part in merging for one drain. `sums` has a source for each accumulator."""

    def __init__(self, drain: TileDrain, merging: Merging) -> None:
        self.drain, self.merging, self.role = drain, merging, drain.role
        self.block = drain.role.block
        self.machine = drain.role.block.machine
        self.store = drain.store
        self.accumulators: Sequence[ir.Accumulator] = drain.drain.accumulators

    def run(self, sums: Sequence[Source]) -> None:
        merging = self.merging
        if not merging.warpgroups:
            self._across_blocks(sums)
            return
        buffers = [self.block.smem[self.store, number] for number in range(len(sums))]
        barriers = self.block.smem[self.store, "block"]
        rank = self.role.rank_among(merging.warpgroups)
        others = partitions.count(merging.warpgroups) - 1
        group = self.role.rank_among([d for d in merging.kept if d.scope is Scope.WARPGROUPS])
        slots = [group * others + other for other in range(others)]
        pl.when(rank > 0)(lambda: self._store_partial(buffers, group * others + rank - 1, sums))
        self.block.meet_at(barriers.at[group])
        pl.when(rank == 0)(lambda: self._across_blocks(self._folded(buffers, slots, sums)))
        self.block.meet_at(barriers.at[group])  # The buffers are free for the next tile.

    def second_pass(self) -> None:
        is_first = self.role.rank_among(self.merging.warpgroups) == 0
        pl.when(is_first)(lambda: self._gather(self._peers()))

    def _across_blocks(self, sums: Sequence[Source]) -> None:
        method = self.merging.method
        if method is None:
            self.drain.run(sums)
            return
        peers = self._peers()
        if self.merging.scatters:
            self._store_partial(self._workspace, peers.slot(peers.rank), sums)
        if method == "cluster":
            self.machine.fence("release")
            self.block.meet_at(self.block.smem[self.store, "cluster"].at[self.drain.consumer])
            self.machine.fence("acquire")
            self._gather(peers)
        elif method == "relay":
            self._relay(peers, sums)
        elif method != "second_pass":
            self._last_arrival(peers, sums, atomic=method == "atomic")

    def _gather(self, peers: _Peers) -> None:
        """Finishes this block's share of the pieces, from all the peers' sums."""
        slots = [peers.slot(rank) for rank in range(peers.count)]
        totals = self._folded(self._workspace, slots, [None] * len(self.accumulators))
        self.drain.run_some(totals, lambda piece: peers.rank == piece % peers.count)

    def _relay(self, peers: _Peers, sums: Sequence[Source]) -> None:
        counters = self.block.gmem[self.store]
        self.machine.await_arrivals(counters, peers.group, peers.rank)
        totals = self._in_order(sums, lambda _: peers.group, indices.minimum(peers.rank, 1), 0)

        def pass_on() -> None:
            self._store_partial(self._workspace, peers.group, totals)
            self.machine.arrive(counters, peers.group, peers.count)

        lax.cond(peers.rank == peers.count - 1, lambda: self.drain.run(totals), pass_on)

    def _last_arrival(self, peers: _Peers, sums: Sequence[Source], atomic: bool) -> None:
        def leave_sums() -> jax.Array:
            self._store_partial(
                self._workspace, peers.group if atomic else peers.slot(peers.rank), sums, atomic
            )
            return self.machine.arrive(self.block.gmem[self.store], peers.group, peers.count)

        is_shared = peers.count > 1
        is_last = (
            leave_sums()
            if is_shared is True
            else lax.cond(is_shared, leave_sums, lambda: jnp.bool(True))
        )
        if atomic:
            added = self._folded(self._workspace, [peers.group], [None] * len(sums))
            totals = [
                functools.partial(_either, is_shared, *pair)
                for pair in zip(added, sums, strict=True)
            ]
        else:
            totals = self._in_order(sums, peers.slot, peers.rank, peers.count - peers.rank - 1)
        pl.when(is_last)(lambda: self.drain.run(totals))

    def _peers(self) -> _Peers:
        merging, job = self.merging, self.role.job
        member, members = self.role.rank_among(merging.kept), partitions.count(merging.kept)
        if job.steps is None:
            count = partitions.count(merging.blocks)
            return _Peers(member, self.role.rank_among(merging.blocks), count, member * count)
        tile, first, count = self.role.plan.schedule.sharing(job)
        # Going through the (tile, step) pairs, the tile or the worker grows: their sum is unique.
        slot = (tile + first) * members + member
        return _Peers(tile * members + member, job.worker - first, count, slot, members)

    @property
    def _workspace(self) -> list[Any]:
        return [self.block.gmem[self.store, number] for number in range(len(self.accumulators))]

    def _store_partial(
        self, refs: Sequence[Any], slot: Index, sums: Sequence[Source], add: bool = False
    ) -> None:
        pieces = len(self.store.corners)
        for ref, source in zip(refs, sums, strict=True):
            for piece in range(pieces):
                self.machine.store_partial(ref, slot * pieces + piece, source(piece), add)

    def _load_partial(self, ref: Any, slot: Index, piece: int) -> jax.Array:
        return self.machine.load_partial(ref, slot * len(self.store.corners) + piece)

    def _folded(
        self, refs: Sequence[Any], slots: Sequence[Index], own: Sequence[Source | None]
    ) -> list[Source]:
        """Sources that fold one's own sums, if given, and then those in each of `slots`."""

        def total(acc: ir.Accumulator, ref: Any, first: Source | None, piece: int) -> jax.Array:
            terms = [first(piece)] if first else []
            terms += [self._load_partial(ref, slot, piece) for slot in slots]
            return functools.reduce(acc.semiring.add.combine, terms)

        return [
            functools.partial(total, *each)
            for each in zip(self.accumulators, refs, own, strict=True)
        ]

    def _in_order(
        self, sums: Sequence[Source], slot: Callable[[Index], Index], before: Index, after: Index
    ) -> list[Source]:
        """Sources that fold a run-time number of ranks, with one's own sums in their place."""

        def total(acc: ir.Accumulator, ref: Any, own: Source, piece: int) -> jax.Array:
            monoid, mine = acc.semiring.add, own(piece)

            def add(rank: Index, so_far: jax.Array) -> jax.Array:
                return monoid.combine(so_far, self._load_partial(ref, slot(rank), piece))

            nothing = fragments.filled(jnp.asarray(monoid._identities(acc.dtype)), mine.shape)
            so_far = monoid.combine(lax.fori_loop(0, before, add, nothing), mine)
            return lax.fori_loop(before + 1, before + 1 + after, add, so_far)

        each = zip(self.accumulators, self._workspace, sums, strict=True)
        return [functools.partial(total, *arguments) for arguments in each]


def _either(condition: Any, on_true: Source, on_false: Source, piece: int) -> jax.Array:
    return lax.cond(condition, lambda: on_true(piece), lambda: on_false(piece))
