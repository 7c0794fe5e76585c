"""`write_pages`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._decoding import rows
from jtile._operations import Apply, Operation, Signature
from jtile._products import calls
from jtile._reductions import launches
from jtile._targets import Target
from pallas_kernels import pages as kernels

_CALL = "write_pages"


def write_pages(
    pool: ArrayLike | Sequence[ArrayLike],
    x: ArrayLike | Sequence[ArrayLike],
    table: ArrayLike,
    positions: ArrayLike,
    *,
    scale: ArrayLike | Sequence[ArrayLike] | None = None,
    backend: Backend | None = None,
) -> Any:
    """Writes tokens into the pool of `paged_attention`, and gives it back: in place, if donated.

    `pool`, `x` and `scale` may be tuples, such as `(k_pages, v_pages)` and `(k, v)`. Pools of one
    shape are then written by one kernel.

    Args:
        pool: `[kv_heads, pages, page, d]`.
        x: `[b, t, kv_heads, d]`. It is cast to the pool's dtype; to fp8, with saturation.
        table: `[b, n]`: each sequence's pages, in order.
        positions: `[b, t]`: each token's place in its sequence. One that is outside the table, or
            whose entry there is outside the pool, writes nothing. So give padding -1.
        scale: What `x` is divided by, as `paged_attention` takes it: a scalar, or `[kv_heads]`.
        backend: See `use_backend`.
    """
    is_tuple = isinstance(pool, tuple | list)
    given: Any = [pool, x] if scale is None else [pool, x, scale]
    if any(each is None or isinstance(each, tuple | list) != is_tuple for each in given) or (
        is_tuple and len(set(map(len, given))) > 1
    ):
        raise TypeError(
            f"{_CALL}: give pool, x and any scale as an array each, or as tuples of one length."
        )
    given = given if is_tuple else [[each] for each in given]
    table, positions = calls.plain(_CALL, table, positions)
    each = [calls.plain(_CALL, *own) for own in zip(*given, strict=True)]
    for own in each:
        check(_CALL, table, positions, *own)
    write = functools.partial(_write, _backends.resolve(_CALL, backend), table, positions)
    are_alike = len({own[0].shape for own in each}) == 1
    pools = write(each) if are_alike else [write([own])[0] for own in each]
    return tuple(pools) if is_tuple else pools[0]


def check(call: str, table: Any, positions: Any, pool: Any, x: Any, scale: Any = None) -> None:
    if pool.ndim != 4 or x.ndim != 4 or x.shape[2:] != (pool.shape[0], pool.shape[3]):
        raise ValueError(
            f"{call}: pool and x have shapes {pool.shape} and {x.shape}; give "
            "[kv_heads, pages, page, d] and [b, t, kv_heads, d]."
        )
    are_integers = all(jnp.issubdtype(each.dtype, jnp.integer) for each in (table, positions))
    if not are_integers or table.shape[:-1] != x.shape[:1] or positions.shape != x.shape[:2]:
        raise ValueError(
            f"{call}: table is {table.dtype}{list(table.shape)} and positions is {positions.dtype}"
            f"{list(positions.shape)}; give integers [b, n] and [b, t], which is {x.shape[:2]}."
        )
    if jnp.issubdtype(x.dtype, jnp.floating) > jnp.issubdtype(pool.dtype, jnp.floating):
        raise TypeError(f"{call}: x is {x.dtype} and the pool is {pool.dtype}; round x yourself.")
    if scale is not None and scale.shape not in ((), pool.shape[:1]):
        raise ValueError(
            f"{call}: scale has shape {scale.shape}; give a scalar, or {pool.shape[:1]}."
        )


@_primitive.jit(static=1)
def _write(backend: Backend | None, table: Any, positions: Any, each: Any) -> Sequence[jax.Array]:
    pools, xs, *scales = zip(*each, strict=True)
    scales = [jnp.broadcast_to(jnp.float32(x), len(pools[0])) for own in scales for x in own]
    operation = Write(bool(scales), tuple(pool.dtype for pool in pools))
    places = (x.astype(jnp.int32) for x in (table, positions))
    return _primitive.apply(backend, operation, *places, *xs, *scales, *pools)


@dataclasses.dataclass(frozen=True)
class Write(Operation):
    """Takes the table and the positions; and for each of `dtypes`, an x, any scale, and a pool."""

    has_scales: bool
    dtypes: tuple[np.dtype, ...]

    name = _CALL
    serves_tpu = False

    def __post_init__(self) -> None:
        kinds = "bthd", *["h"] * self.has_scales, "hpsd"
        letters = "bn", "bt", *(own for own in kinds for _ in self.dtypes)
        inputs = tuple(tuple(map(ord, own)) for own in letters)
        outputs, whole = inputs[-len(self.dtypes) :], frozenset(map(ord, "bntpsd"))
        vars(self).update(signature=Signature(inputs, outputs, whole))

    def unserved(self, *arrays: Any) -> str | None:
        if reason := launches.unserved(arrays):
            return reason
        is_wide = arrays[-1].shape[-1] > rows.WIDEST
        return f"no kernel serves heads larger than {rows.WIDEST}" if is_wide else None

    def _parts(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        count = len(self.dtypes)
        return arrays[2 : 2 + count], arrays[2 + count : -count], arrays[-count:]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (table, positions, *_), (xs, scales, pools) = arrays, self._parts(arrays)
        if any(0 in x.shape for x in arrays):
            return list(pools)
        entry = functools.partial(jnp.take_along_axis, table, axis=1, mode="clip")
        places = kernels.row_of(positions, entry, table.shape[1], *pools[0].shape[1:3])

        def written(pool: jax.Array, x: jax.Array, scale: Any = None) -> jax.Array:
            x = kernels.stored(x, None if scale is None else scale[:, None], pool.dtype)
            cells = lax.collapse(pool, 1, 3).at[:, places]
            own = cells.set(x.transpose(2, 0, 1, 3), mode="drop", wrap_negative_indices=False)
            return own.reshape(pool.shape)

        return list(map(written, pools, xs, *[scales] * self.has_scales))

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        xs, scales, pools = self._parts(arrays)
        if any(0 in x.shape for x in arrays):
            return list(pools)
        xs = [lax.collapse(x, 0, 2) for x in xs]
        levels = rows.levels(target, xs[0].shape, xs[0].dtype.itemsize)
        kernel = kernels.write_pages(levels, len(pools), pools[0].shape[2], self.has_scales)
        outputs = {f"pool{n}": lax.collapse(pool, 1, 3) for n, pool in enumerate(pools)}
        results = target.launch(kernel, [*arrays[:2], *xs, *scales], **outputs)
        return [each.reshape(pools[0].shape) for each in results]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return self.each_in_turn(apply, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        pools = apply(self, *arrays)
        return pools, self.plain_tangents(arrays, tangents, like=pools)
