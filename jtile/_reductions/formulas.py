"""The operation for a function of `totals`, over arrays with labelled axes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jtile._operations import Apply, Labels, Operation, Signature, aligned
from jtile._reductions import labels, launches, spreads, totals
from jtile._reductions.launches import Launch, widened
from jtile._targets import Target
from pallas_kernels import tile
from pallas_kernels.mapreduce import Axes, Input, Result
from pallas_kernels.space import indices
from pallas_kernels.space.algebra import SUM, Monoid
from pallas_kernels.space.axes import Space
from pallas_kernels.targets import evaluator, ir

_LONGEST_FUSED = 8192  # The longest row for which XLA's one kernel measured faster than its two.


@dataclasses.dataclass(frozen=True)
class Formula(Operation):
    """`function` of each element, widened, with totals along the labels of `row`.

    An output is folded by `monoid` over the labels that it lacks.

    `one_pass` is the same function, written so that no total waits for another. XLA runs that
    under differentiation and on long rows, where it takes a pass over memory for each wait.
    """

    name: str
    signature: Signature
    dtypes: tuple[Any, ...]
    function: totals.Function
    row: Labels = ()
    monoid: Monoid = SUM  # With any other, it has no derivative.
    one_pass: totals.Function | None = None
    is_differentiated: bool = False

    def _derived(self, rule: Callable[[totals.Function], totals.Function], **changes: Any) -> Self:
        one_pass = self.one_pass and rule(self.one_pass)
        return dataclasses.replace(
            self, function=rule(self.function), one_pass=one_pass, is_differentiated=True, **changes
        )

    def unserved(self, *arrays: Any) -> str | None:
        return launches.unserved(arrays, self.dtypes)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        sizes, pairs = self.signature.sizes(arrays), zip(arrays, self.signature.inputs, strict=True)
        frame = list(dict.fromkeys((*max(self.signature.inputs, key=len), *sizes)))
        shape, dims = [sizes[label] for label in frame], [frame.index(x) for x in self.row]
        length = math.prod(shape[dim] for dim in dims)

        def folded(monoid: Monoid, x: jax.Array, dims: list[int]) -> jax.Array:
            x = jnp.broadcast_to(x, shape)
            return lax.reduce(x, monoid._identities(x.dtype), monoid.combine, dims) if dims else x

        def fold(monoid: Monoid | None, x: jax.Array) -> jax.Array:
            if monoid is None:
                return functools.reduce(_median, dims, x)
            if monoid == SUM and x.ndim and all(x.shape[dim] == 1 for dim in dims):
                return x * jnp.asarray(length, x.dtype)
            return jnp.expand_dims(folded(monoid, x, dims), dims)

        is_short = not indices.is_static(length) or length <= _LONGEST_FUSED
        is_fused = is_short and not self.is_differentiated
        function = self.function if is_fused or length == 0 else self.one_pass or self.function

        given = [aligned(x.astype(widened(x.dtype)), own, frame) for x, own in pairs]
        values, outs = totals.Evaluation(fold).run(_code(function, arrays), given), []
        for value, own, dtype in zip(values, self.signature.outputs, self.dtypes, strict=True):
            kept = [label for label in frame if label in own]
            value = folded(self.monoid, value, [frame.index(x) for x in frame if x not in own])
            outs.append(value.transpose([kept.index(label) for label in own]).astype(dtype))
        return outs

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        shapes, signature = self.shapes(arrays), self.signature
        if any(x.size == 0 for x in arrays):
            return list(map(jnp.zeros, shapes, self.dtypes))
        laid = labels.lay(
            (*signature.inputs, *signature.outputs), signature.sizes(arrays), self.row
        )
        code, row = _code(self.function, arrays), laid.of(self.row)
        given = {
            var: (laid.shaped(n, arrays[n]), Input(laid.axes[n]))
            for n, var in enumerate(code.inputs)
        }
        outs = list(zip(laid.axes[len(arrays) :], self.dtypes, strict=True))
        folds = [e for e in code.equations if e.primitive is totals.total_p]
        held = row[0] if folds and row else None
        problem = self._launch(code, laid.sizes, given, outs, self.monoid, held).problem
        if len(row) > 1 or not (
            spreads.can_hold(problem, target) and spreads.fills(problem, target)
        ):
            held, axes = None, tuple(axis for axis in laid.sizes if axis not in row)
            for fold in folds:  # Each takes a pass of its own, which any number of blocks share.
                part = totals.pruned(dataclasses.replace(code, outputs=tuple(fold.invars)))
                var: Any = fold.outvars[0]
                launch = self._launch(
                    part, laid.sizes, given, [(axes, var.aval.dtype)], fold.params["monoid"], None
                )
                given[var] = _run(launch, target, part)[0], Input(axes)
                code = totals.pruned(dataclasses.replace(code, inputs=(*code.inputs, var)))
        # A kernel folds over one set of axes. Outputs that fold over none go with the first.
        lacking = [
            frozenset(a for a, n in laid.sizes.items() if a not in own and n > 1) for own, _ in outs
        ]
        keys, results = [each or next(filter(None, lacking), each) for each in lacking], {}
        for key in dict.fromkeys(keys):
            numbers = [number for number, each in enumerate(keys) if each == key]
            part = totals.pruned(
                dataclasses.replace(code, outputs=tuple(code.outputs[n] for n in numbers))
            )
            launch = self._launch(
                part, laid.sizes, given, [outs[n] for n in numbers], self.monoid, held
            )
            results.update(zip(numbers, _run(launch, target, part), strict=True))
        return [results[number].reshape(shape) for number, shape in enumerate(shapes)]

    def _launch(
        self,
        code: ir.Code,
        sizes: Space,
        given: Mapping[Any, Any],
        outs: Sequence[tuple[Axes, Any]],
        monoid: Monoid,
        held: Any,
    ) -> Launch:
        results = []
        for number, (axes, dtype) in enumerate(outs):
            folds = any(axis not in axes and size > 1 for axis, size in sizes.items())
            results.append(
                Result((f"out{number}",), axes, monoid if folds else None, widened(dtype))
            )
        dtypes = {f"out{number}": dtype for number, (_, dtype) in enumerate(outs)}
        inputs = [given[var] for var in _read(code)]
        return Launch(self.name, sizes, inputs, results, dtypes, held)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        arrays = [
            x if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(arrays, dims, strict=True)
        ]
        signature = self.signature.batched([None if dim is None else 0 for dim in dims])
        return apply(dataclasses.replace(self, signature=signature), *arrays), [0] * len(
            self.dtypes
        )

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        moving = tuple(number for number, each in enumerate(tangents) if each is not None)
        if not moving:
            return apply(self, *arrays), [None] * len(self.dtypes)
        inputs = (*self.signature.inputs, *(self.signature.inputs[number] for number in moving))
        derivative = self._derived(
            lambda function: totals.Tangent(function, moving),
            signature=dataclasses.replace(self.signature, inputs=inputs),
        )
        outs = apply(dataclasses.replace(self, is_differentiated=bool(self.one_pass)), *arrays)
        return outs, apply(derivative, *arrays, *(tangents[n] for n in moving))

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        signature, others = self.signature, [n for n in range(len(arrays)) if n not in wanted]
        dtypes = tuple(arrays[number].dtype for number in wanted)
        inputs = (*(signature.inputs[number] for number in others), *signature.outputs)
        back = self._derived(
            lambda function: totals.Transposed(
                function, len(arrays), tuple(wanted), tuple(map(widened, dtypes))
            ),
            signature=Signature(
                inputs, tuple(signature.inputs[n] for n in wanted), signature.whole
            ),
            dtypes=dtypes,
        )
        return apply(back, *(arrays[number] for number in others), *cotangents)


def _code(function: totals.Function, arrays: Sequence[Any]) -> ir.Code:
    return totals.traced(function, [widened(x.dtype) for x in arrays])


def _median(x: jax.Array, dim: int) -> jax.Array:
    """Of three elements of each row, so that one outlier is never taken as typical."""
    a, b, c = (lax.index_in_dim(x, min(n, x.shape[dim] - 1), dim) for n in range(3))
    return lax.clamp(jnp.minimum(a, b), c, jnp.maximum(a, b))


def _read(code: ir.Code) -> list[Any]:
    return totals.used(code) or list(code.inputs[:1])


def _run(launch: Launch, target: Target, code: ir.Code) -> list[jax.Array]:
    code, held = dataclasses.replace(code, inputs=tuple(_read(code))), launch.held

    def function(frame: Axes, tiles: Sequence[tile.Tile], values: Sequence[jax.Array]) -> Any:
        def fold(monoid: Monoid, x: jax.Array) -> jax.Array:
            if held is None:  # The row has one element.
                return x
            columns = tile.coordinates(*frame)[frame.index(held)]
            is_whole = columns.size == launch.sizes[held]
            inside = is_whole or evaluator.inside(columns, (0, launch.sizes[held]))
            return tile.fold(
                jnp.broadcast_arrays(x, columns)[0], monoid, frame.index(held), where=inside
            )

        return totals.Evaluation(fold).run(code, [x.astype(widened(x.dtype)) for x in values])

    return launch.run(target, function)
