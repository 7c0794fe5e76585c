"""Two options of TMA that the driver's `cuTensorMapEncodeTiled` has and Mosaic does not pass on.

Each changes one bit of the descriptor, which we set on the host once Mosaic has encoded it. A GPU
test compares these bits with the driver's own.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.targets.hopper.ptx import ptx

OPTIONS_BYTE = 10
# Round float32 to tf32, where tensor cores would truncate it. Threads do it at half the speed.
ROUND_TO_TF32 = 0b001
# Bring whole 128-byte lines into L2, so that a row that straddles one reads it from memory once.
# Fetching 256 bytes instead is up to a quarter slower on such rows.
FETCH_LINES = 0b100


@contextlib.contextmanager
def loading(tf32: bool) -> Iterator[None]:
    known, bits = [], FETCH_LINES | ROUND_TO_TF32 * tf32

    def before(context: Any) -> None:
        known.append(len(context.scratch.descriptor_offsets))

    def after(context: Any) -> None:
        for offset in context.scratch.descriptor_offsets[known.pop() :]:
            context.scratch.host_init.append(
                functools.partial(ptx.set_bits, offset + OPTIONS_BYTE, bits)
            )

    plgpu.inline_mgpu()(before)()
    yield
    plgpu.inline_mgpu()(after)()
