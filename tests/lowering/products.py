"""The table's products. Factors are written as `bf16_i8`, or as one name if they are alike."""

# Defaults list the values of options, and are never used as arguments.
# ruff: noqa: B008

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jtile
from tests.lowering.entries import (
    DTYPES,
    FLAG,
    Call,
    Each,
    array,
    broadcasts,
    entry,
    is_strict,
    quantized,
)

SIZES = {"aligned": (128, 128, 128), "unaligned": (37, 75, 51)}  # m, k and n.
INTEGERS = ("i8", "u8", "i32")
QUANTIZED = {  # These stand for bfloat16.
    "Qint4": dict(format="int4", block=32, zero_point=True),
    "Qint8": dict(format="int8"),
    "Qfp8": dict(format="fp8_e4m3", block=128),
}
SEMIRINGS = {
    "sum": jtile.SUM_PROD,
    "min_plus": jtile.MIN_PLUS,
    "own": jtile.Semiring("max-min", jtile.MAX, jnp.minimum),
}
PRECISIONS = {None: None, "highest": "highest", "preset": lax.DotAlgorithmPreset.BF16_BF16_F32}
BATCH = (2, 3)


def kinds(factors):
    return factors.split("_")[0], factors.split("_")[-1]


def dtype_of(kind):
    return "bf16" if kind in QUANTIZED else kind


def operands(factors, shapes, contracted):
    """Both factors. A quantised one has its blocks along its `contracted` axis."""
    return [
        quantized(shape, axis=axis, **QUANTIZED[kind]) if kind in QUANTIZED else array(shape, kind)
        for kind, shape, axis in zip(kinds(factors), shapes, contracted, strict=True)
    ]


def shapes_of(subscripts, sizes):
    """The shape of each operand of `"mk,kn"`. Letters but m, k and n are short axes."""
    lengths = dict(zip("mkn", SIZES[sizes], strict=True), b=2, g=3, j=2, p=64)
    return [tuple(map(lengths.get, letters)) for letters in subscripts.split(",")]


def contraction(factors, subscripts, sizes):
    """The operands of `"bmk,bkn"` and their dimension numbers: b is a batch, j and k are summed."""
    a, b = subscripts.split(",")
    numbers = tuple(
        tuple(tuple(own.index(x) for x in letters if x in a and x in b) for own in (a, b))
        for letters in ("jk", "b")
    )
    return *operands(factors, shapes_of(subscripts, sizes), (a.index("k"), b.index("k"))), numbers


def strict_factors_are_alike(config, factors):
    return not is_strict(config) or len(set(map(dtype_of, kinds(factors)))) == 1


@entry(
    jtile.matmul,
    strict_factors_are_alike,
    # A semiring takes and gives plain arrays, and has no fusion and no tensor cores' algorithm.
    lambda semiring, factors: semiring == "sum" or "Q" not in factors,
    lambda semiring, out: semiring == "sum" or out != "fp8_e4m3",
    lambda semiring, bias, activation, epilogue, read: (
        semiring == "sum" or not (bias or activation or epilogue or read)
    ),
    lambda semiring, precision: semiring == "sum" or precision != "preset",
    # A quantised factor has no read function, and an integer result is not quantised.
    lambda read, factors: read is None or kinds(factors)["ab".index(read)] not in QUANTIZED,
    lambda out, factors: out != "fp8_e4m3" or factors not in INTEGERS,
    # The product of two vectors has no axis to quantise along.
    lambda out, ranks: out != "fp8_e4m3" or ranks != (1, 1),
)
def matmul(
    factors=("bf16", "f16", "f32", "i8", "i32", "e4m3", "bf16_f32", "bf16_Qint4", "Qfp8"),
    ranks=((2, 2), (3, 3), (1, 2), (2, 1), (1, 1)),
    sizes=tuple(SIZES),
    transpose_a=FLAG,
    transpose_b=FLAG,
    bias=FLAG,
    activation=FLAG,
    epilogue=FLAG,
    read=(None, "a", "b"),
    semiring=tuple(SEMIRINGS),
    out=(None, "out_dtype", "preferred_element_type", "fp8_e4m3"),
    precision=tuple(PRECISIONS),
):
    a = "k" if ranks[0] == 1 else ("bkm" if transpose_a else "bmk")[-ranks[0] :]
    b = "k" if ranks[1] == 1 else ("bnk" if transpose_b else "bkn")[-ranks[1] :]
    (result,) = shapes_of("".join(x for x in "bmn" if x in a + b), sizes)
    dtype, is_integer = dtype_of(kinds(factors)[0]), factors in INTEGERS
    outs = {
        None: {},
        "out_dtype": dict(out_dtype=jnp.int32 if is_integer else jnp.bfloat16),
        "preferred_element_type": dict(preferred_element_type=jnp.float32),
        "fp8_e4m3": dict(out_format="fp8_e4m3", out_block=32),
    }
    return Call(
        *contraction(factors, f"{a},{b}", sizes)[:2],
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        bias=array(result[-1:], dtype) if bias else None,
        activation=(jax.nn.relu if is_integer else jax.nn.gelu) if activation else None,
        epilogue=(lambda y, gate: y * gate) if epilogue else None,
        epilogue_args=(array(result, dtype),) if epilogue else (),
        read_a=jnp.square if read == "a" else None,
        read_b=jnp.abs if read == "b" else None,
        semiring=SEMIRINGS[semiring],
        precision=PRECISIONS[precision],
        **outs[out],
    )


