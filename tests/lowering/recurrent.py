"""The table's recurrent layers."""

import jtile
from tests.lowering.entries import FLAG, Call, array, entry

# The length, the heads of keys and of values, and their sizes.
SIZES = {
    "decoding": (1, 2, 4, 128, 128),
    "unaligned": (77, 1, 3, 20, 70),
    "runs": (9000, 1, 1, 64, 64),
}


def call(is_delta, dtype, sizes, state, options):
    """`options` are tried all together, for each is one factor or one operand."""
    t, h, hv, dk, dv = SIZES[sizes]
    keys, gates = array((2, t, h, dk), dtype), array((2, t, hv), dtype if options else "f32")
    return Call(
        keys,
        keys,
        array((2, t, hv, dv), dtype),
        gates if state else None,
        *[gates] * is_delta,
        scale=array((), "f32") if options else None,
        initial_state=array((2, hv, dk, dv), "f32") if state else None,
        return_state=state != options,
        segment_ids=array((2, t), "i32") if options else None,
        normalize_qk=options,
    )


@entry(jtile.gated_delta_rule)
def gated_delta_rule(dtype=("bf16", "f16"), sizes=tuple(SIZES), state=FLAG, options=FLAG):
    return call(True, dtype, sizes, state, options)


@entry(jtile.linear_attention)
def linear_attention(dtype=("bf16", "f16"), sizes=tuple(SIZES), state=FLAG, options=FLAG):
    return call(False, dtype, sizes, state, options)
