"""`linear_recurrence`."""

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
from jtile._reductions import labels, launches, spreads
from jtile._targets import Target
from pallas_kernels import recurrence as kernels
from pallas_kernels.recurrence import BATCH, CHANNEL, TIME
from pallas_kernels.space.indices import cdiv
from pallas_kernels.space.levels import Levels

_STEPS = 48  # Of time in a tile, for one channel to a thread.
_BUSY = 64  # The threads to an SM that keep memory about as busy as a second pass would.
_SHORTEST_RUN = 128


def linear_recurrence(
    a: ArrayLike, b: ArrayLike, axis: int, *, backend: Backend | None = None
) -> jax.Array:
    """`h[t] = a[t] * h[t - 1] + b[t]` along `axis`, from `h[0] = b[0]`.

    `a` and `b` are broadcast together and promoted to one floating dtype. The state is kept in
    float32. For `backend`, see `use_backend`.
    """
    a, b = calls.plain("linear_recurrence", a, b)
    try:
        shape = jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"linear_recurrence: a has shape {a.shape} and b has shape {b.shape}; "
            "give shapes that broadcast together."
        ) from None
    dim = labels.dimension("linear_recurrence", axis, len(shape))
    return _call(_backends.resolve("linear_recurrence", backend), dim, a, b)


@_primitive.jit(static=2)
def _call(backend: Backend | None, dim: int, a: jax.Array, b: jax.Array) -> jax.Array:
    dtype = jnp.result_type(
        a, b, float if not jnp.issubdtype(jnp.result_type(a, b), jnp.inexact) else a
    )
    a, b = (x.astype(dtype) for x in jnp.broadcast_arrays(a, b))
    return _primitive.apply(backend, _Recurrence(a.ndim, dim, dtype), a, b)[0]


def _shifted(x: jax.Array, dim: int, by: int) -> jax.Array:
    """Moved one step later or earlier, with a zero in the gap."""
    widths = [(by, -by, 0) if other == dim and x.size else (0, 0, 0) for other in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


@dataclasses.dataclass(frozen=True)
class _Recurrence(Operation):
    """Along `dim` of `rank` axes. It is linear in `b`; see the kernel for what `transposed` is."""

    rank: int
    dim: int
    dtype: Any
    transposed: bool = False

    def __post_init__(self) -> None:
        every = tuple(range(self.rank))
        signature = Signature((every, every), (every,), frozenset({self.dim}))
        vars(self).update(name="linear_recurrence", signature=signature, dtypes=(self.dtype,))

    def unserved(self, *arrays: Any) -> str | None:
        return launches.unserved(arrays)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        a, b = (x.astype(launches.widened(x.dtype)) for x in arrays)
        a = _shifted(a, self.dim, -1) if self.transposed else a

        def then(first: Any, second: Any) -> Any:
            return first[0] * second[0], first[1] * second[0] + second[1]

        return [lax.associative_scan(then, (a, b), self.transposed, self.dim)[1].astype(self.dtype)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        shape = arrays[0].shape
        if 0 in shape:
            return [jnp.zeros(shape, self.dtype)]
        sizes = math.prod(shape[: self.dim]), shape[self.dim], math.prod(shape[self.dim + 1 :])
        a, b = (x.reshape(sizes) for x in arrays)
        return [_launch(target, a, b, self.transposed).reshape(shape)]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        batched = dataclasses.replace(self, rank=self.rank + 1, dim=self.dim + 1)
        return apply(batched, *_primitive.batches_first(arrays, dims)), [0]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        (h,), (da, db) = apply(self, *arrays), tangents
        if da is not None:
            moved = (
                _shifted(da * h, self.dim, -1) if self.transposed else da * _shifted(h, self.dim, 1)
            )
            db = moved if db is None else db + moved
        return [h], [None] if db is None else apply(self, arrays[0], db)

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        if list(wanted) != [1]:
            return super().transpose(apply, cotangents, arrays, wanted)
        return apply(
            dataclasses.replace(self, transposed=not self.transposed), arrays[0], *cotangents
        )


def _launch(target: Target, a: jax.Array, b: jax.Array, transposed: bool) -> jax.Array:
    """On (batch, time, channel). Few long sequences are cut into runs, and read twice."""
    batch, time, channels = a.shape
    runs = _runs(target, batch * channels, time)
    if runs == 1:
        kernel = kernels.recurrence(_levels(target, a, transposed), transposed, 1)
        return target.launch(kernel, [a, b])[0]
    length = cdiv(time, runs)
    if padding := runs * length - time:
        target.note(f"a and b are padded to {runs} runs of {length}")
        a, b = (jnp.pad(x, ((0, 0), (0, padding), (0, 0))) for x in (a, b))
    a, b = (x.reshape(batch * runs, length, channels) for x in (a, b))
    levels, order = _levels(target, a, transposed), slice(None, None, -1 if transposed else 1)
    outs = target.launch(
        kernels.summaries(levels, transposed, runs), [a, b], ends=jnp.float32, gains=jnp.float32
    )
    ends, gains = (x.reshape(batch, runs, channels)[:, order] for x in outs)
    start = _shifted(_launch(target, gains, ends, False), 1, 1)[:, order].reshape(-1, channels)
    (out,) = target.launch(kernels.recurrence(levels, transposed, runs), [a, b, start])
    return out.reshape(batch, -1, channels)[:, :time]


def _runs(target: Target, sequences: int, time: int) -> int:
    busy = _BUSY * target.device.sms
    if target.backend != "hopper":
        return cdiv(time, 4096)  # A TPU holds a whole run.
    wanted = min(cdiv(8 * busy, sequences), time // _SHORTEST_RUN)
    if sequences >= busy or wanted < 4:
        return 1
    return next((runs for runs in range(wanted, wanted // 2, -1) if time % runs == 0), wanted)


def _levels(target: Target, a: jax.Array, transposed: bool) -> Levels:
    batch, time, channels = a.shape
    if target.backend != "hopper":
        levels = Levels.leaf(
            {BATCH: min(batch, 8), TIME: min(time, 8), CHANNEL: min(channels, 128)}
        )
    else:
        spare = max(1, batch * channels // (2 * _BUSY * target.device.sms))
        vector = min(spreads.vector_of(channels, a.dtype.itemsize), 1 << spare.bit_length() - 1)
        across = min(128, 1 << (cdiv(channels, vector) - 1).bit_length())
        lanes, warps = min(32, across), cdiv(across, 32)
        levels = (
            Levels.leaf({BATCH: 1, TIME: min(time, _STEPS // vector), CHANNEL: vector})
            .lanes({BATCH: 32 // lanes, CHANNEL: lanes})
            .warps({BATCH: 4 // warps, CHANNEL: warps})
        )
    return levels.walk_every(TIME, reverse=[TIME] * transposed).blocks(BATCH, CHANNEL)
