"""The operation that quantises."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile import _primitive
from jtile._elementwise import Elementwise
from jtile._operations import Apply, Operation, Signature
from jtile._quantized import conversions, formats
from jtile._quantized.array import QuantizedArray
from jtile._quantized.schemes import Scheme
from jtile._targets import Target
from pallas_kernels import quantize as kernels
from pallas_kernels.quantize import FRAME, SIDE


def is_served(scheme: Scheme) -> bool:
    """Whether the kernel makes such an array."""
    is_plain = scheme.format in ("int8", "fp8_e4m3", "fp8_e5m2") and len(scheme.block) <= 2
    return is_plain and set(scheme.block) - {1} in ({SIDE}, {None})


@dataclasses.dataclass(frozen=True)
class Quantize(Operation):
    """Each output is one of `functions` of the inputs, in the scheme that `dtypes` has for it.

    The inputs have the first one's axes, or along some of them, one element and a label of their
    own. Where devices split a block, a `Peaks` comes first, and its results follow the inputs.
    """

    signature: Signature
    functions: tuple[Elementwise, ...]
    dtypes: tuple[Scheme, ...]

    name = "quantize"
    serves_tpu = False

    def _values(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [f.on_arrays(*arrays[: len(f.jaxpr.invars)]) for f in self.functions]

    def _given(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return arrays[len(self.functions[0].jaxpr.invars) :]

    def reference(self, *arrays: jax.Array) -> list[Any]:
        peaks = self._given(arrays) or [None] * len(self.dtypes)
        each = zip(self._values(arrays), self.dtypes, peaks, strict=True)
        return [conversions.encode(x, scheme, False, peak) for x, scheme, peak in each]

    @property
    def _outputs(self) -> list[kernels.Output]:
        pairs = zip(self.functions, self.dtypes, strict=True)
        return [kernels.Output(f, FRAME[s.axis], formats.full(s.block, 2)) for f, s in pairs]

    def _launch(self, target: Target, arrays: Sequence[jax.Array], scales: Any, code: Any) -> Any:
        """The kernel's operands by name. `scales` has those that are known, by output."""
        (*batch, rows, columns), given, axes = arrays[0].shape, {}, []
        sizes = dict(zip(FRAME, (math.prod(batch), rows, columns), strict=True))
        for n, x in enumerate(arrays[: len(self.functions[0].jaxpr.invars)]):
            is_shared = math.prod(x.shape[:-2]) == 1 < x.size  # A scalar needs some axis.
            x = x if is_shared else jnp.broadcast_to(x, (*batch, *x.shape[-2:]))
            own = math.prod(x.shape[:-2]), *x.shape[-2:]
            axes.append(
                [axis for axis, size in zip(FRAME, own, strict=True) if size == sizes[axis]]
            )
            given[f"x{n}"] = x.reshape([sizes[axis] for axis in axes[-1]])
        for n, x in scales.items():
            whole = [dim for dim in (-2, -1) if self._outputs[n].block[dim] is None]
            given[f"scales{n}"] = x.reshape(-1, *x.shape[-2:]).squeeze(whole)
        kernel, outs = kernels.quantize(axes, self._outputs, code), {}
        for n, out in enumerate(self._outputs):
            shape = formats.scales_shape(list(sizes.values()), tuple(x or SIDE for x in out.block))
            outs |= {} if n in scales else {f"scales{n}": jax.ShapeDtypeStruct(shape, jnp.float32)}
        for name, own in kernel.operands:
            if name.startswith("codes") and own:
                outs[name] = jax.ShapeDtypeStruct([sizes[axis] for axis in own], code.dtype)
        results = target.launch(kernel, [*given.values()], **outs)
        return given | dict(zip(outs, results, strict=True))

    def run(self, target: Target, *arrays: jax.Array) -> list[Any]:
        code, scales = self.dtypes[0].code, {}
        if not arrays[0].size:
            return self.reference(*arrays)
        if not self._outputs[0].is_local:
            peaks = self._given(arrays) or Peaks(**vars(self)).run(target, *arrays)
            scales = {n: kernels.scale_of(code, peak) for n, peak in enumerate(peaks)}
        made = self._launch(target, arrays, scales, code)
        return [
            QuantizedArray(
                like._scheme,
                made[f"codes{n}"].reshape(like._codes.shape),
                made[f"scales{n}"].reshape(like._scales.shape),
                None,
                None,
            )
            for n, like in enumerate(self.results(arrays))
        ]

    def across(
        self, run: Apply, axes: Mapping[int, Any], first: Callable[[int], Any], arrays: Any
    ) -> Sequence[jax.Array] | None:
        labels, splits = self.signature.inputs[0][-2:], []
        for out in self._outputs:
            whole = (label for label, n in zip(labels, out.block, strict=True) if n is None)
            splits.append(tuple(axis for label in whole for axis in axes.get(label, ())))
        if not any(splits):
            return None
        peaks = list(map(lax.pmax, run(Peaks(**vars(self)), *arrays), splits))
        inputs = *self.signature.inputs, *[(-1,) * arrays[0].ndim] * len(peaks)
        signature = dataclasses.replace(self.signature, inputs=inputs)
        return run(dataclasses.replace(self, signature=signature), *arrays, *peaks)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        batched = dataclasses.replace(self, signature=self.signature.batched([0] * len(arrays)))
        return apply(batched, *_primitive.batches_first(arrays, dims)), [0] * len(self.dtypes)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [None] * len(self.dtypes)


class Peaks(Quantize):
    """Gives only the largest magnitude in each block."""

    def results(self, arrays: Sequence[Any]) -> list[Any]:
        return [q._scales for q in super().results(arrays)]

    def reference(self, *arrays: jax.Array) -> list[Any]:
        pairs = zip(self._values(arrays), self.dtypes, strict=True)
        return [conversions.peaks(x, scheme.block) for x, scheme in pairs]

    def run(self, target: Target, *arrays: jax.Array) -> list[Any]:
        made, peaks = self._launch(target, arrays, {}, None), []
        for n, (out, like) in enumerate(zip(self._outputs, self.results(arrays), strict=True)):
            whole = [dim for dim in (-2, -1) if out.block[dim] is None]
            peaks.append(made[f"scales{n}"].max(whole).reshape(like.shape))
        return peaks
