"""The few steps that Pallas cannot say, and the descriptions of memory that they take.

`ptx.machine` emits them as PTX. `sim.warpgroups` says them in plain Pallas, for Mosaic's
interpreter. All else, barriers and copies included, is the same code on the GPU and in tests.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.space.codes import Code
from pallas_kernels.space.indices import Index
from pallas_kernels.targets.hopper.plan.stages import Panels

TILE = plgpu.Layout.WGMMA
LINES = (TILE.reduce(1), TILE.reduce(0))  # Of a vector along the rows; along the columns.

type Held = jax.Array | jax.ShapeDtypeStruct  # Sums, or the type of sums that are all zero.


@dataclasses.dataclass(frozen=True)
class Shared:
    """A tile in one slot of a stage. `start` and `shape` are (rows, columns) of the stage."""

    ref: Any
    panels: Panels
    slot: Index
    start: tuple[Index, Index]
    shape: tuple[int, int]
    contracted: int = 1  # The dimension that a product contracts.

    @property
    def sides(self) -> tuple[int, int]:
        """The extents that a product keeps, and contracts."""
        return self.shape[1 - self.contracted], self.shape[self.contracted]

    def part(self, kept: tuple[int, int], contracted: tuple[int, int]) -> Shared:
        """A piece of it, from a start and an extent along each of `sides`."""
        (row, rows), (column, columns) = (kept, contracted)[:: 1 if self.contracted else -1]
        start = self.start[0] + row, self.start[1] + column
        return dataclasses.replace(self, start=start, shape=(rows, columns))


@dataclasses.dataclass(frozen=True)
class Coarse:
    """A tile of `shape` whose cells share the elements of a smaller array, such as scales.

    Attributes:
        ref: That array, in global memory or unswizzled in shared memory.
        index: Along each of its dimensions, the first cell's index,
        per: and how many indices share an element.
        dims: Its dimension for the registers' rows, and for their columns, if it varies there.
        runs: Along those, the length of aligned runs of cells that are sure to share one.
    """

    ref: Any
    index: tuple[Index, ...]
    per: tuple[int, ...]
    dims: tuple[int | None, ...]
    runs: tuple[int, ...]
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Cells:
    """A tile in global memory.

    Attributes:
        ref: The whole array.
        origin: The index of the first cell.
        dims: The array's dimension for the registers' rows, and for their columns.
        shape: The extents along those.
        limits: The range that counts along each, from the origin; None where all of it does.
        alignment: The bytes, up to 16, of which every row's start and limits are a multiple, if
            columns are contiguous; else 0.
    """

    ref: Any
    origin: tuple[Index, ...]
    dims: tuple[int, int]
    shape: tuple[int, ...]
    limits: tuple[tuple[Index, Index] | None, tuple[Index, Index] | None]
    alignment: int

    @property
    def aligned(self) -> bool:
        return self.alignment == 16


@dataclasses.dataclass(frozen=True)
class Fill:
    """Cells, and the stage that threads copy them into."""

    cells: Cells
    ref: Any
    panels: Panels


@dataclasses.dataclass(frozen=True)
class Window:
    """A few elements of an array in global memory, and the shared memory that they go to."""

    ref: Any
    origin: tuple[Index, ...]
    extents: tuple[int, ...]
    target: Any


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows of an array in global memory, each from the same `column` on.

    `starts` has each row's first 16-byte word of the array, or -1 for zeros. Row r is in register
    `r // 128` of lane `r // 4 % 32` of warp `r % 4`.
    """

    ref: Any
    starts: jax.Array
    column: Index


