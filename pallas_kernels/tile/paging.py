"""Pools: the inputs of a kernel that lie along its paged axis."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pallas_kernels.space.axes import Space
from pallas_kernels.space.codes import Packed
from pallas_kernels.space.pages import Pages
from pallas_kernels.targets import ir

PAGE_STEP = 8


def pools(
    call: str, paged: tuple[str, Pages], operands: Mapping[str, Any], inputs: Mapping[str, Any]
) -> dict[str, ir.Operand]:
    """The operands for them, by name. `paged` names the table, and `operands` has all axes."""
    table_name, pages = paged
    given = inputs.get(table_name)
    if given is None or len(given.shape) != 2 or given.dtype != np.int32:
        raise TypeError(
            f"{call}: {table_name} is a page table; pass it as an input, "
            f"an int32 array [{pages.by}, pages]."
        )
    table, found = ir.Operand(table_name, None, given.shape, np.dtype(np.int32)), {}
    for name, axes in (
        (name, axes) for name, axes in operands.items() if pages.axis in (axes or ())
    ):
        assert axes is not None
        pool, dim = inputs.get(name), axes.index(pages.axis)
        if (
            pool is None
            or isinstance(pool, Packed)
            or len(pool.shape) != len(axes) + 1
            or pool.shape[dim + 1] % PAGE_STEP
            or dim == len(axes) - 1
        ):
            raise ValueError(
                f"{call}: {name} has the paged axis {pages.axis}, so it must be a plain "
                f"input with two dimensions for that, before its last: pages, and a multiple of "
                f"{PAGE_STEP} elements in each."
            )
        before = pool.shape[:dim]
        (count, page) = pool.shape[dim : dim + 2]
        after = pool.shape[dim + 2 :]
        sizes = Space(zip(axes, (*before, table.shape[1] * page, *after), strict=True))
        paging = ir.Paging(pages, table, page, sizes)
        shape = (*before, count * page, *after)
        found[name] = ir.Operand(name, axes, shape, np.dtype(pool.dtype), paging=paging)
    return found
