"""The table's loss."""

import jtile
from tests.lowering.entries import FLAG, Call, array, entry

SHAPES = {"whole": ((2, 256), 256, 1024), "odd": ((77,), 100, 50257)}


@entry(jtile.linear_cross_entropy)
def linear_cross_entropy(
    dtype=("bf16", "f16", "f32"),
    shape=tuple(SHAPES),
    transpose_w=FLAG,
    reduction=(None, "mean"),
    extras=FLAG,
    smooths=FLAG,
):
    tokens, h, v = SHAPES[shape]
    return Call(
        array((*tokens, h), dtype),
        array((v, h) if transpose_w else (h, v), dtype),
        array(tokens, "i32"),
        transpose_w=transpose_w,
        bias=array((v,), dtype) if extras else None,
        weights=array(tokens, "f32") if extras else None,
        reduction=reduction,
        label_smoothing=0.1 * smooths,
        logits_soft_cap=30.0 if extras else None,
        z_loss=1e-4 * smooths,
        max_bytes=2**28 if extras else None,
    )
