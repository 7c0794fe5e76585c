"""Turns a program into a `pallas_call`.

The blocks level is the grid. A grid step holds all that its block touches, so walks, warpgroups
and the blocks of a cluster run in sequence over slices of it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.space import indices, shares
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit, Partition
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import ir
from pallas_kernels.targets.grid.worker import Memory, Worker

TPU_VMEM_BYTES = 64 * 2**20
_TPU_TILE = (8, 128)


def _members(partition: Partition) -> tuple[Digit, ...]:
    return (*partition.of(Scope.CLUSTER), *partition.of(Scope.WARPGROUPS))


def _block(partition: Partition) -> Space:
    """What one grid step holds. An axis whose runs are interleaved is held whole."""
    launch = partition.launch_digits
    inner = [digit for digit in partition.digits if digit not in launch]
    extents = {axis: partition.reach(axis, inner) for axis in partition.sizes}
    for digit in launch:
        if digit.stride < extents[digit.axis]:
            extents[digit.axis] = partition.reach(digit.axis, partition.digits)
    return Space(extents)


def vmem_bytes(program: ir.Program) -> int:
    """The on-chip memory of one grid step: two buffers for each operand, and the accumulators."""
    block = _block(program.partition)
    held = [(2, block.only(o.axes), o.dtype) for o in program.operands if o.axes is not None]
    held += [(1, accumulator.tile, accumulator.dtype) for accumulator in program.accumulators]
    return sum(copies * math.prod(tile.shape) * dtype.itemsize for copies, tile, dtype in held)


def tpu_order(program: ir.Program, operand: ir.Operand) -> tuple[Axis, ...]:
    """An operand's axes with the batches first: a TPU tiles the last two."""
    block, axes = _block(program.partition), operand.axes or ()
    is_batch = {a: block[a] == 1 < program.partition.sizes[a] for a in axes}
    return (
        tuple(sorted(axes, key=lambda a: not is_batch[a]))
        if any(map(is_batch.get, axes[-2:]))
        else axes
    )


def check_for_tpu(program: ir.Program) -> None:
    """Refuses what a TPU cannot hold."""
    block = _block(program.partition)
    for operand in program.operands:
        minor = zip(reversed(operand.axes or ()), reversed(_TPU_TILE), strict=False)
        for axis, multiple in minor:
            if block[axis] % multiple and block[axis] != program.partition.sizes[axis]:
                raise ValueError(
                    f"{program.name}: a block holds {block[axis]} elements of {operand.name} along "
                    f"{axis}; on a TPU that must be the whole axis or a multiple of {multiple}."
                )
    if (needed := vmem_bytes(program)) > TPU_VMEM_BYTES:
        raise ValueError(
            f"{program.name}: a block needs {needed} bytes of VMEM, and the most is "
            f"{TPU_VMEM_BYTES}; use smaller tiles, or split a walked axis across blocks."
        )


def launch(program: ir.Program, arrays: Sequence[jax.Array], interpret: Any) -> list[jax.Array]:
    """Runs `program` on the arrays of its `arguments`. `interpret` is `pallas_call`'s."""
    partition, block = program.partition, _block(program.partition)
    schedule = Schedule(partition, sms=1)
    # A tile stays in VMEM only while consecutive steps write it, so its partials come together.
    position_of = functools.partial(schedule.position, runs_last=True)
    given = dict(zip(program.arguments, arrays, strict=True))
    tables = [operand for operand in program.inputs if operand.axes is None]
    tiled = [operand for operand in program.arguments if operand.axes is not None]
    members = _members(partition)

    def block_index(tile: Any) -> dict[Any, Any]:
        position = position_of(tile)
        return {axis: indices.div(partitions.origin(axis, position), block[axis]) for axis in block}

    def spec(operand: ir.Operand) -> pl.BlockSpec:
        axes = operand.axes or ()
        return pl.BlockSpec(
            block.only(axes).shape, lambda tile, *_: tuple(map(block_index(tile).get, axes))
        )

    def body(*refs: Any) -> None:
        *operand_refs, accumulators, merged = refs
        inputs, outputs = operand_refs[: len(arrays)], operand_refs[len(arrays) :]
        given_refs = dict(zip((*tables, *tiled), inputs, strict=True))
        out_refs = dict(zip(program.outputs, outputs, strict=True))
        for operand in (out for out in program.outputs if out.is_initialised):
            out_refs[operand][...] = given_refs[operand][...]
        tile = pl.program_id(0)
        memory = Memory(
            refs=given_refs | out_refs,
            starts={axis: index * block[axis] for axis, index in block_index(tile).items()},
            accumulators=dict(zip(program.accumulators, accumulators, strict=True)),
            merged=dict(zip(partial, merged, strict=True)),
            members=members,
        )

        def member(number: Any, _: None) -> None:
            position = {**position_of(tile), **partitions.place(members, number)}
            Worker(program, position, memory).run(program.body, ())

        if partitions.count(members) == 1:
            member(0, None)
        else:
            lax.fori_loop(0, partitions.count(members), member, None)

    partial = [
        accumulator
        for drain in program.all(ir.Drain)
        if shares.share(partition, drain.outs[0].operand.axes or ()).digits
        for accumulator in drain.accumulators
    ]
    call = pl.pallas_call(
        body,
        out_shape=[
            jax.ShapeDtypeStruct(
                out.shape, out.dtype, manual_axis_type=jax.sharding.ManualAxisType()
            )
            for out in program.outputs
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tables),
            grid=(schedule.tiles,),
            in_specs=[spec(operand) for operand in tiled],
            out_specs=[spec(operand) for operand in program.outputs],
            scratch_shapes=[
                [pltpu.VMEM(acc.tile.shape, acc.dtype) for acc in program.accumulators],
                [pltpu.VMEM((partitions.count(members), *a.tile.shape), a.dtype) for a in partial],
            ],
        ),
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=TPU_VMEM_BYTES * 3 // 2),
        interpret=interpret,
        name=program.name,
    )
    return call(*(given[table].reshape(-1) for table in tables), *(given[o] for o in tiled))
