"""`paged_attention`: one kernel attends to the pieces of each sequence, and one merges them."""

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
from jtile._attention import dense, operations, reference, tilings
from jtile._backends import Backend
from jtile._operations import Apply, Operation, Signature
from jtile._products import numerics
from jtile._targets import Target
from pallas_kernels.attention import paged as kernels
from pallas_kernels.attention import softmax
from pallas_kernels.attention.logits import B, E, M, N, Rules
from pallas_kernels.attention.paged import P
from pallas_kernels.mapreduce import Input, Result, mapreduce
from pallas_kernels.space.indices import cdiv
from pallas_kernels.tile import Kernel, Levels, paging

_CALL = "paged_attention"
_FP8 = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
_PIECE = 3072  # Keys. Shorter pieces balance better, but each has a start and an end to pay for.
_MAX_ROUNDS = 8
_WORKSPACE_BYTES = 32 * 2**20


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    table: ArrayLike,
    lengths: ArrayLike,
    *,
    scale: float | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike = 1.0,
    v_scale: ArrayLike = 1.0,
    backend: Backend | None = None,
) -> jax.Array:
    """Attention of each sequence's last tokens to its keys and values, which lie in pages.

    The queries' own keys are already in the pages, and each query sees the keys up to its own.
    One that sees none gives zeros. What lies past a length, in the table or a page, is ignored.

    Args:
        q: `[b, heads, d]`, or `[b, t, heads, d]` for the last t tokens.
        k_pages: `[kv_heads, pages, page, d]`, in `q`'s dtype or fp8. `page` is a multiple of 8.
        v_pages: `[kv_heads, pages, page, e]`, in the same dtype.
        table: `[b, n]`: each sequence's pages, in order. An entry outside the pool is clamped.
        lengths: `[b]`: how many keys each has; at most `n * page` count.
        scale: Multiplies the logits; by default `d ** -0.5`.
        local_window_size: How many keys before its own a query sees; or a pair, whose first counts.
            It may be traced, and is then taken to be at least zero.
        logits_soft_cap: As in `dot_product_attention`.
        sinks: As in `dot_product_attention`.
        k_scale: What stored keys are multiplied by: a scalar, or `[kv_heads]`.
        v_scale: The same for values.
        backend: See `use_backend`.

    Returns:
        An array shaped like `q`, but for its last axis, `e`.
    """
    q, k_scale, v_scale = (jnp.asarray(x) for x in (q, k_scale, v_scale))
    rules, traced = dense.rules_of(_CALL, q, scale, local_window_size, logits_soft_cap)
    k_scale = jnp.float32(k_scale) * jnp.float32(traced["scale"]) if "scale" in traced else k_scale
    if (rules.left or 0) < 0:
        raise ValueError(
            f"{_CALL}: local_window_size is {local_window_size}; give one that is not negative."
        )
    arrays = (jnp.asarray(x) for x in (k_pages, v_pages, table, lengths))
    sinks = None if sinks is None else jnp.asarray(sinks)
    return _paged(rules, backend, q, *arrays, sinks, traced.get("left"), k_scale, v_scale)


@_primitive.jit(static=2)
def _paged(rules: Rules, backend: Backend | None, q: jax.Array, *arrays: Any) -> jax.Array:
    k, v, table, lengths, sinks, left, *scales = arrays
    _check(q, k, v, table, lengths)
    backend = _backends.resolve(_CALL, backend)
    operations.check_head_sizes(_CALL, backend, k.shape[3], v.shape[3])
    if any(jnp.shape(x) not in ((), k.shape[:1]) for x in scales):
        raise ValueError(
            f"{_CALL}: k_scale and v_scale have shapes {[jnp.shape(x) for x in scales]}; "
            f"give scalars, or {k.shape[:1]}."
        )
    if sinks is not None and sinks.shape != q.shape[-2:-1]:
        raise ValueError(
            f"{_CALL}: sinks has shape {sinks.shape}; give one for each head, {q.shape[-2:-1]}."
        )
    scales = [jnp.broadcast_to(jnp.float32(x), k.shape[:1]) for x in scales]
    operation = Paged(
        rules,
        numerics.canonical_precision(_CALL, None),
        k.shape[0] == 1,
        sinks is not None,
        left is not None,
        (q.dtype,),
    )
    scales += [] if sinks is None else [sinks.astype(jnp.float32)]
    scales += [] if left is None else [jnp.broadcast_to(left.clip(0), lengths.shape)]
    tokens = q if q.ndim == 4 else q[:, None]
    places = (x.astype(jnp.int32) for x in (table, lengths))
    (out,) = _primitive.apply(backend, operation, tokens, k, v, *places, *scales)
    return out if q.ndim == 4 else out[:, 0]


