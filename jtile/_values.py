"""For `explain`: the jtile calls in a jaxpr, and those of their operands that can be known.

A value is a function that computes it when called, from the concrete arguments alone. It raises
`UnknownError` if it depends on an abstract argument, or on a loop's progress.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core

from jtile import _dispatch
from jtile._operations import own_arithmetic
from pallas_kernels.targets import elementwise, evaluator, ir

type Value = Callable[[], Any]


class UnknownError(Exception):
    """A value cannot be had without running the program."""


def unknown() -> Any:
    raise UnknownError


def known(x: Any) -> Value:
    return lambda: x


def dispatches(jaxpr: Any, inputs: Sequence[Value]) -> Iterator[tuple[Any, list[Value]]]:
    """Each jtile call's equation, at any depth, with the values of its operands' leaves."""
    read = _reader(jaxpr, inputs)
    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if equation.primitive is _dispatch.dispatch_p:
            yield equation, operands
        for inner in _inner(equation):
            yield from dispatches(inner, _passed(equation, inner, operands))


def _inner(equation: core.JaxprEqn) -> list[Any]:
    """Its jaxprs. Those for different platforms make the same calls, so one will do."""
    inner = list(core.jaxprs_in_params(equation.params))
    return inner[:1] if equation.params.get("branches_platforms") else inner


def _is_call(equation: core.JaxprEqn) -> bool:
    is_choice = bool(equation.params.get("branches_platforms"))
    return is_choice or equation.primitive.name in (*elementwise.CALLS, "custom_partitioning")


def _passed(equation: core.JaxprEqn, inner: Any, operands: Sequence[Value]) -> list[Value]:
    count = len(inner.invars)
    if _is_call(equation) or equation.primitive.name == "cond":
        return list(operands[len(operands) - count :])
    fixed = 0
    if (
        equation.primitive.name == "scan"
    ):  # Constants come first. They and carries keep their types.
        pairs = (equation.invars, inner.invars), (equation.outvars, inner.outvars)
        kept = [
            sum(ir.shape_of(x) == ir.shape_of(y) for x, y in zip(*p, strict=True)) for p in pairs
        ]
        fixed = kept[0] - kept[1]
    return [*operands[:fixed], *[unknown] * (count - fixed)]


def _reader(jaxpr: Any, inputs: Sequence[Value]) -> Callable[[Any], Value]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= dict(zip(jaxpr.constvars, map(known, getattr(jaxpr, "consts", ())), strict=False))

    def read(atom: Any) -> Value:
        return known(atom.val) if isinstance(atom, core.Literal) else values.get(atom, unknown)

    for equation in jaxpr.eqns:
        results = functools.cache(
            functools.partial(_results, equation, [*map(read, equation.invars)])
        )
        for number, out in enumerate(equation.outvars):
            values[out] = lambda results=results, number=number: results()[number]()
    return read


def _results(equation: core.JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    if _is_call(equation):  # Only what is asked for is computed.
        inner = _inner(equation)[0]
        return list(map(_reader(inner, _passed(equation, inner, operands)), inner.outvars))
    arrays = [value() for value in operands]
    if equation.primitive is not _dispatch.dispatch_p:
        if equation.primitive.name in ("scan", "while", "cond", "shard_map"):  # It may be a model.
            raise UnknownError
        return list(map(known, evaluator.bind(equation, arrays)))
    operation = equation.params["dispatch"].operation
    if operation.fallback != "xla":
        raise UnknownError
    with own_arithmetic():
        return list(map(known, operation.reference(*equation.params["tree"].unflatten(arrays))))
