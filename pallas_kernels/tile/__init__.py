"""The tile language: what a kernel's body is written in."""

from pallas_kernels.space.axes import Axis, axes
from pallas_kernels.space.groups import Groups
from pallas_kernels.space.levels import Levels
from pallas_kernels.space.orders import Snake
from pallas_kernels.space.pages import Pages
from pallas_kernels.tile.accumulators import Accumulator, accumulator
from pallas_kernels.tile.kernels import QUEUE, TABLE, Kernel, kernel
from pallas_kernels.tile.owners import once
from pallas_kernels.tile.pipelines import pipelined
from pallas_kernels.tile.places import coordinates, span
from pallas_kernels.tile.reducers import Reducer, fold
from pallas_kernels.tile.tiles import Table, Tile, staged

__all__ = [
    "QUEUE",
    "TABLE",
    "Accumulator",
    "Axis",
    "Groups",
    "Kernel",
    "Levels",
    "Pages",
    "Reducer",
    "Snake",
    "Table",
    "Tile",
    "accumulator",
    "axes",
    "coordinates",
    "fold",
    "kernel",
    "once",
    "pipelined",
    "span",
    "staged",
]