class Machine(Protocol):
    def registers(self, fragments: jax.Array, side: int | None) -> jax.Array:
        """A thread's registers of a tile, in row-major order; or of a vector along that side."""
        ...

    def fragments(self, registers: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """The inverse of `registers`, for a tile."""
        ...

    def hold(self, value: jax.Array) -> jax.Array:
        """Puts a tile in the form that `wgmma` takes and gives."""
        ...

    def sums(self, held: jax.Array) -> jax.Array:
        """The inverse of `hold`, once every product into it has been waited for."""
        ...

    def settle(self, *tiles: jax.Array) -> list[jax.Array]:
        """The tiles, computed before all that follows. In a branch, it keeps that one a branch."""
        ...

    def codes(self, tile: Shared, code: Code, along_rows: bool, dtype: np.dtype) -> jax.Array:
        """The numbers of a tile's codes, shaped as its `sides`, in a 16-bit float."""
        ...

    def spread(self, coarse: Coarse, dtype: np.dtype) -> jax.Array:
        """What each cell's scale multiplies by. Past the array's edge, the nearest."""
        ...

    def wgmma(
        self, held: Held, lhs: Shared | jax.Array, rhs: Shared, when: Any = None
    ) -> jax.Array:
        """Starts `held + lhs @ rhs`, as one group for `wgmma_wait`: an empty one unless `when`."""
        ...

    def lines(self, tile: Shared, first: Index, count: int, along: int) -> list[jax.Array]:
        """The vectors at `count` indices of the contracted axis, laid `along` rows or columns."""
        ...

    def vector(self, ref: Any, side: int) -> jax.Array:
        """A vector in unswizzled shared memory, laid along the rows (0) or the columns."""
        ...

    def add(self, cells: Cells, scratch: Any, window: Any) -> None:
        """Has TMA add a piece in `scratch` to `cells`, which are `window`, and commits no group."""
        ...

    def put(self, scratch: Any, value: jax.Array, transposed: bool) -> None:
        """Writes a piece, or for 16-bit dtypes its transpose, to a swizzled panel."""
        ...

    def widen(self, source: Shared, target: Shared) -> None:
        """Converts an fp8 tile to a float16 one, with no pass through wgmma's layout."""
        ...

    def store_rows(self, cells: Cells, scratch: Any) -> None:
        """Writes the cells inside their limits, from panels that this warpgroup has just filled."""
        ...

    def fill(self, fills: Sequence[Fill], slot: Index, batch: int) -> None:
        """Does TMA's work at any row alignment, with `batch` 16-byte words a thread in flight."""
        ...

    def gather(self, windows: Sequence[Window]) -> None:
        """Copies windows an element to a thread. Past the array's edge they are zero."""
        ...

    def prefetch(self, cells: Cells) -> None:
        """Asks for cells, whose columns are contiguous, to be brought into L2."""
        ...

    def open_rows(self, barriers: Any, filler: Index, fillers: int) -> None:
        """Sets up the barriers of a filler's own slots, on which copies of rows report."""
        ...

    def copy_rows(self, rows: Rows, ref: Any, panels: Panels, slot: Index) -> None:
        """Starts copying rows into a slot of a stage. Past the last column they are zero."""
        ...

    def copy_cells(self, fill: Fill, slot: Index) -> None:
        """The same for a tile whose rows are aligned to 4 or 8 bytes."""
        ...

    def commit_rows(self, barriers: Any, slot: Index) -> None:
        """Has the slot's barrier complete when the copies so far have landed."""
        ...

    def await_rows(self, barriers: Any, fill: Index) -> None:
        """Waits for the rows of a fill that is known to have been started."""
        ...

    def clear(self, tile: Shared, rows: tuple[Index, Index], reader: Index, readers: int) -> None:
        """Does one reader's share of zeroing a whole slot's rows outside a range."""
        ...

    def clear_vector(self, ref: Any, kept: tuple[Index, Index], reader: Index) -> None:
        """Has the first reader zero a vector in shared memory outside a range."""
        ...

    def function(self, name: str, arrays: Sequence[jax.Array], layout: Any) -> jax.Array:
        """The `lax` function of this name on float32. "div" and "logistic" are good to 2 ulp.

        Also "widen", from fp8; and "opaque", the identity on int32 that LLVM cannot see through.
        """
        ...

    def loading(self, tf32: bool) -> AbstractContextManager[None]:
        """TMA loads are issued inside it. With `tf32`, they round float32 to that."""
        ...

    def store_partial(self, ref: Any, index: Index, value: jax.Array, add: bool = False) -> None:
        """Keeps a piece of sums at `ref[index]` in the machine's own order, or adds it there."""
        ...

    def load_partial(self, ref: Any, index: Index) -> jax.Array:
        """The inverse of `store_partial`."""
        ...

    def wait(self, barrier: Any) -> None:
        """`plgpu.barrier_wait`."""
        ...

    def send(self, ref: Any, registers: jax.Array) -> None:
        """Keeps each thread's registers in shared memory, in the machine's own order."""
        ...

    def receive(self, ref: Any) -> jax.Array:
        """The inverse of `send`, in any warpgroup."""
        ...

    def fence(self, kind: Literal["release", "acquire"]) -> None:
        """Orders partial sums to global memory before, or after, a cluster's barrier."""
        ...

    def arrive(self, counters: Any, index: Index, count: Index) -> jax.Array:
        """Publishes this warpgroup's sums, and says if it is the last of `count` to do so."""
        ...

    def draw(self, counter: Any, tickets: Any, slot: Index) -> None:
        """Adds one to a counter, and leaves its old value in shared memory for the warpgroup."""
        ...

    def await_arrivals(self, counters: Any, index: Index, count: Index) -> None:
        """Spins until `count` warpgroups have arrived."""
        ...
