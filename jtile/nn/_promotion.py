"""Flax passes a layer's operands through its `promote_dtype`, which knows only arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

import jtile


def extended(promote_dtype: Callable[..., Any]) -> Any:
    """The same function, for quantised arrays too."""
    return promote_dtype if isinstance(promote_dtype, _Promotion) else _Promotion(promote_dtype)


@dataclasses.dataclass(frozen=True)
class _Promotion:
    plain: Callable[..., Any]

    def __call__(self, operands: Sequence[Any], /, **keywords: Any) -> tuple[Any, ...]:
        stand_ins = tuple(
            jnp.zeros((), x.dtype) if isinstance(x, jtile.QuantizedArray) else x for x in operands
        )
        return tuple(
            x.astype(promoted.dtype) if isinstance(x, jtile.QuantizedArray) else promoted
            for x, promoted in zip(operands, self.plain(stand_ins, **keywords), strict=True)
        )