def fits(shape, batches):
    result = (*np.broadcast_shapes(*batches), 64, 128)
    return shape in broadcasts(result)


@entry(
    jtile.matmul,
    lambda bias, batches: fits(bias, batches),
    lambda argument, batches: fits(argument, batches),
)
def matmul_broadcast(
    dtype=("bf16", "f32"),
    batches=Each((a, b) for a in broadcasts(BATCH) for b in broadcasts(BATCH)),
    bias=Each(broadcasts((*BATCH, 64, 128))),
    argument=Each(broadcasts((*BATCH, 64, 128))[::-1]),
):
    return Call(
        array((*batches[0], 64, 32), dtype),
        array((*batches[1], 32, 128), dtype),
        bias=array(bias, dtype),
        epilogue=lambda y, gate: y * gate,
        epilogue_args=(array(argument, dtype),),
    )


@entry(jtile.gated_matmul, strict_factors_are_alike)
def gated_matmul(
    factors=("bf16", "f32", "bf16_Qint4", "Qfp8"),
    layout=("mk,kn", "bmk,bkn", "mk,gkn"),
    sizes=tuple(SIZES),
    out=(None, "f32", "fp8_e4m3"),
    precision=(None, "highest"),
):
    x, w, _ = contraction(factors, layout, sizes)
    outs = (
        dict(out_format=out, out_block=32) if out == "fp8_e4m3" else dict(out_dtype=DTYPES.get(out))
    )
    return Call(
        x,
        w,
        w,
        activation=jax.nn.silu,
        group_sizes=array((3,), "i32") if "g" in layout else None,
        precision=precision,
        **outs,
    )


def chain(function, weights, factors, sizes, then_bias, out):
    x, w, _ = contraction(factors, "bmk,kn", sizes)
    then = operands(factors, shapes_of("mn,np", sizes), (1, 0))[1]
    bias = array((64,), dtype_of(kinds(factors)[0])) if then_bias else None
    outs = dict(out_format=out, out_block=32) if out else {}
    return Call(x, *[w] * weights, activation=function, then=then, then_bias=bias, **outs)


@entry(jtile.matmul)
def matmul_then(
    factors=("bf16", "f32", "bf16_Qint4"), sizes=tuple(SIZES), bias=FLAG, out=(None, "fp8_e4m3")
):
    return chain(jax.nn.gelu, 1, factors, sizes, bias, out)


@entry(jtile.gated_matmul)
def gated_matmul_then(factors=("f16", "Qfp8"), sizes=tuple(SIZES), bias=FLAG):
    return chain(jax.nn.silu, 2, factors, sizes, bias, None)


@entry(jtile.moe, strict_factors_are_alike)
def moe(
    factors=("bf16", "f16", "f32", "bf16_Qint4"),
    sizes=tuple(SIZES),
    gate=("activation", "glu"),
    biases=FLAG,
    precision=(None, "highest"),
):
    x, w, _ = contraction(factors, "bmk,gkn", sizes)
    w_down = operands(factors, shapes_of("mn,gnk", sizes), (1, 1))[1]
    shapes = zip(("b_gate", "b_up", "b_down"), shapes_of("gn,gn,gk", sizes), strict=True)
    keywords = {name: array(shape, kinds(factors)[0]) for name, shape in shapes if biases}
    keywords[gate] = jax.nn.gelu if gate == "activation" else jnp.maximum
    (routed,) = shapes_of("bmj", sizes)
    choices, weights = array(routed, "i32"), array(routed, "f32")
    return Call(x, choices, weights, w, w, w_down, precision=precision, **keywords)


