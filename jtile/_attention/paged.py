"""`paged_attention`, and its plain definition."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _operands, _primitive
from jtile._attention import arguments, operations, reference
from jtile._attention.arguments import Fixed
from jtile._attention.paged_launches import FP8, Cache
from jtile._backends import Backend
from jtile._operations import Apply, Operation, Signature
from jtile._products import numerics
from jtile._targets import Target
from pallas_kernels.space import groups
from pallas_kernels.tile import paging

_CALL = "paged_attention"
_LETTERS = {"q": "bthd", "k": "gpsd", "v": "gpse", "table": "bn", "sinks": "h"}
_LETTERS |= {"lengths": "b", "counts": "b", "left": "b", "k_scale": "g", "v_scale": "g"}


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    table: ArrayLike,
    lengths: ArrayLike,
    *,
    scale: float | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike = 1.0,
    v_scale: ArrayLike | None = None,
    query_lengths: ArrayLike | None = None,
    value_size: int | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Attention of each sequence's last tokens to its keys and values, which lie in pages.

    The queries' own keys are already in the pages, and each query sees the keys up to its own.
    One that sees none gives zeros. What lies past a length, in the table or a page, is ignored.

    Args:
        q: `[b, heads, d]`, or `[b, t, heads, d]` for the last t tokens. With `query_lengths`,
            `[tokens, heads, d]`: the last tokens of all the sequences, end to end.
        k_pages: `[kv_heads, pages, page, d]`, in `q`'s dtype or fp8. `page` is a multiple of 8.
        v_pages: `[kv_heads, pages, page, e]`, in the same dtype. With None, the values are the
            keys' first `value_size` features, as in latent attention.
        table: `[b, n]`: each sequence's pages, in order. An entry outside the pool is clamped.
        lengths: `[b]`: how many keys each has; at most `n * page` count.
        scale: Multiplies the logits; by default `d ** -0.5`.
        local_window_size: How many keys before its own a query sees; or a pair, whose first counts.
            It may be traced, and is then taken to be at least zero.
        logits_soft_cap: As in `dot_product_attention`.
        sinks: As in `dot_product_attention`.
        k_scale: What stored keys are multiplied by: a scalar, or `[kv_heads]`.
        v_scale: The same for values. By default it is 1, or without `v_pages`, `k_scale`.
        query_lengths: `[b]`: how many of the tokens each sequence has. Spare tokens give zeros.
        value_size: See `v_pages`.
        backend: See `use_backend`.

    Returns:
        An array shaped like `q`, but for its last axis, `e`.
    """
    q, k = jnp.asarray(q), jnp.asarray(k_pages)
    fixed, traced = arguments.split(_CALL, q, scale, local_window_size, logits_soft_cap)
    if (fixed.left or 0) < 0:
        raise ValueError(
            f"{_CALL}: local_window_size is {local_window_size}; give one that is not negative."
        )
    is_size = isinstance(value_size, numbers.Integral) and 0 < int(value_size) <= q.shape[-1]
    if not (is_size if v_pages is None else value_size is None):
        raise ValueError(
            f"{_CALL}: value_size is {value_size!r}; give either v_pages, or v_pages=None and a "
            f"value_size from 1 to the keys' size, {q.shape[-1]}."
        )
    v_scale = k_scale if v_pages is None and v_scale is None else v_scale
    if isinstance(v_scale, numbers.Real) and v_scale == 1:  # XLA would launch a kernel to make it.
        v_scale = None
    if isinstance(k_scale, numbers.Real):  # The softmax applies a fixed scale for nothing.
        fixed, k_scale = fixed._replace(scale=fixed.scale * float(k_scale)), None  # pyright: ignore[reportAssignmentType]
    if "scale" in traced:
        k_scale = jnp.float32(traced["scale"]) * jnp.float32(1 if k_scale is None else k_scale)
    names = "v", "table", "lengths", "counts", "k_scale", "v_scale", "sinks", "left"
    given = v_pages, table, lengths, query_lengths, k_scale, v_scale, sinks, traced.get("left")
    arrays = {name: jnp.asarray(x) for name, x in zip(names, given, strict=True) if x is not None}
    return _paged(fixed, value_size and int(value_size), backend, q, k, arrays)


