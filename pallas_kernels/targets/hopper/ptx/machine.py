"""The `Machine` that emits PTX: this module's names are its methods."""

# ruff: noqa: F401
# pyright: reportUnusedImport=false

from pallas_kernels.targets.hopper.ptx.barriers import wait
from pallas_kernels.targets.hopper.ptx.decoding import codes, widen
from pallas_kernels.targets.hopper.ptx.descriptors import loading
from pallas_kernels.targets.hopper.ptx.functions import function
from pallas_kernels.targets.hopper.ptx.memory import (
    add,
    clear,
    clear_vector,
    lines,
    prefetch,
    put,
    vector,
)
from pallas_kernels.targets.hopper.ptx.partials import (
    arrive,
    await_arrivals,
    draw,
    fence,
    load_partial,
    receive,
    send,
    store_partial,
)
from pallas_kernels.targets.hopper.ptx.registers import fragments, registers
from pallas_kernels.targets.hopper.ptx.rows import (
    await_rows,
    commit_rows,
    copy_cells,
    copy_rows,
    open_rows,
)
from pallas_kernels.targets.hopper.ptx.scales import gather, spread
from pallas_kernels.targets.hopper.ptx.tensor_cores import hold, settle, sums, wgmma
from pallas_kernels.targets.hopper.ptx.unaligned import fill, store_rows
