"""JAX's own equations, on arrays that are spread over threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.space import algebra
from pallas_kernels.targets import elementwise, evaluator, ir
from pallas_kernels.targets.hopper.layout import shapes
from pallas_kernels.targets.hopper.layout.arrays import Array, AxisLayout, common
from pallas_kernels.targets.hopper.layout.reductions import Combine, Reductions

_REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_RANKINGS = {"argmax": algebra.ARGMAX, "argmin": algebra.ARGMIN}


class Values(evaluator.Interpreter):
    def __init__(self, name: str, reductions: Reductions) -> None:
        self.name, self.reductions, self.arrays = name, reductions, reductions.arrays

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, params, arrays = equation.primitive.name, equation.params, self.arrays
        if elementwise.is_supported(equation):
            return [arrays.map(lambda *xs: arrays.machine.elementwise(equation, list(xs)), *args)]
        if name in shapes.RULES:
            return shapes.RULES[name](arrays, equation, args)
        if name in _REDUCTIONS:
            dtype = args[0].registers.dtype
            code = ir.on_scalars(_REDUCTIONS[name], dtype, dtype)
            return self._reduced(equation, code, args, params["axes"])
        if name in _RANKINGS:
            (dim,), (array,) = params["axes"], args
            spreads = self._spreads(equation, args)
            pair = [array.registers.dtype, jnp.int32]
            code = ir.on_scalars(lambda *xs: _RANKINGS[name].combine(xs[:2], xs[2:]), *pair, *pair)
            _, index = self._reduced(
                equation, code, [array, arrays.indices(0, spreads, dim)], [dim]
            )
            return [arrays.map(lambda x: x.astype(params["index_dtype"]), index)]
        if name == "reduce":
            code, half = ir.Code.of(params["jaxpr"]), len(args) // 2
            totals = self._reduced(equation, code, args[:half], params["dimensions"])
            return self.run(code, [*args[half:], *totals])
        raise NotImplementedError(
            f"{self.name}: the body uses the primitive {name!r}; on lanes and warps the hopper "
            "backend runs elementwise arithmetic, broadcasts, transposes, slices and reductions."
        )

    def combining(self, code: ir.Code) -> Combine:
        return functools.partial(self.run, code)

    def _spreads(self, equation: core.JaxprEqn, values: Sequence[Array]) -> Any:
        """Where all cells are equal, a thread takes them all."""
        pairs = zip(
            common([x.spreads for x in values]), shapes.shape_of(equation.invars[0]), strict=True
        )
        return tuple(spread or AxisLayout.whole(extent) for spread, extent in pairs)

    def _reduced(
        self, equation: core.JaxprEqn, code: ir.Code, values: Sequence[Array], dims: Sequence[int]
    ) -> list[Any]:
        spreads, combine = self._spreads(equation, values), self.combining(code)
        cuts = [cut for dim in dims if spreads[dim] for cut in spreads[dim].cuts]
        return self.reductions.across(
            combine, self.reductions.own(combine, values, spreads, dims), cuts
        )
