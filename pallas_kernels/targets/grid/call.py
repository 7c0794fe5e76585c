"""Turns a program into a `pallas_call`.

The blocks level is the grid. A grid step holds all that its block touches, so walks, warpgroups
and the blocks of a cluster run in sequence over slices of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.space import indices
from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.level import Scope
from pallas_kernels.space.partition import Digit, Partition
from pallas_kernels.targets import evaluator, ir
from pallas_kernels.targets.grid import visits
from pallas_kernels.targets.grid.memory import Memory
from pallas_kernels.targets.grid.worker import Worker

TPU_VMEM_BYTES = 64 * 2**20
_TPU_TILE = (8, 128)


def _members(partition: Partition) -> tuple[Digit, ...]:
    digits = (*partition.of(Scope.CLUSTER), *partition.of(Scope.WARPGROUPS))
    return tuple(digit for digit in digits if digit not in partition.layout)


def _merging(program: ir.Program) -> tuple[Digit, ...]:
    """The cuts whose workers each keep a running total of their own while partials are merged.

    Blocks can share one if the partials of each tile are made one after another.
    """
    partition, launch = program.partition, program.partition.launch_digits
    each = (program.share(drain).digits for drain in program.all(ir.Drain) if not drain.adds)
    runs = {digit for digit in launch if digit.stated and digit.count > 1}
    in_a_row = all(set(digits).intersection(launch) in (runs, set()) for digits in each)
    return _members(partition) + launch * (not in_a_row)


def _block(partition: Partition) -> Space:
    """What one grid step holds. An axis whose runs are interleaved is held whole."""
    launch = partition.launch_digits
    inner = [digit for digit in partition.digits if digit not in launch]
    extents = {axis: partition.reach(axis, inner) for axis in partition.sizes}
    for digit in launch:
        if digit.stride < extents[digit.axis]:
            extents[digit.axis] = partition.reach(digit.axis, partition.digits)
    return Space(extents)


def _whole(program: ir.Program, operand: ir.Operand) -> set[Axis]:
    """The axes along which every grid step holds all of an input's scales, which are few.

    It also holds all of a pool's pages.
    """
    if operand.paging:
        return {operand.paging.pages.axis}
    if not any(operand in packed.parts[1:] for packed in program.inputs):
        return set()
    return {*operand.per, *(a for a in (operand.axes or ())[-1:] if program.partition.tile[a] == 1)}


def _is_row(program: ir.Program, operand: ir.Operand) -> bool:
    """Whether a block of it is one row of many. A TPU takes that only with a unit axis between."""
    return len(operand.shape) > 1 and _held(program, operand).shape[-2] == 1 < operand.shape[-2]


def _held(program: ir.Program, operand: ir.Operand) -> Space:
    """The elements of an operand in one grid step."""
    block, whole = _block(program.partition), _whole(program, operand)
    return Space(
        (axis, size if axis in whole else block[axis] // operand.per.get(axis, 1))
        for axis, size in zip(operand.axes or (), operand.shape, strict=True)
    )


def _revisiting(program: ir.Program, out: ir.Operand) -> list[Digit]:
    """The launch's cuts along which blocks add to, or scatter into, the same part of an output."""
    views = ((d, view) for d in program.all(ir.Drain) for view in d.outs if view.operand == out)
    if not any(drain.adds or view.projection for drain, view in views):
        return []
    told = program.partition.told_by(out.axes or ())
    return [d for d in program.partition.launch_digits if d.axis not in told and d.count > 1]


def vmem_bytes(program: ir.Program) -> int:
    """The on-chip memory of one grid step: two buffers for each operand, and the accumulators."""
    held = [(2, _held(program, o), o.dtype) for o in program.operands if o.axes is not None]
    held += [(1, accumulator.tile, accumulator.dtype) for accumulator in program.accumulators]
    return sum(copies * math.prod(tile.shape) * dtype.itemsize for copies, tile, dtype in held)


def tpu_order(program: ir.Program, operand: ir.Operand) -> tuple[Axis, ...]:
    """An operand's axes with the batches first: a TPU tiles the last two."""
    block, axes = _block(program.partition), operand.axes or ()
    if any(operand in packed.parts for packed in program.operands if packed.packing):
        return axes
    is_batch = {a: block[a] == 1 < program.partition.sizes[a] for a in axes}
    return (
        tuple(sorted(axes, key=lambda a: not is_batch[a]))
        if any(map(is_batch.get, axes[-2:]))
        else axes
    )


