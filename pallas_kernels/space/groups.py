"""Ragged axes: run-time sizes divide one axis among the indices of another."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.space.axes import Axis, require_distinct
from pallas_kernels.space.indices import Index


@dataclasses.dataclass(frozen=True)
class Groups:
    """In place of an operand's axes: it holds the sizes of consecutive groups along `axis`.

    At index g of the batch axis `by`, every window is bounded to group g, and blocks take only
    the tiles that touch it. A negative size counts as zero, and groups stop at the axis's end. If
    blocks cut `axis`, what follows the last group is a group too, whose walks take no steps.
    """

    axis: Axis
    by: Axis

    def __post_init__(self) -> None:
        require_distinct("Groups", (self.axis, self.by))


class Group(NamedTuple):
    """One group: its range along the ragged axis, and the range of the launch's tiles it has."""

    number: Index
    start: Index
    stop: Index
    first_tile: Index
    end_tile: Index


def stops(sizes: jax.Array, extent: int) -> jax.Array:
    """Where each group ends, on an axis of that `extent`."""
    clipped = jnp.clip(sizes, 0, extent).astype(jnp.uint32)
    ends = lax.associative_scan(
        lambda a, b: jnp.minimum(a + b, extent), clipped, axis=sizes.ndim - 1
    )
    return ends.astype(jnp.int32)
