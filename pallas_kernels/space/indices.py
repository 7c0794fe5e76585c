"""Arithmetic on indices that are Python integers in tests and traced int32 scalars in kernels.

Geometry is written once over both, so the property tests check the very formulas that kernels
run. Dividends are never negative: unsigned division needs no fix-up for signs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

type Index = Any  # A Python int or a traced int32 scalar.


def is_static(*indices: Index) -> bool:
    return all(isinstance(index, int) for index in indices)


def _is_known(a: Index, b: Index) -> bool:
    """Layouts also divide NumPy tables of indices."""
    return isinstance(b, int) and (isinstance(a, int) or (type(a) is np.ndarray and a.ndim > 0))


def _as(dtype: Any, index: Index) -> Any:
    """`jnp.asarray`, which takes several times as long to trace."""
    if isinstance(index, int):
        return dtype(index)
    return index if index.dtype == dtype else lax.convert_element_type(index, dtype)


def div(a: Index, b: Index) -> Index:
    if isinstance(b, int) and b == 1:
        return a
    return (
        a // b if _is_known(a, b) else _as(np.int32, lax.div(*(_as(np.uint32, x) for x in (a, b))))
    )


def rem(a: Index, b: Index) -> Index:
    if isinstance(b, int) and b == 1:
        return 0
    return (
        a % b if _is_known(a, b) else _as(np.int32, lax.rem(*(_as(np.uint32, x) for x in (a, b))))
    )


def cdiv(a: Index, b: Index) -> Index:
    return div(a + (b - 1), b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def minimum(a: Index, b: Index) -> Index:
    return min(a, b) if is_static(a, b) else lax.min(_as(np.int32, a), _as(np.int32, b))


def maximum(a: Index, b: Index) -> Index:
    return max(a, b) if is_static(a, b) else lax.max(_as(np.int32, a), _as(np.int32, b))


def select(condition: Any, a: Index, b: Index) -> Index:
    if isinstance(condition, bool):
        return a if condition else b
    return lax.select(condition, _as(np.int32, a), _as(np.int32, b))


def unravel(index: Index, counts: Sequence[Index]) -> tuple[Index, ...]:
    """The row-major coordinates of `index`, which must be below the product of `counts`."""
    if not counts:
        return ()
    inner = []
    for count in reversed(counts[1:]):
        inner.append(rem(index, count))
        index = div(index, count)
    return (0 if is_static(counts[0]) and counts[0] == 1 else index, *reversed(inner))


def ravel(coordinates: Sequence[Index], counts: Sequence[int]) -> Index:
    """The inverse of `unravel`."""
    index = 0
    for coordinate, count in zip(coordinates, counts, strict=True):
        index = index * count + coordinate
    return index
