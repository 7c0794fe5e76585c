"""A user's elementwise function, traced once so that it can be part of an operation."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.targets import elementwise, evaluator, ir

_PROBE = (37, 41)  # The shape on which a function must do what it does on a scalar.
_ARRAYS_FOR_MATMUL = "matmul takes arrays for it in epilogue_args."
_READS_SHAPE = (
    "{}: the function must be elementwise, but it reads its argument's shape; "
    "take sizes from the operands instead."
)
_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A function of scalars. Equal text makes equal functions, so layers share a kernel.

    Where there are custom derivatives, the text shows what they compute too.
    """

    text: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    def __call__(self, *scalars: Any) -> jax.Array:
        return self.results(*scalars)[0]

    def results(self, *scalars: Any) -> list[jax.Array]:
        """The function with custom derivatives and mesh types left out, for a kernel to trace."""
        code, values = ir.Code.of(self.jaxpr), self._cast(scalars)
        return evaluator.Interpreter().run(code, [*self.jaxpr.consts, *values])

    def _cast(self, values: Sequence[Any]) -> list[jax.Array]:
        return [x.astype(var.aval.dtype) for x, var in zip(values, self.jaxpr.invars, strict=True)]

    def on_arrays(self, *arrays: jax.Array) -> jax.Array:
        return mapped(self, arrays)

    def differentiably(self, *arrays: jax.Array) -> jax.Array:
        return mapped(self._with_rules, arrays)

    def _with_rules(self, *scalars: jax.Array) -> jax.Array:
        for x, var in zip(scalars, self.jaxpr.invars, strict=True):
            if jax.typeof(x).manual_axis_type.varying - var.aval.manual_axis_type.varying:
                raise NotImplementedError(
                    "inside shard_map, a product's function that closes over a replicated scalar "
                    "cannot be differentiated; pass the scalar in epilogue_args."
                )
        return core.jaxpr_as_fun(self.jaxpr)(*self._cast(scalars))[0]

    def pullback(self, place: Place) -> Elementwise:
        """A function of a cotangent and the arguments. Its `results` are each argument's cotangent.

        It follows any custom rules.
        """

        def pull_back(cotangent: jax.Array, *scalars: jax.Array) -> list[jax.Array]:
            each = zip(scalars, jax.vjp(self._with_rules, *scalars)[1](cotangent), strict=True)
            return [jnp.zeros_like(x) if d.dtype == jax.dtypes.float0 else d for x, d in each]

        atoms = *self.jaxpr.outvars, *self.jaxpr.invars
        jaxpr = jax.make_jaxpr(pull_back)(*(place.scalar(atom.aval.dtype) for atom in atoms))
        return Elementwise(f"pullback of {self.text}", jaxpr)

    @property
    def is_supported(self) -> bool:
        """Whether a kernel can run it."""
        try:
            self.require_supported("")
        except NotImplementedError:
            return False
        return not self.jaxpr.consts

    @functools.cached_property
    def cost(self) -> int:
        """About how many instructions it takes."""
        scalars = [jax.ShapeDtypeStruct((), var.aval.dtype) for var in self.jaxpr.invars]
        names = [
            equation.primitive.name for equation in jax.make_jaxpr(self.results)(*scalars).eqns
        ]
        return sum(
            20 if name in {*elementwise.LIBRARY, "erf"} else 4 if name == "logistic" else 1
            for name in names
        )

    def require_supported(self, call: str) -> None:
        elementwise.require_supported(call, ir.Code.of(self.jaxpr))


