"""The scalars that go with each token of a chunk."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.linear_attention.axes import CHUNK, M, N
from pallas_kernels.tile import Axis, Tile


class Gates(NamedTuple):
    """Vectors over the tokens. Norms are factors here, so no normalised copy of q or k is made.

    Attributes:
        before: The log2 of the decay from the chunk's start to each token, its own included.
        after: The same from each token to the chunk's end, its own left out.
        q_scale: What a query is multiplied by: the call's scale, over any norm.
        k_scale: The same for a key with which the delta rule reads the state.
        strength: The same for a key that is written: any beta, over any norm.
    """

    before: Tile
    after: Tile
    q_scale: Tile | None = None
    k_scale: Tile | None = None
    strength: Tile | None = None

    def between(self, strictly: bool = False) -> jax.Array:
        """Over (M, N): what is left at token M of the write of token N."""
        row, column = (lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), dim) for dim in (0, 1))
        log = along(self.after, N, (M, N)) - along(self.after, M, (M, N))
        return jnp.where(row > column if strictly else row >= column, jnp.exp2(log), 0)

    def reads(self, scale: Tile | None, axis: Axis, frame: tuple[Axis, ...]) -> jax.Array:
        """The factor of each token's read of the state with which the chunk began."""
        return along(scale, axis, frame) * jnp.exp2(along(self.before, axis, frame))

    def writes(self, axis: Axis, frame: tuple[Axis, ...]) -> jax.Array:
        """The factor of each token's write in the state with which the chunk ends."""
        return along(self.strength, axis, frame) * jnp.exp2(along(self.after, axis, frame))

    def whole(self) -> jax.Array:
        """The whole chunk's decay, `[1, 1]`. Along N, every warp has the first token's logs."""
        return jnp.exp2((along(self.before, N, (M, N)) + along(self.after, N, (M, N)))[:, :1])


def along(vector: Tile | None, axis: Axis, frame: tuple[Axis, ...]) -> Any:
    """A vector's values along the `axis` of `frame` that stands for tokens. With none, ones."""
    return vector.renamed(M, axis).load(*frame) if vector else 1.0
