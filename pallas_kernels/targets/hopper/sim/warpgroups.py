"""The `Machine` for Mosaic's interpreter, which cannot run inline PTX.

Products read their stages with ordinary loads, so the race detector sees them. It knows nothing of
counters or atomic adds, so named scopes mark those for the tests' own detector.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space import indices
from pallas_kernels.space.codes import Code, factor
from pallas_kernels.space.indices import Index
from pallas_kernels.targets import evaluator
from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.plan.pipelined_plan import PipelinedPlan
from pallas_kernels.targets.hopper.plan.resources import Buffer
from pallas_kernels.targets.hopper.plan.stages import Panels
from pallas_kernels.targets.hopper.sim import threads
from pallas_kernels.targets.hopper.worker.machine import (
    Cells,
    Coarse,
    Fill,
    Held,
    Rows,
    Shared,
    Window,
)


@dataclasses.dataclass(frozen=True)
class Simulated:
    """Of the interpreter's writes only TMA's clip at an edge, so stores go through `scratch`."""

    scratch: Mapping[str, Any]
    warpgroup: Index
    is_ragged: bool

    @staticmethod
    def buffers(plan: PipelinedPlan) -> dict[Any, Buffer]:
        shape = (plan.roles.consumers, 512, 512)
        return {out.dtype.name: Buffer("tests", shape, out.dtype) for out in plan.program.outputs}

    def registers(self, fragments: jax.Array, side: int | None) -> jax.Array:
        return threads.taken(fragments.reshape(-1), _places(fragments.shape, side))

    def fragments(self, registers: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return threads.taken(registers, np.argsort(_places(shape, None))).reshape(shape)

    def hold(self, value: jax.Array) -> jax.Array:
        return value

    def sums(self, held: jax.Array) -> jax.Array:
        return held

    def settle(self, *tiles: jax.Array) -> list[jax.Array]:
        return list(tiles)

    def codes(self, tile: Shared, code: Code, along_rows: bool, dtype: np.dtype) -> jax.Array:
        per = tile.panels.per
        start, shape = (tuple(map(indices.div, each, per)) for each in (tile.start, tile.shape))
        stored = _read(dataclasses.replace(tile, start=start, shape=shape))
        return code.decode(code.unpack(stored, 0 if along_rows else 1)).astype(dtype)

    def spread(self, coarse: Coarse, dtype: np.dtype) -> jax.Array:
        index = [jnp.full(coarse.shape, first) for first in coarse.index]
        for side, dim in enumerate(coarse.dims):
            if dim is not None:
                index[dim] += lax.broadcasted_iota(jnp.int32, coarse.shape, side)
        scales = coarse.ref[...]
        plgpu.commit_smem()
        elements = tuple(at // per for at, per in zip(index, coarse.per, strict=True))
        return factor(scales.at[elements].get(mode="clip")).astype(dtype)

    def wgmma(
        self, held: Held, lhs: Shared | jax.Array, rhs: Shared, when: Any = None
    ) -> jax.Array:
        if when is not None:
            return lax.cond(when, lambda: self.wgmma(held, lhs, rhs), lambda: held)
        held = jnp.zeros_like(held) if isinstance(held, jax.ShapeDtypeStruct) else held
        left = _read(lhs) if isinstance(lhs, Shared) else lhs
        return held + jnp.dot(left.astype(held.dtype), _read(rhs).T.astype(held.dtype))

    def lines(self, tile: Shared, first: Index, count: int, along: int) -> list[jax.Array]:
        return list(lax.dynamic_slice_in_dim(_read(tile).T, first, count))

    def vector(self, ref: Any, side: int) -> jax.Array:
        value = ref[...]
        plgpu.commit_smem()
        return value

    def _load(self, cells: Cells) -> jax.Array:
        window, transposed = _window(cells)
        zeros = jnp.zeros(cells.shape, cells.ref.dtype)

        def masked() -> jax.Array:
            return jnp.where(_mask(cells), window[...].T if transposed else window[...], zeros)

        return lax.cond(jnp.any(_mask(cells)), masked, lambda: zeros)

    def store_rows(self, cells: Cells, scratch: Any) -> None:
        value = jnp.concatenate(scratch[...], axis=1)
        if not self.is_ragged or cells.limits[0] is None:
            self._overwrite(cells, value)
            return
        # Other workers write the rows around these, so those must not even be rewritten.
        low, high = (jnp.clip(end, 0, len(value)) for end in cells.limits[0])
        count = jnp.maximum(high - low, 0)
        for length in (2**bit for bit in range(len(value).bit_length())):
            first = low + (count & -2 * length)
            origin = [at + first * (dim == cells.dims[0]) for dim, at in enumerate(cells.origin)]
            some = dataclasses.replace(
                cells,
                origin=origin,
                shape=(length, *cells.shape[1:]),
                limits=(None, cells.limits[1]),
            )
            rows = lax.dynamic_slice_in_dim(value, first, length)
            pl.when(count & length > 0)(functools.partial(self._overwrite, some, rows))

    def _overwrite(self, cells: Cells, value: jax.Array) -> None:
        window, transposed = _window(cells)
        index = (*map(slice, window.shape), 0)[:2]
        scratch = self.scratch[value.dtype.name].at[(self.warpgroup, *index)]

        @pl.when(jnp.any(_mask(cells)))
        def _() -> None:
            merged = jnp.where(_mask(cells), value, window[...].T if transposed else window[...])
            scratch[...] = merged.T if transposed else merged
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(scratch, window)
            plgpu.wait_smem_to_gmem(0)

    def add(self, cells: Cells, scratch: Any, window: Any) -> None:
        @pl.when(jnp.any(_mask(cells)))
        def _() -> None:
            with jax.named_scope("atomic"):
                before = window[...]
            scratch[...] += before
            plgpu.commit_smem()
            with jax.named_scope("atomic"):
                plgpu.copy_smem_to_gmem(scratch, window)
                plgpu.wait_smem_to_gmem(0)

    def put(self, scratch: Any, value: jax.Array, transposed: bool) -> None:
        scratch[...] = value.T if transposed else value

    def widen(self, source: Shared, target: Shared) -> None:
        value = jnp.stack(jnp.split(_read(source).astype(jnp.float16), target.panels.count, axis=1))
        target.ref[target.slot, :, pl.ds(target.start[0], target.shape[0])] = value

    def fill(self, fills: Sequence[Fill], slot: Index, batch: int) -> None:
        for each in fills:
            each.ref[slot] = jnp.stack(jnp.split(self._load(each.cells), each.panels.count, axis=1))

    def gather(self, windows: Sequence[Window]) -> None:
        for each in windows:
            index = jnp.ix_(
                *(at + jnp.arange(n) for at, n in zip(each.origin, each.extents, strict=True))
            )
            each.target[...] = (
                each.ref[...]
                .at[index]
                .get(mode="fill", fill_value=0, wrap_negative_indices=False)
                .reshape(each.target.shape)
            )

    def prefetch(self, cells: Cells) -> None:
        """There is no cache."""

    def open_rows(self, barriers: Any, filler: Index, fillers: int) -> None:
        """These copies land at once."""

    def copy_rows(self, rows: Rows, ref: Any, panels: Panels, slot: Index) -> None:
        starts = rows.starts.reshape(-1, 4, 32).mT.reshape(-1)[: panels.rows, None]
        columns = rows.column + jnp.arange(panels.count * panels.width)
        read = rows.ref[...].reshape(-1)[starts * (16 // panels.dtype.itemsize) + columns]
        read = jnp.where((starts >= 0) & (columns < rows.ref.shape[-1]), read, jnp.zeros_like(read))
        ref[slot] = jnp.stack(jnp.split(read, panels.count, axis=1))

    def copy_cells(self, fill: Fill, slot: Index) -> None:
        self.fill([fill], slot, 1)

    def commit_rows(self, barriers: Any, slot: Index) -> None:
        plgpu.commit_smem()

    def await_rows(self, barriers: Any, fill: Index) -> None:
        """These copies land at once."""

    def clear(self, tile: Shared, rows: tuple[Index, Index], reader: Index, readers: int) -> None:
        @pl.when(reader == 0)
        def _() -> None:
            value = tile.ref[tile.slot]
            inside = evaluator.inside(lax.broadcasted_iota(jnp.int32, value.shape, 1), rows)
            tile.ref[tile.slot] = jnp.where(inside, value, jnp.zeros_like(value))

    def clear_vector(self, ref: Any, kept: tuple[Index, Index], reader: Index) -> None:
        @pl.when(reader == 0)
        def _() -> None:
            ref[...] = jnp.where(evaluator.inside(jnp.arange(ref.shape[0]), kept), ref[...], 0)

    def function(self, name: str, arrays: Sequence[jax.Array], layout: Any) -> jax.Array:
        return {"widen": jnp.float32, "opaque": jnp.int32, **vars(lax)}[name](*arrays)

    def loading(self, tf32: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # These products read all of a float32.

    def store_partial(self, ref: Any, index: Index, value: jax.Array, add: bool = False) -> None:
        with jax.named_scope("partial/atomic" if add else "partial"):
            ref[index] = ref[index] + value if add else value

    def wait(self, barrier: Any) -> None:
        plgpu.barrier_wait(barrier)

    def send(self, ref: Any, registers: jax.Array) -> None:
        ref[...] = registers

    def receive(self, ref: Any) -> jax.Array:
        return ref[...]

    def load_partial(self, ref: Any, index: Index) -> jax.Array:
        with jax.named_scope("partial"):
            return ref[index]

    def fence(self, kind: str) -> None:
        """The interpreter's barriers order all memory."""

    # The interpreter runs one cluster at a time, in order, so counters need not be atomic.
    def arrive(self, counters: Any, index: Index, count: Index) -> jax.Array:
        with jax.named_scope("counter"):
            counters[index] = arrived = counters[index] + 1
        return arrived == count

    def draw(self, counter: Any, tickets: Any, slot: Index) -> None:
        with jax.named_scope("counter"):
            counter[0] = (ticket := counter[0]) + 1
        tickets[slot] = ticket

    def await_arrivals(self, counters: Any, index: Index, count: Index) -> None:
        def look(_: Any = None) -> jax.Array:
            with jax.named_scope("counter"):
                return counters[index]

        lax.while_loop(lambda seen: seen < count, look, look())


