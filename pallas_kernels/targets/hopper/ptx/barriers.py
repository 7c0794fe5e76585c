"""Waits on the barriers of Pallas, which inline code cannot be given."""

from __future__ import annotations

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels.targets.hopper.ptx import ptx

_SPIN = """{ .reg .pred p;
again: mbarrier.try_wait.parity.shared.b64 p, [$0], $1;
@!p bra again; }"""


def wait(barrier: Any) -> None:
    """Mosaic's wait has a time limit, for which ptxas adds a sleep that costs short steps up to 4%.

    So that instruction, once emitted, gives its address and parity to one that has no limit.
    """

    def replace(_: Any) -> None:
        emitted = reversed(ir.InsertionPoint.current.block.operations)
        old = next(op for op in emitted if op.operation.name == "nvvm.mbarrier.try_wait.parity")
        ptx.asm(_SPIN, [("r", old.operands[0]), ("r", old.operands[1])])
        old.operation.erase()

    plgpu.barrier_wait(barrier)
    plgpu.inline_mgpu()(replace)()