@entry(jtile.dot_general, strict_factors_are_alike)
def dot_general(
    factors=("bf16", "f32", "u8", "e4m3_e5m2", "e4m3_bf16", "Qint8_bf16"),
    layout=("mk,kn", "kmb,nkb", "mjk,nkj"),
    sizes=tuple(SIZES),
    precision=tuple(PRECISIONS),
    out=(None, "f32"),
):
    return Call(*contraction(factors, layout, sizes), PRECISIONS[precision], DTYPES.get(out))


@entry(jtile.einsum, strict_factors_are_alike)
def einsum(
    factors=("f16", "f32_bf16", "bf16_Qint8"),
    subscripts=("bmk,bkn->nbm", "mjk,kn->mn", "mk,kn,np->mp"),
    sizes=tuple(SIZES),
    optimize=("auto", "greedy"),
    precision=(None, "highest"),
    out=(None, "f32"),
):
    inputs = subscripts.split("->")[0].split(",")
    a, b, _ = contraction(factors, ",".join(inputs[:2]), sizes)
    rest = [array(shape, kinds(factors)[0]) for shape in shapes_of(",".join(inputs), sizes)[2:]]
    options = dict(optimize=optimize, precision=precision, preferred_element_type=DTYPES.get(out))
    return Call(subscripts, a, b, *rest, **options)


@entry(jtile.ragged_dot, strict_factors_are_alike)
def ragged_dot(
    factors=("bf16", "f32", "i8", "e4m3_e5m2", "e4m3_bf16", "bf16_Qint4"),
    sizes=tuple(SIZES),
    precision=(None, "highest"),
    out=(None, "f32"),
):
    lhs, rhs, _ = contraction(factors, "mk,gkn", sizes)
    return Call(lhs, rhs, array((3,), "i32"), precision, DTYPES.get(out))


@entry(jtile.ragged_dot)
def ragged_dot_fused(
    factors=("bf16", "f32", "bf16_Qint4"), sizes=tuple(SIZES), bias=("gn", "n"), activation=FLAG
):
    lhs, rhs, _ = contraction(factors, "mk,gkn", sizes)
    bias, activation = array(*shapes_of(bias, sizes), kinds(factors)[0]), activation and jax.nn.gelu
    return Call(lhs, rhs, array((3,), "i32"), bias=bias, activation=activation or None)


@entry(jtile.ragged_dot_general, strict_factors_are_alike)
def ragged_dot_general(
    factors=("f16", "f32", "bf16_Qint8"),
    ragged=("kept", "contracted", "batch", "kept_in_batches"),
    sizes=tuple(SIZES),
    precision=(None, "highest"),
    out=(None, "f32"),
):
    layout, axis, group_axes, groups = {
        "kept": ("mk,gnk", 0, (0,), (3,)),
        "contracted": ("km,kn", 0, (), (3,)),
        "batch": ("bmk,bkn", 0, (), (3,)),
        "kept_in_batches": ("bmk,gbkn", 1, (0,), (2, 3)),
    }[ragged]
    lhs, rhs, dense = contraction(factors, layout, sizes)
    numbers = lax.RaggedDotDimensionNumbers(dense, (axis,), group_axes)
    return Call(lhs, rhs, array(groups, "i32"), numbers, precision, DTYPES.get(out))


def multiplied(w):
    return jtile.matmul(jnp.ones((8, w.shape[0]), w.dtype), w)


@entry(
    jtile.quantize,
    # The mx and nv formats define their own block, and only integers have zero points.
    lambda format, block: block is None or format not in ("mxfp8", "mxfp4", "nvfp4"),
    lambda format, zero_point: format.startswith("int") or not zero_point,
    then=multiplied,
)
def quantize(
    dtype=("bf16", "f32"),
    block=(None, 32, 128, (128, 128)),
    axis=(-2, -1),
    zero_point=FLAG,
    prologue=FLAG,
    format=Each(("int8", "int4", "int2", "nf4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4")),
):
    fused = dict(prologue=jnp.multiply, prologue_args=(array((128,), dtype),)) if prologue else {}
    keywords = dict(block=block, axis=axis, zero_point=zero_point, **fused)
    return Call(array((256, 128), dtype), format, **keywords)


@entry(jtile.dequantize, then=multiplied)
def dequantize(dtype=(None, "f16"), format=Each(("int8", "int4", "nf4", "mxfp4", "nvfp4"))):
    return Call(quantized((128, 128), format), DTYPES.get(dtype))
