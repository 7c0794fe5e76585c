"""Either recurrence, its tangent and its gradients, as operations on named arrays.

A tangent or cotangent has `d` before its array's name. A backward pass needs only the inputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile import _operands, _primitive
from jtile._linear_attention import plans, reference
from jtile._linear_attention.passes import Passes
from jtile._operations import Apply, Operation, Signature
from jtile._targets import Target

# After the batch: tokens, heads, and the features of keys and of values.
_LETTERS = {
    **dict.fromkeys("qk", "thd"),
    **dict.fromkeys(("v", "out"), "the"),
    **dict.fromkeys(("g", "beta"), "th"),
    **dict.fromkeys(("start", "end"), "hde"),
}
_HALVES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))


@dataclasses.dataclass(frozen=True)
class Recurrence(Operation):
    """From the arrays named `inputs` to those named `outputs`. With `beta` it is the delta rule.

    Attributes:
        shares_keys: Whether there is one key head, which devices then share as they split the rest.
        leading: How many batch axes there are.
    """

    name: str
    scale: float
    normalizes: bool
    shares_keys: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]
    mode: Literal["forward", "tangent", "gradients"] = "forward"
    leading: int = 1

    serves_tpu = False

    def __post_init__(self) -> None:
        def labels(name: str) -> tuple[int, ...]:
            own = _LETTERS[name.removeprefix("d")]
            own = "t1d" if own == "thd" and self.shares_keys else own
            return (*range(self.leading), *map(ord, own))

        inputs, outputs = (tuple(map(labels, names)) for names in (self.inputs, self.outputs))
        vars(self).update(signature=Signature(inputs, outputs, frozenset(map(ord, "t1de"))))

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        """Keys and values split their heads alike, though they may have different numbers."""
        q, _, v, *_ = (x.shape for x in arrays)
        known = {"thd": q, "the": v, "th": v[:-1], "hde": (*v[:-3], v[-2], q[-1], v[-1])}
        return [known[_LETTERS[name.removeprefix("d")]] for name in self.outputs]

    def unserved(self, *arrays: Any) -> str | None:
        q = arrays[0]
        if reason := _operands.unserved(arrays):
            return reason
        if q.shape[-1] > plans.WIDEST_KEY:
            return f"no kernel serves keys of more than {plans.WIDEST_KEY} features"
        decodes = q.shape[-3] <= plans.FEW_TOKENS and self.mode != "gradients"
        if q.dtype not in _HALVES and not (decodes and q.dtype == np.float32):
            return f"the chunked kernels take bfloat16 or float16, and not {q.dtype}"
        return None

    def _flat(self, arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        pairs = zip(self.inputs, arrays, strict=True)
        return {name: lax.collapse(x, 0, self.leading) for name, x in pairs}

    def _picked(self, arrays: Sequence[Any], results: Mapping[str, jax.Array]) -> list[jax.Array]:
        pairs = zip(self.outputs, self.results(arrays), strict=True)
        return [results[name].reshape(x.shape).astype(x.dtype) for name, x in pairs]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        given = self._flat(arrays)
        primals = {name: x for name, x in given.items() if name[0] != "d"}

        def compute(primals: Any) -> dict[str, jax.Array]:
            out, end = reference.chunked(**primals, scale=self.scale, normalizes=self.normalizes)
            return {"out": out, "end": end}

        def moves(like: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
            return {name: given.get(f"d{name}", jnp.zeros_like(x)) for name, x in like.items()}

        if self.mode == "forward":
            return self._picked(arrays, compute(primals))
        if self.mode == "tangent":
            _, results = jax.jvp(compute, [primals], [moves(primals)])
        else:
            results, pullback = jax.vjp(compute, primals)
            (results,) = pullback(moves(results))
        return self._picked(arrays, {f"d{name}": x for name, x in results.items()})

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if any(0 in x.shape for x in arrays):  # There is no arithmetic.
            return self.reference(*arrays)
        passes = Passes(target, self.scale, self.normalizes, self._flat(arrays))
        return self._picked(arrays, getattr(passes, self.mode)(self.outputs))

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        batched = dataclasses.replace(self, leading=self.leading + 1)
        return apply(batched, *_primitive.batches_first(arrays, dims)), [0] * len(self.outputs)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        results = apply(self, *arrays)
        moves = {f"d{n}": x for n, x in zip(self.inputs, tangents, strict=True) if x is not None}
        if not moves:
            return results, [None] * len(results)
        if self.mode != "forward":
            return results, self.plain_tangents(arrays, tangents, like=results)
        outputs = tuple(f"d{name}" for name in self.outputs)
        tangent = dataclasses.replace(
            self, mode="tangent", inputs=(*self.inputs, *moves), outputs=outputs
        )
        return results, apply(tangent, *arrays, *moves.values())

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Any:
        if self.mode != "tangent":
            return super().transpose(apply, cotangents, arrays, wanted)
        given = {name: x for name, x in zip(self.inputs, arrays, strict=True) if name[0] != "d"}
        gradients = dataclasses.replace(
            self,
            mode="gradients",
            inputs=(*given, *self.outputs),
            outputs=tuple(self.inputs[number] for number in wanted),
            dtypes=tuple(arrays[number].dtype for number in wanted),
        )
        return apply(gradients, *given.values(), *cotangents)
