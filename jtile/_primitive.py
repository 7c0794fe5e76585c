"""The one mechanism that makes an operation a JAX primitive."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import hijax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtile import _backends, _operands, _sharding
from jtile._backends import Backend
from jtile._dispatch import Dispatch
from jtile._operations import OUTPUT, SAVED, Operation

RESIDUAL_NAMES = (OUTPUT, SAVED)

_is_untransformed = jax.make_user_context(False)


def jit[F: Callable[..., Any]](static: int) -> Callable[[F], F]:
    """`jax.jit` for a function that applies operations, whose first `static` arguments are static.

    A program that holds a `HiPrim` misses JAX's fast dispatch. Nothing can transform a call on
    concrete arrays, so such a call gets a program with its operations already expanded.
    """

    def decorate(function: F) -> Any:
        def jitted(is_untransformed: bool) -> Any:
            @functools.wraps(function)
            def run(*args: Any) -> Any:
                with _is_untransformed(is_untransformed):
                    return function(*args)

            return jax.jit(run, static_argnums=range(static))

        traced, eager = jitted(False), jitted(True)

        def call(*args: Any) -> Any:
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args[static:]))
            return (traced if is_traced else eager)(*args)

        return call

    return decorate


def apply(
    backend: Backend | None,
    operation: Operation,
    *arrays: Any,
    out_specs: Sequence[P] | None = None,
) -> Sequence[Any]:
    """Calls an operation. `out_specs` shard its first outputs on an explicit mesh."""
    leaves, tree = jax.tree.flatten(arrays)
    # Inside `shard_map`, operands must vary over the same axes: the casts transpose to sums.
    varying = [jax.typeof(x).manual_axis_type.varying for x in leaves]
    leaves = [
        lax.pcast(x, tuple(missing), to="varying")
        if (missing := set().union(*varying) - own)
        else x
        for x, own in zip(leaves, varying, strict=True)
    ]
    types = tree.unflatten(map(jax.typeof, leaves))
    call = _Call(backend, operation, types, tuple(out_specs) if out_specs else None)
    results = call.expand(*leaves) if _is_untransformed.value else call(*leaves)
    return call.trees[1].unflatten(results)


def batches_first(arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """Under `vmap`: every array with the batch axis first, repeated along it if it had none."""
    size = _operands.batch_size(arrays, dims)
    return [_operands.with_batch_first(x, dim, size) for x, dim in zip(arrays, dims, strict=True)]


class _Call(hijax.HiPrim):
    """Takes and gives leaves. `trees` make operands and results of them."""

    dispatch: Dispatch
    trees: tuple[Any, Any]

    def __init__(
        self,
        backend: Backend | None,
        operation: Operation,
        types: tuple[Any, ...],
        out_specs: tuple[P, ...] | None,
    ) -> None:
        leaves = jax.tree.leaves(types)
        meshes = [type_.sharding.mesh for type_ in leaves if not type_.sharding.mesh.empty]
        mesh = meshes[0] if meshes else jax.sharding.get_abstract_mesh()
        given, results = list(map(_operands.spec_of, types)), operation.results(types)
        for spec in (*given, *(out_specs or ())):
            if spec.unreduced or spec.reduced:
                raise NotImplementedError(
                    f"{operation.name}: the sharding {spec} has reduced or unreduced axes; "
                    "reshard to a plain PartitionSpec around the call."
                )
        for axis in jax.tree.leaves([tuple(spec) for spec in out_specs or ()]):
            if axis not in mesh.explicit_axes:
                raise ValueError(
                    f"{operation.name}: out_sharding names {axis!r}, which is no explicit axis of "
                    "the mesh; set such a mesh with jax.set_mesh, or leave out_sharding out."
                )
        stated = out_specs if out_specs and mesh.explicit_axes else ()
        if len(stated) < len(results):
            assignment = _sharding.assign(operation, types, mesh, given, stated)
            rest = operation.signature.outputs[len(stated) :]
            stated = *stated, *_sharding.specs(assignment, rest)
        shardings = [
            _operands.shardings(x, NamedSharding(mesh, spec))
            for x, spec in zip(results, stated, strict=True)
        ]
        results = jax.tree.map(
            lambda x, s: leaves[0].update(
                shape=x.shape, dtype=x.dtype, weak_type=False, sharding=s
            ),
            results,
            shardings,
        )
        self._describe(Dispatch(operation, backend, _backends.gpu(mesh)), types, results)

    def _describe(self, dispatch: Dispatch, types: tuple[Any, ...], results: list[Any]) -> None:
        dispatch.check(types)
        (leaves, tree), (self.out_aval, out_tree) = map(jax.tree.flatten, (types, results))
        self.in_avals = tuple(leaves)
        # Equality and hashing see the params alone.
        self.params = {
            "dispatch": dispatch,
            "types": (self.in_avals, tuple(self.out_aval)),
            "trees": (tree, out_tree),
        }
        super().__init__()

    def __repr__(self) -> str:
        return f"jtile.{self.dispatch.operation.name}"

    @property
    def _out_specs(self) -> list[P]:
        return list(map(_operands.spec_of, self.trees[1].unflatten(self.out_aval)))

    def _by_operand(self, leaves: Sequence[Any]) -> list[list[Any]]:
        rest = iter(leaves)
        return [list(itertools.islice(rest, tree.num_leaves)) for tree in self.trees[0].children()]

    def _apply(self, out_specs: Sequence[P]) -> Any:
        """`apply` for a rule whose operations' results are sharded as `out_specs`.

        Further results are sharded as the last, if they have its axes, or else as the work is. With
        `one=True`, all are as this call's own; and with `free=True`, all as the work is.
        """

        def bound(operation: Operation, *arrays: Any, one: bool = False, free: bool = False) -> Any:
            labels = operation.signature.outputs
            specs = list(self._out_specs if one else out_specs)[: len(labels)]
            if len(set(labels[len(specs) - 1 :])) == 1:
                specs += specs[-1:] * (len(labels) - len(specs))
            return apply(self.dispatch.backend, operation, *arrays, out_specs=() if free else specs)

        return bound

    def expand(self, *leaves: jax.Array) -> list[jax.Array]:
        arrays, results = self.trees[0].unflatten(leaves), self.trees[1].unflatten(self.out_aval)
        return jax.tree.leaves(_sharding.on_mesh(self.dispatch, arrays, results))

    def dce(self, used_outs: Any, *live_ins: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Under remat, the first forward pass need not save anything."""
        alone, (first, *others) = self.dispatch.operation.first_alone, jax.tree.leaves(used_outs)
        if alone is None or not first or any(others) or not others:
            return super().dce(used_outs, *live_ins)
        pruned, types = object.__new__(_Call), self.trees[0].unflatten(self.in_avals)
        dispatch = dataclasses.replace(self.dispatch, operation=alone)
        pruned._describe(dispatch, types, self.out_aval[:1])
        return True, [first, *others], pruned

    def jvp(self, primals: Any, tangents: Any) -> Any:
        arrays = self.trees[0].unflatten(primals)
        tangents = [
            None if isinstance(t, hijax.Zero) or t.dtype == jax.dtypes.float0 else t
            for t in tangents
        ]
        tangents = list(map(_operands.tangent, arrays, self._by_operand(tangents)))
        outs, tangents = self.dispatch.operation.jvp(self._apply(self._out_specs), arrays, tangents)
        tangents = [t for out, t in zip(outs, tangents, strict=True) for _ in jax.tree.leaves(out)]
        pairs = zip(tangents, self.out_aval, strict=True)
        return [checkpoint_name(out, OUTPUT) for out in jax.tree.leaves(outs)], [
            hijax.Zero(out.to_tangent_aval()) if t is None else t for t, out in pairs
        ]

    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin

    def transpose(self, out_ct: Any, *leaves: Any) -> None:
        if all(isinstance(cotangent, hijax.Zero) for cotangent in out_ct):
            return
        arrays = self.trees[0].unflatten(
            t if isinstance(x, hijax.GradAccum) else x
            for x, t in zip(leaves, self.in_avals, strict=True)
        )
        firsts = enumerate(first for first, *_ in self._by_operand(leaves))
        wanted = {number: x for number, x in firsts if isinstance(x, hijax.GradAccum)}
        apply = self._apply([arrays[number].sharding.spec for number in wanted])
        out_ct = list(map(hijax.instantiate_zeros, out_ct))
        cotangents = self.dispatch.operation.transpose(apply, out_ct, arrays, list(wanted))
        for accumulator, cotangent in zip(wanted.values(), cotangents, strict=True):
            accumulator.accum(cotangent)

    def batch(self, axis_data: Any, args: Any, dims: Any) -> Any:
        if all(dim is None for dim in dims):
            return self(*args), [None] * len(self.out_aval)
        arrays, mapped = list(self.trees[0].unflatten(args)), []
        for number, own in enumerate(self._by_operand(dims)):
            if len(own) > 1 and any(dim is not None for dim in own):
                arrays[number] = _operands.with_batch_first(arrays[number], own, axis_data.size)
                own = [0]
            mapped.append(own[0])
        apply = self._apply([P(axis_data.explicit_mesh_axis, *spec) for spec in self._out_specs])
        outs, out_dims = self.dispatch.operation.batch(apply, arrays, mapped)
        pairs = [
            (x, dim) for out, dim in zip(outs, out_dims, strict=True) for x in jax.tree.leaves(out)
        ]
        return [x for x, _ in pairs], [dim for _, dim in pairs]
