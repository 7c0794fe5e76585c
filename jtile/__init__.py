"""jtile: a tile language on JAX Pallas, and fast Hopper kernels written in it."""

from jtile._autotune import autotune
from jtile._backends import use_backend
from jtile._explain import explain
from jtile._kernels import Kernel, kernel
from jtile._primitive import RESIDUAL_NAMES
from jtile._products.general import dot_general, einsum
from jtile._products.matmul import gated_matmul, matmul
from jtile._products.plans import MatmulPlan
from pallas_kernels.space.algebra import MAX_PLUS, MIN_PLUS, SUM_PROD, Monoid, Semiring
from pallas_kernels.space.level import Count as _Count
from pallas_kernels.tile import (
    TABLE,
    Accumulator,
    Axis,
    Levels,
    Snake,
    Table,
    Tile,
    accumulator,
    axes,
    coordinates,
    pipelined,
    span,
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
    "Kernel",
    "Levels",
    "MatmulPlan",
    "Monoid",
    "Semiring",
    "Snake",
    "Table",
    "Tile",
    "accumulator",
    "autotune",
    "axes",
    "coordinates",
    "dot_general",
    "einsum",
    "explain",
    "gated_matmul",
    "kernel",
    "matmul",
    "pipelined",
    "span",
    "use_backend",
]