def _places(shape: tuple[int, ...], side: int | None) -> np.ndarray:
    """For each register of each thread, its cell's place in a dense array."""
    cuts = layouts.WGMMA_CUTS if side is None else [layouts.WGMMA_CUTS[side]]
    tables = layouts.coordinates(tuple(map(layouts.along, shape, cuts)), THREADS)
    return np.ravel_multi_index(tables, shape).T.ravel()


def _read(tile: Shared) -> jax.Array:
    """The tile as (kept, contracted)."""
    panels = tile.ref[tile.slot, :, pl.ds(tile.start[0], tile.shape[0])]
    plgpu.commit_smem()  # Orders these reads before the copy that next fills the slot.
    value = lax.dynamic_slice_in_dim(jnp.concatenate(panels, 1), tile.start[1], tile.shape[1], 1)
    return value if tile.contracted else value.T


def _window(cells: Cells) -> tuple[Any, bool]:
    """The cells as a ref, and whether that is their transpose."""
    extents = dict(zip(cells.dims, cells.shape, strict=True))
    index = [
        pl.ds(jnp.int32(start), extents[dim]) if dim in extents else start
        for dim, start in enumerate(cells.origin)
    ]
    return cells.ref.at[tuple(index)], list(extents) != sorted(extents)


def _mask(cells: Cells) -> Any:
    return evaluator.conjunction(
        [
            evaluator.inside(lax.broadcasted_iota(jnp.int32, cells.shape, side), limit)
            for side, limit in enumerate(cells.limits)
            if limit
        ]
    )
