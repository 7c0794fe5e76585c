"""All-pairs shortest paths by repeated min-plus squaring, checked against SciPy."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from scipy.sparse import csgraph

import jtile

_NODES = flags.DEFINE_integer("nodes", 300, "The size of the random graph.", lower_bound=2)


@jax.jit
def shortest_paths(weights: jax.Array) -> jax.Array:
    """`weights[i, j]` is the length of the edge from i to j: infinite if there is none."""
    distances = jnp.fill_diagonal(weights, 0, inplace=False)

    def double(_: int, known: jax.Array) -> jax.Array:  # Paths of twice as many edges.
        return jtile.matmul(known, known, semiring=jtile.MIN_PLUS)

    return jax.lax.fori_loop(0, (len(weights) - 1).bit_length(), double, distances)


def random_graph(nodes: int) -> np.ndarray:
    """About three edges from each node, so that some pairs have no path."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 100, (nodes, nodes))
    return np.where(rng.random((nodes, nodes)) < 3 / nodes, lengths, np.inf).astype(np.float32)


def main(_: Sequence[str]) -> None:
    weights = random_graph(_NODES.value)
    distances = np.asarray(shortest_paths(weights))
    np.testing.assert_array_equal(distances, csgraph.shortest_path(weights))
    print(
        f"{np.isfinite(distances).mean():.0%} of pairs have a path; every distance equals SciPy's."
    )


if __name__ == "__main__":
    app.run(main)