@_primitive.jit(static=3)
def _paged(
    fixed: Fixed, e: Any, backend: Backend | None, q: jax.Array, k: jax.Array, given: Any
) -> jax.Array:
    v, counts, sinks = given.get("v", k), given.get("counts"), given.get("sinks")
    _check(q, k, v)
    _check_places(q, given["table"], given["lengths"], counts)
    backend, e = _backends.resolve(_CALL, backend), e or v.shape[3]
    operations.check_head_sizes(_CALL, backend, k.shape[3], e)
    scales = {name: given[name] for name in ("k_scale", "v_scale") if name in given}
    if any(x.shape not in ((), k.shape[:1]) for x in scales.values()):
        raise ValueError(
            f"{_CALL}: k_scale and v_scale have shapes {[x.shape for x in scales.values()]}; "
            f"give scalars, or {k.shape[:1]}."
        )
    if sinks is not None and sinks.shape != q.shape[-2:-1]:
        raise ValueError(
            f"{_CALL}: sinks has shape {sinks.shape}; give one for each head, {q.shape[-2:-1]}."
        )
    has_one_token = q.ndim == 3 and counts is None
    arrays = {"q": q[:, None] if has_one_token else q, "k": k, **given}
    arrays |= {name: jnp.broadcast_to(jnp.float32(x), k.shape[:1]) for name, x in scales.items()}
    arrays |= {n: given[n].astype(jnp.int32) for n in ("table", "lengths", "counts") if n in given}
    arrays |= {} if sinks is None else {"sinks": sinks.astype(jnp.float32)}
    if "left" in given:
        arrays["left"] = jnp.broadcast_to(given["left"].clip(0), given["lengths"].shape)
    precision = numerics.canonical_precision(_CALL, None)
    operation = Paged(fixed, precision, tuple(arrays), e, k.shape[0] == 1, (q.dtype,))
    (out,) = _primitive.apply(backend, operation, *arrays.values())
    return out[:, 0] if has_one_token else out


def _check(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"{_CALL}: q, k_pages and v_pages have shapes {q.shape}, {k.shape} and {v.shape}"
    if k.ndim != 4 or v.shape[:-1] != k.shape[:-1] or k.shape[3] != q.shape[-1] or not k.size:
        raise ValueError(
            f"{shapes}; give [b, heads, d], and pools [kv_heads, pages, page, d] "
            "that are not empty."
        )
    if q.shape[-2] % k.shape[0]:
        raise ValueError(
            f"{shapes}; the {q.shape[-2]} query heads must be a multiple "
            f"of the {k.shape[0]} key heads."
        )
    if k.shape[2] % paging.PAGE_STEP:
        raise ValueError(
            f"{shapes}; a page of {k.shape[2]} must be a multiple of {paging.PAGE_STEP}."
        )
    if (
        k.dtype != v.dtype
        or k.dtype not in (q.dtype, *FP8)
        or not jnp.issubdtype(q.dtype, jnp.floating)
    ):
        raise ValueError(
            f"{_CALL}: q, k_pages and v_pages are {q.dtype}, {k.dtype} and {v.dtype}; "
            "both pools must have q's floating dtype, or both fp8."
        )


def _check_places(q: jax.Array, table: jax.Array, lengths: jax.Array, counts: Any) -> None:
    is_integer = counts is None or jnp.issubdtype(counts.dtype, jnp.integer)
    if counts is not None and not (q.ndim == 3 and counts.ndim == 1 and is_integer):
        raise ValueError(
            f"{_CALL}: query_lengths is {counts.dtype}{list(counts.shape)} and q has shape "
            f"{q.shape}; give integers [b], and q as [tokens, heads, d]."
        )
    b = (q if counts is None else counts).shape[0]
    are_integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (table, lengths))
    if not are_integers or not table.shape[:-1] == lengths.shape == (b,):
        raise ValueError(
            f"{_CALL}: table is {table.dtype}{list(table.shape)} and lengths is {lengths.dtype}"
            f"{list(lengths.shape)}; give integers [b, n] and [b], where b is {b}: "
            + (
                "q's first size, as there are no query_lengths."
                if counts is None
                else "one for each query length."
            )
        )