def check_for_tpu(program: ir.Program) -> None:
    """Refuses what a TPU cannot hold."""
    for operand in program.operands:
        if _revisiting(program, operand):
            raise NotImplementedError(
                f"{program.name}: several blocks add to or scatter into {operand.name}, which a "
                "TPU would not read back; walk the axes that it lacks."
            )
        tiled = _TPU_TILE[1:] if operand.axes and _is_row(program, operand) else _TPU_TILE
        minor = zip(reversed(operand.axes or ()), reversed(tiled), strict=False)
        for axis, multiple in minor:
            held = _held(program, operand)[axis]
            if held % multiple and held != operand.shape[(operand.axes or ()).index(axis)]:
                raise ValueError(
                    f"{program.name}: a block holds {held} elements of {operand.name} along "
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
    given = dict(zip(program.arguments, arrays, strict=True))
    tables = [operand for operand in program.inputs if operand.axes is None]
    tiled = [operand for operand in program.arguments if operand.axes is not None]
    members, merging = _members(partition), _merging(program)
    totals = math.prod(digit.count + digit.is_open for digit in merging)
    initialised = [out for out in program.outputs if out.is_initialised]

    route = visits.Route.of(partition)
    prefetched = [given[table].reshape(-1) for table in tables]
    prefetched += route.tables(given[program.group_sizes]) if program.group_sizes else []

    def block_index(position: partitions.Position) -> dict[Any, Any]:
        index = {
            axis: indices.div(partitions.origin(axis, position), block[axis]) for axis in block
        }
        if groups := partition.groups:
            index[groups.by] = indices.minimum(index[groups.by], partition.sizes[groups.by] - 1)
        return index

    def laid(operand: ir.Operand, dims: Sequence[Any], unit: Any = 1) -> tuple[Any, ...]:
        if not dims:  # A TPU has no block without axes.
            return unit, unit
        return (*dims[:-1], unit, dims[-1]) if _is_row(program, operand) else tuple(dims)

    def spec(operand: ir.Operand) -> pl.BlockSpec:
        held, whole = _held(program, operand), _whole(program, operand)

        def index_map(tile: Any, *refs: Any) -> tuple[Any, ...]:
            index = block_index(route.visit(tile, refs[len(tables) :])[0])
            return laid(operand, [0 if axis in whole else index[axis] for axis in held], 0)

        return pl.BlockSpec(laid(operand, held.shape, None), index_map)

    def body(*refs: Any) -> None:
        *operand_refs, accumulators, merged = refs
        visited = operand_refs[len(tables) : len(prefetched)]
        del operand_refs[len(tables) : len(prefetched)]
        inputs, outputs = operand_refs[: len(arrays)], operand_refs[len(arrays) :]
        given_refs = dict(zip((*tables, *tiled), inputs, strict=True))
        out_refs = dict(zip(program.outputs, outputs, strict=True))
        place, group, is_first = route.visit(pl.program_id(0), visited)

        # A TPU does not load an output's block, though the array is the one that it starts from.
        for out in initialised if interpret is not True else ():
            revisits = [place[d] == (d.count - 1) * d.reversed for d in _revisiting(program, out)]

            @pl.when(evaluator.conjunction([is_first, *revisits]))
            def _(out: ir.Operand = out) -> None:
                out_refs[out][...] = given_refs[out][...]

        memory = Memory(
            refs=given_refs | out_refs,
            starts={axis: index * block[axis] for axis, index in block_index(place).items()},
            accumulators=dict(zip(program.accumulators, accumulators, strict=True)),
            merged=dict(zip(partial, merged, strict=True)),
            members=merging,
            can_gather=interpret is True,
        )

        def member(number: Any, _: None) -> None:
            position = {**place, **partitions.place(members, number)}
            Worker(program, position, memory, group).run(program.body, ())

        @pl.when(not partition.ragged_digit or group[0] < group[1])  # Spare visits have no rows.
        def _() -> None:
            if partitions.count(members) == 1:
                member(0, None)
            else:
                lax.fori_loop(0, partitions.count(members), member, None)

    partial = [
        accumulator
        for drain in program.all(ir.Drain)
        if not drain.adds and program.share(drain).digits
        for accumulator in drain.accumulators
    ]
    call = pl.pallas_call(
        body,
        out_shape=[
            jax.ShapeDtypeStruct(
                laid(out, out.shape), out.dtype, manual_axis_type=jax.sharding.ManualAxisType()
            )
            for out in program.outputs
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(prefetched),
            grid=(route.length,),
            in_specs=[spec(operand) for operand in tiled],
            out_specs=[spec(operand) for operand in program.outputs],
            scratch_shapes=[
                [pltpu.VMEM(acc.tile.shape, acc.dtype) for acc in program.accumulators],
                [pltpu.VMEM((totals, *a.tile.shape), a.dtype) for a in partial],
            ],
        ),
        input_output_aliases={
            len(prefetched) + tiled.index(out): program.outputs.index(out) for out in initialised
        },
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=TPU_VMEM_BYTES * 3 // 2),
        interpret=interpret,
        name=program.name,
    )
    results = call(*prefetched, *(given[o].reshape(laid(o, o.shape)) for o in tiled))
    return [x.reshape(out.shape) for x, out in zip(results, program.outputs, strict=True)]
