"""The operation behind every dense product: two operands with labelled axes, contracted."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._operations import Apply, Operation, Signature
from jtile._products import arrangement, numerics, planner
from jtile._products.plans import MatmulPlan
from jtile._targets import Target
from pallas_kernels.gemm import gemm


@dataclasses.dataclass(frozen=True)
class Contraction(Operation):
    """Every label is in at least two of the three arrays, and at most once in each."""

    name: str
    signature: Signature
    dtypes: tuple[np.dtype, ...]
    precision: Any
    plan: MatmulPlan | None = None

    @property
    def is_planned(self) -> bool:
        return self.plan is not None

    def _numerics(self, *arrays: Any) -> numerics.Numerics | str:
        return numerics.choose([x.dtype for x in arrays], self.dtypes[0], self.precision)

    def unserved(self, *arrays: Any) -> str | None:
        if not all(isinstance(size, int) for x in arrays for size in x.shape):
            return "no kernel serves symbolic shapes"
        return reason if isinstance(reason := self._numerics(*arrays), str) else None

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (a, b), (out,) = self.signature.inputs, self.signature.outputs
        summed, batch = ([x for x in a if x in b and (x in out) == kept] for kept in (False, True))
        numbers = tuple(
            ([a.index(x) for x in xs], [b.index(x) for x in xs]) for xs in (summed, batch)
        )
        with jax.numpy_dtype_promotion("standard"):
            arrays = tuple(x.astype(jnp.result_type(*arrays)) for x in arrays)
        wide = self.dtypes[0].itemsize >= arrays[0].dtype.itemsize
        result = lax.dot_general(*arrays, numbers, self.precision, self.dtypes[0] if wide else None)
        made = [*batch, *(x for x in a if x not in b), *(x for x in b if x not in a)]
        return [result.astype(self.dtypes[0]).transpose([made.index(x) for x in out])]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (shape,), (dtype,) = self.shapes(arrays), self.dtypes
        if any(x.size == 0 for x in arrays):
            return [jnp.zeros(shape, dtype)]
        chosen = self._numerics(*arrays)
        assert not isinstance(chosen, str)
        signature = self.signature
        arranged = arrangement.arrange(
            signature.inputs + signature.outputs, signature.sizes(arrays)
        )
        plan = self.plan or planner.choose(arranged, chosen, target)
        for name, x in zip("ab", arrays, strict=True):
            if x.dtype != chosen.dtype:
                target.note(f"{name} is converted to {chosen.dtype}")
        read = numerics.round_to_tf32 if chosen.is_tf32 and target.backend == "hopper" else None
        levels = plan.levels(arranged.batches, arranged.contracted)
        kernel = gemm(levels, arranged.axes, chosen.instruction, (read, read))
        kernel = dataclasses.replace(kernel, name=self.name)
        operands = [x.astype(chosen.dtype).reshape(arranged.shape(i)) for i, x in enumerate(arrays)]
        return [target.launch(kernel, operands, out=dtype)[0].reshape(shape)]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return apply(dataclasses.replace(self, signature=self.signature.batched(dims)), *arrays), [
            0
        ]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        (a, b), (da, db) = arrays, tangents
        terms = [
            apply(self, *pair)[0] for pair in ((da, b), (a, db)) if all(x is not None for x in pair)
        ]
        moves = terms and jnp.issubdtype(self.dtypes[0], jnp.inexact)
        return apply(self, a, b), [sum(terms[1:], terms[0]) if moves else None]

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: int
    ) -> jax.Array:
        inputs, operands = list(self.signature.inputs), list(arrays)
        inputs[wanted], operands[wanted] = self.signature.outputs[0], cotangents[0]
        signature = Signature(tuple(inputs), (self.signature.inputs[wanted],))
        # The caller's plan was for another shape.
        back = Contraction(self.name, signature, (arrays[wanted].dtype,), self.precision)
        return apply(back, *operands)[0]
