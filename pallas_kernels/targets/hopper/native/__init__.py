"""The `Machine` that emits PTX."""

from pallas_kernels.targets.hopper.native.decoding import codes, widen
from pallas_kernels.targets.hopper.native.descriptors import loading
from pallas_kernels.targets.hopper.native.functions import function
from pallas_kernels.targets.hopper.native.memory import (
    add,
    clear,
    clear_vector,
    lines,
    load,
    put,
    store,
    vector,
)
from pallas_kernels.targets.hopper.native.partials import (
    arrive,
    await_arrivals,
    fence,
    spill,
    unspill,
)
from pallas_kernels.targets.hopper.native.rows import (
    await_rows,
    commit_rows,
    copy_rows,
    open_rows,
    row_numbers,
)
from pallas_kernels.targets.hopper.native.scales import gather, spread
from pallas_kernels.targets.hopper.native.tensor_cores import hold, settle, sums, wgmma
from pallas_kernels.targets.hopper.native.unaligned import fill, store_rows

__all__ = [
    "add",
    "arrive",
    "await_arrivals",
    "await_rows",
    "clear",
    "clear_vector",
    "codes",
    "commit_rows",
    "copy_rows",
    "fence",
    "fill",
    "function",
    "gather",
    "hold",
    "lines",
    "load",
    "loading",
    "open_rows",
    "put",
    "row_numbers",
    "settle",
    "spill",
    "spread",
    "store",
    "store_rows",
    "sums",
    "unspill",
    "vector",
    "wgmma",
    "widen",
]
