"""`jtile.moe` for training in fp8: ragged products of the tokens, sorted by their experts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile.nn._axes import spec_of
from jtile.nn._fp8 import Layer, Network


def moe(network: Network, x: Any, choices: Any, weights: Any, layers: Sequence[Layer]) -> Any:
    """If an explicit mesh splits the experts, tokens go to them as they do in `jtile.moe`."""
    run: Any = functools.partial(_sorted_through, network)
    if (spec := spec_of(x)) is None:
        return run(x, choices, weights, layers)
    mesh, tokens = jax.typeof(x).sharding.mesh, jax.P(*tuple(spec)[:-1], None)
    if not (experts := tuple(jax.tree.leaves(tuple(spec_of(layers[0][0]) or ())[:1]))):
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=tokens)
        return run(x, choices, weights, layers)
    shared = [tuple(a for a in jax.tree.leaves(entry) if a in experts) for entry in tokens]
    dims = [(dim, axes) for dim, axes in enumerate(shared) if axes]

    def local(routed: Any, layers: Any) -> jax.Array:
        for dim, axes in dims:
            routed = lax.all_gather(routed, axes, axis=dim, tiled=True)
        x, choices, weights = routed
        out = run(x, choices - lax.axis_index(experts) * len(layers[0][0]), weights, layers)
        for dim, axes in dims[::-1]:
            out = lax.psum_scatter(out, axes, scatter_dimension=dim, tiled=True)
        return lax.psum(out, tuple(a for a in experts if a not in jax.tree.leaves(shared)))

    specs, axes = (tokens, jax.P(experts)), set(mesh.explicit_axes)
    arrays = (
        jax.reshard(each, jax.NamedSharding(mesh, own))
        for each, own in zip(((x, choices, weights), layers), specs, strict=True)
    )
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=tokens, axis_names=axes)
    return mapped(*arrays)


def _sorted_through(network: Network, x: Any, choices: Any, weights: Any, layers: Any) -> Any:
    """A choice that is none of these experts adds nothing."""
    experts, flat = len(layers[0][0]), choices.ravel()
    flat = jnp.where(flat < 0, experts, flat)
    order, sizes = jnp.argsort(flat), jnp.bincount(flat, length=experts)
    rows = jnp.repeat(x.reshape(-1, x.shape[-1]), choices.shape[-1], axis=0)
    rows = network(rows.at[order].get(unique_indices=True), layers, sizes)
    rows = rows.at[jnp.argsort(order)].get(unique_indices=True).reshape(*choices.shape, -1)
    return (rows * weights[..., None].astype(jnp.float32)).sum(-2).astype(rows.dtype)
