"""The one mechanism that makes an operation a JAX primitive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import hijax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtile import _backends, _sharding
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
        @functools.wraps(function)
        def expanded(*args: Any) -> Any:
            with _is_untransformed(True):
                return function(*args)

        traced, eager = (jax.jit(f, static_argnums=range(static)) for f in (function, expanded))

        def call(*args: Any) -> Any:
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args[static:]))
            return (traced if is_traced else eager)(*args)

        return call

    return decorate


def apply(
    backend: Backend | None,
    operation: Operation,
    *arrays: jax.Array,
    out_specs: Sequence[P] | None = None,
) -> Sequence[jax.Array]:
    """Calls an operation. `out_specs` shard its outputs on an explicit mesh."""
    # Inside `shard_map`, operands must vary over the same axes: the casts transpose to sums.
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    arrays = tuple(
        lax.pcast(x, tuple(missing), to="varying")
        if (missing := set().union(*varying) - own)
        else x
        for x, own in zip(arrays, varying, strict=True)
    )
    types = tuple(map(jax.typeof, arrays))
    call = _Call(backend, operation, types, tuple(out_specs) if out_specs else None)
    return call.expand(*arrays) if _is_untransformed.value else call(*arrays)


class _Call(hijax.HiPrim):
    dispatch: Dispatch

    def __init__(
        self,
        backend: Backend | None,
        operation: Operation,
        types: tuple[Any, ...],
        out_specs: tuple[P, ...] | None,
    ) -> None:
        meshes = [type_.sharding.mesh for type_ in types if not type_.sharding.mesh.empty]
        mesh = meshes[0] if meshes else jax.sharding.get_abstract_mesh()
        signature, given = operation.signature, [type_.sharding.spec for type_ in types]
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
        if out_specs is None or not mesh.explicit_axes:
            out_specs = _sharding.specs(_sharding.assign(signature, given), signature.outputs)
        self.in_avals = types
        self.out_aval = [
            types[0].update(
                shape=shape, dtype=dtype, weak_type=False, sharding=NamedSharding(mesh, spec)
            )
            for shape, dtype, spec in zip(
                operation.shapes(types), operation.dtypes, out_specs, strict=True
            )
        ]
        dispatch = Dispatch(operation, backend, _backends.gpu(mesh))
        dispatch.check(types)
        # Equality and hashing see the params alone.
        self.params = {"dispatch": dispatch, "types": (types, tuple(self.out_aval))}
        super().__init__()

    def __repr__(self) -> str:
        return f"jtile.{self.dispatch.operation.name}"

    def _apply(self, out_specs: Sequence[P]) -> Any:
        """`apply` for a rule whose operations give results that are sharded as `out_specs[0]`."""

        def bound(operation: Operation, *arrays: jax.Array) -> Sequence[jax.Array]:
            specs = [out_specs[0]] * len(operation.dtypes) if len(set(out_specs)) == 1 else None
            return apply(self.dispatch.backend, operation, *arrays, out_specs=specs)

        return bound

    def expand(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(_sharding.on_mesh(self.dispatch, arrays, self.out_aval))

    def jvp(self, primals: Any, tangents: Any) -> Any:
        tangents = [
            None if isinstance(t, hijax.Zero) or t.dtype == jax.dtypes.float0 else t
            for t in tangents
        ]
        apply = self._apply([out.sharding.spec for out in self.out_aval])
        outs, tangents = self.dispatch.operation.jvp(apply, primals, tangents)
        outs = [checkpoint_name(out, OUTPUT) for out in outs]
        pairs = zip(tangents, self.out_aval, strict=True)
        return list(outs), [
            hijax.Zero(out.to_tangent_aval()) if t is None else t for t, out in pairs
        ]

    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin

    def transpose(self, out_ct: Any, *arrays: Any) -> None:
        if all(isinstance(cotangent, hijax.Zero) for cotangent in out_ct):
            return
        for number, array in enumerate(arrays):
            if isinstance(array, hijax.GradAccum):
                apply = self._apply([self.in_avals[number].sharding.spec])
                types = [
                    t if isinstance(x, hijax.GradAccum) else x
                    for x, t in zip(arrays, self.in_avals, strict=True)
                ]
                array.accum(self.dispatch.operation.transpose(apply, out_ct, types, number))

    def batch(self, axis_data: Any, args: Any, dims: Any) -> Any:
        if all(dim is None for dim in dims):
            return self(*args), [None] * len(self.out_aval)
        apply = self._apply(
            [P(axis_data.explicit_mesh_axis, *out.sharding.spec) for out in self.out_aval]
        )
        outs, out_dims = self.dispatch.operation.batch(apply, args, dims)
        return list(outs), list(out_dims)
