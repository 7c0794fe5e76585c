"""jtile: a tile language on JAX Pallas, and fast Hopper kernels written in it."""

from jtile._attention.dense import dot_product_attention
from jtile._attention.paged import paged_attention
from jtile._autotune import autotune
from jtile._backends import use_backend
from jtile._explain import explain
from jtile._kernels import Kernel, kernel
from jtile._primitive import RESIDUAL_NAMES
from jtile._products.general import dot_general, einsum
from jtile._products.matmul import gated_matmul, matmul
from jtile._products.plans import MatmulPlan
from jtile._products.ragged import ragged_dot, ragged_dot_general
from jtile._quantized.array import QuantizedArray
from jtile._quantized.conversions import dequantize, quantize
from pallas_kernels.space.algebra import MAX_PLUS, MIN_PLUS, SUM_PROD, Monoid, Semiring
from pallas_kernels.space.level import Count as _Count
from pallas_kernels.tile import (
    TABLE,
    Accumulator,
    Axis,
    Groups,
    Levels,
    Pages,
    Snake,
    Table,
    Tile,
    accumulator,
    axes,
    coordinates,
    pipelined,
    span,
    staged,
)

__version__ = "0.1.0"

TURNS = _Count.TURNS

__all__ = [
    "MAX_PLUS",
    "MIN_PLUS",
    "RESIDUAL_NAMES",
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
    "Semiring",
    "Snake",
    "Table",
    "Tile",
    "accumulator",
    "autotune",
    "axes",
    "coordinates",
    "dequantize",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "gated_matmul",
    "kernel",
    "matmul",
    "paged_attention",
    "pipelined",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "span",
    "staged",
    "use_backend",
]
