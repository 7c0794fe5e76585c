"""The primitive for one device's work. Its backend is chosen, and its kernels traced, at lowering.

So a program that is lowered for the CPU never traces a GPU kernel, and equal calls, such as a
model's repeated layers, are lowered once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import mlir

from jtile._backends import Backend
from jtile._operands import Types
from jtile._operations import NO_MESH, Operation, own_arithmetic
from jtile._targets import Rehearsal, Target
from pallas_kernels.space.device import Device

PLATFORMS = {"hopper": "cuda", "tpu": "tpu"}


def platform() -> str:
    """The platform of the abstract mesh in force, or else of this machine, as lowering names it."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    name = jax.default_backend() if abstract is None else abstract.platform
    return "cuda" if name == "gpu" else name


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """An operation, the backend that was asked for, and the GPU (a name, if it is no Hopper)."""

    operation: Operation
    backend: Backend | None
    gpu: Device | str

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        leaves, tree = jax.tree.flatten(arrays)
        results = dispatch_p.bind(*leaves, dispatch=self, tree=tree)
        return jax.tree.structure(self.operation.results(arrays)).unflatten(results)

    def choose(self, platforms: Sequence[str], arrays: Sequence[Any]) -> tuple[Any, str]:
        """The backend that runs when lowering for `platforms`, and why."""
        operation, names = self.operation, " and ".join(platforms)
        if self.backend is not None:
            needed = PLATFORMS.get(self.backend)
            if needed is not None and tuple(platforms) != (needed,):
                raise ValueError(
                    f"{operation.name}: backend={self.backend!r} runs on {needed} alone, and this "
                    f"program is lowered for {names}; "
                    "use backend=None, or 'interpret' to run the kernel here."
                )
            return self.backend, "named by the caller"
        if reason := operation.unserved(*arrays) or operation.outrun(*arrays):
            return "xla", reason
        if tuple(platforms) != ("cuda",):
            return operation.fallback, f"the platform is {names}, not a Hopper GPU"
        if isinstance(self.gpu, str):
            return operation.fallback, f"the {self.gpu} is not a Hopper GPU"
        return "hopper", f"the {self.gpu.kind} is a Hopper GPU"

    def _strictest(self, arrays: Sequence[Any]) -> Backend:
        """What a call with no backend is checked for. A plan is for Hopper, wherever given."""
        return (
            "hopper" if self.operation.fallback == "xla" else self.choose([platform()], arrays)[0]
        )

    @property
    def device(self) -> Device:
        return Device() if isinstance(self.gpu, str) else self.gpu

    def check(self, arrays: Sequence[Any]) -> None:
        """Raises now what lowering would, for an unusable named backend or an unfit plan."""
        name, unserved = self.operation.name, self.operation.unserved(*arrays)
        if self.backend == "tpu" and not self.operation.serves_tpu:
            unserved = "no kernel serves a TPU"
        if self.backend not in (None, "xla") and unserved:
            raise NotImplementedError(
                f"{name}: backend={self.backend!r} was named, but {unserved}; "
                "use backend=None or 'xla'."
            )
        if self.backend == "hopper" and isinstance(self.gpu, str):
            raise ValueError(
                f"{name}: backend='hopper' needs a Hopper GPU, and this is a {self.gpu}; "
                "use backend=None."
            )
        if self.operation.is_planned and self.backend != "xla" and not unserved:
            _rehearse_once(self, self.backend or self._strictest(arrays), Types.of(arrays))


def rehearse(dispatch: Dispatch, backend: Backend, arrays: Types) -> Rehearsal:
    rehearsal = Rehearsal(
        backend,
        dispatch.device,
        emits=dispatch.backend == "hopper" and dispatch.operation.fallback != "xla",
    )
    with jax.sharding.use_abstract_mesh(NO_MESH), own_arithmetic():
        jax.eval_shape(functools.partial(dispatch.operation.run, rehearsal), *arrays)
    return rehearsal


_rehearse_once = functools.lru_cache(maxsize=1024)(rehearse)


def _types(*leaves: Any, dispatch: Dispatch, tree: Any) -> list[Any]:
    like, results = leaves[0], dispatch.operation.results(tree.unflatten(leaves))
    unsharded = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=unsharded)
        for x in jax.tree.leaves(results)
    ]


def _lower(context: mlir.LoweringRuleContext, *values: Any, dispatch: Dispatch, tree: Any) -> Any:
    platforms = context.platforms or context.module_context.platforms
    backend, _ = dispatch.choose(platforms, tree.unflatten(context.avals_in))
    operation = dispatch.operation
    kernels = functools.partial(operation.run, Target(backend, dispatch.device))

    def run(*leaves: jax.Array) -> list[jax.Array]:
        compute = operation.reference if backend == "xla" else kernels
        with own_arithmetic():
            return jax.tree.leaves(compute(*tree.unflatten(leaves)))

    def plain(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    device = jax.sharding.get_abstract_mesh().abstract_device  # Pallas asks which TPU it is.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        context = context.replace(
            avals_in=plain(context.avals_in), avals_out=plain(context.avals_out)
        )
        return mlir.lower_fun(run)(context, *values)


@functools.partial(jax.jit, static_argnames=("dispatch", "tree"))
def _eagerly(*leaves: jax.Array, dispatch: Dispatch, tree: Any) -> Sequence[jax.Array]:
    return dispatch_p.bind(*leaves, dispatch=dispatch, tree=tree)


def _run(*leaves: jax.Array, **params: Any) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _eagerly(*leaves, **params)


dispatch_p = core.Primitive("jtile")
dispatch_p.multiple_results = True
dispatch_p.def_abstract_eval(_types)
dispatch_p.def_impl(_run)
mlir.register_lowering(dispatch_p, _lower)
