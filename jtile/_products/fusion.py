"""Products with an epilogue: one operand, one or two weights, and elementwise arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import partial_eval

from jtile import _operands
from jtile._elementwise import Elementwise
from jtile._operations import SAVED, Apply, Operation, Signature, aligned
from jtile._products import groups
from jtile._products.contraction import Contraction
from jtile._products.kernels import Product
from jtile._targets import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fusion(Product, Operation):
    """`epilogue(*products, *arguments)`. With more than one output, the rest are the products.

    `kept` is the dtype of the products wherever they leave the kernel.
    """

    epilogue: Elementwise
    kept: np.dtype

    @property
    def sum_dtype(self) -> np.dtype:
        return self.kept

    def _product(self, dtype: np.dtype) -> Contraction:
        factors, _, sizes = self.parts(self.signature.inputs)
        signature = Signature(
            (*factors[:2], *sizes), self.signature.outputs[:1], self.signature.whole
        )
        return Contraction(
            self.name, signature, (dtype,), self.precision, self.plan, self.reads, self.ragged
        )

    def _aligned(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        labels = self.parts(self.signature.inputs)[1]
        return [
            aligned(x, own, self.signature.outputs[0])
            for x, own in zip(arguments, labels, strict=True)
        ]

    def _unfused(
        self, multiply: Callable[..., jax.Array], arrays: Sequence[jax.Array]
    ) -> list[jax.Array]:
        (a, *weights), arguments, sizes = self.parts(arrays)
        sums = [multiply(a, b, *sizes) for b in weights]
        out = self.epilogue.on_arrays(*sums, *self._aligned(arguments))
        if self.ragged is not None:
            out = groups.cleared(out, self.signature.outputs[0], self.ragged, *sizes)
        return [x.astype(dtype) for x, dtype in zip((out, *sums), self.dtypes, strict=False)]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        product = self._product(self.epilogue.jaxpr.invars[0].aval.dtype)
        return self._unfused(lambda *xs: product.reference(*xs)[0], arrays)

    def summed(self, run: Apply, total: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
        return self._unfused(lambda *xs: total(run(self._product(self.kept), *xs)[0]), arrays)

    def run(self, target: Target, *arrays: Any, out: Any = None) -> list[jax.Array]:
        if any(x.size == 0 for x in arrays):
            return self._unfused(lambda *xs: self._product(self.kept).run(target, *xs)[0], arrays)

        def epilogue(*scalars: jax.Array) -> tuple[jax.Array, ...]:
            return self.epilogue(*scalars), *scalars[: len(self.dtypes) - 1]

        return self.launch(target, arrays, epilogue, self.epilogue.cost, out)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        if any(dim is not None for dim in self.parts(dims)[2]):
            return self.each_in_turn(apply, arrays, dims)
        size = _operands.batch_size(arrays, dims)
        arrays, dims, weights = list(arrays), list(dims), range(1, 1 + self.weights)
        # The weights must have the same axes, and some operand must have the new one.
        moved = (
            weights if len({dims[n] for n in weights}) > 1 else [0] * (dims[0] is dims[1] is None)
        )
        for n in moved:
            arrays[n], dims[n] = _operands.with_batch_first(arrays[n], dims[n], size), 0
        outs = apply(dataclasses.replace(self, signature=self.signature.batched(dims)), *arrays)
        return outs, [0] * len(outs)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        product, factors = self._product(self.kept), 1 + self.weights
        _, arguments, sizes = self.parts(arrays)
        moves = [
            product.tangent(apply, (arrays[0], arrays[n], *sizes), (tangents[0], tangents[n]))
            for n in range(1, factors)
        ]
        moves += self.parts(tangents)[1]
        moving = [number for number, move in enumerate(moves) if move is not None]
        if not moving or not jnp.issubdtype(self.dtypes[0], jnp.inexact):
            return apply(self, *arrays), [None, *moves][: len(self.dtypes)]

        def push(
            sums: Sequence[jax.Array], arguments: Sequence[jax.Array], moves: Any
        ) -> jax.Array:
            def finish(*some: jax.Array) -> jax.Array:
                values = list(
                    (
                        dict(enumerate([*sums, *arguments])) | dict(zip(moving, some, strict=True))
                    ).values()
                )
                out = self.epilogue.differentiably(
                    *values[: self.weights], *self._aligned(values[self.weights :])
                )
                return out.astype(self.dtypes[0])

            return jax.jvp(finish, [[*sums, *arguments][n] for n in moving], moves)[1]

        signature = dataclasses.replace(
            self.signature, outputs=self.signature.outputs[:1] * factors
        )
        keeping = dataclasses.replace(
            self, signature=signature, dtypes=(self.dtypes[0], *[self.kept] * self.weights)
        )
        rest = arguments, [moves[n] for n in moving]
        _, *types = jax.eval_shape(lambda: apply(keeping, *arrays))
        if len(self.dtypes) > 1 or _reads_first(push, types, *rest):
            out, *sums = apply(keeping, *arrays)
            sums = [checkpoint_name(x, SAVED) for x in sums]
        else:  # The epilogue is affine in the sums, as a bias is, so none need be kept.
            (out,) = apply(self, *arrays)
            sums = [jnp.zeros_like(out, self.kept)] * self.weights
        return [out, *sums][: len(self.dtypes)], [push(sums, *rest), *moves][: len(self.dtypes)]


def _reads_first(function: Callable[..., Any], first: Sequence[Any], *rest: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(first, *rest)
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(used[: len(first)])
