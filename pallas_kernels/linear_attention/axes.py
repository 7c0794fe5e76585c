"""The axes that these kernels share."""

from jax import lax

from pallas_kernels import tile

CHUNK = 64  # Tokens. A chunk's own tokens meet in products, and earlier ones through the state.

B, M, D, E = tile.axes("batch token key_feature value_feature")
N, C = tile.axes("other_token chunk")  # N is a second name for the tokens of one chunk.
H, V, J = tile.axes("key_head value_head member")  # A key head's group of value heads has members.


def of_own_head(x: tile.Tile) -> tile.Tile:
    """Queries or keys, at the head that this block's value head reads."""
    return x.at({H: lax.div(tile.span(V)[0], x.size(V) // x.size(H))})
