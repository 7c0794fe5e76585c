"""The bilinear operation behind every dense product: contracts two operands with labelled axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile import _operands
from jtile._operations import Apply, Operation, Signature
from jtile._products import groups
from jtile._products.kernels import Product
from jtile._products.numerics import Numerics
from jtile._targets import Target


@dataclasses.dataclass(frozen=True)
class Contraction(Product, Operation):
    """Every label is in at least two of the three arrays, and at most once in each.

    In a ragged product, a row's group stands in for the group axis in the arrays that have rows.
    """

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (a, b, *_), (out,), (dtype,) = self.signature.inputs, self.signature.outputs, self.dtypes
        summed, batch = ([x for x in a if x in b and (x in out) == kept] for kept in (False, True))
        numbers: Any = tuple(
            ([a.index(x) for x in xs], [b.index(x) for x in xs]) for xs in (summed, batch)
        )
        read = [
            f.on_arrays(x) if f else _operands.dense(x)
            for f, x in zip(self.reads, arrays, strict=False)
        ]
        try:
            with jax.numpy_dtype_promotion("standard"):
                common = jnp.result_type(*read)
                widens = jnp.promote_types(common, dtype) == dtype if common.itemsize > 1 else True
            lhs, rhs = (x.astype(common) for x in read)
        except jax.dtypes.TypePromotionError:  # fp8 and int4 mix with other dtypes in `lax` alone.
            (lhs, rhs), widens = read, True
        options = {"precision": self.precision, "preferred_element_type": dtype if widens else None}
        if self.ragged is None:
            result = lax.dot_general(lhs, rhs, numbers, **options)
            made = [*batch, *(x for x in a if x not in b), *(x for x in b if x not in a)]
        else:
            labels = (*self.signature.inputs, out)
            result, made = groups.reference(labels, self.ragged, lhs, rhs, arrays[2], **options)
        return [result.astype(dtype).transpose([made.index(x) for x in out])]

    def outrun(self, *arrays: Any) -> str | None:
        is_exact = self.numerics_for(arrays) == Numerics(np.dtype(np.float32), "registers")
        return (
            "cuBLAS is faster at true float32"
            if is_exact and self.plan is None and self.ragged is None
            else None
        )

    def run(self, target: Target, *arrays: Any, out: Any = None) -> list[jax.Array]:
        if any(x.size == 0 for x in arrays):
            return [jnp.zeros(self.shapes(arrays)[0], self.dtypes[0])]
        return self.launch(target, arrays, out=out)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return batched(self, apply, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [self.tangent(apply, arrays, tangents)]

    def tangent(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        """The product rule. A side's read function is differentiated outside the kernel."""
        terms = []
        for side, (read, tangent) in enumerate(zip(self.reads, tangents, strict=False)):
            if tangent is None or not jnp.issubdtype(self.dtypes[0], jnp.inexact):
                continue
            operands, reads = list(arrays), list(self.reads)
            reads[side] = None
            operands[side] = (
                jax.jvp(read.differentiably, (arrays[side],), (tangent,))[1] if read else tangent
            )
            terms += apply(dataclasses.replace(self, reads=tuple(reads)), *operands)
        return sum(terms[1:], terms[0]) if terms else None

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        side, *others = wanted
        if others or self.reads[side] is not None:
            return super().transpose(apply, cotangents, arrays, wanted)
        inputs, operands = list(self.signature.inputs), list(arrays)
        inputs[side], operands[side] = self.signature.outputs[0], cotangents[0]
        signature = Signature(tuple(inputs), (self.signature.inputs[side],), self.signature.whole)
        # The caller's plan was for another shape.
        back = dataclasses.replace(
            self, signature=signature, dtypes=(arrays[side].dtype,), plan=None
        )
        return apply(back, *operands)


def batched(product: Any, apply: Apply, arrays: Sequence[Any], dims: Sequence[int | None]) -> Any:
    """`Operation.batch` for an operation that is a `Product`."""
    if any(dim is not None for dim in product.parts(dims)[2]):
        return product.each_in_turn(apply, arrays, dims)
    size, arrays, dims = _operands.batch_size(arrays, dims), list(arrays), list(dims)
    factors = product.parts(range(len(arrays)))[0]
    sides = factors[: product.lefts], factors[product.lefts :]
    # The factors of one side must have the same axes, and some factor must have the new one.
    moved = [n for side in sides if len({dims[n] for n in side}) > 1 for n in side]
    for n in sides[0] if all(dims[n] is None for n in factors) else moved:
        arrays[n], dims[n] = _operands.with_batch_first(arrays[n], dims[n], size), 0
    outs = apply(dataclasses.replace(product, signature=product.signature.batched(dims)), *arrays)
    return outs, [0] * len(outs)
