"""A user's `mask_mod` or `score_mod`, as a function of scalars that reads tables.

JAX records `x[h, i - j]` as slices and gathers of whole arrays. Tracing here makes two passes.
The first computes, there and then, all that does not depend on the arguments: the arrays among
those results are the tables. The second asks each remaining array for just the elements that the
result needs, which leaves scalar arithmetic and `read_p`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from jtile._attention import elements
from jtile._attention.elements import Node, read_p
from jtile._operations import NO_MESH
from pallas_kernels.targets import elementwise, evaluator, ir

_NO_OPS = lax.reduce_sum_p, lax.broadcast_in_dim_p  # On scalars, where derivatives leave them.


@dataclasses.dataclass(frozen=True)
class Mod:
    """Equal text makes equal functions, so layers share a kernel.

    Attributes:
        readings: For each read of a float table, the table's number.
        function: Its jaxpr.
        derivative: That of the slopes by the score and by each reading, for a score.
        places: For each reading, the jaxpr of its indices; None if they depend on the score.
    """

    text: str
    readings: tuple[int, ...]
    function: Any = dataclasses.field(compare=False, repr=False)
    derivative: Any = dataclasses.field(compare=False, repr=False)
    places: Sequence[Any] = dataclasses.field(compare=False, repr=False)

    def __call__(self, tables: Sequence[Any], *args: Any) -> jax.Array:
        return _run(self.function, tables, args)[0]

    def slopes(self, tables: Sequence[Any], *args: Any) -> list[jax.Array]:
        return _run(self.derivative, tables, args)

    def place(self, tables: Sequence[Any], b: Any, h: Any, number: int, i: Any, j: Any) -> Any:
        return _run(self.places[number], tables, (b, h, i, j)) or [0]

    def uses(self, argument: int) -> bool:
        """Whether the result depends on an argument, counted from the end."""
        return _pruned(self.function)[1][argument]

    @property
    def is_shift(self) -> bool:
        """Whether its slope by the score is a constant, as when it only adds to it."""
        wanted = [True] + [False] * len(self.readings)
        return not any(partial_eval.dce_jaxpr(self.derivative, wanted)[1])

    def unserved(self, is_differentiated: bool) -> str | None:
        """Why no kernel can run it, if none can."""
        if is_differentiated and None in self.places:
            return "score_mod indexes a float array by the score"
        for jaxpr in (self.function, self.derivative)[: 1 + is_differentiated]:
            try:
                elementwise.require_supported("", ir.Code.of(jaxpr), also=[read_p, *_NO_OPS])
            except NotImplementedError as error:
                return str(error).removeprefix(": ").partition(";")[0]
            if any(x.aval.dtype.itemsize > 4 for each in jaxpr.eqns for x in each.outvars):
                return "the function computes in 64 bits"
        return None


class _Reader(evaluator.Broadcasting):
    """Runs a function on arrays that broadcast together. A 0-d table is given with one axis."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self.tables = tables

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive is read_p:
            value = self.tables[equation.params["table"]][*map(jnp.asarray, args or [0])]
            return [value.astype(equation.params["dtype"])]
        if equation.primitive.name == "stop_gradient":  # The plain definition is differentiated.
            return [lax.stop_gradient(*args)]
        if equation.primitive in _NO_OPS:
            return args
        if equation.primitive.name in elementwise.CALLS:  # It has a custom derivative.
            apply: Any = lambda *xs: evaluator.bind(equation, xs)  # noqa: E731
            args = list(jnp.broadcast_arrays(*args))
            return functools.reduce(lambda f, _: jax.vmap(f), args[0].shape, apply)(*args)
        return super().equation(equation, args)


def _run(jaxpr: Any, tables: Sequence[Any], args: Sequence[Any]) -> list[jax.Array]:
    args = [jnp.asarray(x, var.aval.dtype) for x, var in zip(args, jaxpr.invars, strict=True)]
    return list(map(jnp.asarray, _Reader(tables).run(ir.Code.of(jaxpr), args)))


def _pruned(jaxpr: Any, keeps_inputs: bool = False) -> tuple[Any, list[bool]]:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=keeps_inputs)


