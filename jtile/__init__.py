"""jtile: a tile language on JAX Pallas, and fast Hopper kernels written in it."""

from jtile._attention.block_masks import block_mask
from jtile._attention.dense import dot_product_attention
from jtile._attention.paged import paged_attention
from jtile._autotune import autotune
from jtile._backends import use_backend
from jtile._decoding.pages import write_pages
from jtile._decoding.qkv import write_qkv
from jtile._decoding.rope import rope
from jtile._decoding.sample import sample
from jtile._experts.moe import moe
from jtile._explain import explain
from jtile._kernels import Kernel, kernel
from jtile._linear_attention.calls import gated_delta_rule, linear_attention
from jtile._losses.cross_entropy import linear_cross_entropy
from jtile._primitive import RESIDUAL_NAMES
from jtile._products.general import dot_general, einsum
from jtile._products.matmul import gated_matmul, matmul
from jtile._products.plans import MatmulPlan
from jtile._products.ragged import ragged_dot, ragged_dot_general
from jtile._quantized.array import QuantizedArray
from jtile._quantized.conversions import dequantize
from jtile._quantizing.quantize import quantize
from jtile._reductions.norms import layer_norm, rms_norm, softmax
from jtile._reductions.recurrence import linear_recurrence
from jtile._reductions.reduce import argmax, argmin, reduce
from jtile._reductions.top_k import top_k
from jtile._windows.convolution import conv_general_dilated
from jtile._windows.pools import avg_pool, max_pool
from jtile._windows.resize import resize
from pallas_kernels.space.algebra import (
    ARGMAX,
    ARGMIN,
    MAX,
    MAX_PLUS,
    MIN,
    MIN_PLUS,
    PRODUCT,
    SUM,
    SUM_PROD,
    Monoid,
    Semiring,
    largest,
)
from pallas_kernels.space.level import Count as _Count
from pallas_kernels.tile import (
    QUEUE,
    TABLE,
    Accumulator,
    Axis,
    Groups,
    Levels,
    Pages,
    Reducer,
    Snake,
    Table,
    Tile,
    accumulator,
    axes,
    coordinates,
    fold,
    pipelined,
    span,
    staged,
)

__version__ = "0.1.0"

TURNS = _Count.TURNS

__all__ = [
    "ARGMAX",
    "ARGMIN",
    "MAX",
    "MAX_PLUS",
    "MIN",
    "MIN_PLUS",
    "PRODUCT",
    "QUEUE",
    "RESIDUAL_NAMES",
    "SUM",
    "SUM_PROD",
    "TABLE",
    "TURNS",
    "Accumulator",
    "Axis",
    "Groups",
    "Kernel",
    "Levels",
    "MatmulPlan",
    "Monoid",
    "Pages",
    "QuantizedArray",
    "Reducer",
    "Semiring",
    "Snake",
    "Table",
    "Tile",
    "accumulator",
    "argmax",
    "argmin",
    "autotune",
    "avg_pool",
    "axes",
    "block_mask",
    "conv_general_dilated",
    "coordinates",
    "dequantize",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "fold",
    "gated_delta_rule",
    "gated_matmul",
    "kernel",
    "largest",
    "layer_norm",
    "linear_attention",
    "linear_cross_entropy",
    "linear_recurrence",
    "matmul",
    "max_pool",
    "moe",
    "paged_attention",
    "pipelined",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "reduce",
    "resize",
    "rms_norm",
    "rope",
    "sample",
    "softmax",
    "span",
    "staged",
    "top_k",
    "use_backend",
    "write_pages",
    "write_qkv",
]
