"""The products of the loss, as operations. Letters spell axes: tokens, features, vocabulary."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._operations import Operation, Signature, aligned
from jtile._products.kernels import Product
from jtile._reductions.launches import widened
from jtile._targets import Target
from pallas_kernels.cross_entropy import Logits


@dataclasses.dataclass(frozen=True)
class Step(Operation):
    """A product such as `"th,hv->tv"`. Any further inputs are for its epilogue.

    With `accumulates`, it is added to one more input, in place. It is only ever run, on one device.
    """

    name: str
    spelling: str
    dtypes: tuple[np.dtype, ...]
    precision: Any
    epilogue: Any = None
    accumulates: bool = False

    def __post_init__(self) -> None:
        sides = (side.split(",") for side in self.spelling.split("->"))
        labels = (tuple(tuple(map(ord, each)) for each in side) for side in sides)
        vars(self).update(signature=Signature(*labels))  # pyright: ignore[reportArgumentType]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (a, b, *rest), frame = arrays, self.signature.outputs[0]
        inputs, outputs = (side.split(",") for side in self.spelling.split("->"))
        options = {"precision": self.precision, "preferred_element_type": widened(a.dtype)}
        y = jnp.einsum(f"{inputs[0]},{inputs[1]}->{outputs[0]}", a, b, **options)
        if self.accumulates:
            return [rest[0] + y]
        rest = [
            aligned(x, own, frame) for x, own in zip(rest, self.signature.inputs[2:], strict=True)
        ]
        if not isinstance(logits := self.epilogue, Logits):
            return [(self.epilogue(y, *rest) if self.epilogue else y).astype(self.dtypes[0])]
        *folded, y = logits.cells(y, lax.broadcasted_iota(jnp.int32, y.shape, 1), True, *rest)
        pairs = zip(folded, logits.monoids, strict=True)
        rows = [lax.reduce(x, m._identities(x.dtype), m.combine, [1]) for x, m in pairs]
        return [y.astype(self.dtypes[0]), *rows]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        count = len(arrays) - self.accumulates
        signature = dataclasses.replace(self.signature, inputs=self.signature.inputs[:count])
        product = Product(self.name, signature, self.dtypes, self.precision)
        if isinstance(logits := self.epilogue, Logits):
            return product.launch(
                target, arrays, cost=9 + 4 * bool(logits.cap), finish=logits.finish
            )
        into = arrays[-1] if self.accumulates else None
        return product.launch(target, arrays[:count], self.epilogue, into=into)

    def batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AssertionError("A step is made only after every transformation.")

    jvp = batch
