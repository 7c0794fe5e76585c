"""`dot_product_attention`."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._attention import operations
from jtile._backends import Backend
from jtile._products import numerics
from pallas_kernels.attention.logits import Rules
from pallas_kernels.attention.softmax import LOG2E

_CALL = "dot_product_attention"
_FARTHEST = 2**30  # A window at least this wide has no edge.


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    deterministic: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, in memory linear in length.

    One thing differs: a query that sees no key gives zeros, and zero gradients, not an average.

    Args:
        query: `[b, t, heads, d]`. The batch axis may be left out of every argument.
        key: `[b, s, kv_heads, d]`, where `kv_heads` divides `heads`.
        value: `[b, s, kv_heads, e]`. Heads larger than 256 are left to XLA.
        bias: Added to the logits. It broadcasts to `[b, heads, t, s]`.
        mask: True where a query sees a key. It broadcasts likewise. Padding that it hides at
            either end of a sequence is ignored, whatever it holds.
        scale: Multiplies the logits; by default `d ** -0.5`. It may be traced.
        is_causal: Whether query i sees only the keys up to i.
        query_seq_lengths: `[b]`. Later queries give zeros, whatever they hold.
        key_value_seq_lengths: `[b]`. Later keys and values are ignored, whatever they hold.
        local_window_size: How many keys before and after its own place a query sees. They may
            be traced.
        implementation: Taken for `jax.nn`'s sake. "xla" means `backend="xla"`.
        return_residual: Also returns each query's log-sum-exp `[b, t, heads]`, with no gradient.
        segment_ids: `[b, t]`, or a pair `[b, t]` and `[b, s]`. A query sees only its own segment.
        logits_soft_cap: Scaled logits become `cap * tanh(logits / cap)`, before the bias.
        sinks: `[heads]`: the logit of one more key for each head, whose value is zero.
        dropout_rate: The share of weights that are dropped. All backends drop the same ones.
        dropout_rng: The key for that; or keys that broadcast to `[b, heads]`, one for each
            pattern of dropped weights.
        deterministic: Makes the queries' gradient, like all else, the same bits on every run.
            Unlike Flax's argument of this name, it leaves dropout on.
        backend: See `use_backend`.

    Returns:
        `[b, t, heads, e]`.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"{_CALL}: unknown implementation {implementation!r}; choose with backend=."
        )
    if not isinstance(dropout_rate, numbers.Real) or not 0 <= dropout_rate < 1:
        raise ValueError(
            f"{_CALL}: dropout_rate is {dropout_rate!r}; give a number from 0 up to 1."
        )
    if dropout_rate and getattr(dropout_rng, "dtype", None) is None:
        raise ValueError(f"{_CALL}: dropout needs a key; pass dropout_rng=jax.random.key(seed).")
    if isinstance(is_causal, jax.core.Tracer):
        raise TypeError(
            f"{_CALL}: is_causal is traced; make it static, or trace local_window_size instead."
        )
    query = jnp.asarray(query)
    names = ("k", "v", "bias", "mask", "sinks", "q_lengths", "kv_lengths")
    given = (key, value, bias, mask, sinks, query_seq_lengths, key_value_seq_lengths)
    arrays = {name: jnp.asarray(x) for name, x in zip(names, given, strict=True) if x is not None}
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        if len(pair) != 2 or any(ids is None for ids in pair):
            raise ValueError(
                f"{_CALL}: segment_ids is a tuple; give ids for both queries and keys."
            )
        arrays["q_segments"], arrays["kv_segments"] = map(jnp.asarray, pair)
    rules, traced = rules_of(_CALL, query, scale, local_window_size, logits_soft_cap)
    right = min(0, rules.right or 0) if is_causal else rules.right
    if is_causal and "right" in traced:
        traced["right"] = jnp.minimum(traced["right"], 0)
    rules = dataclasses.replace(rules, right=right, dropout=float(dropout_rate))
    backend = backend or ("xla" if implementation == "xla" else None)
    rng = dropout_rng if dropout_rate else None
    return _attend(rules, backend, return_residual, deterministic, query, arrays, traced, rng)


def _is_side(n: Any) -> bool:
    if isinstance(n, jax.Array | np.ndarray):
        return not n.ndim and jnp.issubdtype(n.dtype, jnp.integer)
    return isinstance(n, numbers.Integral | None)


def rules_of(
    call: str, query: Any, scale: Any, window: Any, soft_cap: Any
) -> tuple[Rules, dict[str, jax.Array]]:
    """The options that both kinds of attention have: the static ones, and the rest by name."""
    is_pair = isinstance(window, tuple | list) or getattr(window, "ndim", 0) == 1
    sides: Any = tuple(window) if is_pair else (window,) * 2
    if len(sides) != 2 or not all(map(_is_side, sides)):
        raise ValueError(
            f"{call}: local_window_size is {window!r}; give an integer, or a pair "
            "(left, right) of them."
        )
    if np.ndim(scale):
        raise ValueError(f"{call}: scale has shape {np.shape(scale)}; give one number.")
    if isinstance(scale, str):
        raise TypeError(f"{call}: scale is {scale!r}; give a number, or None.")
    if soft_cap is not None and not (
        isinstance(soft_cap, numbers.Real) and 0 < float(soft_cap) < math.inf
    ):
        raise ValueError(
            f"{call}: logits_soft_cap is {soft_cap!r}; give a finite positive number that is "
            "not traced, or None."
        )
    if query.ndim not in (3, 4):
        raise ValueError(f"{call}: the query has shape {query.shape}; give it three or four axes.")
    static, traced = {}, {}
    for name, n in zip(("left", "right"), sides, strict=True):
        if isinstance(n, jax.Array):
            wide = n if n.dtype.itemsize >= 4 else n.astype(jnp.int32)
            traced[name] = jnp.minimum(wide, _FARTHEST).astype(jnp.int32).clip(-_FARTHEST)
        elif n is not None and n < _FARTHEST:
            static[name] = max(int(n), -_FARTHEST)
    if isinstance(scale, jax.Array):
        traced["scale"], scale = scale, 1.0
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    cap = None if soft_cap is None else float(soft_cap)
    return Rules(float(scale), soft_cap=cap, **static), traced


@_primitive.jit(static=4)
def _attend(
    rules: Rules,
    backend: Backend | None,
    residual: bool,
    deterministic: bool,
    q: jax.Array,
    given: Any,
    traced: Any,
    rng: Any,
) -> Any:
    is_single, given, traced = q.ndim == 3, dict(given), dict(traced)
    q, k, v = (x[None] if x.ndim == 3 else x for x in (q, given.pop("k"), given.pop("v")))
    _check(q, k, v)
    backend = _backends.resolve(_CALL, backend)
    operations.check_head_sizes(_CALL, backend, k.shape[3], v.shape[3])
    sizes = dict(zip("bth", q.shape, strict=False), s=k.shape[1])
    arrays, broadcast = {"q": q, "k": k, "v": v}, {}
    for name, x in given.items():
        if name in ("bias", "mask"):
            arrays[name], broadcast[name] = _squeezed(name, x, sizes)
        else:
            arrays[name] = _option(name, x, sizes)
    if rng is not None:
        arrays["seeds"] = _seeds(rng, (sizes["b"], sizes["h"]))
    if "scale" in traced:
        arrays["q"], traced["scale"] = _signed(q, traced["scale"])
    arrays |= {name: jnp.broadcast_to(x, q.shape[:1]) for name, x in traced.items()}
    operation = operations.Attention(
        rules,
        numerics.canonical_precision(_CALL, None),
        tuple(arrays),
        tuple(broadcast.items()),
        k.shape[2] == 1,
        deterministic,
        (q.dtype, np.dtype(np.float32), np.dtype(np.float32)),
        ("out", "lse", "peak"),
        saves=residual,
    )
    out, lse, peak = _primitive.apply(backend, operation, *arrays.values())
    if "bias" not in arrays:
        peak *= rules.pending(jnp.float32(traced["scale"]) if "scale" in traced else rules.scale)
    lse = lax.stop_gradient((lse / LOG2E + peak).swapaxes(1, 2)).astype(q.dtype)
    out, lse = (out[0], lse[0]) if is_single else (out, lse)
    return (out, lse) if residual else out


def _signed(q: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits a traced scale into its size, for the kernel, and its sign, which goes into `q`.

    Multiplying by a sign rounds nothing. The scale's derivative goes the same way, through `q`.
    """
    scale = scale.astype(jnp.float64 if q.dtype == np.float64 else jnp.float32)
    fixed = lax.stop_gradient(scale)
    size = jnp.where(fixed == 0, 1, jnp.abs(fixed))
    sign = jnp.sign(fixed) + (scale - fixed) / size
    is_finite = jnp.isfinite(q)  # Padding need not be, and must not reach the scale's gradient.
    signed = (jnp.where(is_finite, q, 0).astype(scale.dtype) * sign).astype(q.dtype)
    return jnp.where(is_finite, signed, q), size


