"""Attention in plain JAX. Long sequences go a chunk of queries at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import masks, scores
from pallas_kernels.attention.axes import M, N
from pallas_kernels.attention.options import Operand, Options
from pallas_kernels.attention.softmax import LOG2E

_CHUNK = 1024


def _same(x: jax.Array) -> jax.Array:
    return x


@dataclasses.dataclass(frozen=True)
class Indexed:
    """A plain array, read as a kernel reads a table. What is read goes through `then`."""

    array: jax.Array
    then: Callable[[jax.Array], jax.Array] = _same

    def __getitem__(self, index: Any) -> jax.Array:
        table = jnp.atleast_1d(self.array)
        if jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize < 4:
            table = table.astype(jnp.float32)  # Its gradient is a long sum.
        return self.then(table.at[index].get(mode="clip"))


def on_arrays(
    options: Options, arrays: Mapping[str, Any], rows: Any = None, then: Any = _same
) -> Options:
    """The options bound to arrays that broadcast over `[b, h, t, s]`; or over some `rows` of t."""

    def value(operand: Operand) -> Any:
        x, letters = arrays[operand.name], operand.letters
        if operand.kind == "table":
            return Indexed(x, then)
        if rows is not None and "t" in letters:
            x = jnp.take(x, rows, letters.index("t"), mode="clip")
        axes = zip("bhts", "bhRC", strict=True)  # A row or column of tiles stands for t or s.
        x = jnp.expand_dims(x, [n for n, own in enumerate(axes) if not set(own) & set(letters)])
        return x if operand.kind == "scalar" else lambda: then(x)

    return options.bound(value)


def attention(
    options: Options, precision: Any, arrays: Mapping[str, jax.Array]
) -> tuple[jax.Array, ...]:
    """The output; and each query's log-total in base 2, and its peak in base e."""
    bound, length = on_arrays(options, arrays), arrays["q"].shape[1]
    sides = (("q", M), ("k", N), ("v", N))
    q, k, v = (_less_padding(bound, axis, arrays[name]) for name, axis in sides)
    if not isinstance(length, int) or length <= _CHUNK:
        return _chunk(
            functools.partial(on_arrays, options, arrays, None),
            precision,
            q,
            k,
            v,
            jnp.arange(length, dtype=jnp.int32),
        )

    @jax.checkpoint
    def some(rows: jax.Array) -> tuple[jax.Array, ...]:
        own = functools.partial(on_arrays, options, arrays, rows)
        return _chunk(own, precision, jnp.take(q, rows, 1, mode="clip"), k, v, rows)

    rows = jnp.arange(length + -length % _CHUNK, dtype=jnp.int32).reshape(-1, _CHUNK)
    out, *rest = lax.map(some, jnp.minimum(rows, length - 1))
    rest = [lax.collapse(jnp.moveaxis(x, 0, 2), 2)[..., :length] for x in rest]
    return lax.collapse(jnp.moveaxis(out, 0, 1), 1, 3)[:, :length], *rest


def row_factor(options: Options, arrays: Mapping[str, Any]) -> Any:
    """What takes a row's `peak`, `[b, h, t]`, to base 2."""
    factor = options.factor
    factor = arrays[factor.name][:, None, None] if isinstance(factor, Operand) else factor
    return LOG2E * (1.0 if factor is None else factor)


def relative(piece: Mapping[str, jax.Array], peak: jax.Array, factor: Any) -> jax.Array:
    """The `lse` of some of the keys, if their `peak` were another."""
    moved = piece["lse"] + (piece["peak"] - peak) * factor
    return jnp.where(piece["lse"] > -jnp.inf, moved, -jnp.inf)


def is_live(options: Options, axis: Any, size: int) -> Any:
    """`[b, size]`, or what broadcasts to it: which queries or keys are not padding."""
    places, live = jnp.arange(size, dtype=jnp.int32)[None], jnp.ones((1, 1), bool)
    for mask in options.masks:
        if ends := mask.padding(axis):
            start, stop = (jnp.reshape(end, (-1, 1)) for end in ends)
            live &= (places >= start) & (places < stop)
        if isinstance(mask, masks.Dense):
            live &= mask.values().any((1, 3 if axis == M else 2))
    return live


def _less_padding(options: Options, axis: Any, x: jax.Array) -> jax.Array:
    """Padding need not hold numbers."""
    has_any = any(isinstance(mask, masks.Dense | masks.Extent) for mask in options.masks)
    return jnp.where(is_live(options, axis, x.shape[1])[..., None, None], x, 0) if has_any else x


def _chunk(
    bind: Callable[..., Options],
    precision: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rows: jax.Array,
) -> tuple[jax.Array, ...]:
    (b, t, heads, d), (_, s, groups, e) = q.shape, v.shape
    wide, each = jnp.promote_types(q.dtype, jnp.float32), heads // groups
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=wide)
    products = product("btgrd,bsgd->bgrts", q.reshape(b, t, groups, each, d), k)
    products = products.reshape(b, heads, t, s)
    i, j = rows[None, None, :, None], jnp.arange(s, dtype=jnp.int32)[None, None, None]
    seen = (options := bind()).sees(i, j)

    def guarded(x: jax.Array) -> jax.Array:
        """A function may have no derivative where it is masked, and must then spoil no other."""
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return jnp.where(seen, x, lax.stop_gradient(x)) if is_float else x

    if any(isinstance(score, scores.Function) for score in options.scores):
        options, products = bind(guarded), guarded(products)
    *_, (logits, factor) = options.logits(products, i, j)
    logits = jnp.where(seen, logits * jnp.asarray(factor, wide), -jnp.inf)
    weights, *rest = softmax(
        logits, -jnp.inf if options.sink is None else options.sink.astype(wide)
    )
    weights = options.dropout(weights, i, j) if options.dropout else weights
    out = product("bgrts,bsge->btgre", weights.astype(v.dtype).reshape(b, groups, each, t, s), v)
    return out.reshape(b, t, heads, e).astype(q.dtype), *(
        x[..., 0].astype(jnp.float32) for x in rest
    )


def softmax(logits: jax.Array, sink: Any) -> tuple[jax.Array, ...]:
    """Weights along the last axis, zero if all are masked; their base-2 log-total; the peak."""
    peak = lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True, initial=-jnp.inf), sink))
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    # A compiler may fuse this with the scaling, and skip the rounding that the peak has had.
    below = logits - shift
    weights = jnp.exp(below - lax.stop_gradient(jnp.where(logits == shift, below, 0)))
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink - shift)
    safe = jnp.where(total == 0, 1, total)
    return weights / safe, jnp.where(total == 0, -jnp.inf, jnp.log2(safe)), shift
