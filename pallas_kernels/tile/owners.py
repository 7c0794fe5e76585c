"""Work that one warpgroup does for all of a block's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space.axes import Axis
from pallas_kernels.space.level import Scope
from pallas_kernels.targets import ir
from pallas_kernels.tile import scopes


def once(function: Callable[[], Sequence[jax.Array]], axis: Axis) -> Sequence[jax.Array]:
    """`function()`, whose arrays must be the same all along `axis`.

    If warpgroups cut just that axis, one of them calls it, and hands the others its results.
    """
    partition = scopes.current("once").partition
    cuts = [digit.axis for digit in partition.of(Scope.WARPGROUPS) if digit.count > 1]
    if cuts != [axis] or partition.is_by_threads:
        return function()
    types = jax.eval_shape(function)
    (is_owner,) = ir.emit(ir.IsOwner(None), jax.ShapeDtypeStruct((), bool))
    values = lax.cond(is_owner, function, lambda: jax.tree.map(jnp.zeros_like, types))
    return ir.emit(ir.Hand(object(), tuple(values)), *types)
