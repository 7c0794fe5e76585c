"""`dot_product_attention`."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._attention import arguments, block_masks, mods, operations
from jtile._attention.arguments import Collector
from jtile._attention.block_masks import BlockMask
from jtile._backends import Backend
from jtile._operations import own_arithmetic
from jtile._products import numerics
from pallas_kernels.attention import masks, scores
from pallas_kernels.attention.axes import M, N
from pallas_kernels.attention.options import Dropout, Options
from pallas_kernels.attention.softmax import LOG2E

_CALL = "dot_product_attention"


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | BlockMask | None = None,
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
    mask_mod: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, in memory linear in length.

    One thing differs: a query that sees no key gives zeros, and zero gradients, not an average.

    Args:
        query: `[b, t, heads, d]`. The batch axis may be left out of every argument.
        key: `[b, s, kv_heads, d]`, where `kv_heads` divides `heads`.
        value: `[b, s, kv_heads, e]`. For heads larger than 256, derivatives are left to XLA.
        bias: Added to the logits. It broadcasts to `[b, heads, t, s]`.
        mask: True where a query sees a key. It broadcasts likewise. Padding that it hides at
            either end of a sequence is ignored, whatever it holds. Or a `block_mask`.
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
        mask_mod: `mask_mod(b, h, i, j)` is whether query i sees key j, in sequence b and query head
            h. It is elementwise JAX code on int32 scalars, and may index arrays that it closes
            over. Each call finds its tiles again; `block_mask` does that once.
        score_mod: `score_mod(score, b, h, i, j)` is a like function that gives a new logit. It
            comes after the bias and before the masks. Float arrays that it reads get gradients.
        return_lse: Also returns each query's log-sum-exp `[b, t, heads]`, last, in float32 and
            with a gradient.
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
    if isinstance(bias, BlockMask):
        raise TypeError(f"{_CALL}: bias, the fourth argument, is a block mask; pass it as mask=.")
    query, key = jnp.asarray(query), jnp.asarray(key)
    names = ("v", "bias", "sinks", "q_lengths", "kv_lengths")
    given = (value, bias, sinks, query_seq_lengths, key_value_seq_lengths)
    arrays: dict[str, Any] = {"k": key, "rng": dropout_rng if dropout_rate else None}
    arrays |= {n: None if x is None else jnp.asarray(x) for n, x in zip(names, given, strict=True)}
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        if len(pair) != 2 or any(ids is None for ids in pair):
            raise ValueError(
                f"{_CALL}: segment_ids is a tuple; give ids for both queries and keys."
            )
        arrays["segments"] = tuple(map(jnp.asarray, pair))
    fixed, traced = arguments.split(_CALL, query, scale, local_window_size, logits_soft_cap)
    if is_causal and "right" in traced:
        traced["right"] = jnp.minimum(traced["right"], 0)
    fixed = fixed._replace(right=min(0, fixed.right or 0)) if is_causal else fixed
    backend = backend or ("xla" if implementation == "xla" else None)
    blocks = [mask] if isinstance(mask, BlockMask) else []
    arrays["mask"] = None if mask is None or blocks else _dense(mask)
    if mask_mod is not None and key.ndim >= 3:
        sizes = (1, *query.shape)[-4], query.shape[-2], query.shape[-3], key.shape[-3]
        blocks.append(block_masks.made(_CALL, mask_mod, sizes, backend))
    mod, wide = None, jnp.float64 if query.dtype == np.float64 else jnp.float32
    if score_mod is not None:
        mod, arrays["tables"] = mods.trace(_CALL, "score_mod", score_mod, wide)
    returns = bool(return_residual), bool(return_lse)
    call = _Call(fixed, mod, float(dropout_rate), backend, deterministic, *returns)
    given = {name: x for name, x in arrays.items() if x is not None}
    with own_arithmetic():
        return _attend(call, query, given | traced, blocks)


@dataclasses.dataclass(frozen=True)
class _Call:
    """The arguments that are not traced."""

    fixed: arguments.Fixed
    score_mod: mods.Mod | None
    dropout_rate: float
    backend: Backend | None
    deterministic: bool
    return_residual: bool
    return_lse: bool


def _dense(mask: Any) -> jax.Array:
    if callable(mask):
        raise TypeError(f"{_CALL}: mask is a function; pass it as mask_mod, or to block_mask.")
    return jnp.asarray(mask)


@_primitive.jit(static=1)
def _attend(call: _Call, q: jax.Array, given: Any, blocks: list[BlockMask]) -> Any:
    is_single = q.ndim == 3
    q, k, v = (x[None] if x.ndim == 3 else x for x in (q, given["k"], given["v"]))
    _check(q, k, v)
    backend = _backends.resolve(_CALL, call.backend)
    operations.check_head_sizes(_CALL, backend, k.shape[3], v.shape[3])
    if "scale" in given:
        q, scale = _signed(q, given["scale"])
        given = given | {"scale": scale}
    sizes = dict(zip("bth", q.shape, strict=False), s=k.shape[1])
    collector = Collector(sizes, {"q": q, "k": k, "v": v})
    options = _options(call, collector, given, blocks)
    operation = operations.Attention(
        options,
        numerics.canonical_precision(_CALL, None),
        tuple(collector.arrays),
        k.shape[2] == 1,
        call.deterministic,
        (q.dtype, np.dtype(np.float32), np.dtype(np.float32)),
        ("out", "lse", "peak"),
        saves=call.return_residual or call.return_lse,
        moves_lse=call.return_lse,
    )
    out, lse, peak = _primitive.apply(backend, operation, *collector.arrays.values())
    factor = options.bound(lambda x: given.get(x.name)).factor
    lse = (lse / LOG2E + peak * jnp.float32(1 if factor is None else factor)).mT
    results = [out, *[lax.stop_gradient(lse).astype(q.dtype)] * call.return_residual]
    results = [x[0] if is_single else x for x in (*results, *[lse] * call.return_lse)]
    return tuple(results) if len(results) > 1 else results[0]


def _options(call: _Call, add: Collector, given: Any, blocks: list[BlockMask]) -> Options:
    """Checks the optional arrays, and makes options of them."""
    sizes, base = add.sizes, arguments.options(call.fixed, add, given)
    each_score, each_mask = list(base.scores), list(base.masks)
    if "bias" in given:
        each_score.append(scores.Bias(add.tile("bias", *_squeezed("bias", given["bias"], sizes))))
    if call.score_mod:
        tables = add.tables("score", given["tables"])
        names = tuple(table.name for table in tables)
        each_score.append(scores.Function(call.score_mod, tables, names, *add.numbers()))
    for name, axis, public in (("q_lengths", M, "query"), ("kv_lengths", N, "key_value")):
        if name in given:
            lengths = _shaped(f"{public}_seq_lengths", given[name], "b", sizes)
            each_mask.append(masks.Extent(axis, None, add.scalar(name, lengths, "b")))
    if "mask" in given:
        each_mask.append(masks.Dense(add.tile("mask", *_squeezed("mask", given["mask"], sizes))))
    if "segments" in given:
        sides = zip(("q_segments", "kv_segments"), given["segments"], ("bt", "bs"), strict=True)
        ids = (add.tile(n, _shaped("segment_ids", x, own, sizes), own) for n, x, own in sides)
        each_mask.append(masks.Segments(*ids))
    each_mask += [_listed(f"mask{number}", x, add) for number, x in enumerate(blocks)]
    sink = dropout = None
    if "sinks" in given:
        sink = add.scalar("sinks", _shaped("sinks", given["sinks"], "h", sizes), "h")
    if "rng" in given:
        seeds = add.scalar("seeds", _seeds(given["rng"], (sizes["b"], sizes["h"])), "bh")
        dropout = Dropout(call.dropout_rate, seeds)
    return Options(base.scale, tuple(each_score), tuple(each_mask), sink, dropout)


def _listed(name: str, mask: BlockMask, add: Collector) -> masks.Function:
    wanted = tuple(add.sizes[letter] for letter in "bhts")
    if any(n not in (None, size) for n, size in zip(mask.sizes, wanted, strict=True)):
        raise ValueError(
            f"{_CALL}: mask is a {mask!r}, and the batch, heads and lengths here are {wanted}; "
            "make one for these."
        )
    kept = [dim for dim in range(4) if dim > 1 or mask.kinds.shape[dim] != 1]
    kinds = mask.kinds.reshape([mask.kinds.shape[dim] for dim in kept])
    found = add.tile(f"{name}_kinds", kinds, "".join("bhRC"[dim] for dim in kept))
    return masks.Function(mask.mod, add.tables(name, mask.tables), *add.numbers(), found)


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


def _shaped(name: str, x: jax.Array, letters: str, sizes: dict[str, int]) -> jax.Array:
    shape, is_float = tuple(map(sizes.get, letters)), name == "sinks"
    x = x[None] if letters[0] == "b" and x.ndim < len(shape) else x
    if x.shape != shape or not (is_float or jnp.issubdtype(x.dtype, jnp.integer)):
        raise ValueError(
            f"{_CALL}: {name} is {x.dtype}{list(x.shape)}; "
            f"give {'floats' if is_float else 'integers'} of shape {shape}"
            + (", or a tuple of two for queries and keys." if "segment" in name else ".")
        )
    return x.astype(jnp.float32 if is_float else jnp.int32)
