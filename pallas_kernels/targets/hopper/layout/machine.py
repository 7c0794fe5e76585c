"""What threads can do with their registers. `ptx.lanes` emits it, and `sim.threads` computes it.

A thread's *registers* are one flat array, whose form is the machine's own. A scalar in their place
is the same in every register of every thread. So arithmetic is plain `jnp` on any machine.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend import core

type Registers = Any

EXCHANGED = 4  # The most registers in one exchange.


@dataclasses.dataclass(frozen=True)
class Access:
    """Runs of `length` neighbouring elements of an array in global memory, each aligned.

    Attributes:
        ref: The array.
        terms: Indices, with one register or one for each run, and the strides that they multiply.
        offsets: What each run adds to the sum of those.
        valid: Which runs to touch, in the same form as an index; or True.
        length: The elements in a run.
        is_written: Whether the kernel writes the array, so that it is no read-only data.
    """

    ref: Any
    terms: Sequence[tuple[Registers, int]]
    offsets: Sequence[int]
    valid: Any
    length: int
    is_written: bool = False


@dataclasses.dataclass(frozen=True)
class Route:
    """Words of the conversion scratch, counted from `base`. Those outside `size` are skipped.

    Attributes:
        writes: Where each register is written, in the thread's own block.
        reads: Where each result is read. One that is skipped is zero.
        blocks: For each read, the block of the cluster to read from; None for the thread's own.
        base: The first word of the tile's own part of the scratch.
        size: The words in that part.
    """

    writes: Registers
    reads: Registers
    blocks: Registers | None
    base: Registers
    size: int


class Machine(Protocol):
    def thread(self, fresh: bool = False) -> jax.Array:
        """Each thread's number among those that may share a tile.

        What is computed from a `fresh` one is not hoisted out of loops, to hold registers there.
        """
        ...

    def constants(self, numbers: Sequence[int]) -> jax.Array:
        """A register for each number."""
        ...

    def pick(self, arrays: Sequence[Registers], numbers: Sequence[int]) -> jax.Array:
        """Some of the registers of `arrays`, counted end to end. It costs nothing."""
        ...

    def scalar(self, register: jax.Array) -> jax.Array:
        """A register that is known to be the same in every thread, as a scalar."""
        ...

    def elementwise(self, equation: core.JaxprEqn, arrays: list[Registers]) -> Registers: ...

    def shuffle(self, words: jax.Array, lanes: int | jax.Array) -> jax.Array:
        """The int32 registers of the lane whose number differs in the bits of `lanes`."""
        ...

    def exchange(self, words: jax.Array, sources: jax.Array, far: bool, buffer: int) -> jax.Array:
        """The int32 registers of each thread that `sources` numbers, through shared memory.

        Every thread of the block takes part, or with `far` of the cluster. A barrier of theirs
        must come between two uses of one buffer; an exchange through the other has one.
        """
        ...

    def route(self, words: jax.Array, route: Route) -> jax.Array:
        """Writes int32 registers to shared memory and reads others back, with its own barriers."""
        ...

    def barrier(self, far: bool) -> None: ...

    def load(self, access: Access) -> jax.Array:
        """Starts the loads, and gives words for `unpack`. Runs that are not valid are zero."""
        ...

    def unpack(self, words: jax.Array, dtype: np.dtype, length: int) -> jax.Array:
        """A register for each element of the runs. It waits for their loads."""
        ...

    def store(self, access: Access, value: jax.Array, add: bool) -> None: ...

    def mma(self, lhs: jax.Array, rhs: jax.Array, sums: jax.Array) -> jax.Array:
        """One warp's products of 16 rows by 8 columns over 32 bytes, for every pair of those.

        A thread's registers are shaped (tiles, 2 rows, k), (tiles, k) and (tiles, tiles, 2, 2).
        """
        ...

    def print(self, text: str, values: Sequence[jax.Array], valid: jax.Array) -> None:
        """Prints a line for each register that is `valid`. `text` is a format of `printf`."""
        ...
