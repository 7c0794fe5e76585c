"""`reduce`, `argmax` and `argmin`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._operands import MAX_AXIS
from jtile._operations import Apply, Labels, Operation, Signature, aligned
from jtile._products import calls
from jtile._reductions import labels, launches
from jtile._reductions.formulas import Formula
from jtile._reductions.launches import Launch, widened
from jtile._reductions.totals import total
from jtile._targets import Target
from pallas_kernels import tile
from pallas_kernels.mapreduce import Axes, Input, Result
from pallas_kernels.space import algebra
from pallas_kernels.space.algebra import Monoid
from pallas_kernels.targets import elementwise, ir

# A longer row takes a second kernel, whose launch shows while there are at most so many elements.
_ONE_KERNEL, _BRIEF = 2**16, 2**23


def reduce(
    x: Any,
    monoid: Monoid,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Folds `x` along some axes. The dtype stays; narrow floats are folded in float32.

    Args:
        x: An array; or for a monoid whose values are tuples, such a tuple of arrays of one shape.
        monoid: `SUM`, `PRODUCT`, `MAX`, `MIN`, or your own `Monoid`.
        axis: One axis, several, or None for all.
        keepdims: Whether those axes stay, with size 1.
        backend: See `use_backend`.
    """
    if not isinstance(monoid, Monoid):
        raise TypeError(f"reduce: {monoid!r} is not a monoid; give jtile.SUM, or a jtile.Monoid.")
    leaves, tree = jax.tree.flatten(x, lambda node: not isinstance(node, tuple))
    arrays = calls.plain("reduce", *leaves)
    like = monoid._identities(*(each.dtype for each in arrays or [jnp.zeros(())]))
    if tree != jax.tree.structure(like) or len({each.shape for each in arrays}) > 1:
        raise ValueError(
            f"reduce: x is {jax.tree.map(jnp.shape, x)} and the values of {monoid.name} are like "
            f"{jax.tree.map(lambda leaf: leaf.dtype.name, like)}; give arrays of one shape, in "
            "that structure. For the places of extremes, use jtile.argmax, argmin or top_k."
        )
    dims = labels.dimensions("reduce", axis, arrays[0].ndim)
    outs = _call("reduce", _backends.resolve("reduce", backend), monoid, dims, keepdims, *arrays)
    return tree.unflatten(outs)


def argmax(
    a: ArrayLike,
    axis: int | None = None,
    out: None = None,
    keepdims: bool | None = None,
    *,
    backend: Backend | None = None,
) -> jax.Array:
    """As `jnp.argmax`: the first of the largest values, or the first NaN."""
    return _rank("argmax", algebra.ARGMAX, a, axis, out, bool(keepdims), backend)


def argmin(
    a: ArrayLike,
    axis: int | None = None,
    out: None = None,
    keepdims: bool | None = None,
    *,
    backend: Backend | None = None,
) -> jax.Array:
    """As `jnp.argmin`: the first of the smallest values, or the first NaN."""
    return _rank("argmin", algebra.ARGMIN, a, axis, out, bool(keepdims), backend)


def _rank(
    call: str, monoid: Monoid, x: Any, axis: Any, out: Any, keepdims: bool, backend: Any
) -> jax.Array:
    if out is not None:
        raise NotImplementedError(f"{call}: JAX arrays are immutable, so out= must be None.")
    (x,) = calls.plain(call, x)
    dims = tuple(range(x.ndim)) if axis is None else (labels.dimension(call, axis, x.ndim),)
    if any(x.shape[dim] == 0 for dim in dims):
        raise ValueError(
            f"{call}: a has shape {x.shape}, so there is nothing to choose from; give it elements."
        )
    return _call(call, _backends.resolve(call, backend), monoid, dims, keepdims, x)[0].astype(int)


@_primitive.jit(static=5)
def _call(
    call: str,
    backend: Backend | None,
    monoid: Monoid,
    dims: Labels,
    keepdims: bool,
    *arrays: jax.Array,
) -> Any:
    every, is_ranking = tuple(range(arrays[0].ndim)), call != "reduce"
    kept, whole = tuple(x for x in every if x not in dims), () if monoid == algebra.SUM else dims
    signature = Signature((every,) * len(arrays), (kept,) * len(arrays), frozenset(whole))
    dtypes = (jnp.dtype(jnp.int32),) if is_ranking else tuple(x.dtype for x in arrays)
    outs = _primitive.apply(
        backend, _Reduction(call, signature, dtypes, monoid, is_ranking), *arrays
    )
    return [jnp.expand_dims(out, dims) if keepdims else out for out in outs]


def _share(x: jax.Array, extreme: jax.Array, tangent: jax.Array) -> list[jax.Array]:
    """As in `jnp`, equal winners share the derivative."""
    wins = lax.stop_gradient(x == extreme)
    return [jnp.where(wins, tangent, 0) * (1 / total(wins.astype(x.dtype)))]


