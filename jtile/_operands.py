"""An operation's operands and results: arrays, or quantised arrays, which have several leaves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jtile._quantized import conversions
from jtile._quantized.array import QuantizedArray, Scheme

MAX_AXIS = 2**31 - 2**26  # Split walks reach past an axis's end, and indices are int32.


@dataclasses.dataclass(frozen=True)
class Types:
    """The shapes and dtypes of some operands, in a form that can be hashed."""

    leaves: tuple[jax.ShapeDtypeStruct, ...]
    tree: Any

    @classmethod
    def of(cls, operands: Sequence[Any]) -> Types:
        leaves, tree = jax.tree.flatten(tuple(operands))
        return cls(tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), tree)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tree.unflatten(self.leaves))


def is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedArray)


def unserved(arrays: Sequence[Any]) -> str | None:
    """Why no kernel takes arrays of these shapes, if none does."""
    sizes = [size for x in arrays for size in x.shape]
    if not all(isinstance(size, int) for size in sizes):
        return "no kernel serves symbolic shapes"
    return (
        f"no kernel serves an axis longer than {MAX_AXIS}"
        if max(sizes, default=0) > MAX_AXIS
        else None
    )


def typed(shape: Sequence[int], dtype: Any) -> Any:
    """The type of an array. A `Scheme` in place of a dtype makes it a quantised one."""
    if isinstance(dtype, Scheme):
        return conversions.abstract(tuple(shape), dtype)
    return jax.ShapeDtypeStruct(shape, dtype)


def dense(x: Any) -> Any:
    return conversions.dequantize(x) if is_quantized(x) else x


def tangent(x: Any, tangents: Sequence[Any]) -> Any:
    """An operand's tangent, from those of its leaves. That of a quantised array is plain."""
    moving = [number for number, each in enumerate(tangents) if each is not None]
    if not is_quantized(x) or not moving:
        return tangents[0]
    leaves, tree = jax.tree.flatten(x)

    def value(*some: jax.Array) -> jax.Array:
        changed = dict(enumerate(leaves)) | dict(zip(moving, some, strict=True))
        return dense(tree.unflatten(changed.values()))

    return jax.jvp(value, [leaves[n] for n in moving], [tangents[n] for n in moving])[1]


def squeezed(x: Any, dims: Sequence[int]) -> Any:
    """`x.squeeze`. A quantised array stays so, unless that takes an axis of its blocks."""
    if not is_quantized(x) or not dims:
        return x.squeeze(dims) if dims else x
    if max(dims) >= x.ndim - max(2, len(x._scheme.block)):
        return dense(x).squeeze(dims)
    return jax.tree.map(lambda leaf: leaf.squeeze(dims), x)


def for_kernel(x: Any) -> Any:
    return x._packed() if is_quantized(x) else x


def assembled(like: Sequence[Any], leaves: Sequence[jax.Array]) -> list[Any]:
    """The results of a kernel, as the types `like`."""
    types, tree = jax.tree.flatten(list(like))
    return tree.unflatten([x.reshape(t.shape) for x, t in zip(leaves, types, strict=True)])


def spec_of(x: Any) -> P:
    """How an operand is sharded, from the type of its first leaf."""
    if not is_quantized(x):
        return x.sharding.spec
    spec = (*x._codes.sharding.spec, *[None] * x.ndim)
    return P(*(spec[x._order.index(dim)] for dim in range(x.ndim)))


def shardings(x: Any, sharding: Any) -> Any:
    """A sharding or spec for each leaf of an operand, from one for all of it."""
    return x.shardings(sharding) if is_quantized(x) else sharding


def leaf_labels(x: Any, labels: Sequence[int]) -> list[list[int | None]]:
    """For each axis of each leaf, the label that it follows, if any."""
    dims = x._dims if is_quantized(x) else [range(len(labels))]
    return [[None if dim is None else labels[dim] for dim in each] for each in dims]


def can_split(x: Any, dim: int, devices: int) -> bool:
    return (x._units(dim) if is_quantized(x) else x.shape[dim]) % devices == 0


def batch_size(arrays: Sequence[Any], dims: Sequence[int | None]) -> int:
    return next(x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None)


def with_batch_first(x: Any, dims: Any, size: int) -> Any:
    """An operand under `vmap`, each of whose leaves has its batch axis at `dims` or lacks one."""
    leaves, tree = jax.tree.flatten(x)
    each = zip(leaves, dims if isinstance(dims, list) else [dims] * len(leaves), strict=True)
    return tree.unflatten(
        jnp.broadcast_to(leaf, (size, *leaf.shape)) if dim is None else jnp.moveaxis(leaf, dim, 0)
        for leaf, dim in each
    )
