"""The products of the loss, as operations. Letters spell axes: tokens, features, vocabulary."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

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

    @property
    def _whole(self) -> Step:
        """The same, with the logits for its first output even if they are not stored."""
        if not isinstance(self.epilogue, Logits) or self.epilogue.stores:
            return self
        spelling, dtypes = self.spelling.replace("->", "->tv,"), (jnp.bfloat16, *self.dtypes)
        return dataclasses.replace(self, spelling=spelling, dtypes=tuple(map(np.dtype, dtypes)))

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (a, b, *rest), frame = arrays, self._whole.signature.outputs[0]
        inputs, outputs = (side.split(",") for side in self._whole.spelling.split("->"))
        options = {"precision": self.precision, "preferred_element_type": widened(a.dtype)}
        y = jnp.einsum(f"{inputs[0]},{inputs[1]}->{outputs[0]}", a, b, **options)
        if self.accumulates:
            return [rest[0] + y]
        rest = [
            aligned(x, own, frame) for x, own in zip(rest, self.signature.inputs[2:], strict=True)
        ]
        if not isinstance(logits := self.epilogue, Logits):
            return [(self.epilogue(y, *rest) if self.epilogue else y).astype(self.dtypes[0])]
        rows, y = logits.folded(y, 1, 0, y.shape[1], *rest)
        return [y.astype(self.dtypes[0]), *rows] if logits.stores else rows

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        count = len(arrays) - self.accumulates
        signature = dataclasses.replace(self._whole.signature, inputs=self.signature.inputs[:count])
        product = Product(self.name, signature, self._whole.dtypes, self.precision)
        if isinstance(logits := self.epilogue, Logits):
            cost = 9 + 4 * bool(logits.cap)
            return product.launch(
                target, arrays, None, cost, finish=logits.finish, stores=logits.stores
            )
        into = arrays[-1] if self.accumulates else None
        return product.launch(target, arrays[:count], self.epilogue, into=into)

    def batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AssertionError("A step is made only after every transformation.")

    jvp = batch
