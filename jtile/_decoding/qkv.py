"""`write_qkv`: all that lies between the product for q, k and v and `paged_attention`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._decoding import pages, rope, rows
from jtile._operations import Signature
from jtile._products import calls
from jtile._targets import Target
from pallas_kernels import pages as kernels

_CALL = "write_qkv"


def write_qkv(
    pools: Sequence[ArrayLike],
    qkv: ArrayLike,
    table: ArrayLike,
    positions: ArrayLike,
    *,
    frequencies: ArrayLike | Sequence[float] | None,
    interleaved: bool = False,
    scale: Sequence[ArrayLike] | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Splits `qkv`, applies `rope` to q and k, and `write_pages` to k and v, in one kernel.

    Args:
        pools: Those of the keys and of the values, each `[kv_heads, pages, page, d]`.
        qkv: `[b, t, heads + 2 * kv_heads, d]`: the queries' heads, the keys' and the values'.
        table: As in `write_pages`.
        positions: `[b, t]`, for both the angles and the places in the pools.
        frequencies: `[n]`, as in `rope`; or None, to turn nothing.
        interleaved: As in `rope`.
        scale: As in `write_pages`: one for the keys and one for the values.
        backend: See `use_backend`.

    Returns:
        The queries, `[b, t, heads, d]`, and the pools.
    """
    _require_pair("pools", pools, "(k_pages, v_pages)")
    if scale is not None:
        _require_pair("scale", scale, "(k_scale, v_scale)")
    for name, x in {"qkv": qkv, "table": table, "positions": positions}.items():
        if isinstance(x, list | tuple | None):
            remedy = "join q, k and v along axis 2" if name == "qkv" else "pass an array"
            raise TypeError(f"{_CALL}: {name} is a {type(x).__name__}; {remedy}.")
    qkv, table, positions = calls.plain(_CALL, qkv, table, positions)
    pools, scales = calls.plain(_CALL, *pools), calls.plain(_CALL, *scale or ())
    _check(qkv, *pools)
    new = jax.ShapeDtypeStruct((*qkv.shape[:2], len(pools[0]), qkv.shape[3]), qkv.dtype)
    for pool, own_scale in itertools.zip_longest(pools, scales):
        pages.check(_CALL, table, positions, pool, new, own_scale)
    frequencies = () if frequencies is None else frequencies
    frequencies = rope.checked_frequencies(_CALL, frequencies, qkv.shape[3])
    static = _backends.resolve(_CALL, backend), bool(interleaved)
    q, keys, values = _write(*static, table, positions, qkv, frequencies, scales, pools)
    return q, (keys, values)


def _require_pair(name: str, given: Any, example: str) -> None:
    if not isinstance(given, tuple | list) or len(given) != 2 or any(x is None for x in given):
        raise TypeError(f"{_CALL}: {name} is not a pair; give {example}.")


def _check(qkv: jax.Array, keys: jax.Array, values: jax.Array) -> None:
    if keys.ndim != 4 or keys.shape != values.shape or not len(keys):
        raise ValueError(
            f"{_CALL}: the pools have shapes {keys.shape} and {values.shape}; give "
            "[kv_heads, pages, page, d] twice, with at least one head."
        )
    kv_heads, d = len(keys), keys.shape[3]
    if qkv.shape[3:] != (d,) or qkv.shape[2] <= 2 * kv_heads or qkv.shape[2] % kv_heads:
        raise ValueError(
            f"{_CALL}: qkv has shape {qkv.shape}; give [b, t, heads + 2 * kv_heads, {d}], where "
            f"heads is a multiple of kv_heads, which is {kv_heads}."
        )
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (qkv, keys, values)):
        raise TypeError(
            f"{_CALL}: qkv is {qkv.dtype}, and the pools are {keys.dtype} and {values.dtype}; "
            "give floats, or write integers with write_pages."
        )


@_primitive.jit(static=2)
def _write(backend: Backend | None, interleaved: bool, *arrays: Any) -> Sequence[jax.Array]:
    table, positions, qkv, frequencies, scales, pools = arrays
    dtypes, heads = tuple(x.dtype for x in (qkv, *pools)), qkv.shape[2] - 2 * len(pools[0])
    operation = _WriteQKV(bool(scales), dtypes, heads, len(frequencies), interleaved)
    rates = rope.rates_of(frequencies, qkv.shape[-1], interleaved)
    scales = [jnp.broadcast_to(jnp.float32(x), len(pools[0])) for x in scales]
    places = (x.astype(jnp.int32) for x in (table, positions))
    return _primitive.apply(backend, operation, *places, qkv, rates, *scales, *pools)


@dataclasses.dataclass(frozen=True)
class _WriteQKV(pages.Write):
    """Takes the table, the positions, `qkv`, the features' rates, any scales, and the pools.

    `dtypes` are those of q and the pools. q has so many `heads`, and so many `pairs` are turned.
    """

    heads: int
    pairs: int
    interleaved: bool

    name = _CALL

    def __post_init__(self) -> None:
        b, t, entries, joined, q_heads, kv_heads, page_count, page, d = range(9)
        pool, scales = (kv_heads, page_count, page, d), [(kv_heads,)] * 2 * self.has_scales
        signature = Signature(
            inputs=((b, entries), (b, t), (b, t, joined, d), (d,), *scales, pool, pool),
            outputs=((b, t, q_heads, d), pool, pool),
            whole=frozenset(range(9)) - {kv_heads},
            replicated=frozenset({0}),  # Devices that split the pools all make the whole of q.
        )
        vars(self).update(signature=signature)

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        (b, t, _, d), pool = arrays[2].shape, arrays[-1].shape
        return [(b, t, self.heads, d), pool, pool]

    def localized(self, first: Callable[[int], Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """Leaves in `qkv` only the keys and values that this device's pools have."""
        table, positions, qkv, *rest = arrays
        if (start := first(self.signature.inputs[-1][0])) is None:
            return arrays
        q, kv = jnp.split(qkv, [self.heads], axis=2)
        own = (lax.dynamic_slice_in_dim(x, start, len(rest[-1]), 2) for x in jnp.split(kv, 2, 2))
        return table, positions, jnp.concatenate([q, *own], axis=2), *rest

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        table, positions, qkv, rates, *rest = arrays
        qk, v = jnp.split(qkv, [self.heads + len(rest[-1])], axis=2)
        turning = rope.Rope(positions.ndim, self.pairs, self.interleaved, self.dtypes[:1])
        q, k = jnp.split(turning.reference(qk, positions, rates)[0], [self.heads], axis=2)
        writing = pages.Write(self.has_scales, self.dtypes[1:])
        return [q, *writing.reference(table, positions, k, v, *rest)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if any(0 in x.shape for x in arrays):
            return self.reference(*arrays)
        table, positions, qkv, *rest, keys, values = arrays
        flat, page = lax.collapse(qkv, 0, 2), keys.shape[2]
        levels = rows.levels(target, flat.shape, qkv.dtype.itemsize)
        results = target.launch(
            kernels.write_qkv(levels, page, self.pairs, self.interleaved, self.has_scales),
            [table, positions, flat, *rest],
            q=jax.ShapeDtypeStruct((len(flat), self.heads, qkv.shape[3]), qkv.dtype),
            keys=lax.collapse(keys, 1, 3),
            values=lax.collapse(values, 1, 3),
        )
        return list(map(jnp.reshape, results, self.shapes(arrays)))
