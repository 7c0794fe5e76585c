"""The table's convolution, pooling and resizing."""

import jtile
from tests.lowering.entries import DTYPES, FLAG, Call, array, entry

PIXELS = (12, 9, 5)


def padding_of(padding, rank):
    return ((2, 1),) * rank if padding == "pairs" else padding


@entry(
    jtile.conv_general_dilated,
    # As in `lax`, a dilated input needs its padding in numbers.
    lambda lhs_dilation, padding: lhs_dilation == 1 or padding == "pairs",
)
def conv_general_dilated(
    dtype=("bf16", "f16", "f32", "i8"),
    groups=(None, "features", "depthwise", "batch"),
    rank=(1, 2, 3),
    channels=(64, 6),
    channels_last=FLAG,
    stride=(1, 2),
    padding=("SAME", "VALID", "pairs"),
    lhs_dilation=(1, 2),
    rhs_dilation=(1, 2),
    precision=(None, "highest"),
    wide=FLAG,
):
    count = {"features": 2, "depthwise": channels}.get(groups, 1)
    pixels, taps, letters = PIXELS[:rank], (3, 2, 2)[:rank], "HWD"[:rank]
    if channels_last:
        lhs, rhs = (2, *pixels, channels), (*taps, channels // count, channels)
    else:
        lhs, rhs = (2, channels, *pixels), (channels, channels // count, *taps)
    return Call(
        array(lhs, dtype),
        array(rhs, dtype),
        (stride,) * rank,
        padding_of(padding, rank),
        lhs_dilation=(lhs_dilation,) * rank,
        rhs_dilation=(rhs_dilation,) * rank,
        dimension_numbers=(f"N{letters}C", f"{letters}IO", f"N{letters}C")
        if channels_last
        else None,
        feature_group_count=count,
        batch_group_count=2 if groups == "batch" else 1,
        precision=precision,
        preferred_element_type=DTYPES["i32" if dtype == "i8" else "f32"] if wide else None,
    )


def pool(dtype, rank, channels, stride, padding, **options):
    x, strides = array((2, *PIXELS[:rank], channels), dtype), stride and (stride,) * rank
    return Call(x, (3, 2, 2)[:rank], strides, padding_of(padding, rank), **options)


@entry(jtile.max_pool)
def max_pool(
    dtype=("bf16", "f32", "i8"),
    rank=(1, 2, 3),
    channels=(64, 3),
    stride=(None, 2),
    padding=("SAME", "VALID", "pairs"),
):
    return pool(dtype, rank, channels, stride, padding)


@entry(jtile.avg_pool)
def avg_pool(
    dtype=("bf16", "f16", "f32"),
    rank=(1, 2, 3),
    channels=(64, 3),
    stride=(None, 2),
    padding=("SAME", "VALID", "pairs"),
    count_include_pad=FLAG,
):
    return pool(dtype, rank, channels, stride, padding, count_include_pad=count_include_pad)


@entry(jtile.resize)
def resize(
    method=("nearest", "linear", "cubic", "lanczos3", "lanczos5"),
    dtype=("bf16", "f32", "u8"),
    to=((2, 24, 18, 8), (2, 5, 9, 8), (2, 12, 4, 13)),
    antialias=FLAG,
    precision=("highest", "default"),
):
    return Call(array((2, 12, 9, 8), dtype), to, method, antialias, precision)
