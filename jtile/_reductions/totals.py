"""Functions of one element that may also take totals along its row, and their derivatives.

Such a function is traced on scalars, each of which stands for a whole array. So JAX differentiates
it, to any order, into another function of the same kind, and one kernel runs them all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from pallas_kernels.space.algebra import SUM, Monoid
from pallas_kernels.targets import evaluator, ir

type Function = Callable[..., Sequence[jax.Array]]

total_p = core.Primitive("total")
total_p.def_abstract_eval(lambda x, monoid: x)
ad.deflinear2(total_p, lambda cotangent, _, monoid: [total(cotangent, monoid)])


def total(x: jax.Array, monoid: Monoid = SUM) -> jax.Array:
    """The fold of a row, in each of its places. Only a sum may have a derivative."""
    return total_p.bind(x, monoid=monoid)


def typical(x: jax.Array) -> jax.Array:
    """A value of the row that takes no pass to find, in each of its places. Only XLA runs it."""
    return total_p.bind(jax.lax.stop_gradient(x), monoid=None)


@dataclasses.dataclass(frozen=True)
class Tangent:
    """Takes a function's arguments, and then tangents for those that are `moving`."""

    function: Function
    moving: tuple[int, ...]

    def __call__(self, *scalars: jax.Array) -> Sequence[jax.Array]:
        primals, tangents = scalars[: -len(self.moving)], scalars[-len(self.moving) :]

        def of(*own: jax.Array) -> Sequence[jax.Array]:
            return self.function(
                *(dict(enumerate(primals)) | dict(zip(self.moving, own, strict=True))).values()
            )

        return jax.jvp(of, [primals[number] for number in self.moving], list(tangents))[1]


@dataclasses.dataclass(frozen=True)
class Transposed:
    """Of a function of `count` arguments that is linear in those `wanted`, which have `dtypes`.

    It takes the other arguments, and then the results' cotangents.
    """

    function: Function
    count: int
    wanted: tuple[int, ...]
    dtypes: tuple[Any, ...]

    def __call__(self, *scalars: jax.Array) -> Sequence[jax.Array]:
        others = [number for number in range(self.count) if number not in self.wanted]

        def of(*own: jax.Array) -> list[jax.Array]:
            given = dict(zip((*self.wanted, *others), (*own, *scalars), strict=False))
            return list(self.function(*(given[number] for number in range(self.count))))

        results, pull_back = jax.vjp(of, *(jnp.zeros((), dtype) for dtype in self.dtypes))
        return pull_back(
            [c.astype(x.dtype) for c, x in zip(scalars[len(others) :], results, strict=True)]
        )


class Evaluation(evaluator.Broadcasting):
    """Runs such a function's code on arrays. `fold(monoid, x)` takes the totals."""

    def __init__(self, fold: Callable[[Monoid, jax.Array], jax.Array]) -> None:
        self.fold = fold

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if equation.primitive is total_p:
            return [self.fold(equation.params["monoid"], *args)]
        if equation.primitive.name == "add_any":
            return [args[0] + args[1]]
        return super().primitive(equation, args)


def traced(function: Function, dtypes: Sequence[Any]) -> ir.Code:
    """The function's live equations, with calls inlined."""
    code = ir.on_scalars(function, *dtypes)
    inlining = Evaluation(lambda monoid, x: total(x, monoid))
    return pruned(ir.on_scalars(lambda *xs: inlining.run(code, xs), *dtypes))


def pruned(code: ir.Code) -> ir.Code:
    """Less the equations that no output needs. The totals among its inputs are not taken again."""
    needed, kept = {x for x in code.outputs if isinstance(x, core.Var)}, []
    for equation in reversed(code.equations):
        if needed.intersection(equation.outvars) - set(code.inputs):
            kept.append(equation)
            needed.update(x for x in equation.invars if isinstance(x, core.Var))
    return ir.Code(code.inputs, tuple(reversed(kept)), code.outputs)


def used(code: ir.Code) -> list[core.Var]:
    """The inputs that are read."""
    atoms = [*code.outputs, *(x for equation in code.equations for x in equation.invars)]
    read = {x for x in atoms if isinstance(x, core.Var)}
    return [x for x in code.inputs if x in read]
