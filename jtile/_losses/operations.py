"""The loss, its tangent and its gradients, as operations on named arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile import _operands
from jtile._losses.passes import Options, Passes
from jtile._operations import Apply, Operation, Signature, summed
from jtile._products import factors, numerics
from jtile._reductions.launches import widened
from jtile._targets import Target
from pallas_kernels.cross_entropy import Logits

_TOKENS = 1024  # At a time, in the plain definition.


def plain(options: Options, given: Mapping[str, jax.Array]) -> jax.Array:
    """Each token's loss, in JAX that can be differentiated to any order."""
    w = given["w"].T if options.transpose_w else given["w"]
    wide, smoothing = widened(w.dtype), options.label_smoothing

    @jax.checkpoint
    def one(token: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, label = jnp.where(token[1] < 0, 0, token[0]), token[1]
        z = jnp.dot(x, w, precision=options.precision, preferred_element_type=wide)
        z = Logits(options.cap).capped(z + given.get("bias", 0))
        lse, target = jax.nn.logsumexp(z), z.at[label].get(mode="fill")
        loss = lse - (target + smoothing * (z.mean() - target) if smoothing else target)
        return jnp.where(label < 0, 0, loss + options.z_loss * lse**2)

    return lax.map(one, (given["x"], given["labels"]), batch_size=_TOKENS)


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Operation):
    """From the arrays named `inputs` to those named `outputs`, over `leading` axes of tokens.

    It gives `losses`. Given a `coefficient` for each token, it can also give the gradients of their
    weighted sum: `dx`, `dw` and `dbias`. Given those as tangents instead, it gives `dlosses`.
    """

    options: Options
    leading: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]

    name = "linear_cross_entropy"
    communicates = True
    serves_tpu = False

    def _letters(self, name: str) -> str:
        known = {"x": "th", "w": "vh" if self.options.transpose_w else "hv", "bias": "v"}
        return known.get(name.removeprefix("d"), "t")

    def __post_init__(self) -> None:
        def labels(name: str) -> tuple[int, ...]:
            own = self._letters(name)
            return (*range(self.leading * ("t" in own)), *map(ord, own.removeprefix("t")))

        inputs, outputs = (tuple(map(labels, names)) for names in (self.inputs, self.outputs))
        whole = frozenset(map(ord, "hv" if "dlosses" in self.outputs else "h"))
        vars(self).update(signature=Signature(inputs, outputs, whole))

    def unserved(self, *arrays: Any) -> str | None:
        if reason := _operands.unserved(arrays) or numerics.unserved([x.dtype for x in arrays]):
            return reason
        x, precision = arrays[0], self.options.precision
        chosen = factors.numerics_of([x, x], (), (), x.dtype, precision)
        return chosen if isinstance(chosen, str) else None

    def _flat(self, arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return {
            name: lax.collapse(x[None], 0, 1 + self.leading) if "t" in self._letters(name) else x
            for name, x in zip(self.inputs, arrays, strict=True)
        }

    def _picked(self, arrays: Sequence[Any], results: Mapping[str, jax.Array]) -> list[jax.Array]:
        pairs = zip(self.outputs, self.results(arrays), strict=True)
        return [results[name].reshape(x.shape).astype(x.dtype) for name, x in pairs]

    def _plainly(self, *arrays: jax.Array) -> list[jax.Array]:
        given = self._flat(arrays)
        moving = {name: x for name, x in given.items() if name in ("x", "w", "bias")}

        def losses(moving: Any) -> jax.Array:
            return plain(self.options, given | moving)

        if "dlosses" in self.outputs:
            moves = {name: given.get(f"d{name}", jnp.zeros_like(x)) for name, x in moving.items()}
            return self._picked(arrays, {"dlosses": jax.jvp(losses, [moving], [moves])[1]})
        values, pullback = jax.vjp(losses, moving)
        gradients = pullback(given["coefficient"])[0] if "coefficient" in given else {}
        return self._picked(arrays, {"losses": values} | {f"d{n}": x for n, x in gradients.items()})

    def _by_steps(self, run: Apply, arrays: Sequence[jax.Array], **sharing: Any) -> list[jax.Array]:
        if "dlosses" in self.outputs or any(0 in x.shape for x in arrays):
            return self._plainly(*arrays)
        passes = Passes(self.options, run, self._flat(arrays), **sharing)
        return self._picked(arrays, passes.results(set(self.outputs) - {"losses"}))

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._by_steps(lambda step, *xs: step.reference(*xs), arrays)

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if "dlosses" in self.outputs:
            target.note("forward mode, with no reduction, is plain JAX")
        return self._by_steps(lambda step, *xs: step.run(target, *xs), arrays)

    def across(
        self, run: Apply, axes: Mapping[int, Any], first: Callable[[int], Any], arrays: Any
    ) -> Sequence[jax.Array] | None:
        """Devices that split the vocabulary merge each chunk's rows, between its products."""
        if (columns := ord("v")) not in axes:
            return None
        results = self._by_steps(run, arrays, axes=axes[columns], first=first(columns))
        each = zip(self.outputs, results, self.signature.outputs, strict=True)
        return [x if name == "losses" else summed(x, axes, own) for name, x, own in each]

    def batch(self, apply: Apply, arrays: Sequence[Any], dims: Sequence[int | None]) -> Any:
        """More tokens join the others. Anything else takes a call for each index."""
        moving = [name for name, dim in zip(self.inputs, dims, strict=True) if dim is not None]
        if not all("t" in self._letters(name) for name in (*moving, *self.outputs)):
            return self.each_in_turn(apply, arrays, dims)
        size = _operands.batch_size(arrays, dims)
        arrays = [
            _operands.with_batch_first(x, dim, size) if "t" in self._letters(name) else x
            for name, x, dim in zip(self.inputs, arrays, dims, strict=True)
        ]
        batched = dataclasses.replace(self, leading=self.leading + 1)
        return apply(batched, *arrays), [0] * len(self.outputs)

    def giving(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> CrossEntropy:
        """The same loss on other arrays. Only the outputs' dtypes are looked at."""
        dtypes = tuple(x.dtype for x in outputs.values())
        return dataclasses.replace(
            self, inputs=tuple(inputs), outputs=tuple(outputs), dtypes=dtypes
        )

    def jvp(self, apply: Apply, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        results, given = apply(self, *arrays), dict(zip(self.inputs, arrays, strict=True))
        moves = {f"d{n}": x for n, x in zip(self.inputs, tangents, strict=True) if x is not None}
        if not moves:
            return results, [None] * len(results)
        if self.outputs != ("losses",):
            return results, self.plain_tangents(arrays, tangents, self._plainly, results)
        tangent = self.giving(given | moves, {"dlosses": results[0]})
        return results, apply(tangent, *arrays, *moves.values())

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Any:
        named = dict(zip(self.inputs, arrays, strict=True))
        given = {name: x for name, x in named.items() if not name.startswith("d")}
        given["coefficient"] = cotangents[0]
        outputs = {self.inputs[number]: arrays[number] for number in wanted}
        return apply(self.giving(given, outputs), *given.values())
