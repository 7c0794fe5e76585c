"""`top_k`."""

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
from jtile._operations import Apply, Operation, Signature
from jtile._products import calls
from jtile._reductions import labels, launches, shortlists, spreads
from jtile._reductions.shortlists import Shortlist
from jtile._targets import Target
from pallas_kernels import top_k as kernels
from pallas_kernels.space.axes import Space
from pallas_kernels.space.device import Device

_ROUNDS_PER_BIT = 5  # What sorting a row costs, in rounds, for each bit of its length.


def top_k(
    operand: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    is_stable: bool = True,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`: the `k` largest values along `axis`, largest first, and their indices.

    Of equal values the first comes first, whatever `is_stable` says, and NaN lies past the
    infinity of its sign.
    """
    (x,) = calls.plain("top_k", operand)
    dim = labels.dimension("top_k", axis, x.ndim)
    if not hasattr(k, "__index__") or isinstance(k, jax.Array) or not 0 <= k <= x.shape[dim]:
        raise ValueError(
            f"top_k: k is {k!r}, and the operand has shape {x.shape}; "
            f"give a static integer from 0 to {x.shape[dim]}."
        )
    return _call(_backends.resolve("top_k", backend), int(k), dim, x)


@_primitive.jit(static=3)
def _call(backend: Backend | None, k: int, dim: int, x: jax.Array) -> Any:
    outs = _primitive.apply(backend, _TopK(k, x.ndim, x.dtype), jnp.moveaxis(x, dim, -1))
    return tuple(jnp.moveaxis(out, -1, dim) for out in outs)


@dataclasses.dataclass(frozen=True)
class _TopK(Operation):
    """Along the last of `rank` axes."""

    k: int
    rank: int
    dtype: Any

    def __post_init__(self) -> None:
        *rows, column, place = range(self.rank + 1)
        signature = Signature(((*rows, column),), ((*rows, place),) * 2, frozenset({column, place}))
        vars(self).update(
            name="top_k", signature=signature, dtypes=(self.dtype, jnp.dtype(jnp.int32))
        )

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        return [(*arrays[0].shape[:-1], self.k)] * 2

    def _problem(self, x: Any) -> spreads.Problem:
        sizes = Space({kernels.ROW: math.prod(x.shape[:-1]), kernels.COLUMN: x.shape[-1]})
        return spreads.Problem(sizes, frozenset(), kernels.COLUMN, x.dtype.itemsize)

    def unserved(self, *arrays: Any) -> str | None:
        if (reason := launches.unserved(arrays)) or not arrays[0].size:
            return reason
        fits = spreads.can_hold(self._problem(*arrays), Target("hopper", Device()))
        fits |= bool(Shortlist.of(arrays[0].shape[-1], self.k).count)
        return (
            None if fits else f"a row of {arrays[0].shape[-1]} does not fit a cluster's registers"
        )

    def outrun(self, *arrays: Any) -> str | None:
        most = _ROUNDS_PER_BIT * max(1, arrays[0].shape[-1] - 1).bit_length()
        return f"sorting such rows is faster for k above {most}" if self.k > most else None

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return list(lax.top_k(arrays[0], self.k))

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (x,), (shape, _) = arrays, self.shapes(arrays)
        if not x.size or not self.k:
            return [jnp.zeros(shape, dtype) for dtype in self.dtypes]
        problem = self._problem(x)
        short = Shortlist() if target.backend == "tpu" else Shortlist.of(x.shape[-1], self.k)
        if short.count:
            levels = shortlists.holding(short.count * short.size, places=1)
            levels = levels.walk_every(kernels.PLACE).blocks(batches=kernels.ROW)
        else:
            levels = spreads.choose(problem, target, kernels.PLACE).levels
        kernel = kernels.top_k(levels, short.count, short.size)
        values, indices = (
            jax.ShapeDtypeStruct((problem.sizes.shape[0], self.k), t) for t in self.dtypes
        )
        inputs = short.operands(target, x.reshape(problem.sizes.shape))
        outs = target.launch(kernel, inputs, values=values, indices=indices)
        return [out.reshape(shape) for out in outs]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        batched = dataclasses.replace(self, rank=self.rank + 1)
        return apply(batched, *_primitive.batches_first(arrays, dims)), [0, 0]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        outs, (tangent,) = apply(self, *arrays), tangents
        if tangent is None:
            return outs, [None, None]
        sharding = jax.typeof(outs[0]).sharding
        tangent = jax.reshard(tangent, sharding) if sharding.mesh.explicit_axes else tangent
        return outs, [jnp.take_along_axis(tangent, outs[1], -1), None]
