"""One piece of work to measure."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

type Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work, by jtile and by its peers.

    Attributes:
        name: The table's label. Sizes are MxNxK.
        shapes: The inputs, which are drawn from a normal distribution.
        flops: The arithmetic that any implementation must do.
        ours: The jtile call.
        xla: The plain-JAX definition, which ours is checked against.
        floor: The least that the best peer's time over ours should be.
        peers: Further peers, whose names begin with the package they need; each takes it first.
        dtype: The inputs' dtype.
        tolerance: How far from XLA the result may be, in units of two bfloat16 roundings.
        prepare: For a contender, or else under "", what makes its arguments of the inputs, untimed.
        is_xla_timed: False where XLA is there to check the result, and is no match for the peers.
    """

    name: str
    shapes: tuple[tuple[int, ...], ...]
    flops: float
    ours: Function
    xla: Function
    floor: float | None = None
    peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    dtype: Any = jnp.bfloat16
    tolerance: float = 1
    prepare: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    is_xla_timed: bool = True

    def preparation(self, contender: str) -> Function:
        return self.prepare.get(contender) or self.prepare.get("") or _unchanged

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]

    def argument_types(self, contender: str) -> Any:
        return jax.eval_shape(self.preparation(contender), *self.types)


def _unchanged(*arrays: Any) -> Any:
    return arrays


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def with_gradients(case: Case, out: tuple[int, ...], floor: float | None = None) -> Case:
    """The result, whose shape is `out`, and the gradient for every input."""

    def step(function: Function, *arrays: Any) -> Any:
        result, pull_back = jax.vjp(function, *arrays[:-1])
        return result, *pull_back(arrays[-1])

    return Case(
        f"forward + backward {case.name}",
        (*case.shapes, out),
        3 * case.flops,
        functools.partial(step, case.ours),
        functools.partial(step, case.xla),
        floor,
        tolerance=2 * case.tolerance,
    )
