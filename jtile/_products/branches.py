"""The derivative of a gated product in its input: one operand times two weights, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile._operations import Apply, Operation, Signature
from jtile._products.contraction import Contraction, batched
from jtile._products.kernels import Product
from jtile._targets import Target


@dataclasses.dataclass(frozen=True)
class Branches(Product, Operation):
    """`x @ gate` and `x @ up`; or with two `lefts`, the sum of each times its own weight.

    As two products, that sum would be rounded twice and would take a pass over memory.
    """

    @classmethod
    def of(cls, product: Contraction) -> Branches:
        (left, weight), outputs = product.signature.inputs, product.signature.outputs
        signature = Signature((left, weight, weight), 2 * outputs)
        return cls(product.name, signature, 2 * product.dtypes, product.precision, weights=2)

    @property
    def _product(self) -> Contraction:
        (left, *_, weight), outputs = self.signature.inputs, self.signature.outputs
        signature = Signature((left, weight), outputs[:1])
        return Contraction(self.name, signature, self.dtypes[:1], self.precision)

    def _unfused(self, apply: Apply, arrays: Sequence[Any]) -> list[jax.Array]:
        *lefts, gate, up = arrays
        (first,), (second,) = (
            apply(self._product, lefts[0], gate),
            apply(self._product, lefts[-1], up),
        )
        return [first, second] if self.lefts == 1 else [first + second]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        wide = tuple(jnp.promote_types(dtype, jnp.float32) for dtype in self.dtypes)
        results = dataclasses.replace(self, dtypes=wide)._unfused(Contraction.reference, arrays)
        return [x.astype(dtype) for x, dtype in zip(results, self.dtypes, strict=True)]

    def outrun(self, *arrays: Any) -> str | None:
        return self._product.outrun(arrays[0], arrays[-1])

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        # Only forward mode runs the form with one left, and it has no pass over memory to save.
        if self.lefts == 1 or not all(x.size for x in arrays):
            return self._unfused(lambda product, *xs: product.run(target, *xs), arrays)
        return self.launch(target, arrays)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return batched(self, apply, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        moved = self.plain_tangents(arrays, tangents, lambda *xs: self._unfused(apply, xs))
        return apply(self, *arrays), moved

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        if max(wanted) >= self.lefts:
            return super().transpose(apply, cotangents, arrays, wanted)
        lefts, weights = self.signature.inputs[: self.lefts], self.signature.inputs[self.lefts :]
        back = dataclasses.replace(
            self,
            signature=Signature((*self.signature.outputs, *weights), lefts),
            dtypes=tuple(x.dtype for x in arrays[: self.lefts]),
            lefts=len(cotangents),
        )
        results = apply(back, *cotangents, *arrays[self.lefts :])
        return [results[number] for number in wanted]
