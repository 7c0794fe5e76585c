"""A user's elementwise function, traced once so that it can be part of an operation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.targets import elementwise, evaluator, ir


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A function of scalars. Equal text makes equal functions, so a model's layers share a kernel."""

    text: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    def __call__(self, *scalars: Any) -> jax.Array:
        """The function with custom derivatives and mesh types left out, for a kernel to trace."""
        return evaluator.Interpreter().run(ir.Code.of(self.jaxpr), self._cast(scalars))[0]

    def _cast(self, values: Sequence[Any]) -> list[jax.Array]:
        return [x.astype(var.aval.dtype) for x, var in zip(values, self.jaxpr.invars, strict=True)]

    def on_arrays(self, *arrays: jax.Array) -> jax.Array:
        return _mapped(self, arrays)

    def differentiably(self, *arrays: jax.Array) -> jax.Array:
        return _mapped(lambda *xs: core.jaxpr_as_fun(self.jaxpr)(*self._cast(xs))[0], arrays)

    @functools.cached_property
    def cost(self) -> int:
        """About how many instructions it takes."""
        scalars = [jax.ShapeDtypeStruct((), var.aval.dtype) for var in self.jaxpr.invars]
        names = [equation.primitive.name for equation in jax.make_jaxpr(self)(*scalars).eqns]
        return sum(
            20 if name in {*elementwise.LIBRARY, "erf"} else 4 if name == "logistic" else 1
            for name in names
        )

    def require_supported(self, call: str) -> None:
        elementwise.require_supported(call, ir.Code.of(self.jaxpr))


def _mapped(function: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> jax.Array:
    """Applies a function of scalars to arrays that broadcast to the first."""
    like = jax.typeof(arrays[0])
    sharding = like.sharding if like.sharding.mesh.explicit_axes else None
    arrays = [
        x if sharding is None else jax.reshard(x, sharding) for x in jnp.broadcast_arrays(*arrays)
    ]
    return functools.reduce(lambda f, _: jax.vmap(f), like.shape, function)(*arrays)


def trace(
    call: str,
    function: Callable[..., Any],
    dtypes: Sequence[Any],
    varying: frozenset[Any] = frozenset(),
) -> tuple[Elementwise, list[jax.Array]]:
    """Traces a function on scalars. The scalars that it closes over become its last arguments.

    Inside `shard_map`, the arguments are taken to vary over the mesh axes `varying`.
    """
    scalars = _zeros(dtypes, varying)
    _require_elementwise(call, function, dtypes, varying)
    traced, result = jax.make_jaxpr(function, return_shape=True)(*scalars)
    if (
        not isinstance(result, jax.ShapeDtypeStruct)
        or result.shape
        or any(jnp.shape(x) for x in traced.consts)
    ):
        raise ValueError(
            f"{call}: the function must be elementwise, giving one scalar for scalars; pass any "
            "array that it closes over in epilogue_args."
        )
    inputs = (*traced.invars, *traced.constvars)
    jaxpr = core.Jaxpr(
        (),
        inputs,
        traced.outvars,
        traced.eqns,
        traced.effects,
        traced.debug_info.with_unknown_names(),
        traced.is_high,
    )
    return Elementwise(str(jaxpr), jaxpr), [jnp.asarray(x) for x in traced.consts]


def _require_elementwise(
    call: str, function: Callable[..., Any], dtypes: Sequence[Any], varying: frozenset[Any]
) -> None:
    """On a scalar, `y - y.mean()` would pass for elementwise. On an array its reduction shows."""
    arrays = [jnp.broadcast_to(scalar, (2, 3)) for scalar in _zeros(dtypes, varying)]
    try:
        code = ir.Code.of(jax.make_jaxpr(function)(*arrays))
    except (TypeError, ValueError):
        return  # It takes scalars only, or closes over an array: the trace on scalars decides.
    if name := elementwise.mixing_primitive(code):
        raise ValueError(
            f"{call}: the function must be elementwise, but it mixes elements with the primitive "
            f"{name!r}; apply that part outside the product."
        )


def _zeros(dtypes: Sequence[Any], varying: frozenset[Any]) -> list[jax.Array]:
    zeros = [jnp.zeros((), dtype) for dtype in dtypes]
    return [lax.pcast(zero, tuple(varying), to="varying") for zero in zeros] if varying else zeros
