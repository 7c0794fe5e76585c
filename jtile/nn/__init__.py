"""Flax NNX layers on jtile's kernels. They need Flax: install the `flax` extra."""

from jtile.nn._attention import MultiHeadAttention, dot_product_attention
from jtile.nn._norms import LayerNorm, RMSNorm
from jtile.nn._linear import Conv, Einsum, Linear, LinearGeneral
from jtile.nn._mlp import MLP, GatedMLP
from jtile.nn._moe import MoE
from jtile.nn._quantize import QuantizedKernel, quantize

__all__ = [
    "Conv",
    "LayerNorm",
    "RMSNorm",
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
