"""A consumer: a warpgroup that runs the body on the stages that the producer fills.

Its base classes each add one thing: `Body` the arrays and their layouts, `Worker` control flow and
global memory, `Role` the block and its job, and `StageReader` the waiting for stages. This adds
wgmma, and drains that leave in pieces.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.level import Scope
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.arch import WGMMA_ROWS
from pallas_kernels.targets.hopper.emit.loops import Looper
from pallas_kernels.targets.hopper.emit.stages import StageReader
from pallas_kernels.targets.hopper.epilogue import drains, merges
from pallas_kernels.targets.hopper.epilogue.deferred_stores import DeferredStores
from pallas_kernels.targets.hopper.layout import convert
from pallas_kernels.targets.hopper.layout.body import identity
from pallas_kernels.targets.hopper.loads import access, packed
from pallas_kernels.targets.hopper.mma import products
from pallas_kernels.targets.hopper.worker import fragments


class Consumer(StageReader):
    """It holds a product's accumulator as fragments, or as just their type while they are zero."""

    def staged(self, view: ir.View) -> Any:
        if view.ahead in self.tiles.stages:
            return convert.either(self.arrays, access.load_vector(self, view, self.slot(view)))
        if (frame := self.tiles.staged_frame(view)) is None:
            return None
        self.loaded.add(view.stage)
        load = packed.load if view.operand.packing else access.load_staged
        return self.arranged(self.array_of(load(self, view, self.slot(view))), frame, view.tile)

    def put(self, operation: ir.Put) -> None:
        stage, value = operation.view.own_stage, operation.value
        tile = access.shared(self, operation.view, self.slot(operation.view))
        panels = tile.panels
        if any(stage in group.stages for group in self.running):
            self.wait()
        if stage not in self.plan.pooled:  # Other warps may still be reading what was put before.
            plgpu.commit_smem()
        if isinstance(value, ir.View):
            source = access.shared(self, value, self.slot(value))
            is_fp8 = source.panels.dtype.itemsize == 1 and source.panels.dtype.kind not in "iu"
            if is_fp8 and panels.dtype == jnp.float16 and source.panels.axes == panels.axes:
                self.block.machine.widen(source, tile)
                plgpu.commit_smem()
                return
        value = self.fragments_of(self.to_stage(operation), stage.tile.shape)
        for panel, row in itertools.product(
            range(panels.count), range(0, tile.shape[0], WGMMA_ROWS)
        ):
            piece = value[row : row + WGMMA_ROWS, panel * panels.width : (panel + 1) * panels.width]
            rows = pl.ds(tile.start[0] + row, WGMMA_ROWS)
            self.block.machine.put(tile.ref.at[tile.slot, panel, rows], piece, transposed=False)
        plgpu.commit_smem()

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        self.wait()
        return Looper(self, operation).run()

    def keep_branch(self) -> None:
        self.block.machine.settle()

    def write(self, operation: ir.Write) -> None:
        acc, value = operation.accumulator, operation.value
        if (frame := self.plan.frames.get(acc)) is None:
            super().write(operation)
            return
        self.wait(acc)
        if value is None and acc.is_in_place:  # The first product can then ignore the registers.
            self.held[acc] = jax.ShapeDtypeStruct(frame.shape, acc.dtype)
            return
        if value is None:
            value = fragments.filled(identity(acc), frame.shape)
        else:
            value = self.converted(value, self.tiles.of_accumulator(acc), "set")
            value = self.fragments_of(self.arranged(value, acc.tile, frame), frame.shape)
        self.held[acc] = self.block.machine.hold(value) if acc.is_in_place else value

    def carried(self, accumulator: ir.Accumulator) -> Any:
        if isinstance(held := self.held[accumulator], jax.ShapeDtypeStruct):
            return self.block.machine.hold(fragments.filled(jnp.zeros((), held.dtype), held.shape))
        return held

    def partial_sums(self, accumulator: ir.Accumulator) -> Any:
        if (frame := self.plan.frames.get(accumulator)) is None:
            return self.held[accumulator]
        return self.arranged(self.array_of(self._sums(accumulator)), frame, accumulator.tile)

    def _sums(self, accumulator: ir.Accumulator) -> jax.Array:
        late = (mma.accumulator for loop in self.plan.loops.values() for mma in loop.late)
        overlapped = (acc for g in self.running if g.is_overlapped for acc in g.accumulators)
        if self.running and accumulator in (*late, *overlapped):
            self.block.machine.settle()  # Else ptxas waits ahead of the step's arithmetic.
        follows_loop = any(g.outlives_step and accumulator in g.accumulators for g in self.running)
        self.wait(accumulator)
        for group in self.running:
            group.is_overlapped = self.plan.overlaps
        if follows_loop or not any(digit.scope is Scope.WALK for digit in self.position):
            self.block.machine.settle()  # Else ptxas may read the sums ahead of a loop's last wait.
        held = self.carried(accumulator)
        return self.block.machine.sums(held) if accumulator.is_in_place else held

    def mma(self, operation: ir.Mma) -> None:
        acc, stages = operation.accumulator, [view.stage for view in ir.views_read(operation)]
        if not isinstance(operation.lhs, ir.View):
            shape = acc.tile.shape[0], operation.rhs.tile[operation.axis]
            lhs = self.fragments_of(self.left_operand(operation), shape)
            operation = dataclasses.replace(operation, lhs=lhs)
        product = products.Product(self, operation, self.slot)
        issue_late, self.issue_late = self.issue_late, None
        if issue_late:
            self.block.await_tensor_cores(self.reader)
        if operation.late:
            self.kept[operation.rhs.stage] = operation.lhs
        elif acc.is_in_place:
            self.held[acc] = product.start(self.held[acc])
            self.started([acc], stages)
        elif acc.promotion:
            self.wait()
            self.held[acc] = product.promoted(self.held[acc])
        else:
            self.loaded.update(stages)
            self.held[acc] = product.outer(self.held[acc])
        if issue_late:
            issue_late()
            self.block.pass_tensor_cores(self.reader)

    def drain(self, operation: ir.Drain) -> Sequence[Any] | None:
        if (store := self.plan.store_plan_of(operation)) is None:
            return super().drain(operation)
        self.await_reads(*operation.outs)
        drain = drains.TileDrain(self, operation, store, self.number)
        writes = self.writes(operation)
        sums = [drain.pieces_of(self._sums(acc)) for acc in operation.accumulators]
        if self.deferred:
            assert writes is True  # A drain that some workers skip is never deferred.
            self.deferred = DeferredStores.left_by(drain, sums)
            return None
        run = merges.Merge(drain, store.merging).run if store.merging else drain.run
        pl.when(writes)(lambda: run(sums))
        tile = operation.outs[0].tile
        return [self.arranged(self.array_of(x), store.frame, tile) for x in drain.given_back()]


class Finisher(Consumer):
    """A warpgroup of a merge's second pass. It runs only the drains, and what they need."""

    def drain(self, operation: ir.Drain) -> None:
        store = self.plan.store_plans[operation.epilogue.code]
        drain = drains.TileDrain(self, operation, store, self.number)
        pl.when(self.writes(operation))(merges.Merge(drain, self.plan.merged[store]).second_pass)
