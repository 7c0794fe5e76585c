"""The sizes of a ragged product's groups, and its plain-JAX definition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile._operations import Labels
from pallas_kernels.space import groups

_MOST = 2**31 - 1


def sizes_of(call: str, sizes: Any) -> jax.Array:
    sizes = jnp.asarray(sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer) or not sizes.ndim:
        raise TypeError(
            f"{call}: group_sizes is {sizes.dtype}{list(sizes.shape)}; "
            "give an integer for each group."
        )
    if jnp.iinfo(sizes.dtype).max > _MOST:
        sizes = jnp.clip(sizes, 0, _MOST)
    return sizes.astype(jnp.int32)


def within(sizes: jax.Array, first: Any, count: int) -> jax.Array:
    """How much of each group lies in the `count` rows from `first` on."""
    stops = jnp.clip(groups.stops(sizes, _MOST) - first, 0, count)
    return jnp.diff(stops, prepend=jnp.int32(0))


def cleared(x: jax.Array, labels: Sequence[int], ragged: int, sizes: jax.Array) -> jax.Array:
    """`x` with zeros after the last group, if it has the ragged axis."""
    if ragged not in labels:
        return x
    dim = labels.index(ragged)
    rows = lax.broadcasted_iota(jnp.int32, x.shape, dim)
    return jnp.where(rows < within(sizes, 0, x.shape[dim]).sum(), x, jnp.zeros_like(x))


def reference(
    labels: Sequence[Labels], ragged: int, lhs: Any, rhs: Any, sizes: jax.Array, **options: Any
) -> tuple[jax.Array, list[int]]:
    """The product by `lax`, and its labels. `labels` are those of the arrays, then the result."""
    a, b, (group,), out = labels
    if ragged not in a:
        (a, lhs), (b, rhs) = (b, rhs), (a, lhs)
    sizes = within(sizes, 0, lhs.shape[a.index(ragged)])

    summed, batch = ([x for x in a if x in b and (x in out) == kept] for kept in (False, True))
    dims = tuple(([a.index(x) for x in xs], [b.index(x) for x in xs]) for xs in (summed, batch))
    numbers = lax.RaggedDotDimensionNumbers(
        dims, [a.index(ragged)], [b.index(group)] if group in b else []
    )
    made = [*batch, *(x for x in a if x not in b), *(x for x in b if x not in (*a, group))]
    made = [group, *made] if group in out else made
    result = lax.ragged_dot_general(
        cleared(lhs, a, ragged, sizes), cleared(rhs, b, ragged, sizes), sizes, numbers, **options
    )
    return cleared(result, made, ragged, sizes), made
