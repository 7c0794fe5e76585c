"""Runs an operation on each device's shards, with no collective its definition does not need."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtile._dispatch import Dispatch
from jtile._operations import Labels, Operation, Signature

type Assignment = Mapping[int, tuple[Any, ...]]  # The mesh axes that split each axis.


def assign(signature: Signature, inputs: Sequence[P], outputs: Sequence[P] = ()) -> Assignment:
    """Chooses how to split the work, keeping as much of the given shardings as can be kept.

    A summed axis that all its operands split alike stays split, unless the result is wanted split
    over the same devices in a way that an operand already is. Then come the results' shardings,
    and then the operands'.
    """

    def stated(arrays: Sequence[Labels], specs: Sequence[P]) -> list[tuple[int, tuple[Any, ...]]]:
        return [
            (label, entry if isinstance(entry, tuple) else () if entry is None else (entry,))
            for labels, spec in zip(arrays, specs, strict=False)
            for label, entry in zip(labels, (*spec.partitions, *[None] * len(labels)), strict=False)
        ]

    given, wanted = stated(signature.inputs, inputs), stated(signature.outputs, outputs)
    summed = [pair for pair in given if pair[0] in signature.summed]
    agreed = [
        (label, axes) for label, axes in summed if all(a == axes for o, a in summed if o == label)
    ]
    kept = [pair for pair in given if pair not in summed]
    assignment: dict[int, tuple[Any, ...]] = {}
    for label, axes in (*agreed, *wanted, *kept, *summed):
        used = {axis for taken in assignment.values() for axis in taken}
        if (
            axes
            and label not in assignment
            and label not in signature.whole
            and used.isdisjoint(axes)
        ):
            assignment[label] = axes
    return assignment


def specs(assignment: Assignment, arrays: Sequence[Labels]) -> tuple[P, ...]:
    return tuple(P(*(assignment.get(label) for label in labels)) for labels in arrays)


def _summed_over(assignment: Assignment, signature: Signature) -> tuple[Any, ...]:
    return tuple(axis for label in signature.summed for axis in assignment.get(label, ()))


def _on_shards(
    dispatch: Dispatch,
    summed: tuple[Any, ...],
    shards: Sequence[jax.Array],
) -> tuple[jax.Array, ...]:
    def part(operation: Operation, *arrays: jax.Array) -> Any:
        return dataclasses.replace(dispatch, operation=operation)(*arrays)

    if not summed:
        return tuple(dispatch(*shards))
    return tuple(dispatch.operation.summed(part, lambda x: lax.psum(x, summed), shards))


def on_mesh(
    dispatch: Dispatch, arrays: Sequence[jax.Array], results: Sequence[Any]
) -> Sequence[jax.Array]:
    """Runs on whatever mesh the arrays are on, giving arrays of the types `results`."""
    signature, mesh = dispatch.operation.signature, results[0].sharding.mesh
    if not mesh.explicit_axes:
        return _on_automatic_axes(mesh, dispatch, *arrays)
    wanted = [result.sharding.spec for result in results]
    # Custom partitioning sees no mesh inside `shard_map`, so all axes go automatic.
    if mesh.auto_axes:

        def automatic(*xs: jax.Array) -> list[jax.Array]:
            return list(_on_automatic_axes(jax.sharding.get_abstract_mesh(), dispatch, *xs))

        run: Any = jax.sharding.auto_axes(automatic, axes=mesh.explicit_axes, out_sharding=wanted)
        return run(*arrays)
    assignment = assign(signature, [jax.typeof(x).sharding.spec for x in arrays], wanted)
    in_specs, summed = specs(assignment, signature.inputs), _summed_over(assignment, signature)

    def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
        return _on_shards(dispatch, summed, shards)

    run = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=specs(assignment, signature.outputs),
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    shards = [
        jax.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, in_specs, strict=True)
    ]
    return [
        jax.reshard(x, result.sharding) for x, result in zip(run(*shards), results, strict=True)
    ]


def _on_automatic_axes(mesh: Any, dispatch: Dispatch, *arrays: jax.Array) -> Sequence[jax.Array]:
    # Under `jit(in_shardings=...)` the types show no mesh, though the program has one.
    if not (mesh.auto_axes or (mesh.empty and jax.device_count() > 1)):
        return dispatch(*arrays)
    operation, platforms = dispatch.operation, ("cuda",)
    if dispatch.backend is not None or operation.fallback != "xla":
        return dispatch(*arrays) if dispatch.backend == "xla" else _partitioned(dispatch, *arrays)
    # Only a kernel needs custom partitioning, which can be neither exported nor cached.
    if dispatch.choose(platforms, arrays)[0] == "xla":
        return dispatch(*arrays)
    return lax.platform_dependent(
        *arrays, cuda=functools.partial(_partitioned, dispatch), default=dispatch
    )


def _partitioned(dispatch: Dispatch, *arrays: jax.Array) -> list[jax.Array]:
    signature, mesh = dispatch.operation.signature, jax.sharding.get_abstract_mesh()
    if (
        mesh.manual_axes
    ):  # Inside a `shard_map` over some axes, operands are gathered over the rest.
        whole = jax.shard_map(
            dispatch, in_specs=P(), out_specs=P(), axis_names=set(mesh.auto_axes), check_vma=False
        )
        return list(whole(*arrays))

    def partition(mesh: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        given, wanted = ([x.sharding.spec for x in side] for side in (inputs, outputs))
        assignment = assign(signature, given, wanted)
        summed = _summed_over(assignment, signature)

        def shardings(side: Sequence[Labels]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in specs(assignment, side))

        def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this outside the scope that the operation was traced in.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return _on_shards(dispatch, summed, shards)

        return mesh, local, shardings(signature.outputs), shardings(signature.inputs)

    def names(labels: Sequence[int]) -> tuple[str, ...]:
        return tuple(f"x{label}" for label in labels)

    call = custom_partitioning(lambda *shards: tuple(dispatch(*shards)))
    inputs, outputs = (
        ", ".join(" ".join(names(x)) for x in side)
        for side in (signature.inputs, signature.outputs)
    )
    call.def_partition(
        partition,
        sharding_rule=f"{inputs} -> {outputs}",
        reduction_factors=names(signature.summed),
        need_replication_factors=names(sorted(signature.whole)),
    )
    return list(call(*arrays))
