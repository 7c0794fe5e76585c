"""Plans a product and launches the GEMM for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile._elementwise import Elementwise
from jtile._operations import Signature
from jtile._products import arrangement, numerics, planner, problems
from jtile._products.plans import MatmulPlan
from jtile._targets import Target
from pallas_kernels.gemm import gemm

_NAMES = {1: ("b",), 2: ("w_gate", "w_up")}


@dataclasses.dataclass(frozen=True)
class Product:
    """The kernel for `signature`, whose inputs are one operand, `weights` more, then arguments."""

    name: str
    signature: Signature
    dtypes: tuple[np.dtype, ...]
    precision: Any
    plan: MatmulPlan | None = None
    reads: tuple[Elementwise | None, Elementwise | None] = (None, None)
    weights: int = 1

    @property
    def is_planned(self) -> bool:
        return self.plan is not None

    @property
    def sum_dtype(self) -> np.dtype:
        """What the caller would have the sums rounded to."""
        return self.dtypes[0]

    def numerics_for(self, arrays: Sequence[Any]) -> numerics.Numerics | str:
        return numerics.choose(
            [x.dtype for x in arrays[: 1 + self.weights]], self.sum_dtype, self.precision
        )

    def unserved(self, *arrays: Any) -> str | None:
        if not all(isinstance(size, int) for x in arrays for size in x.shape):
            return "no kernel serves symbolic shapes"
        rest = [x.dtype for x in arrays[1 + self.weights :] if x.dtype != bool]
        chosen = numerics.unserved([*rest, *self.dtypes]) or self.numerics_for(arrays)
        return chosen if isinstance(chosen, str) else None

    def launch(
        self,
        target: Target,
        arrays: Sequence[jax.Array],
        epilogue: Callable[..., Any] | None = None,
        cost: int = 0,
    ) -> list[jax.Array]:
        """Runs the kernel on non-empty arrays. `cost` is the epilogue's, in instructions."""
        chosen, factors = self.numerics_for(arrays), 1 + self.weights
        assert not isinstance(chosen, str)
        (a, b, *_), out = self.signature.inputs, self.signature.outputs[0]
        arranged = arrangement.arrange(
            (a, b, out, *self.signature.inputs[factors:]), self.signature.sizes(arrays)
        )
        reads: list[list[Callable[..., Any]]] = [[], []]
        operands = []
        for number, (name, x) in enumerate(zip(("a", *_NAMES[self.weights]), arrays, strict=False)):
            side = min(number, 1)
            read = self.reads[side]
            if x.dtype != chosen.dtype:
                target.note(f"{name} is converted to {chosen.dtype}")
                x, read = (read.on_arrays(x) if read else x).astype(chosen.dtype), None
            reads[side] = [read] if read else []
            operands.append(x.reshape(arranged.shape(side)))
        for number, x in enumerate(arrays[factors:], 3):
            operands.append(
                (x.astype(jnp.int8) if x.dtype == bool else x).reshape(arranged.shape(number))
            )
        problem = problems.describe(
            arranged, chosen, self.weights, operands[factors:], self.dtypes, cost, any(reads)
        )
        plan = self.plan or target.choose(problem, planner.candidates)
        outs = {
            f"sums{number}" if number else "out": dtype for number, dtype in enumerate(self.dtypes)
        }
        kernel = gemm(
            plan.levels(arranged.batches, arranged.contracted, target.device),
            arranged.axes[0],
            dict.fromkeys(_NAMES[self.weights], arranged.axes[1]),
            {f"arg{number}": axes for number, axes in enumerate(arranged.axes[3:])},
            dict.fromkeys(outs, arranged.axes[2]),
            epilogue,
            reads,
            chosen.instruction,
        )
        results = target.launch(dataclasses.replace(kernel, name=self.name), operands, **outs)
        sizes = self.signature.sizes(arrays)
        return [result.reshape([sizes[label] for label in out]) for result in results]
