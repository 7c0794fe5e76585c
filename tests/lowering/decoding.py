"""The table's operations for decoding."""

import jax

import jtile
from tests.lowering.entries import FLAG, Call, array, entry

SHAPES = {"one": (1, 1, 40, 128), "prompt": (2, 600, 9, 64), "odd": (3, 5, 1, 78)}


@entry(jtile.rope)
def rope(
    dtype=("bf16", "f32"),
    shape=tuple(SHAPES),
    positions=("i32", "f32"),
    pairs=(None, 6),
    interleaved=FLAG,
):
    return Call(
        array(SHAPES[shape], dtype),
        array(SHAPES[shape][1:2], positions),
        base=500.0 if interleaved else 1e4,
        frequencies=array(pairs and (pairs,), "f32"),
        interleaved=interleaved,
    )


@entry(jtile.write_pages)
def write_pages(pool=("bf16", "e4m3"), dtype=("bf16", "f32"), shape=tuple(SHAPES), scale=FLAG):
    b, t, heads, d = SHAPES[shape]
    arrays = array((heads, 9, 16, d), pool), array(SHAPES[shape], dtype)
    places = array((b, 4), "i32"), array((b, t), "i32")
    return Call(*arrays, *places, scale=array((heads,), "f32") if scale else None)


@entry(jtile.write_qkv)
def write_qkv(pool=("bf16", "e4m3"), shape=tuple(SHAPES), pairs=(32, 0), interleaved=FLAG):
    b, t, heads, d = SHAPES[shape]
    return Call(
        (array((1, 9, 16, d), pool),) * 2,
        array((b, t, heads + 2, d), "bf16"),
        array((b, 4), "i32"),
        array((b, t), "i32"),
        frequencies=array((pairs,), "f32"),
        interleaved=interleaved,
        scale=(array((1,), "f32"),) * 2 if pool == "e4m3" else None,
    )


@entry(jtile.sample)
def sample(dtype=("bf16", "f32"), length=(77, 128256), options=("none", "fixed", "rows")):
    rows = array((3,), "f32")
    given = {"none": (1, None, None, None), "fixed": (0.7, 50, 0.9, 0.05)}
    given["rows"] = rows, array((3,), "i32"), rows, rows
    names = "temperature", "top_k", "top_p", "min_p"
    key = jax.ShapeDtypeStruct((2,), "uint32")
    return Call(key, array((3, length), dtype), **dict(zip(names, given[options], strict=True)))
