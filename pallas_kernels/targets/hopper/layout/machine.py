"""What threads can do with their registers. `native.lanes` emits it, and `simulated` computes it.

A thread's *registers* are one flat array, whose layout is the machine's. A scalar in their place
is the same in every register of every thread. So arithmetic is plain `jnp`, on both machines.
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
    """

    ref: Any
    terms: Sequence[tuple[Registers, int]]
    offsets: Sequence[int]
    valid: Any
    length: int


class Machine(Protocol):
    def thread(self) -> jax.Array:
        """Each thread's number in its cluster."""
        ...

    def constants(self, numbers: Sequence[int]) -> jax.Array:
        """A register for each number."""
        ...

    def pick(self, arrays: Sequence[Registers], numbers: Sequence[int]) -> jax.Array:
        """Some of the registers of `arrays`, counted end to end. It costs nothing."""
        ...

    def elementwise(self, equation: core.JaxprEqn, arrays: list[Registers]) -> Registers: ...

    def shuffle(self, words: jax.Array, mask: int) -> jax.Array:
        """The int32 registers of the lane whose number differs in the bits of `mask`."""
        ...

    def exchange(self, words: jax.Array, sources: jax.Array, far: bool, buffer: int) -> jax.Array:
        """The int32 registers of each thread that `sources` numbers, through shared memory.

        Every thread of the block takes part, or with `far` of the cluster. A barrier of theirs
        must come between two uses of one buffer; an exchange through the other has one.
        """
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
