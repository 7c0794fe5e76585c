"""Flax NNX layers on jtile's kernels. They need Flax: install the `flax` extra."""

from jtile.nn._attention import MultiHeadAttention, dot_product_attention
from jtile.nn._linear import Einsum, Linear, LinearGeneral
from jtile.nn._mlp import MLP, GatedMLP
from jtile.nn._moe import MoE
from jtile.nn._quantize import QuantizedKernel, quantize

__all__ = [
    "MLP",
    "Einsum",
    "GatedMLP",
    "Linear",
    "LinearGeneral",
    "MoE",
    "MultiHeadAttention",
    "QuantizedKernel",
    "dot_product_attention",
    "quantize",
]
