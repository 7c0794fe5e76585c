"""Runs an operation on each device's shards, with no collective its definition does not need."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtile import _operands
from jtile._dispatch import Dispatch
from jtile._operations import NO_MESH, Assignment, Labels, Operation


def assign(
    operation: Operation,
    arrays: Sequence[Any],
    mesh: Any,
    inputs: Sequence[P],
    outputs: Sequence[P] = (),
) -> Assignment:
    """Chooses how to split the work, keeping as much of the given shardings as can be kept.

    A summed axis that all its operands split alike stays split, unless the result is wanted split
    over the same devices in a way that an operand already is. Then come the results' shardings,
    and then the operands'. No block or group of a quantised array is ever cut.
    """
    signature = operation.signature
    every = [
        *zip(signature.inputs, arrays, strict=True),
        *zip(signature.outputs, operation.results(arrays), strict=True),
    ]

    def divides(label: int, axes: tuple[Any, ...]) -> bool:
        devices = math.prod(mesh.shape[axis] for axis in axes)
        return all(
            _operands.can_split(x, own.index(label), devices) for own, x in every if label in own
        )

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
    for label, axes in 2 * (*agreed, *wanted, *kept, *summed):  # One may be admitted by another.
        if (
            axes
            and label not in assignment
            and label not in signature.whole
            and operation.admits(label, axes, assignment)
            and divides(label, axes)
        ):
            assignment[label] = axes
    return assignment


def specs(assignment: Assignment, arrays: Sequence[Labels]) -> tuple[P, ...]:
    return tuple(P(*(assignment.get(label) for label in labels)) for labels in arrays)


def _shardings(assignment: Assignment, mesh: Any, labels: Sequence[Labels], arrays: Any) -> Any:
    """A sharding for each leaf of `arrays`."""
    pairs = zip(arrays, specs(assignment, labels), strict=True)
    return tuple(_operands.shardings(x, NamedSharding(mesh, spec)) for x, spec in pairs)


def _on_shards(dispatch: Dispatch, assignment: Assignment, *shards: Any) -> tuple[Any, ...]:
    operation, signature = dispatch.operation, dispatch.operation.signature

    def part(operation: Operation, *arrays: Any) -> Any:
        return dataclasses.replace(dispatch, operation=operation)(*arrays)

    def first(label: int) -> Any:
        axes = assignment.get(label)
        return axes and lax.axis_index(axes) * signature.sizes(shards)[label]

    if (results := operation.across(part, assignment, first, shards)) is not None:
        return tuple(results)
    arrays = operation.localized(first, shards)
    if not (summed := tuple(a for label in signature.summed for a in assignment.get(label, ()))):
        results = dispatch(*arrays)
    else:
        results = operation.summed(part, lambda x: lax.psum(x, summed), arrays)
    # An axis that only some results lack is summed in those.
    kept = [label for label in assignment if label not in signature.summed]
    lacking = (
        ()
        if number in signature.replicated
        else tuple(axis for label in kept if label not in own for axis in assignment[label])
        for number, own in enumerate(signature.outputs)
    )
    return tuple(lax.psum(x, axes) if axes else x for x, axes in zip(results, lacking, strict=True))


def on_mesh(dispatch: Dispatch, arrays: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """Runs on whatever mesh the arrays are on, giving arrays of the types `results`."""
    operation, mesh = dispatch.operation, jax.tree.leaves(results)[0].sharding.mesh
    if not mesh.explicit_axes:
        return _on_automatic_axes(mesh, dispatch, *arrays)
    wanted = jax.tree.map(lambda result: result.sharding.spec, list(results))
    # Custom partitioning sees no mesh inside `shard_map`, so all axes go automatic.
    if mesh.auto_axes:

        def automatic(*xs: jax.Array) -> list[jax.Array]:
            return list(_on_automatic_axes(jax.sharding.get_abstract_mesh(), dispatch, *xs))

        run: Any = jax.sharding.auto_axes(automatic, axes=mesh.explicit_axes, out_sharding=wanted)
        return run(*arrays)
    given = map(_operands.spec_of, jax.tree.map(jax.typeof, arrays))
    assignment = assign(operation, arrays, mesh, list(given), list(map(_operands.spec_of, results)))
    inputs = _shardings(assignment, mesh, operation.signature.inputs, arrays)
    outputs = _shardings(assignment, mesh, operation.signature.outputs, results)
    in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
    run = jax.shard_map(
        functools.partial(_on_shards, dispatch, assignment),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    outs = run(*jax.tree.map(jax.reshard, tuple(arrays), inputs))
    return jax.tree.map(lambda x, like: jax.reshard(x, like.sharding), list(outs), list(results))


def _on_automatic_axes(mesh: Any, dispatch: Dispatch, *arrays: jax.Array) -> Sequence[jax.Array]:
    # Under `jit(in_shardings=...)` the types show no mesh, though the program has one.
    if not (mesh.auto_axes or (mesh.empty and jax.device_count() > 1)):
        return dispatch(*arrays)
    operation, platforms = dispatch.operation, ("cuda",)
    if operation.communicates:  # XLA would not find those collectives by itself.
        return _partitioned(dispatch, *arrays)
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

    operation, (leaves, tree) = dispatch.operation, jax.tree.flatten(arrays)
    types = list(_operands.Types.of(arrays))
    results = operation.results(types)
    out_tree = jax.tree.structure(results)

    def partition(mesh: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        given = list(map(_operands.spec_of, tree.unflatten(inputs)))
        wanted = list(map(_operands.spec_of, out_tree.unflatten(outputs)))
        assignment = assign(operation, types, mesh, given, wanted)

        def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this outside the scope that the operation was traced in.
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return tuple(
                    jax.tree.leaves(_on_shards(dispatch, assignment, *tree.unflatten(shards)))
                )

        sides = (signature.outputs, results), (signature.inputs, types)
        return (
            mesh,
            local,
            *(tuple(jax.tree.leaves(_shardings(assignment, mesh, *s))) for s in sides),
        )

    def rule(side: Sequence[Labels], operands: Sequence[Any], prefix: str) -> str:
        """An axis has a name for each of its sizes: in codes and in scales, in queries and keys."""
        pairs = zip(operands, side, strict=True)
        labelled = (each for x, own in pairs for each in _operands.leaf_labels(x, own))
        leaves = enumerate(zip(labelled, jax.tree.leaves(operands), strict=True))
        return ", ".join(
            " ".join(
                f"{prefix}{number}_{dim}" if label is None else f"x{label}_{leaf.shape[dim]}"
                for dim, label in enumerate(labels)
            )
            for number, (labels, leaf) in leaves
        )

    def names(labels: Collection[int]) -> tuple[str, ...]:
        """In the order in which the rule first has them, as XLA demands."""
        wanted = {f"x{label}" for label in labels}
        return tuple(
            name
            for name in dict.fromkeys(re.split("[ ,]", text))
            if name.partition("_")[0] in wanted
        )

    text = f"{rule(signature.inputs, types, 'i')} -> {rule(signature.outputs, results, 'o')}"
    call = custom_partitioning(lambda *xs: tuple(jax.tree.leaves(dispatch(*tree.unflatten(xs)))))
    call.def_partition(
        partition,
        sharding_rule=text,
        reduction_factors=names(signature.summed),
        need_replication_factors=names(signature.whole),
    )
    return out_tree.unflatten(call(*leaves))