class _Splitter(evaluator.Interpreter):
    """The first pass. Values that depend on the arguments become `Node`s."""

    def equation(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
        is_scalar = not any(map(ir.shape_of, atoms))
        if not any(isinstance(x, Node) for x in args):
            if is_scalar and not any(isinstance(x, jax.Array) for x in args):
                # An abstract mesh has no device to compute on.
                with jax.sharding.use_abstract_mesh(NO_MESH), jax.ensure_compile_time_eval():
                    return list(map(np.asarray, evaluator.bind(equation, args)))
            return evaluator.bind(equation, args)
        has_rule = name.startswith("custom_") and is_scalar
        if name in elementwise.CALLS and not has_rule:
            return super().equation(equation, args)
        if name == "cond":  # Cells may disagree, so each takes every branch.
            which, *operands = args
            branches = [
                self.call_jaxpr(branch, [elements.moving_if(which, n, x) for x in operands])
                for n, branch in enumerate(equation.params["branches"])
            ]
            return [elements.selected(which, results) for results in zip(*branches, strict=True)]
        return elements.applied(equation, args)


def trace(
    call: str, name: str, function: Callable[..., Any], score: Any = None
) -> tuple[Mod, list[jax.Array]]:
    """Traces the argument `name` of a call. A `score_mod` comes with its scores' dtype."""
    spelling = f"{name}({'score, ' * (score is not None)}b, h, i, j)"
    if not callable(function):
        remedy = "pass it as mask" if hasattr(function, "kinds") else f"give a function {spelling}"
        raise TypeError(f"{call}: {name} is {function!r}; {remedy}.")
    dtypes = [score] * (score is not None) + [jnp.int32] * 4
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    try:
        # A new function each time, since JAX would remember what an old one read from its closure.
        traced, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*scalars)
        _check_result(result, score)
        arguments = [Node((), lambda at, own, n=n: own.args[n]) for n in range(len(dtypes))]
        (out,) = _Splitter().call_jaxpr(traced, arguments)
        return _normalised(out, scalars, score)
    except (TypeError, ValueError, IndexError) as error:
        if isinstance(error, jax.errors.TracerArrayConversionError):
            cause = (
                "it indexes a NumPy array or calls NumPy, where it could use jnp.asarray and jnp"
            )
        elif isinstance(error, jax.errors.ConcretizationTypeError):
            cause = "it branches on a traced value, where it could use jnp.where, & and |"
        else:
            cause = str(error).partition("\n")[0].rstrip(".")
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{call}: {spelling} cannot be used, for {cause}. It must be elementwise JAX code on "
            "scalars, and may index arrays that it closes over."
        ) from error


def _check_result(result: Any, score: Any) -> None:
    wanted = np.bool if score is None else np.number
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, wanted):
        found = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", result)
        hint = " (a number to add belongs in score_mod)" * (score is None)
        raise TypeError(f"it gives {found}, not one {wanted.__name__}{hint}")


def _normalised(out: Any, scalars: Sequence[Any], score: Any) -> tuple[Mod, list[jax.Array]]:
    """The second pass. Every run reads the same tables in the same order, and fills `tables`."""
    tables: list[Any] = []

    def run(*args: Any, nudges: Any = None) -> tuple[jax.Array, elements.Evaluation]:
        evaluation = elements.Evaluation(args, tables, nudges or itertools.repeat(None))
        return jnp.asarray(evaluation.element(out, ()), score or bool), evaluation

    def jaxpr_of(function: Callable[..., Any]) -> Any:
        return _pruned(jax.make_jaxpr(function)(*scalars), keeps_inputs=True)[0]

    def whole(*args: Any) -> jax.Array:
        result, evaluation = run(*args)
        numbers.extend(table for table, _ in evaluation.readings)
        return result

    numbers: list[int] = []
    function, readings = jaxpr_of(whole), tuple(numbers)
    if score is None:
        return Mod(str(function), (), function, None, ()), list(map(jnp.asarray, tables))

    def slopes(x: jax.Array, *cell: jax.Array) -> list[jax.Array]:
        nudges = [jnp.zeros((), tables[number].dtype) for number in readings]
        slope, each = jax.grad(lambda x, n: run(x, *cell, nudges=iter(n))[0], (0, 1))(x, nudges)
        return [slope, *(own.astype(score) for own in each)]

    def place(number: int) -> Any:
        def indices(*args: Any) -> Any:
            _, at = run(*args)[1].readings[number]
            return at

        jaxpr, kept = jax.make_jaxpr(indices)(*scalars), [False] + [True] * 4  # All but the score.
        jaxpr, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=kept)
        return None if used[0] else jaxpr

    derivative, places = jaxpr_of(slopes), list(map(place, range(len(readings))))
    mod = Mod(f"{function}\n{derivative}", readings, function, derivative, places)
    return mod, list(map(jnp.asarray, tables))
