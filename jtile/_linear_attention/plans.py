"""The levels of each kernel, and how a sequence is cut into runs."""

from __future__ import annotations

import dataclasses

from jtile._targets import Target
from pallas_kernels.linear_attention.axes import CHUNK, B, C, D, E, H, J, M, N, V
from pallas_kernels.space.indices import cdiv, round_up
from pallas_kernels.space.levels import Levels

WIDEST_KEY = 128  # A warpgroup's registers hold 64 value features of a state of so many.
FEW_TOKENS = 8  # Up to so many are taken one at a time.

# A warp scans a chunk, and a block reads whole 32-byte sectors of float32 heads.
GATES = Levels.leaf({M: 2, V: 2}).lanes({M: CHUNK // 2}).warps({V: 4}).blocks(M, V, batches=B)

_ROWS = 64  # Of a state, in one warpgroup.
_MOST_RUNS = 64
# Times, in steps of a forward walk by one warpgroup.
_PAIRED = 1.4  # A step of two warpgroups on one SM.
_SUMMARY = 0.55  # A step that gives no outputs.
_LAUNCH, _JOIN = 3, 1.5  # A further kernel; and joining one run.
_COPY = 2.0  # Padding the operands of one step on every SM.


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: int
    length: int
    key_heads: int
    heads: int
    dk: int
    dv: int

    @property
    def keys(self) -> int:
        """A tile's extent along the key features."""
        return round_up(self.dk, 16)


def _walking(target: Target, sequences: int, features: int) -> tuple[float, int]:
    """The time of one step of all the sequences, and the warpgroups in a block that give it."""
    sms = target.device.sms
    alone, paired = (cdiv(sequences * cdiv(features, n * _ROWS), sms) for n in (1, 2))
    return min((alone, 1), (paired * _PAIRED, 2))


def runs(target: Target, sizes: Sizes, is_delta: bool) -> int:
    """Into how many runs each sequence is cut, so that few sequences still fill the chip."""
    chunks, sequences = cdiv(sizes.length, CHUNK), sizes.batch * sizes.heads

    def time(count: int) -> float:
        steps = cdiv(chunks, count)
        step, gains = (_walking(target, sequences * count, n)[0] for n in (sizes.dv, sizes.dk))
        if count == 1:
            return steps * step
        total = steps * (step + _SUMMARY * (step + gains * is_delta))
        copies = chunks * sequences * cdiv(sizes.dv, _ROWS) / target.device.sms
        total += _COPY * copies * (steps * count * CHUNK != sizes.length)
        return total + _LAUNCH * (3 + is_delta) + _JOIN * count

    return min(range(1, min(chunks, _MOST_RUNS) + 1), key=time)


def walk(target: Target, sizes: Sizes, features: int, reverse: bool) -> Levels:
    """For a state of that many value `features`."""
    levels = Levels.leaf({M: CHUNK, N: CHUNK, D: sizes.keys, E: _ROWS})
    if _walking(target, sizes.batch * sizes.heads, features)[1] > 1:
        levels = levels.warpgroups({E: 2})
    return levels.walk_every(M, stages=3, reverse=[M] * reverse).blocks(E, batches=(B, V))


def inverses(sizes: Sizes) -> Levels:
    """Each inverse is a chain of small steps, so three are under way on an SM."""
    return (
        Levels.leaf({J: 1, M: CHUNK, N: CHUNK, D: sizes.keys})
        .warpgroups({M: min(3, cdiv(sizes.length, CHUNK))})
        .walk_every(J)
        .blocks(M, batches=(B, H), persistent=True)
    )


def gradients(sizes: Sizes) -> Levels:
    leaf = Levels.leaf({J: 1, M: CHUNK, N: CHUNK, D: sizes.keys, E: _ROWS})
    return leaf.walk_every(J, E).blocks(M, batches=(B, H), persistent=True)


def joins(sizes: Sizes, is_delta: bool, reverse: bool) -> Levels:
    leaf = Levels.leaf({C: 1, D: sizes.keys, E: _ROWS} | ({N: sizes.keys} if is_delta else {}))
    return leaf.walk_every(C, stages=1, reverse=[C] * reverse).blocks(E, batches=(B, V))


def tokens(sizes: Sizes) -> Levels:
    """A block holds 32 columns of a state, whole cache lines of it, in up to 32 registers."""
    return (
        Levels.leaf({M: 1, D: cdiv(sizes.dk, 16), E: 4})
        .lanes({D: 4, E: 8})
        .warps({D: 4})
        .walk_every(M)
        .blocks(E, batches=(B, V))
    )
