"""Levels for the kernels that take each token's heads as rows."""

from __future__ import annotations

from collections.abc import Sequence

from jtile._reductions import spreads
from jtile._targets import Target
from pallas_kernels.rope import FEATURE, HEAD, TOKEN
from pallas_kernels.space.indices import cdiv
from pallas_kernels.space.levels import Levels

WIDEST = 2048  # Features in a row, which one warp holds.
_CELLS = 64  # The most in a thread.


def levels(target: Target, shape: Sequence[int], itemsize: int) -> Levels:
    """With many tokens a thread takes 16 bytes of several heads. With few, as little as it can."""
    tokens, heads, features = shape
    is_few = tokens * heads < 64 * target.device.sms
    vector = spreads.vector_of(features, itemsize)
    lanes = min(32, 1 << (cdiv(features, 2 if is_few else vector) - 1).bit_length())
    cells = 1 << (cdiv(features, lanes) - 1).bit_length()
    if is_few:
        leaf = Levels.leaf({TOKEN: 1, HEAD: 1, FEATURE: cells})
        leaf = leaf.lanes({HEAD: 32 // lanes, FEATURE: lanes}).warps({HEAD: 4})
    else:
        own = cdiv(heads, cdiv(heads, _CELLS // cells))
        leaf = Levels.leaf({TOKEN: 1, HEAD: own, FEATURE: cells})
        leaf = leaf.lanes({TOKEN: 32 // lanes, FEATURE: lanes}).warps({TOKEN: 4})
    return leaf.blocks(TOKEN, HEAD)