@dataclasses.dataclass(frozen=True)
class _Reduction(Operation):
    """If it `is_ranking`, the monoid takes each element with its index, and the index is given."""

    name: str
    signature: Signature
    dtypes: tuple[Any, ...]
    monoid: Monoid
    is_ranking: bool

    @property
    def _folded(self) -> Labels:
        return tuple(x for x in self.signature.inputs[0] if x not in self.signature.outputs[0])

    def _monoid(self, arrays: Sequence[Any]) -> Monoid:
        """With an identity whose parts have the dtypes that they are folded in."""
        dtypes = [widened(x.dtype) for x in arrays] + [jnp.int32] * self.is_ranking
        return dataclasses.replace(self.monoid, identity=self.monoid._identities(*dtypes))

    def unserved(self, *arrays: Any) -> str | None:
        if reason := launches.unserved(arrays):
            return reason
        sizes, monoid = self.signature.sizes(arrays), self._monoid(arrays)
        if self.is_ranking and math.prod(sizes[x] for x in self._folded) > MAX_AXIS:
            return "no kernel serves indices past int32"
        try:
            identity = monoid.identity(float)
            elementwise.require_supported("", ir.trace(monoid.combine, identity, identity)[0].code)
        except NotImplementedError:
            return f"{monoid.name} uses a primitive that no kernel runs"
        return None

    def outrun(self, *arrays: Any) -> str | None:
        row = math.prod(self.signature.sizes(arrays)[label] for label in self._folded)
        is_brief = self.is_ranking and row > _ONE_KERNEL and arrays[0].size <= _BRIEF
        return "XLA is faster at ranking a few long rows" if is_brief else None

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        dims = [self.signature.inputs[0].index(label) for label in self._folded]
        if self.is_ranking:
            (x,), kept = arrays, arrays[0].ndim - len(dims)
            x = jnp.moveaxis(x, dims, range(kept, x.ndim))
            x = x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))
            return [getattr(jnp, self.name)(x, axis=-1).astype(jnp.int32)]
        identity = self._monoid(arrays).identity(float)
        value = jax.tree.structure(identity).unflatten(x.astype(widened(x.dtype)) for x in arrays)
        outs = jax.tree.leaves(lax.reduce(value, identity, self.monoid.combine, dims))
        return [out.astype(dtype) for out, dtype in zip(outs, self.dtypes, strict=True)]

    def _by_halves(self, *arrays: jax.Array) -> list[jax.Array]:
        """The definition, in a form that JAX differentiates even if some parts are integers."""
        identity, values = self._monoid(arrays).identity(float), []
        nothing, tree = jax.tree.flatten(identity)
        for x in arrays:
            x = aligned(x, self.signature.inputs[0], (*self.signature.outputs[0], *self._folded))
            values.append(lax.collapse(x.astype(widened(x.dtype)), x.ndim - len(self._folded)))
        while (size := values[0].shape[-1]) != 1:
            widths = [(0, 0, 0)] * (values[0].ndim - 1) + [(0, size % 2 if size else 2, 0)]
            halves = [
                jnp.split(lax.pad(x, none, widths), 2, -1)
                for x, none in zip(values, nothing, strict=True)
            ]
            values = jax.tree.leaves(
                self.monoid.combine(*map(tree.unflatten, zip(*halves, strict=True)))
            )
        return [x[..., 0].astype(dtype) for x, dtype in zip(values, self.dtypes, strict=True)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        shape, monoid = self.shapes(arrays)[0], self._monoid(arrays)
        if arrays[0].size == 0:
            each = zip(jax.tree.leaves(monoid.identity(float)), self.dtypes, strict=False)
            return [jnp.full(shape, nothing, dtype) for nothing, dtype in each]
        sizes = self.signature.sizes(arrays)
        laid = labels.lay((self.signature.inputs[0], self.signature.outputs[0]), sizes)
        folded, tree = laid.of(self._folded), jax.tree.structure(monoid.identity(float))

        def function(frame: Axes, _: Any, values: list[jax.Array]) -> list[Any]:
            index = 0
            for axis in folded * self.is_ranking:
                at = (
                    tile.coordinates(*frame)[frame.index(axis)]
                    if axis in frame
                    else tile.span(axis)[0]
                )
                index = index * laid.sizes[axis] + at
            return [tree.unflatten([*values, index] if self.is_ranking else values)]

        dtypes = {f"out{number}": dtype for number, dtype in enumerate(self.dtypes)}
        result = Result(
            tuple(dtypes),
            laid.axes[1],
            monoid,
            None,
            (lambda pair: pair[1]) if self.is_ranking else None,
        )
        inputs = [(laid.shaped(0, x), Input(laid.axes[0])) for x in arrays]
        outs = Launch(self.name, laid.sizes, inputs, [result], dtypes).run(target, function)
        return [out.reshape(shape) for out in outs]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        arrays = _primitive.batches_first(arrays, dims)
        signature = self.signature.batched([0] * len(arrays))
        return apply(dataclasses.replace(self, signature=signature), *arrays), [0] * len(
            self.dtypes
        )

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        outs, (own, *_), (kept, *_) = (
            apply(self, *arrays),
            self.signature.inputs,
            self.signature.outputs,
        )
        if self.is_ranking or all(tangent is None for tangent in tangents):
            return outs, [None] * len(outs)
        if self.monoid == algebra.SUM:
            return outs, apply(self, *tangents)
        if self.monoid not in (algebra.MAX, algebra.MIN):
            return outs, self.plain_tangents(arrays, tangents, self._by_halves)
        signature = dataclasses.replace(self.signature, inputs=(own, kept, own))
        return outs, apply(
            Formula(self.name, signature, self.dtypes, _share, self._folded),
            *arrays,
            *outs,
            *tangents,
        )

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        if self.monoid != algebra.SUM:
            return super().transpose(apply, cotangents, arrays, wanted)
        (x,), (own,), (kept,) = arrays, self.signature.inputs, self.signature.outputs
        sharding = x.sharding if x.sharding.mesh.explicit_axes else None
        dims = list(map(own.index, kept))
        return [lax.broadcast_in_dim(cotangents[0], x.shape, dims, out_sharding=sharding)]
