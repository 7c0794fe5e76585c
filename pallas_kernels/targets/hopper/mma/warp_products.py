"""Products of arrays that are spread over threads. `lhs` is (rows, k) and `rhs` is (k, columns)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import algebra
from pallas_kernels.space.axes import Space
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import regions
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, held

if TYPE_CHECKING:
    from pallas_kernels.targets.hopper.emit.worker import Worker


def added(worker: Worker, mma: ir.Mma) -> Array:
    """A thread's partial sums, with its part of one more product."""
    acc, arrays, (rows, columns) = mma.accumulator, worker.arrays, mma.accumulator.tile.axes
    tile = Space({**acc.tile, mma.axis: mma.rhs.tile[mma.axis]})
    left, right = tile.only((rows, mma.axis)), tile.only((mma.axis, columns))
    lhs = worker.value(mma.lhs, left) if isinstance(mma.lhs, ir.View) else mma.lhs
    lhs, rhs = arrays.broadcast(lhs, worker.layout_of(left)), worker.value(mma.rhs, right)
    if acc.instruction == "registers":
        return _by_registers(worker, mma, lhs, arrays.broadcast(rhs, worker.layout_of(right)))
    if mma.rhs.own_stage.is_put:
        raise NotImplementedError(
            f"{worker.program.name}: mma reads its right operand from memory; "
            "make the staged value its left one."
        )
    return _by_mma(arrays, worker.held[acc], lhs, rhs)


def _by_registers(worker: Worker, mma: ir.Mma, lhs: Array, rhs: Array) -> Array:
    """One outer product for each index of k that the thread holds."""
    acc, axis, arrays, inside = mma.accumulator, mma.axis, worker.arrays, []
    # Only a sum of products ignores the zeros past an edge.
    for view in ir.views_read(mma) if acc.semiring != algebra.SUM_PROD else ():
        if limit := worker.limits(view).get(axis):
            ks = arrays.indices(worker.origin(view, axis), rhs.spreads[:1], 0)
            inside.append(arrays.map(regions.between, ks, *map(jnp.int32, limit)))
    counts = regions.all_of(arrays, inside) if inside else None

    def step(sums: Any, a: Any, b: Any, valid: Any) -> Any:
        total = acc.semiring.add.combine(sums, acc.semiring.multiply(a, b)).astype(acc.dtype)
        return total if counts is None else jnp.where(valid, total, sums)

    code, sums = ir.on_scalars(step, *[acc.dtype] * 3, bool), worker.held[acc]
    lhs, rhs = worker.cast(lhs, acc.dtype), worker.cast(rhs, acc.dtype)
    for k in range(held(rhs.spreads)[0]):
        valid = counts is None or arrays.taken(counts, 0, [k]).registers
        (sums,) = worker.run(
            code, [sums, arrays.taken(lhs, 1, [k]), arrays.taken(rhs, 0, [k]), valid]
        )
    return sums


def _by_mma(arrays: Arrays, sums: Array, lhs: Array, rhs: Array) -> Array:
    """Any of a thread's indices of k may go into one instruction, if both sides give the same."""
    machine, (rows, columns) = arrays.machine, held(sums.spreads)
    depth = 8 // rhs.registers.dtype.itemsize
    order = sums.numbers.reshape(rows // 2, 2, columns // 2, 2).swapaxes(1, 2).ravel()
    registers = machine.pick([sums.registers], order.tolist())
    for k in range(0, held(rhs.spreads)[0], depth):
        left = machine.pick([lhs.registers], lhs.numbers[:, k : k + depth].ravel().tolist())
        right = machine.pick([rhs.registers], rhs.numbers[k : k + depth].T.ravel().tolist())
        registers = machine.mma(left, right, registers)
    return Array(machine.pick([registers], np.argsort(order).tolist()), sums.spreads)
