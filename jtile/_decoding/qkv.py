"""`write_qkv`: all that lies between the product for q, k and v and `paged_attention`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
    frequencies: ArrayLike | Sequence[float] = (),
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
        frequencies: As in `rope`. By default nothing is turned.
        interleaved: As in `rope`.
        scale: As in `write_pages`: one for the keys and one for the values.
        backend: See `use_backend`.

    Returns:
        The queries, `[b, t, heads, d]`, and the pools.
    """
    pairs = [pools] if scale is None else [pools, scale]
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in pairs):
        raise TypeError(f"{_CALL}: give pools, and any scale, as pairs: for keys and for values.")
    qkv, table, positions = calls.plain(_CALL, qkv, table, positions)
    pools, scales = calls.plain(_CALL, *pools), calls.plain(_CALL, *scale or ())
    shape = pools[0].shape
    is_fit = len(shape) == qkv.ndim == 4 and qkv.shape[2] > 2 * shape[0] and shape == pools[1].shape
    if not is_fit or qkv.shape[3] != shape[3] or not jnp.issubdtype(qkv.dtype, jnp.floating):
        raise ValueError(
            f"{_CALL}: the pools have shapes {shape} and {pools[1].shape}, and qkv is {qkv.dtype}"
            f"{list(qkv.shape)}; give [kv_heads, pages, page, d] twice, and floats "
            "[b, t, heads + 2 * kv_heads, d]."
        )
    one = jax.ShapeDtypeStruct((*qkv.shape[:2], shape[0], shape[3]), qkv.dtype)
    for number, pool in enumerate(pools):
        pages.check(_CALL, table, positions, pool, one, *scales[number:][:1])
    own = rope.checked_frequencies(_CALL, frequencies, shape[3])
    static = _backends.resolve(_CALL, backend), bool(interleaved)
    q, keys, values = _write(*static, table, positions, qkv, own, scales, pools)
    return q, (keys, values)


@_primitive.jit(static=2)
def _write(backend: Backend | None, interleaved: bool, *arrays: Any) -> Sequence[jax.Array]:
    table, positions, qkv, frequencies, scales, pools = arrays
    dtypes = tuple(x.dtype for x in (qkv, *pools))
    operation = _WriteQKV(bool(scales), dtypes, len(frequencies), interleaved)
    rates = rope.rates_of(frequencies, qkv.shape[-1], interleaved)
    scales = [jnp.broadcast_to(jnp.float32(x), len(pools[0])) for x in scales]
    places = (x.astype(jnp.int32) for x in (table, positions))
    return _primitive.apply(backend, operation, *places, qkv, rates, *scales, *pools)


@dataclasses.dataclass(frozen=True)
class _WriteQKV(pages.Write):
    """Takes the table, the positions, `qkv`, the features' rates, any scales, and the pools."""

    pairs: int
    interleaved: bool

    name = _CALL

    def __post_init__(self) -> None:
        letters = "bn", "bt", "btjd", "d", *["h", "h"] * self.has_scales, "hpsd", "hpsd"
        inputs = tuple(tuple(map(ord, own)) for own in letters)
        outputs = tuple(map(ord, "btqd")), *inputs[-2:]
        vars(self).update(signature=Signature(inputs, outputs, frozenset(map(ord, "bntjqhpsd"))))

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        (b, t, joined, d), pool = arrays[2].shape, arrays[-1].shape
        return [(b, t, joined - 2 * pool[0], d), pool, pool]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (table, positions, qkv, rates, *rest), count = arrays, len(arrays[-1])
        turning = rope.Rope(2, self.pairs, self.interleaved, self.dtypes[:1])
        (qk,) = turning.reference(qkv[:, :, :-count], positions, rates)
        writing = pages.Write(self.has_scales, self.dtypes[1:])
        new = qk[:, :, -count:], qkv[:, :, -count:]
        return [qk[:, :, :-count], *writing.reference(table, positions, *new, *rest)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if any(0 in x.shape for x in arrays):
            return self.reference(*arrays)
        (table, positions, qkv, *rest), pools = arrays[:-2], arrays[-2:]
        shapes, flat = self.shapes(arrays), lax.collapse(qkv, 0, 2)
        levels = rows.levels(target, flat.shape, qkv.dtype.itemsize)
        results = target.launch(
            kernels.write_qkv(levels, shapes[1][2], self.pairs, self.interleaved, self.has_scales),
            [table, positions, flat, *rest],
            q=jax.ShapeDtypeStruct((len(flat), *shapes[0][2:]), np.dtype(qkv.dtype)),
            keys=lax.collapse(pools[0], 1, 3),
            values=lax.collapse(pools[1], 1, 3),
        )
        return list(map(jnp.reshape, results, shapes))
