"""Flax NNX layers on jtile's kernels. They need Flax: install the `flax` extra."""

from jtile.nn._attention import MultiHeadAttention, dot_product_attention
from jtile.nn._delta_net import GatedDeltaNet
from jtile.nn._linear import Conv, Einsum, Linear, LinearGeneral
from jtile.nn._mamba import Mamba2
from jtile.nn._mlp import MLP, GatedMLP
from jtile.nn._moe import MoE
from jtile.nn._norms import LayerNorm, RMSNorm
from jtile.nn._quantize import QuantizedKernel, quantize

__all__ = [
    "MLP",
    "Conv",
    "Einsum",
    "GatedDeltaNet",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "Mamba2",
    "MoE",
    "MultiHeadAttention",
    "QuantizedKernel",
    "RMSNorm",
    "dot_product_attention",
    "quantize",
]
