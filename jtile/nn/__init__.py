"""Flax NNX layers on jtile's kernels. They need Flax: install the `flax` extra."""

from jtile.nn._linear import Einsum, Linear, LinearGeneral
from jtile.nn._mlp import MLP, GatedMLP

__all__ = ["MLP", "Einsum", "GatedMLP", "Linear", "LinearGeneral"]
