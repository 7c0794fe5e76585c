"""Users' elementwise functions: epilogues, and functions that an operand is read through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.targets import elementwise, ir


def trace_elementwise(
    call: str,
    function: Callable[..., Any],
    takes: Sequence[np.dtype],
    gives: Sequence[np.dtype],
) -> ir.Function:
    """Traces `function` on scalars, and casts its results to the dtypes that it `gives`.

    What works on scalars is elementwise, so a target may apply it to any piece of a tile.
    """

    def cast(*args: jax.Array) -> list[jax.Array]:
        results = function(*args)
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) != len(gives):
            raise ValueError(
                f"{call}: the function returns {len(results)} values for {len(gives)} "
                "destinations; return one for each."
            )
        return [jnp.asarray(x).astype(dtype) for x, dtype in zip(results, gives, strict=True)]

    traced, _ = ir.trace(cast, *(jax.ShapeDtypeStruct((), dtype) for dtype in takes))
    elementwise.require_supported(call, traced.code)
    return traced
