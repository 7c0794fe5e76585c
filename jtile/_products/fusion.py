"""Products with an epilogue: one operand, one or two weights, and elementwise arguments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import partial_eval

from jtile import _operands
from jtile._elementwise import Elementwise
from jtile._operations import SAVED, Apply, Operation, Signature, aligned
from jtile._products import groups
from jtile._products.branches import Branches
from jtile._products.contraction import Contraction, batched
from jtile._products.kernels import Product
from jtile._targets import Target

_EXACT = lax.Precision.HIGHEST, lax.Precision.HIGHEST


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

    def _by_row(self, apply: Apply, arguments: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """The arguments, shaped to broadcast over the result. A tangent of one may be None.

        One that has a row for each group is spread over the group's rows by a ragged product, whose
        transpose is then no scatter.
        """
        (_, labels, group), out = self.parts(self.signature.inputs), self.signature.outputs[0]
        results = []
        for x, own in zip(arguments, labels, strict=True):
            if x is not None and self.ragged is not None and group[0][0] in own:
                rows, unit = self.ragged, 1 + max(map(max, self.signature.inputs[:2]))
                inputs = (rows, unit), (*own, unit), *group
                own = tuple(label for label in out if label == rows or label in own)
                signature = Signature(inputs, (own,), self.signature.whole)
                product = Contraction(self.name, signature, (x.dtype,), _EXACT, ragged=rows)
                ones = jnp.ones((self.signature.sizes(arrays)[rows], 1), x.dtype)
                (x,) = apply(product, ones, x[..., None], arrays[-1])
            results.append(None if x is None else aligned(x, own, out))
        return results

    def _unfused(
        self, apply: Apply, total: Callable[..., Any], dtype: np.dtype, arrays: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """By products of their own, whose sums of that `dtype` go through `total`."""
        (a, *weights), arguments, sizes = self.parts(arrays)
        sums = [total(apply(self._product(dtype), a, b, *sizes)[0]) for b in weights]
        out = self.epilogue.on_arrays(*sums, *self._by_row(apply, arguments, arrays))
        if self.ragged is not None:
            out = groups.cleared(out, self.signature.outputs[0], self.ragged, *sizes)
        return [x.astype(dtype) for x, dtype in zip((out, *sums), self.dtypes, strict=False)]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        dtype = self.epilogue.jaxpr.invars[0].aval.dtype
        return self._unfused(Contraction.reference, lambda x: x, dtype, arrays)

    def summed(self, run: Apply, total: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
        return self._unfused(run, total, self.kept, arrays)

    def run(self, target: Target, *arrays: Any, out: Any = None) -> list[jax.Array]:
        if any(x.size == 0 for x in arrays):
            return self._unfused(
                lambda op, *xs: op.run(target, *xs), lambda x: x, self.kept, arrays
            )

        def epilogue(*scalars: jax.Array) -> tuple[jax.Array, ...]:
            return self.epilogue(*scalars), *scalars[: len(self.dtypes) - 1]

        return self.launch(target, arrays, epilogue, self.epilogue.cost, out)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return batched(self, apply, arrays, dims)

    @property
    def keeping(self) -> Fusion:
        """The same, with the products as further outputs."""
        outputs = self.signature.outputs[:1] * (1 + self.weights)
        signature = dataclasses.replace(self.signature, outputs=outputs)
        dtypes = self.dtypes[0], *[self.kept] * self.weights
        return dataclasses.replace(self, signature=signature, dtypes=dtypes)

    @property
    def first_alone(self) -> Fusion:
        signature = dataclasses.replace(self.signature, outputs=self.signature.outputs[:1])
        return dataclasses.replace(self, signature=signature, dtypes=self.dtypes[:1])

    def moves(self, apply: Apply, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """The tangents of the products, and then of the arguments, to broadcast over those."""
        product, ((x, *weights), _, sizes) = self._product(self.kept), self.parts(arrays)
        is_plain = not (sizes or any(self.reads) or any(map(_operands.is_quantized, arrays)))
        is_joined = is_plain and len(weights) == 2 and tangents[0] is not None
        moves = [
            product.tangent(apply, (x, w, *sizes), (None if is_joined else tangents[0], dw))
            for w, dw in zip(weights, tangents[1:], strict=False)
        ]
        if is_joined and jnp.issubdtype(self.kept, jnp.inexact):
            by_x = apply(Branches.of(product), tangents[0], *weights)
            moves = [a if b is None else a + b for a, b in zip(by_x, moves, strict=True)]
        free = functools.partial(apply, free=True)
        return [*moves, *self._by_row(free, self.parts(tangents)[1], arrays)]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        moves, (_, arguments, sizes) = self.moves(apply, arrays, tangents), self.parts(arrays)
        moving = [number for number, move in enumerate(moves) if move is not None]
        if not moving or not jnp.issubdtype(self.dtypes[0], jnp.inexact):
            return apply(self, *arrays), [None, *moves][: len(self.dtypes)]

        def push(sums: Sequence[jax.Array], arguments: Sequence[Any], moves: Any) -> jax.Array:
            values = dict(enumerate([*sums, *arguments]))

            def finish(*some: jax.Array) -> jax.Array:
                changed = values | dict(zip(moving, some, strict=True))
                return self.epilogue.differentiably(*changed.values()).astype(self.dtypes[0])

            return jax.jvp(finish, [values[n] for n in moving], moves)[1]

        spread = self._by_row(functools.partial(apply, free=True), arguments, arrays)
        rest = spread, [moves[n] for n in moving]
        # On a mesh of both kinds of axes, `jax.eval_shape` would drop their shardings.
        _, *types = jax.make_jaxpr(lambda: apply(self.keeping, *arrays))().out_avals
        if len(self.dtypes) > 1 or _reads_first(push, types, *rest):
            out, *sums = apply(self.keeping, *arrays)
            sums = [checkpoint_name(x, SAVED) for x in sums]
        else:  # The epilogue is affine in the sums, as a bias is, so none need be kept.
            (out,) = apply(self, *arrays)
            sums = [jnp.zeros_like(out, self.kept)] * self.weights
        moved = push(sums, *rest)
        if self.ragged is not None and arguments:  # Rows after the last group stay zero.
            moved = groups.cleared(moved, self.signature.outputs[0], self.ragged, *sizes)
        return [out, *sums][: len(self.dtypes)], [moved, *moves][: len(self.dtypes)]


def _reads_first(function: Callable[..., Any], first: Sequence[Any], *rest: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(first, *rest)
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(used[: len(first)])
