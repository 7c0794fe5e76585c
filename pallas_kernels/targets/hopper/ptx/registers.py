"""A thread's registers as one of Mosaic's arrays, and the way between those and fragments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.targets.hopper.arch import THREADS
from pallas_kernels.targets.hopper.layout import layouts
from pallas_kernels.targets.hopper.layout.arithmetic import scalar
from pallas_kernels.targets.hopper.layout.machine import Registers
from pallas_kernels.targets.hopper.ptx import ptx
from pallas_kernels.targets.hopper.worker.machine import LINES, TILE


def count_of(registers: Registers) -> int:
    return max(1, jnp.size(registers) // THREADS)


def opened(value: Any) -> Any:
    """In inline code, an array's scalars; or a ref as it is."""
    return ptx.elements(value) if isinstance(value, mgpu.FragmentedArray) else value


@dataclasses.dataclass(frozen=True)
class RegisterFile:
    """Beside wgmma, registers go `in_pairs`, as its fragments do.

    Elsewhere they go singly, for LLVM makes poor code of pairs that were never loaded together.
    """

    in_pairs: bool

    def layout(self, count: int) -> Any:
        width = 2 if self.in_pairs and count > 2 and count % 2 == 0 else 1
        return plgpu.Layout.WG_STRIDED((count * THREADS,), width)

    def type(self, count: int, dtype: Any) -> Any:
        return plgpu.ShapeDtypeStruct(
            (count * THREADS,), jnp.dtype(dtype), layout=self.layout(count)
        )

    def typed(self, registers: Registers) -> tuple[Any, Any]:
        """Registers as `ptx.inline` takes them."""
        if not jnp.ndim(registers):
            return scalar(registers), ptx.SCALAR
        layout = self.layout(count_of(registers))
        return plgpu.layout_cast(registers, layout), layout

    def make(self, count: int, dtype: Any, emit: Callable[..., Any], *inputs: Any) -> jax.Array:
        """The registers that `emit` gives, from the `opened` inputs."""
        gives = self.type(count, dtype)
        return ptx.inline(
            lambda xs, _: ptx.assemble(list(emit(*map(opened, xs))), gives), inputs, gives=gives
        )


def picked(inputs: Sequence[tuple[Any, Any]], numbers: Sequence[int], gives: Any) -> jax.Array:
    return ptx.inline(lambda xs, _: ptx.picked(xs, numbers, gives), inputs, gives=gives)


def _row_major(shape: tuple[int, ...]) -> list[int]:
    """Where each of a thread's cells of a tile, taken row by row, is among its fragments."""
    cells = ptx.cells(*shape)
    return sorted(range(len(cells)), key=cells.__getitem__)


def registers(fragments: jax.Array, side: int | None) -> jax.Array:
    if side is None:
        order, layout = _row_major(fragments.shape), TILE
    else:
        order, layout = range(layouts.sides(len(fragments))[side].cells), LINES[side]
    return picked(
        [(fragments, layout)], order, RegisterFile(True).type(len(order), fragments.dtype)
    )


def fragments(registers: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    gives = plgpu.ShapeDtypeStruct(shape, registers.dtype, layout=TILE)
    return picked(
        [RegisterFile(True).typed(registers)], np.argsort(_row_major(shape)).tolist(), gives
    )
