"""The `Machine` that emits PTX."""

from pallas_kernels.targets.hopper.native.decoding import codes, spread
from pallas_kernels.targets.hopper.native.descriptors import loading
from pallas_kernels.targets.hopper.native.functions import function
from pallas_kernels.targets.hopper.native.memory import lines, load, put, store
from pallas_kernels.targets.hopper.native.partials import (
    arrive,
    await_arrivals,
    fence,
    spill,
    unspill,
)
from pallas_kernels.targets.hopper.native.tensor_cores import hold, sums, wgmma
from pallas_kernels.targets.hopper.native.unaligned import fill, store_rows

__all__ = [
    "arrive",
    "await_arrivals",
    "codes",
    "fence",
    "fill",
    "function",
    "hold",
    "lines",
    "load",
    "loading",
    "put",
    "spill",
    "spread",
    "store",
    "store_rows",
    "sums",
    "unspill",
    "wgmma",
]
