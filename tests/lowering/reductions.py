"""The table's reductions."""

# Defaults list the values of options, and are never used as arguments.
# ruff: noqa: B008

import itertools

import jax.numpy as jnp
import numpy as np

import jtile
from tests.lowering.entries import DTYPES, FLAG, Call, Each, array, broadcasts, entry, is_strict

# A block holds a short row, and a long one is split over blocks.
SHAPES = {"aligned": (2, 8, 128), "unaligned": (3, 5, 77), "long": (2, 2, 300_000)}
SHAPE = SHAPES["aligned"]
BROADCASTS = broadcasts(SHAPE)
MONOIDS = {
    "sum": jtile.SUM,
    "product": jtile.PRODUCT,
    "max": jtile.MAX,
    "min": jtile.MIN,
    "own": jtile.Monoid(
        "extremes",
        combine=lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
        identity=(jnp.inf, -jnp.inf),
    ),
}


def stretched(pattern, shape):
    """The shape that broadcasts to `shape` as `pattern` does to `SHAPE`."""
    if pattern is None:
        return None
    sizes = shape[len(shape) - len(pattern) :]
    return tuple(1 if own == 1 else size for own, size in zip(pattern, sizes, strict=True))


def strict_parameters_are_alike(config, dtype, parameters):
    return not is_strict(config) or parameters == "alike" or dtype == parameters


@entry(jtile.softmax, lambda where, where_shape: where == (where_shape is not None))
def softmax(
    dtype=("bf16", "f16", "f32"),
    shape=tuple(SHAPES),
    axis=(-1, 1, (0, 2)),
    where=FLAG,
    where_shape=Each((None, *BROADCASTS)),
):
    mask = array(stretched(where_shape, SHAPES[shape]), "bool") if where else None
    return Call(array(SHAPES[shape], dtype), axis, mask)


@entry(jtile.rms_norm, strict_parameters_are_alike)
def rms_norm(
    dtype=("bf16", "f16", "f32"),
    shape=tuple(SHAPES),
    parameters=("alike", "f32"),
    epsilon=(1e-6, 1e-3),
    axis=(-1, 0),
    residual=(False, True),
    out=(None, "bf16"),
    scale=Each((None, *BROADCASTS)),
):
    own = dtype if parameters == "alike" else parameters
    scale = array(stretched(scale, SHAPES[shape]), own)
    x = array(SHAPES[shape], dtype)
    keywords = {"axis": axis, "residual": x if residual else None, "epsilon": epsilon}
    return Call(x, scale, **keywords, out_dtype=DTYPES.get(out))


@entry(jtile.layer_norm, strict_parameters_are_alike)
def layer_norm(
    dtype=("bf16", "f16", "f32"),
    shape=tuple(SHAPES),
    parameters=("alike", "f32"),
    epsilon=(1e-6, 1e-3),
    axis=(-1, 0),
    residual=(False, True),
    out=(None, "f32"),
    scale=Each((None, *BROADCASTS)),
    bias=Each((*BROADCASTS[::-1], None)),
):
    own = dtype if parameters == "alike" else parameters
    scale, bias = (array(stretched(each, SHAPES[shape]), own) for each in (scale, bias))
    x = array(SHAPES[shape], dtype)
    keywords = {"axis": axis, "residual": x if residual else None, "epsilon": epsilon}
    return Call(x, scale, bias, **keywords, out_dtype=DTYPES.get(out))


@entry(jtile.reduce)
def reduce(
    monoid=tuple(MONOIDS),
    dtype=("bf16", "f32", "i8"),
    shape=tuple(SHAPES),
    axis=(None, -1, (0, 1)),
    keepdims=FLAG,
):
    x = array(SHAPES[shape], dtype)
    return Call((x, x) if monoid == "own" else x, MONOIDS[monoid], axis, keepdims=keepdims)


def winner(dtype=("bf16", "f32", "i32"), shape=tuple(SHAPES), axis=(None, -1, 1), keepdims=FLAG):
    return Call(array(SHAPES[shape], dtype), axis, keepdims=keepdims)


argmax, argmin = entry(jtile.argmax)(winner), entry(jtile.argmin)(winner)


@entry(jtile.top_k)
def top_k(
    dtype=("bf16", "f32", "i32"), length=(128, 77, 50_257), k=(1, 5), axis=(-1, 0), is_stable=FLAG
):
    shape = (length, 6) if axis == 0 else (6, length)
    return Call(array(shape, dtype), k, axis=axis, is_stable=is_stable)


@entry(jtile.linear_recurrence, lambda config, dtypes: not is_strict(config) or "_" not in dtypes)
def linear_recurrence(
    dtypes=("bf16", "f32", "f32_f16"),
    steps=(64, 77, 1031),
    axis=(0, 1, -1),
    squeezed=FLAG,  # Whether leading axes of size 1 are left out.
    shapes=Each(
        pair
        for pair in itertools.product(broadcasts(SHAPE, ranks=[3]), repeat=2)
        if np.broadcast_shapes(*pair) == SHAPE
    ),
):
    shape, names = list(SHAPE), dtypes.split("_")
    shape[axis] = steps
    a, b = (stretched(each, shape) for each in shapes)
    if squeezed:
        a, b = (tuple(itertools.dropwhile(lambda size: size == 1, each)) for each in (a, b))
    return Call(array(a, names[0]), array(b, names[-1]), axis)