def _seeds(rng: jax.Array, shape: tuple[int, int]) -> jax.Array:
    is_typed = jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)
    keys = rng if is_typed else jax.random.wrap_key_data(rng)
    if keys.ndim > 2 or any(
        n not in (1, size) for n, size in zip(keys.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{_CALL}: dropout_rng has {keys.shape} keys; "
            f"give one, or some that broadcast to {shape}."
        )
    draw = functools.partial(jax.random.bits, dtype=jnp.uint32)
    bits = jax.vmap(draw)(keys.reshape(-1)).reshape(keys.shape) if keys.ndim else draw(keys, shape)
    return jnp.broadcast_to(bits, shape).astype(jnp.int32)


def _check(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"{_CALL}: query, key and value have shapes {q.shape}, {k.shape} and {v.shape}"
    if (
        k.ndim != 4
        or v.shape[:-1] != k.shape[:-1]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
    ):
        raise ValueError(
            f"{shapes}; give [b, t, heads, d], [b, s, kv_heads, d] and [b, s, kv_heads, e]."
        )
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"{shapes}; the {q.shape[2]} query heads must be a multiple "
            f"of the {k.shape[2]} key heads."
        )
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise ValueError(
            f"{_CALL}: query, key and value are {q.dtype}, {k.dtype} and {v.dtype}; "
            "cast them to one floating dtype."
        )


def _squeezed(name: str, x: jax.Array, sizes: dict[str, int]) -> tuple[jax.Array, str]:
    """A bias or a mask without the axes that it broadcasts, and the letters of the rest."""
    pairs = list(zip("bhts"[max(0, 4 - x.ndim) :], x.shape, strict=False))
    if x.ndim > 4 or any(n not in (1, sizes[letter]) for letter, n in pairs):
        raise ValueError(
            f"{_CALL}: {name} has shape {x.shape}; it must broadcast to [b, heads, t, s], "
            f"which is {tuple(map(sizes.get, 'bhts'))}."
        )
    if name == "mask" and x.dtype != bool:
        raise ValueError(f"{_CALL}: mask is {x.dtype}; give booleans, or pass it as bias.")
    is_plain = name == "mask" or (
        jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize in (2, 4)
    )
    x = x if is_plain else x.astype(jnp.float32)
    return x.squeeze(), "".join(letter for letter, n in pairs if n != 1)


def _option(name: str, x: jax.Array, sizes: dict[str, int]) -> jax.Array:
    letters = operations.LETTERS[name]
    shape, is_float = tuple(map(sizes.get, letters)), name == "sinks"
    x = x[None] if letters[0] == "b" and x.ndim < len(shape) else x
    if x.shape != shape or not (is_float or jnp.issubdtype(x.dtype, jnp.integer)):
        public = {
            "q_lengths": "query_seq_lengths",
            "kv_lengths": "key_value_seq_lengths",
            "sinks": name,
        }
        raise ValueError(
            f"{_CALL}: {public.get(name, 'segment_ids')} is {x.dtype}{list(x.shape)}; "
            f"give {'floats' if is_float else 'integers'} of shape {shape}"
            + (", or a tuple of two for queries and keys." if "segments" in name else ".")
        )
    return x.astype(jnp.float32 if is_float else jnp.int32)
