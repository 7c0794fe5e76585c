"""A product with an activation, and then a second product: an MLP.

The forward pass is two ordinary kernels. What changes is the derivative: the activation's slope and
the second product make one linear operation, whose transpose is one kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jtile import _elementwise, _operands, _primitive
from jtile._backends import Backend
from jtile._elementwise import Elementwise
from jtile._operations import OUTPUT, SAVED, Apply, Operation, Signature, aligned, own_arithmetic
from jtile._products.contraction import Contraction
from jtile._products.fusion import Fusion
from jtile._products.kernels import Product
from jtile._targets import Target


def chained(
    backend: Backend | None,
    first: Fusion,
    operands: Sequence[Any],
    second: Callable[..., jax.Array],
    weight: Any,
    bias: Any,
) -> jax.Array:
    """`second(first(*operands), weight, bias)`. The only argument of `first` is a bias, if any."""

    def apply(operation: Operation, *arrays: Any, free: bool = True) -> Any:
        return _primitive.apply(backend, operation, *arrays)

    def run(operands: Sequence[Any], weight: Any, bias: Any) -> jax.Array:
        return second(_alone(backend, first, *operands), weight, bias)

    def with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (operands, *rest), has_bias = primals, bool(first.parts(primals[0])[1])
        doperands = list(map(_tangent, operands, tangents[0]))
        if all(each is None for each in doperands):
            hidden = _alone(backend, first, *operands)
            return _jvp(functools.partial(second, hidden), rest, tangents[1:])
        hidden, *sums = apply(first.keeping, *operands)
        hidden, sums = checkpoint_name(hidden, OUTPUT), [checkpoint_name(x, SAVED) for x in sums]
        out, by_second = _jvp(functools.partial(second, hidden), rest, tangents[1:])
        dsums = first.moves(apply, operands, doperands)
        if has_bias and (dbias := dsums.pop()) is not None:  # It moves the sum that it is added to.
            spread = jnp.zeros_like(sums[0]) if dsums[0] is None else dsums[0]
            dsums[0] = spread + dbias.astype(spread.dtype)
        dsums = [jnp.zeros_like(x) if d is None else d for x, d in zip(sums, dsums, strict=True)]
        specs = [jax.typeof(out).sharding.spec] * bool(jax.typeof(out).sharding.mesh.explicit_axes)
        inputs = rest[0], *sums, *first.parts(operands)[1], *dsums
        (by_first,) = _primitive.apply(
            backend, Slope.of(first, hidden, out), *inputs, out_specs=specs
        )
        return out, by_first if by_second is None else by_first + by_second

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
        with own_arithmetic():
            out, moved = with_tangent(primals, tangents)
        return out, zero_from_primal(out, symbolic_zeros=True) if moved is None else moved

    dtypes = first.dtypes[0], first.kept, weight.dtype
    if operands[1].ndim < 2 or not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return run(operands, weight, bias)
    differentiable = jax.custom_jvp(run)
    differentiable.defjvp(rule, symbolic_zeros=True)
    return differentiable(operands, weight, bias)


@_primitive.jit(static=2)
def _alone(backend: Backend | None, operation: Operation, *arrays: Any) -> jax.Array:
    return _primitive.apply(backend, operation, *arrays)[0]


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _tangent(x: Any, tangent: Any) -> Any:
    """An operand's tangent as an `Operation` takes it."""
    return _operands.tangent(x, [None if _is_zero(t) else t for t in jax.tree.leaves(tangent)])


