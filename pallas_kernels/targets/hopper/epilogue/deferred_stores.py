"""Deferred stores: finished pieces of one tile, which wait in registers and leave during the next.

A drain leaves the tensor cores idle, and all SMs drain at about the same time, which fills the
queues to L2. So a consumer with registers to spare only finishes its pieces, starts on the next
tile, and sends one every few steps while that tile's products run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.indices import Index, cdiv
from pallas_kernels.targets import evaluator
from pallas_kernels.targets.hopper.arch import WGMMA_ROWS
from pallas_kernels.targets.hopper.epilogue import drains
from pallas_kernels.targets.hopper.worker import fragments
from pallas_kernels.targets.hopper.worker.block import Block
from pallas_kernels.targets.hopper.worker.role import box

_IN_TURN = 8  # The most pieces that a step tests one by one. Each test is a branch.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeferredStores:
    """The pieces that `plan.deferral` keeps back."""

    is_owed: Any  # An int32, 0 or 1.
    origins: Sequence[Sequence[Index]]  # The tile's, in each output.
    values: Sequence[Sequence[jax.Array]]  # By piece, and then by output.

    @classmethod
    def empty(cls, block: Block) -> DeferredStores | None:
        if (deferral := block.plan.deferral) is None:
            return None
        shape, outs = (WGMMA_ROWS, deferral.store.width), deferral.outs
        origins = [[jnp.int32(0)] * len(out.shape) for out in outs]
        values = [fragments.filled(jnp.zeros((), out.dtype), shape) for out in outs]
        return cls(jnp.int32(0), origins, [values] * len(deferral.pieces))

    @classmethod
    def left_by(cls, drain: drains.TileDrain, sums: Sequence[drains.Source]) -> DeferredStores:
        """Runs a drain, but for the pieces that can wait. Those that bounds cut through cannot."""
        deferral, values = drain.role.plan.deferral, {}
        assert deferral is not None
        for piece in range(len(drain.store.corners)):
            if piece in deferral.pieces:
                values[piece] = drain.results(drain.arguments(sums, piece))
            else:
                drain.write(piece, drain.results(drain.arguments(sums, piece)))
        outs = drain.drain.outs
        can_wait = evaluator.conjunction(
            [drain.is_whole(out, drain.origin(out, piece)) for out in outs for piece in values]
        )

        @pl.when(can_wait ^ True)
        def _() -> None:
            for piece, results in values.items():
                drain.write(piece, results)

        origins = [list(map(jnp.int32, drain.origin(out, 0).values())) for out in outs]
        return cls(jnp.asarray(can_wait).astype(jnp.int32), origins, list(values.values()))

    def send_at(self, block: Block, consumer: Index, step: Index) -> None:
        """Sends the piece that is due at this step of a walk, if any is."""

        def is_due(first: int, last: int) -> Any:
            return step == first if first == last else (first <= step) & (step <= last)

        self._send(block, consumer, is_due)

    def send_from(self, block: Block, consumer: Index, step: Index) -> None:
        """Sends the pieces that are due at this step or later."""
        self._send(block, consumer, lambda _, last: step <= last)

    def _send(self, block: Block, consumer: Index, is_due: Callable[[int, int], Any]) -> None:
        """`is_due(first, last)` says whether any piece of those steps may leave now."""
        deferral, slots = block.plan.deferral, block.plan.piece_slots
        assert deferral is not None

        def send(number: int) -> None:
            drains.await_slot(number, slots)
            store, copies = deferral.store, []
            corner = dict(zip(store.frame, store.corners[deferral.pieces[number]], strict=True))
            each = zip(deferral.outs, store.routes, self.origins, self.values[number], strict=True)
            for out, route, starts, value in each:
                scratch = block.smem[route.piece].at[consumer, number % slots]
                block.machine.put(scratch, value, route.transposed)
                origin = {
                    axis: at + corner.get(axis, 0)
                    for axis, at in zip(out.axes or (), starts, strict=True)
                }
                copies.append((scratch, box(block.gmem[out], origin, store.extents)))
            plgpu.commit_smem()
            for ends in copies:
                plgpu.copy_smem_to_gmem(*ends, commit_group=False)
            plgpu.commit_smem_to_gmem_group()

        def search(numbers: range) -> None:
            size = 1 if len(numbers) <= _IN_TURN else cdiv(len(numbers), 2)
            for some in (numbers[start : start + size] for start in range(0, len(numbers), size)):
                due = is_due(some[0] * deferral.interval, some[-1] * deferral.interval)
                if due is not False:  # It is a Python bool where the step is static.
                    then = partial(send, some[0]) if size == 1 else partial(search, some)
                    pl.when((self.is_owed > 0) & due)(then)

        search(range(len(deferral.pieces)))
