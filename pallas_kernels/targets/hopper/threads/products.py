"""Products of arrays that are spread over threads. `lhs` is (rows, k) and `rhs` is (k, columns)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels.targets.hopper.threads.arrays import Array, Arrays, Spreads, held


def by_registers(
    arrays: Arrays, step: Callable[..., Any], sums: Array, lhs: Array, rhs: Array, counts: Any
) -> Array:
    """One outer product for each index of k that the thread holds.

    `step(sums, a, b, counts)` adds a term. `counts` is over k, and is False past its edge.
    """
    for k in range(held(rhs.spreads)[0]):
        valid = arrays.taken(counts, 0, [k]).registers if isinstance(counts, Array) else counts
        sums = step(sums, arrays.taken(lhs, 1, [k]), arrays.taken(rhs, 0, [k]), valid)
    return sums


def by_mma(arrays: Arrays, sums: Array, lhs: Array, rhs: Array) -> Array:
    """Any of a thread's indices of k may go into one instruction, if both sides give the same."""
    machine, (rows, columns) = arrays.machine, held(sums.spreads)
    depth = 8 // rhs.registers.dtype.itemsize
    order = sums.numbers.reshape(rows // 2, 2, columns // 2, 2).swapaxes(1, 2).ravel()
    registers = machine.pick([sums.registers], order.tolist())
    for k in range(0, held(rhs.spreads)[0], depth):
        left = machine.pick([lhs.registers], lhs.numbers[:, k : k + depth].ravel().tolist())
        right = machine.pick([rhs.registers], rhs.numbers[k : k + depth].T.ravel().tolist())
        registers = machine.mma(left, right, registers)
    spreads: Spreads = sums.spreads
    return Array(machine.pick([registers], np.argsort(order).tolist()), spreads)
