"""The table's two kinds of attention."""

# Defaults list the values of options, and are never used as arguments.
# ruff: noqa: B008

import jax
import jax.numpy as jnp

import jtile
from tests.lowering.entries import FLAG, Call, Each, array, broadcasts, entry, is_strict

B, HEADS, T, S = 2, 4, 72, 128
LOGITS = broadcasts((B, HEADS, T, S), ranks=[4])
SCALES = {None: None, "static": 0.25, "traced": array((), "f32")}
WINDOWS = {None: None, "static": (31, 7), "traced": (array((), "i32"), array((), "i32"))}


@entry(
    jtile.dot_product_attention,
    lambda bias, bias_shape: (bias is None) == (bias_shape is None),
    lambda mask, mask_shape: mask == (mask_shape is not None),
    lambda config, dtype, bias: not is_strict(config) or bias != "f32" or dtype == "f32",
)
def dot_product_attention(
    dtype=("bf16", "f16", "f32"),
    head=((64, 64), (128, 128), (36, 20), (256, 256)),  # The keys' size, and the values'.
    kv_heads=(HEADS, 2, 1),
    bias=(None, "alike", "f32"),
    mask=FLAG,
    scale=tuple(SCALES),
    window=tuple(WINDOWS),
    causal=FLAG,
    q_lengths=FLAG,
    kv_lengths=FLAG,
    segments=FLAG,
    cap=FLAG,
    sinks=FLAG,
    dropout=FLAG,
    residual=FLAG,
    deterministic=FLAG,
    bias_shape=Each((None, *LOGITS)),
    mask_shape=Each((None, *LOGITS[::-1])),
):
    return Call(
        array((B, T, HEADS, head[0]), dtype),
        *(array((B, S, kv_heads, size), dtype) for size in head),
        bias=array(bias_shape, dtype if bias == "alike" else bias),
        mask=array(mask_shape, "bool") if mask else None,
        scale=SCALES[scale],
        is_causal=causal,
        query_seq_lengths=array((B,), "i32") if q_lengths else None,
        key_value_seq_lengths=array((B,), "i32") if kv_lengths else None,
        local_window_size=WINDOWS[window],
        return_residual=residual,
        segment_ids=(array((B, T), "i32"), array((B, S), "i32")) if segments else None,
        logits_soft_cap=30.0 if cap else None,
        sinks=array((HEADS,), dtype) if sinks else None,
        dropout_rate=0.1 if dropout else 0.0,
        dropout_rng=jax.eval_shape(jax.random.key, 0) if dropout else None,
        deterministic=deterministic,
    )


@entry(jtile.dot_product_attention)
def attention_with_one_backward_kernel(
    variant=Each(("grouped", "causal", "windowed", "padded_without_a_batch")),
):
    """That kernel needs so many options to be off at once that no pair of them reaches it."""
    batch = () if variant == "padded_without_a_batch" else (B,)
    kv = array((*batch, S, 2 if variant == "grouped" else HEADS, 128), "bf16")
    options = {
        "grouped": dict(sinks=array((HEADS,), "bf16"), scale=SCALES["traced"]),
        "causal": dict(is_causal=True, implementation="cudnn"),
        "windowed": dict(local_window_size=31),
        "padded_without_a_batch": dict(key_value_seq_lengths=array((1,), "i32")),
    }
    return Call(array((*batch, T, HEADS, 128), "bf16"), kv, kv, **options[variant])


def local(b, h, i, j):
    return (abs(i - j) < jnp.array([3, 200], jnp.int32)[b]) | (j == h)


def tilted(score, b, h, i, j):
    return score + jnp.arange(HEADS, dtype=jnp.float32)[h] * (j - i).astype(jnp.float32)


@entry(jtile.dot_product_attention)
def attention_with_functions(
    dtype=("bf16", "f32"),
    kv_heads=(HEADS, 1),
    mask_mod=FLAG,
    score_mod=FLAG,
    causal=FLAG,
    bias=FLAG,
    lse=FLAG,
):
    kv = array((B, S, kv_heads, 128), dtype)
    options = dict(mask_mod=local if mask_mod else None, score_mod=tilted if score_mod else None)
    options |= dict(bias=array((T, S), dtype) if bias else None, return_lse=lse)
    return Call(array((B, T, HEADS, 128), dtype), kv, kv, is_causal=causal, **options)


@entry(jtile.block_mask)
def block_mask(lengths=((T, S), (1000, 333))):
    return Call(local, B, HEADS, *lengths)


@entry(jtile.paged_attention, lambda config, pool: not is_strict(config) or pool == "bf16")
def paged_prompts_and_latents(
    pool=("bf16", "e4m3"),
    head=((128, None), (256, None), (576, 512), (80, 48)),  # The keys' size, and any value_size.
    is_ragged=FLAG,
    window=FLAG,
):
    pages = array((1, 10, 16, head[0]), pool)
    return Call(
        array((40 if is_ragged else B, HEADS, head[0]), "bf16"),
        *(pages, None if head[1] else pages, array((B, 4), "i32"), array((B,), "i32")),
        query_lengths=array((B,), "i32") if is_ragged else None,
        value_size=head[1],
        local_window_size=31 if window else None,
    )


@entry(jtile.paged_attention, lambda config, pool: not is_strict(config) or pool == "alike")
def paged_attention(
    dtype=("bf16", "f16", "f32"),
    pool=("alike", "e4m3", "e5m2"),
    head=((64, 64), (36, 20), (256, 128)),
    kv_heads=(HEADS, 2, 1),
    tokens=(None, 3),
    page=(8, 64),
    scale=tuple(SCALES),
    window=tuple(WINDOWS),
    cap=FLAG,
    sinks=FLAG,
    pool_scales=(None, "scalar", "by_head"),
):
    pool = dtype if pool == "alike" else pool
    scales = array({"scalar": (), "by_head": (kv_heads,)}.get(pool_scales), "f32")
    return Call(
        array((B, tokens, HEADS, head[0]) if tokens else (B, HEADS, head[0]), dtype),
        *(array((kv_heads, 10, page, size), pool) for size in head),
        array((B, 4), "i32"),
        array((B,), "i32"),
        scale=SCALES[scale],
        local_window_size={None: None, "static": 31, "traced": array((), "i32")}[window],
        logits_soft_cap=30.0 if cap else None,
        sinks=array((HEADS,), dtype) if sinks else None,
        **dict(k_scale=scales, v_scale=scales) if pool_scales else {},
    )
