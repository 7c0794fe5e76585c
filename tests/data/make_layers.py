"""Stores layers' parameters and outputs in `layers_7d3c586.npz`. Run it under that release."""

import pathlib

import jax
import numpy as np
from flax import nnx

import jtile.nn

FILE = pathlib.Path(__file__).with_name("layers_7d3c586.npz")
X = np.sin(np.arange(4 * 32, dtype=np.float32)).reshape(4, 32)


def model(seed):
    nn, rngs = jtile.nn, {"rngs": nnx.Rngs(seed)}
    return nnx.Sequential(
        nn.Linear(32, 32, **rngs),
        nn.LayerNorm(32, **rngs),
        nn.MLP(32, 8, **rngs),
        nn.RMSNorm(32, **rngs),
        nn.GatedMLP(32, 8, **rngs),
        nn.MoE(32, 8, num_experts=3, **rngs),
        nn.quantize(nn.Linear(32, 32, **rngs), "int4", block=32, zero_point=True),
        nn.quantize(nn.MoE(32, 8, num_experts=3, **rngs), "int8"),
    )


def leaves(layers):
    """By their paths, with the tree that they make."""
    pairs, tree = jax.tree.flatten_with_path(nnx.state(layers))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pairs}, tree


if __name__ == "__main__":
    np.savez_compressed(FILE, output=model(0)(X), **leaves(model(0))[0])