@dataclasses.dataclass(frozen=True)
class Paged(Operation):
    """`inputs` name its arrays, from `_LETTERS`; `counts` are the queries' lengths."""

    fixed: Fixed
    precision: Any
    inputs: tuple[str, ...]
    value_size: int
    shares_keys: bool
    dtypes: tuple[np.dtype, ...]

    name = _CALL

    def __post_init__(self) -> None:
        is_ragged = "counts" in self.inputs
        letters = *map(_LETTERS.__getitem__, self.inputs), "bthe"
        letters = (x.replace("bt", "t") if is_ragged else x for x in letters)
        letters = (x if self.shares_keys else x.replace("g", "h") for x in letters)
        *inputs, out = (tuple(map(ord, own)) for own in letters)
        whole = frozenset(map(ord, "tdpsen" + "g" * self.shares_keys + "b" * is_ragged))
        vars(self).update(signature=Signature(tuple(inputs), (out,), whole))

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        return [(*arrays[0].shape[:-1], self.value_size)]

    def unserved(self, *arrays: Any) -> str | None:
        if arrays[0].dtype == np.float32 and "counts" in self.inputs:
            return "no kernel serves float32 with query_lengths"
        size = max(arrays[0].shape[-1], self.value_size)
        if arrays[1].dtype in FP8 and "v" in self.inputs and isinstance(size, int) and size > 256:
            return "no kernel serves separate fp8 pools with heads larger than 256"
        reason = operations.unserved(arrays[0], self.value_size, self.precision)
        return _operands.unserved(arrays) or reason

    def _named(self, arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        given = dict(zip(self.inputs, arrays, strict=True))
        capacity, left = given["table"].shape[1] * given["k"].shape[2], self.fixed.left
        given["lengths"] = jnp.clip(given["lengths"], 0, capacity)
        return given | ({} if left is None else {"left": jnp.full_like(given["lengths"], left)})

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        given = self._named(arrays)
        q, lengths = given["q"], given["lengths"]
        tokens = jnp.arange(q.shape[-3], dtype=jnp.int32)
        if "counts" not in given:
            return [self._attended(given, lengths[:, None] - len(tokens) + tokens)]

        def sequence(out: jax.Array, own: Any) -> tuple[jax.Array, None]:
            is_own = (tokens >= own["start"]) & (tokens < own["stop"])
            places = jnp.where(is_own, own["lengths"] - own["stop"] + tokens, -1)
            own = given | {name: x[None] for name, x in (own | {"q": q}).items()}
            return jnp.where(is_own[:, None, None], self._attended(own, places[None])[0], out), None

        stops = groups.stops(given["counts"], len(tokens))
        each = {name: x for name, x in given.items() if name in ("table", "lengths", "left")}
        each |= {"start": jnp.pad(stops, (1, 0))[:-1], "stop": stops}
        return [lax.scan(sequence, jnp.zeros(self.shapes(arrays)[0], q.dtype), each)[0]]

    def _attended(self, given: Mapping[str, jax.Array], places: jax.Array) -> jax.Array:
        """For queries `[b, t, heads, d]` that stand at `places`, `[b, t]`, in their sequences."""
        q, k, table, cap = given["q"], given["k"], given["table"], self.fixed.cap
        (b, t, heads, d), (count, _, page, _) = q.shape, k.shape
        behind = places[..., None] - jnp.arange(capacity := table.shape[1] * page, dtype=jnp.int32)
        seen = (behind >= 0) & (behind <= given["left"][:, None, None] if "left" in given else True)

        def gathered(pool: jax.Array) -> jax.Array:
            x = jnp.take(pool, table, 1, mode="clip").astype(q.dtype)
            return jnp.where(seen.any(1)[..., None], x.reshape(count, b, capacity, x.shape[4]), 0)

        k, wide = gathered(k), jnp.promote_types(q.dtype, "float32")
        v = gathered(given["v"]) if "v" in given else k[..., : self.value_size]
        options = {"precision": self.precision, "preferred_element_type": wide}
        q = q.reshape(b, t, count, heads // count, d)
        k_scale, v_scale, sink = (
            given[name].reshape(1, 1, count, -1, 1).astype(wide) if name in given else usual
            for name, usual in (("k_scale", 1), ("v_scale", 1), ("sinks", -jnp.inf))
        )
        logits = jnp.einsum("btgrd,gbsd->btgrs", q, k, **options) * (self.fixed.scale * k_scale)
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        weights, *_ = reference.softmax(jnp.where(seen[:, :, None, None], logits, -jnp.inf), sink)
        out = jnp.einsum("btgrs,gbse->btgre", weights.astype(q.dtype), v, **options)
        return (out * v_scale).reshape(b, t, heads, self.value_size).astype(q.dtype)

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        given = self._named(arrays)
        if not given["q"].size or not given["table"].size:
            return [jnp.zeros(self.shapes(arrays)[0], self.dtypes[0])]
        cache = Cache(target, self.fixed, self.value_size, given)
        return [cache.attend(given["q"], given.get("counts"))]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return self.each_in_turn(apply, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), self.plain_tangents(arrays, tangents)
