"""Packed operands: their parts, which of their scales wait for the drain, and what is refused."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_kernels.space import codes
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.partition import Partition
from pallas_kernels.targets import ir

OUTPUT_BLOCKS = (32, 64, 128)


def operand(name: str, axes: Sequence[Axis], packed: codes.Packed, is_output: bool) -> ir.Operand:
    """The operand for a packed argument. Its scales lack the axes along which they do not vary."""

    def part(label: str, scales: codes.Scales) -> ir.Operand:
        each = zip(axes, scales.array.shape, scales.block, packed.shape, strict=True)
        kept = [
            (axis, n, block or 1)
            for axis, n, block, size in each
            if n > 1 or (is_output and size == 1)
        ]
        own = Space((axis, n) for axis, n, _ in kept)
        per = Space((axis, block) for axis, n, block in kept if block > 1 < n)
        return ir.Operand(
            f"{name}.{label}", own.axes, own.shape, scales.array.dtype, is_output, per=per
        )

    code, axis = packed.code, axes[packed.axis]
    packing = ir.Packing(
        code,
        axis,
        Space(zip(axes, packed.shape, strict=True)),
        packed.dtype,
        tuple(part(f"scales{number or ''}", each) for number, each in enumerate(packed.scales)),
        packed.zeros and part("zeros", packed.zeros),
    )
    stored, per = tuple(axes[dim] for dim in packed.order), Space({axis: code.per_word})
    return ir.Operand(name, stored, packed.codes.shape, code.dtype, is_output, False, per, packing)


def require_whole_groups(operand: ir.Operand, partition: Partition) -> None:
    if (packing := operand.packing) and partition.tile[packing.axis] % packing.code.group:
        raise ValueError(
            f"levels: {operand.name} is packed in groups of {packing.code.group} along "
            f"{packing.axis}, and a tile has {partition.tile[packing.axis]}; "
            "give the leaf a multiple of that."
        )


def require_narrowable(view: ir.View, axis: Axis, index: Any) -> None:
    if (packing := view.operand.packing) and (isinstance(index, slice) or axis == packing.axis):
        raise NotImplementedError(
            f"at: {view.operand.name} is packed along {packing.axis}, so only an index of another "
            "axis can be picked; bound it with within()."
        )


def _blocks_along(scale: ir.Operand, kept: Collection[Axis]) -> dict[Axis, int]:
    """A scale's blocks along the axes that a product contracts."""
    pairs = scale.extents.items()
    return {axis: scale.per.get(axis, 1) for axis, n in pairs if axis not in kept and n > 1}


def _is_deferrable(scale: ir.Operand, kept: Collection[Axis]) -> bool:
    return not scale.per and not _blocks_along(scale, kept)


def deferrable(view: ir.View, kept: Collection[Axis]) -> list[ir.View]:
    """Views of those scales that can multiply finished sums over the axes `kept`."""
    views = []
    for scale in (scale for scale in view.scales if _is_deferrable(scale, kept)):
        axes = tuple(axis for axis in scale.axes or () if axis in kept)
        offsets, bounds = (
            {axis: x for axis, x in given.items() if axis in axes}
            for given in (view.offsets, view.bounds)
        )
        views.append(ir.View(scale, view.tile.only(axes), offsets, bounds, ()))
    return views


def are_plain(*views: ir.View) -> bool:
    """Whether a product multiplies these as they are stored."""
    operands = [view.operand for view in views]
    return all(o.dtype.itemsize == 1 for o in operands) or not any(o.packing for o in operands)


def promotion(views: Sequence[ir.View], kept: Collection[Axis], wanted: int | None) -> int | None:
    """How many products tensor cores may sum before scales must be applied, if not all."""
    scales = [scale for view in views for scale in view.scales if not _is_deferrable(scale, kept)]
    if not scales or not are_plain(*views):
        return wanted
    depths = {axis: extent for axis, extent in views[0].tile.items() if axis not in kept}
    blocks = [
        n for scale in scales for axis, n in _blocks_along(scale, kept).items() if axis in depths
    ]
    return math.gcd(*blocks, *depths.values(), wanted or 0)


def without(sides: Sequence[Any], deferred: Sequence[ir.Operand]) -> list[Any]:
    """The sides of a product, less the scales that its accumulator owes. They must have them."""
    owned = [scale for side in sides if isinstance(side, ir.View) for scale in side.scales]
    if stray := [scale for scale in deferred if scale not in owned]:
        raise ValueError(
            f"mma: this accumulator will be multiplied by {stray[0].name}, which these operands "
            "lack; open one for each pair of operands, or use jtile.accumulator(...)."
        )
    return [
        dataclasses.replace(side, scales=tuple(s for s in side.scales if s not in deferred))
        if isinstance(side, ir.View)
        else side
        for side in sides
    ]


def check_product(mma: ir.Mma) -> None:
    accumulator, views = mma.accumulator, ir.views_read(mma)
    packed = [view for view in views if view.operand.packing]
    every, problem = accumulator.promotion, None
    if every and (mma.decoded or len(views) < 2 or mma.rhs.tile[mma.axis] % every):
        problem = f"promotion takes two stages that need no decoding, a multiple of {every} deep"
    elif not packed:
        return
    elif accumulator.instruction != "wgmma" or len(views) < 2:
        problem = "a packed operand is multiplied by wgmma, with another stage; load() it instead"
    elif mma.decoded:
        if len(packed) > 1 or not jnp.issubdtype(mma.dtype, jnp.floating) or mma.dtype.itemsize < 2:
            problem = "a packed operand is decoded for a plain one of 16 or 32 bits; dequantize one"
    elif any(view.operand.packing and view.operand.packing.zeros for view in packed):
        problem = "tensor cores cannot subtract zero points; dequantize one operand"
    elif any(
        not every or (s.per.get(mma.axis, 1) % every and s.extents.get(mma.axis, 1) > 1)
        for view in packed
        for s in view.scales
    ):
        problem = "their scales apply to partial sums; give promote_every= a divisor of the block"
    if problem:
        raise ValueError(
            f"mma: the operands are {' and '.join(v.operand.name for v in views)}, and {problem}."
        )


def check_output(call: str, view: ir.View) -> None:
    if (packing := view.operand.packing) is None:
        return
    (scale, *more), axis = packing.scales, packing.axis
    block = scale.per.get(axis, 0)
    if (
        packing.code.bits < 8
        or more
        or packing.zeros
        or (scale.extents.axes, len(scale.per)) != (packing.sizes.axes, 1)
        or block not in OUTPUT_BLOCKS
        or view.tile.axes[1:] != (axis,)
        or view.tile[axis] % block
        or axis in view.bounds
    ):
        raise NotImplementedError(
            f"{call}: {view.operand.name} is quantised, and a drain does that only to 8 bits with "
            f"no zero points, in several blocks of {' or '.join(map(str, OUTPUT_BLOCKS))} along "
            "its tile's last axis, which they divide; write a plain output, and quantize that."
        )