def mapped(function: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
    """Applies a function of scalars to arrays that broadcast to the first."""
    like = jax.typeof(arrays[0])
    sharding = like.sharding if like.sharding.mesh.explicit_axes else None
    arrays = [
        x if sharding is None else jax.reshard(x, sharding) for x in jnp.broadcast_arrays(*arrays)
    ]
    return functools.reduce(lambda f, _: jax.vmap(f), like.shape, function)(*arrays)


@dataclasses.dataclass(frozen=True)
class Place:
    """The mesh that a function's arguments are on, and the manual axes that they vary over."""

    mesh: Any
    varying: frozenset[Any]

    @classmethod
    def of(cls, types: Sequence[Any]) -> Place:
        meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
        varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
        return cls(next(meshes, jax.sharding.get_abstract_mesh()), varying)

    def zero(self, dtype: Any) -> jax.Array:
        zero = jnp.zeros((), dtype)
        return lax.pcast(zero, tuple(self.varying), to="varying") if self.varying else zero

    def scalar(self, dtype: Any) -> Any:
        """What a function is traced on. It knows the mesh, so `vmap` can shard inner `jit`s."""
        if self.varying or not self.mesh.explicit_axes:
            return self.zero(dtype)
        return jax.ShapeDtypeStruct((), dtype, sharding=jax.NamedSharding(self.mesh, jax.P()))


def trace(
    call: str,
    function: Callable[..., Any],
    dtypes: Sequence[Any],
    place: Place,
) -> tuple[Elementwise, list[jax.Array]]:
    """Traces a function on scalars. The scalars that it closes over become its last arguments."""
    scalars = list(map(place.scalar, dtypes))
    # A new function each time, since JAX would remember what an old one read from its closure.
    spread = _trace_on_arrays(call, lambda *xs: function(*xs), list(map(place.zero, dtypes)))
    try:
        traced, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*scalars)
    except IndexError as error:
        raise ValueError(_READS_SHAPE.format(call)) from error
    is_scalar = isinstance(result, jax.ShapeDtypeStruct) and not result.shape
    if not is_scalar or any(jnp.shape(x) for x in traced.consts):
        raise ValueError(
            f"{call}: the function must be elementwise, giving one scalar for scalars, and "
            "may close over scalars only; "
            + ("pass arrays in prologue_args." if call == "quantize" else _ARRAYS_FOR_MATMUL)
        )
    if spread is not None and _literals(spread) - _literals(traced):
        raise ValueError(_READS_SHAPE.format(call))
    jaxpr = core.Jaxpr(
        (),
        (*traced.invars, *traced.constvars),
        traced.outvars,
        traced.eqns,
        traced.effects,
        traced.debug_info.with_unknown_names(),
        traced.is_high,
    )
    text, closure = str(jaxpr), [jnp.asarray(x) for x in traced.consts]
    if "custom_" in text and jnp.issubdtype(result.dtype, jnp.inexact):
        text += _derivative_text(jaxpr, (*scalars, *closure))
    return Elementwise(text, jaxpr), closure


def _derivative_text(jaxpr: Any, scalars: Sequence[jax.Array]) -> str:
    """What the function's custom rules compute; or, if that cannot be told, a text of its own."""

    def pull_back(*scalars: jax.Array) -> list[jax.Array]:
        outs, pull = jax.vjp(core.jaxpr_as_fun(jaxpr), *scalars)
        return [x for x in pull(outs) if x.dtype != jax.dtypes.float0]

    try:
        derivative = jax.make_jaxpr(pull_back)(*scalars)
    except Exception:  # The rules are the user's, and need not work until a gradient is asked for.
        derivative = None
    return str(next(_serials) if derivative is None or derivative.consts else derivative)


def _trace_on_arrays(call: str, function: Callable[..., Any], scalars: Sequence[Any]) -> Any:
    """On a scalar, `y - y.mean()` would pass for elementwise. On an array its reduction shows."""
    try:
        traced = jax.make_jaxpr(function)(*(jnp.broadcast_to(x, _PROBE) for x in scalars))
    except (TypeError, ValueError):
        return None  # It takes scalars only, or closes over an array: the trace on scalars decides.
    if name := elementwise.mixing_primitive(ir.Code.of(traced)):
        raise ValueError(
            f"{call}: the function must be elementwise, but it mixes elements with the primitive "
            f"{name!r}; apply that part outside this call."
        )
    return traced


def _literals(jaxpr: Any) -> set[str]:
    """The constants in a function's own code, which change with the shape if it reads that."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return {str(x.val) for x in atoms if isinstance(x, core.Literal) and x.val not in (0, 1)}
