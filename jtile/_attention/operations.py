"""Attention, its tangent, and its gradients, as operations on named arrays.

Letters spell an array's axes: batch, query time `t`, key time `s`, query heads `h`, key heads `g`,
and the head sizes `d` and `e`. A tangent or cotangent has `d` before its array's name.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jtile import _operands
from jtile._attention import reference, tilings
from jtile._attention.launches import Launcher
from jtile._backends import Backend
from jtile._operations import OUTPUT, SAVED, Apply, Operation, Signature
from jtile._targets import Target
from pallas_kernels.attention.logits import Rules
from pallas_kernels.attention.softmax import LOG2E

LETTERS = {
    "q": "bthd",
    "k": "bsgd",
    "v": "bsge",
    "q_segments": "bt",
    "kv_segments": "bs",
    "q_lengths": "b",
    "kv_lengths": "b",
    "scale": "b",
    "left": "b",
    "right": "b",
    "seeds": "bh",
    "sinks": "h",
    "out": "bthe",
    "lse": "bht",
    "peak": "bht",
}
_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_RESIDUALS = ("out", "lse", "peak")
_MOVES = tuple(f"d{name}" for name in (*_DIFFERENTIABLE, "out"))
_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))


def unserved(q: Any, v: Any, precision: Any) -> str | None:
    """Why no kernel attends with these queries to these values, if none does."""
    if reason := _operands.unserved((q, v)):
        return reason
    if max(q.shape[-1], v.shape[-1]) > tilings.MAX_HEAD_SIZE:
        return f"no kernel serves heads larger than {tilings.MAX_HEAD_SIZE}"
    if 0 in (q.shape[-1], v.shape[-1]):
        return "no kernel serves empty heads"
    if q.dtype not in _DTYPES:
        return f"no kernel serves {q.dtype}"
    if q.dtype == np.float32 and precision != (lax.Precision.DEFAULT,) * 2:
        return "the attention kernels multiply float32 as tf32, at the default precision"
    return None


def check_head_sizes(call: str, backend: Backend | None, *sizes: Any) -> None:
    if backend not in (None, "xla") and any(
        isinstance(n, int) and not 0 < n <= tilings.MAX_HEAD_SIZE for n in sizes
    ):
        raise ValueError(
            f"{call}: the head sizes are {sizes[0]} for keys and {sizes[1]} for values, and "
            f"backend={backend!r} takes from 1 to {tilings.MAX_HEAD_SIZE}; use backend=None."
        )


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """From `inputs` to `outputs`, which say what it is: attention, a tangent, or gradients.

    Attributes:
        broadcast: The letters of the bias and the mask, which lack the axes that they broadcast.
        shares_keys: Whether there is one key head, which then need not be split as queries' are.
        mapped: How many axes `vmap` has put before every batch axis.
        saves: Whether anything reads the outputs `lse` and `peak`. If not, they may be zeros.
    """

    rules: Rules
    precision: Any
    inputs: tuple[str, ...]
    broadcast: tuple[tuple[str, str], ...]
    shares_keys: bool
    deterministic: bool
    dtypes: tuple[np.dtype, ...]
    outputs: tuple[str, ...]
    mapped: int = 0
    saves: bool = True

    name = "dot_product_attention"

    def __post_init__(self) -> None:
        def labels(name: str) -> tuple[int, ...]:
            own = self.letters[name] if self.shares_keys else self.letters[name].replace("g", "h")
            return (*range(self.mapped * ("b" in own)), *map(ord, own))

        inputs, outputs = (tuple(map(labels, names)) for names in (self.inputs, self.outputs))
        whole = frozenset(map(ord, "tsde" + "g" * self.shares_keys))
        vars(self).update(signature=Signature(inputs, outputs, whole))

    @property
    def letters(self) -> dict[str, str]:
        own = LETTERS | dict(self.broadcast)
        return own | {f"d{name}": letters for name, letters in own.items()}

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        q, _, v, *_ = arrays
        sizes = dict(zip("thdsge", (*q.shape[-3:], *v.shape[-3:]), strict=True))
        return [
            sum((q.shape[:-3] if x == "b" else (sizes[x],) for x in self.letters[name]), ())
            for name in self.outputs
        ]

    def unserved(self, *arrays: Any) -> str | None:
        wide = next((x.dtype for x in arrays if x.dtype.itemsize > 4), None)
        return unserved(arrays[0], arrays[2], self.precision) or (
            wide and f"no kernel serves {wide}"
        )

    def _named(self, arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """By name, each with one batch axis."""
        return {
            name: lax.collapse(x, 0, 1 + self.mapped) if "b" in self.letters[name] else x
            for name, x in zip(self.inputs, arrays, strict=True)
        }

    def _listed(self, results: Mapping[str, jax.Array], arrays: Sequence[Any]) -> list[jax.Array]:
        each = zip(self.outputs, self.shapes(arrays), self.dtypes, strict=True)
        return [results[name].reshape(shape).astype(dtype) for name, shape, dtype in each]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        given = self._named(arrays)

        def attend(changed: Mapping[str, jax.Array]) -> tuple[jax.Array, ...]:
            own = {n: x for n, x in given.items() if n not in (*_MOVES, *_RESIDUALS)}
            return reference.attention(self.rules, self.precision, {**own, **changed}, self.letters)

        if "out" in self.outputs:
            out, total, peak = attend({})
            if "bias" not in given:  # The kernel's peak is then zero, or yet to be scaled.
                total, peak = total + peak * LOG2E, jnp.zeros_like(peak)
            results = {"out": out, "lse": total, "peak": peak}
        elif "dout" in self.outputs:
            moves = {name[1:]: x for name, x in given.items() if name in _MOVES}
            primals = {name: given[name] for name in moves}
            results = {"dout": jax.jvp(lambda own: attend(own)[0], [primals], [moves])[1]}
        else:
            primals = {name[1:]: given[name[1:]] for name in self.outputs}
            (gradients,) = jax.vjp(lambda own: attend(own)[0], primals)[1](given["dout"])
            results = {f"d{name}": x for name, x in gradients.items()}
        return self._listed(results, arrays)

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if not all(math.prod(x.shape) for x in arrays):
            return self.reference(*arrays)
        launcher = Launcher(target, self.rules, self._named(arrays), self.letters)
        if "out" in self.outputs:
            return self._listed(launcher.forward(self.saves), arrays)
        if "dout" in self.outputs:
            return self._listed(launcher.tangent(), arrays)
        return self._listed(launcher.gradients(self.outputs, self.deterministic), arrays)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        moving = [name for name, dim in zip(self.inputs, dims, strict=True) if dim is not None]
        if not all("b" in self.letters[name] for name in (*moving, *self.outputs)):
            return self.each_in_turn(apply, arrays, dims)
        size = _operands.batch_size(arrays, dims)
        arrays = [
            _operands.with_batch_first(x, dim, size) if "b" in self.letters[name] else x
            for name, x, dim in zip(self.inputs, arrays, dims, strict=True)
        ]
        results = apply(dataclasses.replace(self, mapped=self.mapped + 1), *arrays)
        return results, [0] * len(self.outputs)

    def _call(self, apply: Apply, given: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
        other = dataclasses.replace(
            self,
            inputs=tuple(given),
            outputs=tuple(outputs),
            dtypes=tuple(x.dtype for x in outputs.values()),
            saves=True,
        )
        return apply(other, *given.values())

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        results = apply(dataclasses.replace(self, saves=True), *arrays)
        if "out" not in self.outputs:
            return results, self.plain_tangents(arrays, tangents)
        results = list(map(checkpoint_name, results, (OUTPUT, SAVED, SAVED)))
        moves = {
            f"d{name}": move
            for name, move in zip(self.inputs, tangents, strict=True)
            if name in _DIFFERENTIABLE and move is not None
        }
        given = (
            dict(zip(self.inputs, arrays, strict=True))
            | dict(zip(self.outputs, results, strict=True))
            | moves
        )
        dout = self._call(apply, given, {"dout": results[0]})[0] if moves else None
        return results, [dout, *[None] * len(results[1:])]

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Any:
        given = {n: x for n, x in zip(self.inputs, arrays, strict=True) if n not in _MOVES}
        gradients = {self.inputs[number]: arrays[number] for number in wanted}
        return self._call(apply, given | {"dout": cotangents[0]}, gradients)
