"""A product whose result is quantised on its way out of the kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile._operations import Apply, Operation
from jtile._products.contraction import Contraction
from jtile._products.fusion import Fusion
from jtile._quantized import conversions
from jtile._quantized.array import Scheme
from jtile._quantized.formats import FORMATS
from jtile._targets import Target
from pallas_kernels.tile import packing


@dataclasses.dataclass(frozen=True)
class Encoded(Operation):
    """`quantize` of a float32 `product`. As with `quantize`, no gradient flows through it."""

    product: Contraction | Fusion
    scheme: Scheme

    def __post_init__(self) -> None:
        vars(self).update(
            name=self.product.name, signature=self.product.signature, dtypes=(self.scheme,)
        )

    @property
    def is_planned(self) -> bool:
        return self.product.is_planned

    def unserved(self, *arrays: Any) -> str | None:
        return self.product.unserved(*arrays)

    def typical(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return self.product.typical(arrays)

    def localized(self, first: Callable[[int], Any], arrays: Sequence[Any]) -> Sequence[Any]:
        return self.product.localized(first, arrays)

    def _encode(self, results: Sequence[jax.Array]) -> list[Any]:
        return [conversions.encode(results[0], self.scheme, zero_point=False)]

    def reference(self, *arrays: Any) -> Sequence[Any]:
        return self._encode(self.product.reference(*arrays))

    def summed(self, run: Apply, total: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        return self._encode(self.product.summed(run, total, arrays))

    def run(self, target: Target, *arrays: Any) -> Sequence[Any]:
        (like,), (*others, block) = self.results(arrays), self.scheme.block
        if (
            FORMATS[self.scheme.format].code.bits == 8
            and block in packing.OUTPUT_BLOCKS
            and not others
            and like.shape[-1] > block
            and target.backend != "tpu"
            and all(x.size for x in arrays)
            and self.product.holds_rows(arrays)
        ):
            return self.product.run(target, *arrays, out=like)
        target.note("the result is quantised by XLA")
        narrow = dataclasses.replace(self.product, dtypes=(jnp.dtype(self.scheme.dtype),))
        return self._encode(narrow.run(target, *arrays))

    def batch(self, apply: Apply, arrays: Sequence[Any], dims: Sequence[int | None]) -> Any:
        def encoding(product: Any, *arrays: Any) -> Any:
            return apply(Encoded(product, self.scheme), *arrays)

        return self.product.batch(encoding, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [None]
