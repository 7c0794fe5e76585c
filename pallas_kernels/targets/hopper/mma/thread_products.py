"""Products where the levels lay out the registers. `lhs` is (rows, k) and `rhs` is (k, columns)."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import algebra
from pallas_kernels.space.axes import Space
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout import regions
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays
from pallas_kernels.targets.hopper.layout.body import Body
from pallas_kernels.targets.hopper.layout.layouts import held


def added(body: Body, mma: ir.Mma) -> Array:
    """A thread's partial sums, with its part of one more product."""
    acc, (lhs, rhs) = mma.accumulator, body.operands(mma)
    if acc.instruction == "registers":
        return _by_registers(body, mma, lhs, rhs)
    return _by_mma(body.arrays, body.held[acc], lhs, rhs)


def _by_registers(body: Body, mma: ir.Mma, lhs: Array, rhs: Array) -> Array:
    """One outer product for each index of k that the thread holds."""
    acc, axis, arrays, inside = mma.accumulator, mma.axis, body.arrays, []
    along = body.tiles.of(Space({axis: mma.rhs.tile[axis]}))
    if along[0] and along[0].padded > along[0].extent:
        inside.append(arrays.map(jnp.less, arrays.indices(0, along, 0), along[0].extent))
    # Only a sum of products ignores the zeros past an edge.
    for view in ir.views_read(mma) if acc.semiring != algebra.SUM_PROD else ():
        if limit := body.limits(view).get(axis):
            ks = arrays.indices(body.origin(view, axis), along, 0)
            inside.append(arrays.map(regions.between, ks, *map(jnp.int32, limit)))
    counts = regions.all_of(arrays, inside) if inside else None

    def step(sums: Any, a: Any, b: Any, valid: Any) -> Any:
        total = acc.semiring.add.combine(sums, acc.semiring.multiply(a, b)).astype(acc.dtype)
        return total if counts is None else jnp.where(valid, total, sums)

    code, sums = ir.on_scalars(step, *[acc.dtype] * 3, bool), body.held[acc]
    lhs, rhs = (body.lowering.cast(side, acc.dtype) for side in (lhs, rhs))
    for k in range(held(along)[0]):
        valid = counts is None or arrays.taken(counts, 0, [k]).registers
        (sums,) = body.run(
            code, [sums, arrays.taken(lhs, 1, [k]), arrays.taken(rhs, 0, [k]), valid]
        )
    return sums


def _by_mma(arrays: Arrays, sums: Array, lhs: Array, rhs: Array) -> Array:
    """Any of a thread's indices of k may go into one instruction, if both sides give the same."""
    machine, (rows, columns) = arrays.machine, held(sums.layout)
    depth = 8 // rhs.dtype.itemsize
    order = sums.numbers.reshape(rows // 2, 2, columns // 2, 2).swapaxes(1, 2).ravel()
    registers = machine.pick([sums.registers], order.tolist())
    for k in range(0, held(rhs.layout)[0], depth):
        left = machine.pick([lhs.registers], lhs.numbers[:, k : k + depth].ravel().tolist())
        right = machine.pick([rhs.registers], rhs.numbers[k : k + depth].T.ravel().tolist())
        registers = machine.mma(left, right, registers)
    return Array(machine.pick([registers], np.argsort(order).tolist()), sums.layout)
