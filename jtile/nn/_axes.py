"""What layers need of the mesh axes in an array's type."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax
from jax import lax


def spec_of(x: jax.Array) -> jax.P | None:
    """How an explicit mesh shards `x`, as an `out_sharding`."""
    sharding = jax.typeof(x).sharding
    return sharding.spec if sharding.mesh.explicit_axes else None


def varying_alike(*operands: Any) -> tuple[Any, ...]:
    """Inside `shard_map`, casts the operands to vary over the same mesh axes."""

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying"), operands)


def joined(x: jax.Array, *counts: int) -> jax.Array:
    """Makes one axis of each run of `counts` axes at the end of `x`."""
    ends = itertools.accumulate(counts, initial=x.ndim - sum(counts))
    runs = [slice(dim, dim + 1) for dim in range(x.ndim - sum(counts))]
    runs += itertools.starmap(slice, itertools.pairwise(ends))
    shape, spec = [math.prod(x.shape[run]) for run in runs], spec_of(x)
    if spec is None:
        return x.reshape(shape)
    spec = jax.P(*(tuple(jax.tree.leaves(tuple(spec)[run])) or None for run in runs))
    with jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh):
        return lax.reshape(x, shape, out_sharding=spec)


def split(x: jax.Array, tokens: tuple[int, ...], like: jax.P | None, wanted: Any) -> jax.Array:
    """Reshapes a matrix's rows to `tokens`, sharded as `wanted`, or else as in `like`."""
    shape, spec = (*tokens, x.shape[-1]), spec_of(x)
    if spec is None:
        return x.reshape(shape)
    own = [None] * len(tokens) if like is None else tuple(like)[:-1]
    with jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh):
        return lax.reshape(
            x, shape, out_sharding=jax.P(*own, tuple(spec)[-1]) if wanted is None else wanted
        )
