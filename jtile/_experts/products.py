"""The ragged products of a mixture of experts, whose rows are tokens' choices sorted by expert.

Letters spell an array's axes: tokens `t`, rows `r`, experts `e`, the tokens' features `h`, and an
expert's hidden ones `i`.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile import _elementwise
from jtile._operands import Types, is_quantized
from jtile._operations import Apply, Labels, Signature
from jtile._products.contraction import Contraction
from jtile._products.kernels import Product
from jtile._products.routes import Routes
from jtile._targets import Target

SPELLINGS = {  # Each product, by the name that it has in a profile.
    "up": "th,ehi->ri",
    "down": "ri,eih->rh",
    "dhidden": "th,eih->ri",
    "dx": "ri,ehi->rh",
    "dw_up": "th,ri->ehi",
    "dw_down": "th,ri->eih",
    "dbias": "rh,ri->ehi",
}


def labels(letters: str) -> Labels:
    return tuple(map(ord, letters))


def kept_dtype(dtype: np.dtype) -> np.dtype:
    """What sums leave a kernel in, to be used again. As float16, they could overflow."""
    return dtype if dtype == jnp.bfloat16 else jnp.promote_types(dtype, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """A function of scalars: the sums, and then an element of each of the `arguments`.

    Attributes:
        function: Gives a list of results. With None, they are the sums.
        dtypes: Of the results.
        arguments: Each with its letters.
        folded: How many of the last results are summed along each row.
        cost: About how many instructions it takes.
        can_fuse: Whether a kernel can run it.
    """

    function: Callable[..., Sequence[Any]] | None
    dtypes: Sequence[np.dtype]
    arguments: Sequence[tuple[str, jax.Array]] = ()
    folded: int = 0
    cost: int = 0
    can_fuse: bool = True


@dataclasses.dataclass(frozen=True)
class Products:
    """With no `target`, `apply` runs each product, and all else is plain JAX."""

    target: Target | None
    apply: Apply
    precision: Any
    choices: jax.Array
    routes: Routes

    def __call__(
        self, name: str, lefts: Sequence[Any], weights: Sequence[Any], epilogue: Epilogue
    ) -> list[jax.Array]:
        """As in `gemm`. The rows of a left operand with tokens are gathered."""
        left, weight, out = re.split(",|->", SPELLINGS[name])
        sides, rows = (labels(left.replace("t", "r")), labels(weight)), None
        if "t" in left:
            rows = self.routes.tokens
        pair = Signature((*sides, labels("e")), (labels(out),), frozenset(labels("e")))
        # A quantised weight transposes the accumulator, which then cannot feed sums along rows;
        # and its scales are applied at the end, so two such weights cannot share an accumulator.
        is_awkward = is_quantized(weights[0]) and (epilogue.folded or len(lefts) > 1)
        are_alike = len({Types.of([w]) for w in weights}) == 1
        if self.target is None or is_awkward or not (are_alike and epilogue.can_fuse):
            return self._unfused(name, pair, lefts, weights, epilogue, rows)
        inputs = [sides[0]] * len(lefts) + [sides[1]] * len(weights)
        inputs += [labels(letters) for letters, _ in epilogue.arguments]
        outputs = [out] * (len(epilogue.dtypes) - epilogue.folded) + ["r"] * epilogue.folded
        product = Product(
            f"moe_{name}",
            Signature((*inputs, labels("e")), tuple(map(labels, outputs)), pair.whole),
            tuple(epilogue.dtypes),
            self.precision,
            ragged=ord("r"),
            weights=len(weights),
            lefts=len(lefts),
        )
        arrays = *lefts, *weights, *(x for _, x in epilogue.arguments), self.routes.sizes
        return product.launch(self.target, arrays, epilogue.function, epilogue.cost, rows=rows)

    def _unfused(
        self,
        name: str,
        pair: Signature,
        lefts: Sequence[Any],
        weights: Sequence[Any],
        epilogue: Epilogue,
        rows: jax.Array | None,
    ) -> list[jax.Array]:
        """One product at a time, and the epilogue by XLA."""
        wide, sizes = jnp.promote_types(lefts[0].dtype, jnp.float32), self.routes.sizes
        dtype = kept_dtype(lefts[0].dtype) if self.target else wide
        product = Contraction(f"moe_{name}", pair, (dtype,), self.precision, ragged=ord("r"))

        def multiplied(x: jax.Array, w: Any) -> jax.Array:
            if self.target:
                return product.launch(self.target, (x, w, sizes), rows=rows)[0].astype(wide)
            return self.apply(product, x if rows is None else x[rows], w, sizes)[0]

        if len(lefts) > 1:
            results = [
                sum(map(multiplied, lefts[1:], weights[1:]), multiplied(lefts[0], weights[0]))
            ]
        else:
            results = [multiplied(lefts[0], w) for w in weights]
        if epilogue.function:
            arguments = [self.by_row(*each) for each in epilogue.arguments]
            results = _elementwise.mapped(epilogue.function, [*results, *arguments])
        whole = len(results) - epilogue.folded
        results = [*results[:whole], *(x.sum(1) for x in results[whole:])]
        return [x.astype(dtype) for x, dtype in zip(results, epilogue.dtypes, strict=True)]

    def by_row(self, letters: str, x: jax.Array) -> jax.Array:
        """An array, shaped to broadcast over the rows and columns of a product."""
        if letters.startswith("e"):
            return x.at[self.choices.ravel()[self.routes.slots]].get(mode="clip")
        return x[:, None] if letters == "r" else x
