"""The axes of every attention kernel."""

from pallas_kernels import tile

# Batch, key head, query head of that key head, query, key, and the two head sizes.
B, H, G, M, N, D, E = tile.axes("b h g m n d e")