def _check(q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array, lengths: jax.Array) -> None:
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
        or k.dtype not in (q.dtype, *_FP8)
        or not jnp.issubdtype(q.dtype, jnp.floating)
    ):
        raise ValueError(
            f"{_CALL}: q, k_pages and v_pages are {q.dtype}, {k.dtype} and {v.dtype}; "
            "both pools must have q's floating dtype, or both fp8."
        )
    are_integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (table, lengths))
    if not are_integers or not table.shape[:-1] == lengths.shape == q.shape[:1]:
        raise ValueError(
            f"{_CALL}: table is {table.dtype}{list(table.shape)} and lengths is {lengths.dtype}"
            f"{list(lengths.shape)}; give integers [b, n] and [b], where b is {q.shape[0]}."
        )


@dataclasses.dataclass(frozen=True)
class Paged(Operation):
    """Takes the queries, pools, table, lengths and scales; then any sinks, and a traced window."""

    rules: Rules
    precision: Any
    shares_keys: bool
    has_sinks: bool
    has_traced_window: bool
    dtypes: tuple[np.dtype, ...]

    name = _CALL

    def __post_init__(self) -> None:
        g = "g" if self.shares_keys else "h"
        options = "h" * self.has_sinks + "b" * self.has_traced_window
        letters = "bthd", f"{g}psd", f"{g}pse", "bn", "b", g, g, *options, "bthe"
        *inputs, out = (tuple(map(ord, own)) for own in letters)
        whole = frozenset(map(ord, "tdpsen" + "g" * self.shares_keys))
        vars(self).update(signature=Signature(tuple(inputs), (out,), whole))

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        return [(*arrays[0].shape[:3], arrays[2].shape[3])]

    def unserved(self, *arrays: Any) -> str | None:
        return operations.unserved(arrays[0], arrays[2], self.precision)

    def _options(self, arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], jax.Array | None]:
        """The sinks if there are any, and for each sequence how far back any window reaches."""
        sinks, left = list(arrays[7 : 7 + self.has_sinks]), self.rules.left
        if self.has_traced_window:
            return sinks, arrays[-1]
        return sinks, None if left is None else jnp.full_like(arrays[4], left)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (q, k, v, table, lengths, k_scale, v_scale), (sinks, left) = (
            arrays[:7],
            self._options(arrays),
        )
        (b, t, heads, d), (groups, _, page, e), rules = q.shape, v.shape, self.rules
        capacity = table.shape[1] * page
        tokens, keys = (lax.broadcasted_iota(jnp.int32, (1, t, capacity), dim) for dim in (1, 2))
        behind = jnp.clip(lengths, 0, capacity)[:, None, None] - t + tokens - keys
        seen = (behind >= 0) & (True if left is None else behind <= left[:, None, None])
        k, v = (
            jnp.take(x, table, 1, mode="clip")
            .astype(q.dtype)
            .reshape(groups, b, capacity, x.shape[3])
            for x in (k, v)
        )
        k, v = (jnp.where(seen.any(1)[..., None], x, 0) for x in (k, v))
        options = {
            "precision": self.precision,
            "preferred_element_type": jnp.promote_types(q.dtype, "float32"),
        }
        logits = jnp.einsum(
            "btgrd,gbsd->btgrs", q.reshape(b, t, groups, heads // groups, d), k, **options
        )
        k_scale, v_scale, *sinks = (
            x.reshape(1, 1, groups, x.size // groups, 1).astype(logits.dtype)
            for x in (k_scale, v_scale, *sinks)
        )
        logits *= rules.scale * k_scale
        logits = rules.soft_cap * jnp.tanh(logits / rules.soft_cap) if rules.soft_cap else logits
        weights, *_ = reference.softmax(
            jnp.where(seen[:, :, None, None], logits, -jnp.inf),
            sinks[0] if sinks else -jnp.inf,
        )
        out = jnp.einsum("btgrs,gbse->btgre", weights.astype(q.dtype), v, **options)
        return [(out * v_scale).reshape(b, t, heads, e).astype(q.dtype)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (q, k, v, table, lengths, k_scale, v_scale), (sinks, left) = (
            arrays[:7],
            self._options(arrays),
        )
        if not q.size or not table.size:
            return [jnp.zeros(self.shapes(arrays)[0], q.dtype)]
        (b, t, heads, d), (groups, _, page, e) = q.shape, v.shape
        rows, capacity = t * heads // groups, table.shape[1] * page
        levels, merging = tilings.levels_for_pages(d, e, k.dtype.itemsize, target)
        seen = capacity if self.rules.left is None else min(capacity, self.rules.left + t)
        # The GPU takes whole rounds of pieces, whose length is chosen at run time to make so many.
        each = max(1, target.device.sms // (groups * cdiv(rows, 64)))
        rounds = min(max(1, b * seen // (each * _PIECE)), _MAX_ROUNDS)
        count = target.device.sms * rounds // (groups * cdiv(rows, 64))
        count = max(1, min(count, cdiv(b * seen, 256), _WORKSPACE_BYTES // (t * heads * e * 4)))
        pieces, bounds = _pieces(jnp.clip(lengths, 0, capacity), left, t, count, levels.tile[N])
        # fp8 widens to float16 in one instruction.
        queries = q.astype(jnp.float16) if k.dtype in _FP8 else q
        queries = queries.reshape(b, t, groups, -1, d).swapaxes(1, 2).reshape(b, groups, rows, d)
        parts, *rest = target.launch(
            kernels.paged(levels, heads // groups, self.rules.soft_cap, left is not None),
            (pieces, table, bounds, k_scale * self.rules.scale, queries, k, v),
            out=jax.ShapeDtypeStruct((count + b, groups, rows, e), jnp.float32),
            peak=jnp.float32,
            total=jnp.float32,
        )
        parts, rest = parts.reshape(count + b, -1, e), [x.reshape(count + b, -1) for x in rest]
        sinks = [jnp.repeat(x.reshape(groups, -1), t, 0).ravel() for x in sinks]
        (out,) = target.launch(
            _merge(merging, self.has_sinks),
            (bounds, *rest, parts, jnp.repeat(v_scale, rows), *sinks),
            out=jax.ShapeDtypeStruct((b, groups * rows, e), q.dtype),
        )
        return [out.reshape(b, groups, t, -1, e).swapaxes(1, 2).reshape(b, t, heads, e)]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return self.each_in_turn(apply, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), self.plain_tangents(arrays, tangents)


def _merge(levels: Levels, has_sinks: bool) -> Kernel:
    """Folds each sequence's pieces in order, and then applies each row's scale and any sink."""
    rows = ("scales", "sinks")[: 1 + has_sinks]
    axes = {"peaks": (P, M), "totals": (P, M), "parts": (P, M, E)} | dict.fromkeys(rows, (M,))
    inputs = {name: Input(own) for name, own in axes.items()}
    out = Result(("out",), (B, M, E), softmax.PARTIAL, jnp.float32, softmax.finished, rows)
    kernel = mapreduce(levels, {}, (M, E), (P,), inputs, [out], lambda *x: [tuple(x[2])], B)
    return dataclasses.replace(kernel, name="paged_merge")


def _pieces(
    lengths: jax.Array, left: jax.Array | None, t: int, count: int, step: int
) -> tuple[jax.Array, jax.Array]:
    """How many pieces each sequence has, of about `count` in all, and the kernels' bounds."""
    first = jnp.zeros_like(lengths)
    if left is not None:
        first = jnp.maximum(lengths - t - left, 0) // step * step
    steps = cdiv(lengths - first, step)
    pieces = cdiv(steps, jnp.maximum(cdiv(steps.sum(dtype=jnp.int32), count), 2))
    keys = cdiv(steps, jnp.maximum(pieces, 1)) * step
    # A running sum, in a form that XLA fuses with the rest.
    is_earlier = jnp.tri(len(pieces), k=-1, dtype=bool)
    before = jnp.where(is_earlier, pieces[None], 0).sum(1, dtype=jnp.int32)
    columns = [before, before + pieces, lengths, first, keys, *([] if left is None else [left])]
    return pieces, jnp.stack(columns, 1)
