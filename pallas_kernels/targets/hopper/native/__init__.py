"""The `Machine` that emits PTX."""

from pallas_kernels.targets.hopper.native.memory import lines, load, store
from pallas_kernels.targets.hopper.native.tensor_cores import hold, sums, wgmma

__all__ = ["hold", "lines", "load", "store", "sums", "wgmma"]
