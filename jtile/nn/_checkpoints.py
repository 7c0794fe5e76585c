"""A quantised array as checkpointers see it: named leaves, and an abstract target to restore."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

import jtile


def to_leaves(q: jtile.QuantizedArray) -> dict[str, Any]:
    """The leaves by their names in the pytree, as Orbax restores them when it has no target."""
    return {key.key: leaf for (key,), leaf in jax.tree.leaves_with_path(q)}


def from_leaves(like: jtile.QuantizedArray, leaves: Mapping[str, Any]) -> jtile.QuantizedArray:
    """The inverse of `to_leaves`, for an array of the same kind as `like`."""
    names, found = list(to_leaves(like)), [name for name, x in leaves.items() if x is not None]
    if set(found) != set(names):
        raise ValueError(
            f"QuantizedArray: the checkpoint holds {found}, and the target needs {names}; "
            "quantise the target with the format, block and zero_point that were saved."
        )
    return jax.tree.structure(like).unflatten(leaves[name] for name in names)


def with_sharding(q: jtile.QuantizedArray, sharding: Sharding | None) -> jtile.QuantizedArray:
    """Gives each abstract leaf that has no sharding its part of one for the whole array."""

    def place(leaf: Any, sharding: Sharding | None) -> Any:
        is_unplaced = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None
        return leaf.update(sharding=sharding) if is_unplaced else leaf

    if isinstance(sharding, NamedSharding):
        return jax.tree.map(place, q, q.shardings(sharding))
    return jax.tree.map(lambda leaf: place(leaf, sharding), q)
