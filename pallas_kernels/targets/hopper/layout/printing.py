"""`jax.debug.print`. Threads print their own cells, so an array takes a line for each."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.targets.hopper.layout import convert, layouts
from pallas_kernels.targets.hopper.layout.arrays import Arrays, common, lift


@dataclasses.dataclass(frozen=True)
class _Field:
    """Stands for an argument while Python formats the line."""

    number: int
    is_float: bool

    def __format__(self, spec: str) -> str:
        known = re.fullmatch(r"\d*(\.\d+)?[efg]" if self.is_float else r"\d*[dx]", spec)
        return f"\0{self.number}\0{spec if known else 'g' if self.is_float else 'd'}\0"

    def __repr__(self) -> str:
        return format(self)


def debug_print(arrays: Arrays, equation: core.JaxprEqn, args: Sequence[Any]) -> None:
    """Arguments of one shape share their lines, which end with the cell's index."""
    avals: list[Any] = [atom.aval for atom in equation.invars]
    leaves: list[Any] = [
        _Field(n, jnp.issubdtype(aval.dtype, jnp.floating)) for n, aval in enumerate(avals)
    ]
    for place, value in equation.params["static_args"]:
        leaves.insert(place, value)
    positional, named = jax.tree.unflatten(equation.params["in_tree"], leaves)
    words = equation.params["fmt"].format(*positional, **named).replace("%", "%%").split("\0")
    for shape in list(dict.fromkeys(aval.shape for aval in avals if aval.shape)) or [()]:
        text, values = words[0], []
        for number, spec, rest in zip(map(int, words[1::3]), words[2::3], words[3::3], strict=True):
            is_shown = avals[number].shape in ((), shape)
            text += (f"%{spec}" if is_shown else "...") + rest
            values += [args[number]] * is_shown
        _print(arrays, text, convert.aligned(arrays, values), shape)


def _print(arrays: Arrays, text: str, values: Sequence[Any], shape: tuple[int, ...]) -> None:
    layout = common([(None,) * len(shape), *(lift(x, len(shape)).layout for x in values)])
    layout = arrays.threads.natural(shape, layout)
    at = [arrays.indices(0, layout, dim) for dim in range(len(shape))]
    inside = [arrays.map(jnp.less, x, extent) for x, extent in zip(at, shape, strict=True)]
    first = jnp.asarray(arrays.is_first(layouts.cuts_of(layout)))
    valid = functools.reduce(functools.partial(arrays.map, jnp.logical_and), inside, first)
    text += f" at [{', '.join(['%d'] * len(shape))}]" if shape else ""
    registers = []
    for value in (*values, *at):
        own = arrays.filled(value, layout)
        is_float = jnp.issubdtype(own.dtype, jnp.floating)
        registers.append(own.astype(jnp.float32 if is_float else jnp.int32))
    arrays.machine.print(text, registers, arrays.filled(valid, layout))