def _jvp(function: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    """`jax.jvp`, where tangents may be symbolic zeros. If all are, the result's is None."""
    (leaves, tree), every = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moves = {number: move for number, move in enumerate(every) if not _is_zero(move)}

    def changed(own: dict[int, jax.Array]) -> jax.Array:
        return function(*tree.unflatten((dict(enumerate(leaves)) | own).values()))

    return (
        jax.jvp(changed, [{n: leaves[n] for n in moves}], [moves]) if moves else (changed({}), None)
    )


@dataclasses.dataclass(frozen=True)
class Slope(Operation):
    """From the tangents of the first product's `count` sums to that of the second's result.

    Its inputs are the second product's weight, the sums, the first product's bias if it has one,
    and the tangents. If it `is_transposed`, the last input is the result's cotangent instead, and
    it gives those of the sums.
    """

    name: str
    signature: Signature
    dtypes: tuple[Any, ...]
    precision: Any
    pullback: Elementwise
    count: int
    hidden: Any  # The activation's dtype.
    is_transposed: bool = False

    @classmethod
    def of(cls, first: Fusion, hidden: jax.Array, out: jax.Array) -> Slope:
        (*rows, columns), count = first.signature.outputs[0], first.weights
        new = 1 + max(label for labels in first.signature.inputs for label in labels)
        sums, bias = [(*rows, columns)] * count, first.parts(first.signature.inputs)[1]
        signature = Signature(((columns, new), *sums, *bias, *sums), ((*rows, new),))
        pullback = first.epilogue.pullback(_elementwise.Place.of([jax.typeof(hidden)]))
        return cls(
            first.name, signature, (out.dtype,), first.precision, pullback, count, hidden.dtype
        )

    def _parts[T](self, inputs: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        """The weight, the activation's arguments, and the inputs in which this is linear."""
        last = len(inputs) - (1 if self.is_transposed else self.count)
        return inputs[0], inputs[1:last], inputs[last:]

    @property
    def _product(self) -> Contraction:
        """Of the linear input by the weight."""
        weight, _, (linear, *_) = self._parts(self.signature.inputs)
        signature = Signature((linear, weight), self.signature.outputs[:1])
        return Contraction(self.name, signature, self.dtypes[:1], self.precision)

    def unserved(self, *arrays: Any) -> str | None:
        weight, arguments, (linear, *_) = self._parts(arrays)
        return self._product.unserved(linear, weight) or _operands.unserved(arguments)

    def outrun(self, *arrays: Any) -> str | None:
        weight, _, (linear, *_) = self._parts(arrays)
        return self._product.outrun(linear, weight)

    def _pulled(self, cotangent: jax.Array, *arguments: jax.Array) -> list[jax.Array]:
        return self.pullback.results(cotangent, *arguments)[: self.count]

    def _unfused(self, apply: Apply, arrays: Sequence[Any]) -> list[jax.Array]:
        (weight, arguments, linear), labels = (
            self._parts(arrays),
            self._parts(self.signature.inputs)[1],
        )
        arguments = [aligned(x, own, labels[0]) for x, own in zip(arguments, labels, strict=True)]
        if self.is_transposed:
            results = _elementwise.mapped(
                self._pulled, [*apply(self._product, *linear, weight), *arguments]
            )
            return [x.astype(dtype) for x, dtype in zip(results, self.dtypes, strict=True)]
        slopes = _elementwise.mapped(lambda *xs: self._pulled(jnp.ones(()), *xs), arguments)
        terms = [slope * move for slope, move in zip(slopes, linear, strict=True)]
        move = functools.reduce(jnp.add, terms).astype(self.hidden)
        return list(apply(self._product, move, weight))

    def reference(self, *arrays: Any) -> list[jax.Array]:
        return self._unfused(Contraction.reference, arrays)

    def run(self, target: Target, *arrays: Any) -> list[jax.Array]:
        if (
            not self.is_transposed
            or not self.pullback.is_supported
            or not all(x.size for x in arrays)
        ):
            return self._unfused(lambda product, *xs: product.run(target, *xs), arrays)
        (weight, arguments, linear), labels = (
            self._parts(arrays),
            self._parts(self.signature.inputs),
        )
        signature = Signature((*labels[2], labels[0], *labels[1]), self.signature.outputs)
        product = Product(self.name, signature, self.dtypes, self.precision)
        return product.launch(
            target, (*linear, weight, *arguments), self._pulled, self.pullback.cost
        )

    def batch(self, apply: Apply, arrays: Sequence[Any], dims: Sequence[int | None]) -> Any:
        size, arrays, dims = _operands.batch_size(arrays, dims), list(arrays), list(dims)
        numbers = range(len(arrays))
        for n in (*numbers[1 : 1 + self.count], *self._parts(numbers)[2]):
            arrays[n], dims[n] = _operands.with_batch_first(arrays[n], dims[n], size), 0
        outs = apply(dataclasses.replace(self, signature=self.signature.batched(dims)), *arrays)
        return outs, [0] * len(outs)

    def jvp(self, apply: Apply, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moved = self.plain_tangents(arrays, tangents, lambda *xs: self._unfused(apply, xs))
        return apply(self, *arrays), moved

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        (weight, arguments, linear), labels = (
            self._parts(arrays),
            self._parts(self.signature.inputs),
        )
        signature = Signature((labels[0], *labels[1], *self.signature.outputs), tuple(labels[2]))
        dtypes = tuple(x.dtype for x in linear)
        back = dataclasses.replace(
            self, signature=signature, dtypes=dtypes, is_transposed=not self.is_transposed
        )
        results = apply(back, weight, *arguments, *cotangents)
        return [results[number - 1 - len(arguments)] for number in wanted]
