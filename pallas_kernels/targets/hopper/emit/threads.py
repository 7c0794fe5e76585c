"""The kernel for levels with lanes or warps. Its stages are registers, which each thread loads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space import indices
from pallas_kernels.space.partition import Position
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.emit.kernels import Launcher, Memory, Types
from pallas_kernels.targets.hopper.layout.arrays import Arrays
from pallas_kernels.targets.hopper.layout.regions import Region
from pallas_kernels.targets.hopper.mma import thread_products
from pallas_kernels.targets.hopper.plan.thread_plan import ThreadPlan
from pallas_kernels.targets.hopper.worker.worker import Worker


def run(plan: ThreadPlan, launcher: Launcher, given: Memory, made: Types) -> Memory:
    schedule, threads = plan.schedule, plan.tiles.threads

    def main(arrays: Arrays, gmem: Memory, worker: Any) -> None:
        def work(tile: Any, has_tile: Any = True) -> None:
            ThreadWorker(plan, arrays, gmem, schedule.position(tile), has_tile).run(
                plan.program.body, ()
            )

        def job(number: Any, _: None) -> None:
            with arrays.repeatable():
                work(schedule.job(worker, number).tile)

        if threads.tiles_per_block > 1:
            tile = worker * threads.tiles_per_block + indices.div(
                arrays.machine.thread(), threads.count
            )
            if schedule.tiles % threads.tiles_per_block == 0:
                work(tile)
            else:
                work(indices.minimum(tile, schedule.tiles - 1), tile < schedule.tiles)
        elif schedule.workers == schedule.tiles:
            work(worker)
        else:
            lax.fori_loop(0, schedule.jobs(worker), job, None)

    return launcher.run_threads(
        main, given, made, plan.shared, plan.program.name, plan.workers, threads, plan.scratch_words
    )


class ThreadWorker(Worker[ThreadPlan]):
    def __init__(
        self,
        plan: ThreadPlan,
        arrays: Arrays,
        gmem: Mapping[Any, Any],
        position: Position,
        has_tile: Any,
    ) -> None:
        super().__init__(plan, arrays, gmem, position)
        self.has_tile = has_tile
        self.stages: dict[ir.Stage | None, Any] = {}
        self._read = {view.stage or view.ahead for _, view in self.program.reads}

    def staged(self, view: ir.View) -> Any:
        stage = view.stage or view.ahead
        return stage and self.part(self.stages[stage], stage, view)

    def _loaded(self, views: Sequence[ir.View]) -> list[tuple[ir.View, ir.Stage, Region]]:
        """Those of the views that are read, with their stages and their cells."""
        stages = ((view, view.stage or view.ahead) for view in views)
        return [
            (view, stage, self.region(view, self.tiles.of_stage(stage)))
            for view, stage in stages
            if stage and stage in self._read
        ]

    def start_loads(self, views: Sequence[ir.View], *conditions: Any) -> list[Any]:
        accesses = (region.access(self.arrays, *conditions) for *_, region in self._loaded(views))
        return list(map(self.arrays.machine.load, accesses))

    def finish_loads(self, views: Sequence[ir.View], words: Sequence[Any]) -> None:
        for (view, stage, region), own in zip(self._loaded(views), words, strict=True):
            self.stages[stage] = self.through(view, region, region.unpacked(self.arrays, own))

    def fetch(self, operation: ir.Fetch) -> None:
        self.finish_loads([operation.view], self.start_loads([operation.view]))

    def put(self, operation: ir.Put) -> None:
        self.stages[operation.view.stage] = self.to_stage(operation)

    def isowner(self, _: ir.IsOwner) -> Sequence[Any]:
        return [jnp.bool(True)]

    def mma(self, operation: ir.Mma) -> None:
        self.held[operation.accumulator] = thread_products.added(self, operation)

    def loop(self, operation: ir.Loop) -> Sequence[Any]:
        views, key = operation.staged + operation.vectors, operation.step.code
        bounds, listings = jax.tree.map(
            lambda x: self.uniform(x, "a walk is bounded by"),
            (operation.bounds, operation.listings),
        )
        uniform = dataclasses.replace(operation, bounds=bounds, listings=listings)
        steps = self.steps_of(uniform, self.position)
        length = self.uniform(steps.length, "a walk's length is")
        touched, runs_ahead = self.touched(key.operations()), self.plan.runs_ahead(operation)

        def start_loads(number: Any, *conditions: Any) -> list[Any]:
            with self.moved(steps.position(number)):
                return self.start_loads(views, *conditions)

        def step(number: Any, carry: Sequence[Any], words: Sequence[Any]) -> Any:
            with self.moved(steps.position(number)):
                self.finish_loads(views, words)
                return self.state(key, self.call(operation.step, *carry), touched)

        def body(number: Any, state: Any) -> Any:
            (carry, held), words = state
            ahead = start_loads(number + 1, number + 1 < length) if runs_ahead else []
            with self.nested(dict(zip(touched, held, strict=True))):
                return step(number, carry, words if runs_ahead else start_loads(number)), ahead

        start = self.state(key, operation.carry, touched)
        if indices.is_static(length) and length == 1:
            return step(0, start[0], start_loads(0))[0]
        first = start_loads(0, length > 0) if runs_ahead else []
        (carry, held), _ = lax.fori_loop(0, length, body, (start, first))
        self.held.update(zip(touched, held, strict=True))
        return carry
