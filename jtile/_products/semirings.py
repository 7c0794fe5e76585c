"""Products in a semiring other than sums of products."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._operands import is_quantized
from jtile._operations import Apply, Operation, Signature, aligned
from jtile._products import calls, numerics
from jtile._products.kernels import Product
from jtile._products.numerics import Numerics
from jtile._reductions.formulas import Formula
from jtile._reductions.launches import widened
from jtile._targets import Target
from pallas_kernels.space import algebra
from pallas_kernels.targets import elementwise, ir

_EXACT = (lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.F32_F32_F32)


def contract(options: calls.Options, signature: Signature, a: Any, b: Any) -> jax.Array:
    call, semiring, precision = options.name, options.semiring, options.canonical_precision()
    is_preset = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_preset and precision not in _EXACT:
        raise ValueError(
            f"{call}: tensor cores compute sum-product only, not {semiring.name}; drop the "
            "precision's algorithm."
        )
    if is_quantized(a) or is_quantized(b) or options.out_format:
        raise ValueError(
            f"{call}: a {semiring.name} product takes and gives plain arrays; dequantise any "
            "QuantizedArray, and quantise the result in place of out_format."
        )
    common, dtype = jnp.result_type(a, b), options.result_dtype(a, b)
    if semiring == algebra.MAX_PLUS and "u" in (a.dtype.kind, b.dtype.kind):
        raise TypeError(
            f"{call}: unsigned integers have no minus infinity; give max-plus signed ones."
        )
    is_integer = jnp.issubdtype(common, jnp.integer)
    common = np.dtype(np.int32) if is_integer and common.itemsize < 4 else common
    operation = _Contraction(
        call, signature, (common if is_integer else dtype,), None, options.plan, semiring=semiring
    )
    out = options.apply(operation, *(_converted(x, common, semiring.add) for x in (a, b)))
    return _converted(out, dtype, semiring.add)


def _converted(x: jax.Array, dtype: np.dtype, monoid: algebra.Monoid) -> jax.Array:
    """An integer's identity may stand for infinity, so it stays the identity. The rest saturate."""
    if x.dtype == dtype or not jnp.issubdtype(x.dtype, jnp.integer):
        return x.astype(dtype)
    own, inside = jnp.iinfo(x.dtype), x
    if jnp.issubdtype(dtype, jnp.integer):
        inside = jnp.clip(x, max(own.min, jnp.iinfo(dtype).min), min(own.max, jnp.iinfo(dtype).max))
    return jnp.where(
        x == monoid._identities(x.dtype), monoid._identities(dtype), inside.astype(dtype)
    )


def _winner(a: jax.Array, b: jax.Array, best: jax.Array, k: jax.Array) -> list[jax.Array]:
    return [jnp.where((a + b == best) | jnp.isnan(a + b), k, np.iinfo(np.int32).max)]


def _routed(winner: jax.Array, k: jax.Array, tangent: jax.Array) -> list[jax.Array]:
    return [jnp.where(winner == k, tangent, 0)]


@dataclasses.dataclass(frozen=True)
class _Contraction(Product, Operation):
    """Of two arrays of one dtype, over one axis."""

    def __post_init__(self) -> None:  # Devices could only add their parts up.
        whole = self.signature.whole | set(self.signature.summed)
        vars(self).update(signature=dataclasses.replace(self.signature, whole=whole))

    def numerics_for(self, arrays: Sequence[Any]) -> Numerics | str:
        dtype, wide = arrays[0].dtype, widened(arrays[0].dtype)
        if reason := numerics.unserved([dtype]):
            return reason
        try:
            for function in (self.semiring.multiply, self.semiring.add.combine):
                elementwise.require_supported(self.name, ir.on_scalars(function, wide, wide))
        except NotImplementedError:
            return f"{self.semiring.name} uses a primitive that no kernel runs"
        return Numerics(dtype if dtype.itemsize > 1 else wide, "registers")

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (out,), (k,), monoid = self.signature.outputs, self.signature.whole, self.semiring.add
        pairs = zip(arrays, self.signature.inputs, strict=True)
        a, b = (aligned(x.astype(widened(x.dtype)), own, (*out, k)) for x, own in pairs)
        terms = self.semiring.multiply(*jnp.broadcast_arrays(a, b))
        return [
            lax.reduce(terms, monoid._identities(terms.dtype), monoid.combine, [len(out)]).astype(
                self.dtypes[0]
            )
        ]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if all(x.size for x in arrays):
            return self.launch(target, arrays)
        nothing = self.semiring.add._identities(widened(arrays[0].dtype))
        return [jnp.full(self.shapes(arrays)[0], nothing, self.dtypes[0])]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return apply(dataclasses.replace(self, signature=self.signature.batched(dims)), *arrays), [
            0
        ]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        (dtype,), (out,), whole = self.dtypes, self.signature.outputs, self.signature.whole
        if all(each is None for each in tangents) or not jnp.issubdtype(dtype, jnp.inexact):
            return apply(self, *arrays), [None]
        if self.semiring not in (algebra.MIN_PLUS, algebra.MAX_PLUS):
            return apply(self, *arrays), self.plain_tangents(arrays, tangents)
        # All of a result's derivative goes to the first index that gives it.
        fixed, (k,) = list(map(lax.stop_gradient, arrays)), whole
        (best,) = apply(dataclasses.replace(self, dtypes=(widened(arrays[0].dtype),)), *arrays)
        ks = jnp.arange(self.signature.sizes(arrays)[k], dtype=jnp.int32)
        signature = Signature((*self.signature.inputs, out, (k,)), (out,), whole)
        search = Formula(self.name, signature, (ks.dtype,), _winner, monoid=algebra.MIN)
        (winners,), terms = apply(search, *fixed, lax.stop_gradient(best), ks), []
        for own, tangent in zip(self.signature.inputs, tangents, strict=True):
            if tangent is not None:
                route = Formula(
                    self.name, Signature((out, (k,), own), (out,), whole), (dtype,), _routed
                )
                terms += apply(route, winners, ks, tangent)
        return [best.astype(dtype)], [sum(terms[1:], terms[0])]
