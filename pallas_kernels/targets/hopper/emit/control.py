"""Loops and branches. All the threads of a block take them together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.space import indices
from pallas_kernels.targets import ir
from pallas_kernels.targets.hopper.layout.arrays import Layout, common, lift, made

if TYPE_CHECKING:
    from pallas_kernels.targets.hopper.emit.worker import Worker

type Form = tuple[Layout, bool]  # An array's spreads, and whether it has registers.


def loop(worker: Worker, operation: ir.Loop) -> Sequence[Any]:
    """With two stages or more, a step's loads start before the previous step's arithmetic."""
    walk, views = worker.partition.walks[operation.walk], operation.staged + operation.vectors
    _require_uniform(worker, "a walk is bounded by", operation.bounds)
    steps = walk.steps(worker.position, operation.bounds)
    _require_uniform(worker, "a walk's length is", length := steps.length)
    is_single = indices.is_static(length) and length == 1
    runs_ahead = walk.level.stages > 1 and not is_single

    def start_loads(number: Any, *conditions: Any) -> list[Any]:
        with worker.moved(steps.position(number)):
            return worker.start_loads(views, *conditions)

    def step(number: Any, carry: Sequence[Any], words: Sequence[Any]) -> Sequence[Any]:
        with worker.moved(steps.position(number)):
            worker.finish_loads(views, words)
            return worker.call(operation.step, *carry)

    if is_single:
        return step(0, operation.carry, start_loads(0))
    forms, settled = list(map(_form, operation.carry)), not operation.carry
    while not settled:  # A carry may start out the same everywhere, and be spread by a step.
        packed = _packed(worker, operation.carry, forms)
        after = _forms(worker, lambda p=packed, f=forms: step(0, _unpacked(p, f), start_loads(0)))
        forms, settled = _joined(forms, after), _joined(forms, after) == forms
    state = _State(worker, operation.step.code.operations(), forms)

    def body(number: Any, carried: Any) -> Any:
        carry = state.resume(carried[0])
        ahead = start_loads(number + 1, number + 1 < length) if runs_ahead else []
        with worker.reductions.optional():
            carry = step(number, carry, carried[1] if runs_ahead else start_loads(number))
        return state.suspend(carry), ahead

    first = start_loads(0, length > 0) if runs_ahead else []
    return state.resume(lax.fori_loop(0, length, body, (state.suspend(operation.carry), first))[0])


def cond(worker: Worker, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    (index, *args), before = args, dict(worker.held)
    _require_uniform(worker, "lax.cond depends on", index)
    runs = [functools.partial(worker.call_jaxpr, b, args) for b in equation.params["branches"]]
    forms = (
        functools.reduce(_joined, (_forms(worker, run) for run in runs)) if equation.outvars else []
    )
    state = _State(worker, ir.operations(equation), forms)

    def branch(run: Callable[[], Sequence[Any]]) -> Any:
        worker.held = dict(before)
        with worker.reductions.optional():
            return state.suspend(run())

    return state.resume(lax.switch(index, [functools.partial(branch, run) for run in runs]))


class _State:
    """What crosses into or out of some `operations`: values of these `forms`, and accumulators."""

    def __init__(self, worker: Worker, operations: Any, forms: Sequence[Form]) -> None:
        self.worker, self.forms, self.outer = worker, forms, dict(worker.held)
        used = {acc for operation in operations for acc in ir.accumulators_used(operation)}
        self.touched = {acc: (_form(x)[0], True) for acc, x in worker.held.items() if acc in used}

    def suspend(self, values: Sequence[Any]) -> Any:
        held = [self.worker.held[acc] for acc in self.touched]
        return _packed(self.worker, [*values, *held], [*self.forms, *self.touched.values()])

    def resume(self, packed: Any) -> list[Any]:
        values = _unpacked(packed, [*self.forms, *self.touched.values()])
        self.worker.held = self.outer | dict(
            zip(self.touched, values[len(self.forms) :], strict=True)
        )
        return values[: len(self.forms)]


def _form(value: Any) -> Form:
    array = lift(value, 0)
    return array.spreads, bool(jnp.ndim(array.registers))


def _joined(first: Sequence[Form], second: Sequence[Form]) -> list[Form]:
    return [(common([a[0], b[0]]), a[1] or b[1]) for a, b in zip(first, second, strict=True)]


def _forms(worker: Worker, run: Callable[[], Sequence[Any]]) -> list[Form]:
    """The forms of what `run` gives. Nothing is emitted."""
    forms, held = [], dict(worker.held)

    def rehearse() -> None:
        with worker.reductions.optional():
            forms.extend(map(_form, run()))

    jax.make_jaxpr(rehearse)()
    worker.held = held
    return forms


def _packed(worker: Worker, values: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
    return [
        worker.arrays.filled(x, spreads) if varies else jnp.asarray(lift(x, 0).registers)
        for x, (spreads, varies) in zip(values, forms, strict=True)
    ]


def _unpacked(packed: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
    return [made(x, spreads) for x, (spreads, _) in zip(packed, forms, strict=True)]


def _require_uniform(worker: Worker, what: str, scalars: Any) -> None:
    if any(map(jnp.ndim, jax.tree.leaves(scalars))):
        raise NotImplementedError(
            f"{worker.program.name}: {what} a value that may differ between a block's threads; "
            "select with jnp.where, or take it from span() and tables under a blocks level."
        )
