"""The limits of a GPU that plans are chosen for and checked against."""

import dataclasses

LANES_PER_WARP = 32
WARPS_PER_WARPGROUP = 4
MAX_WARPGROUPS = 8  # 1024 threads to a block.
MAX_CLUSTER = 8  # The largest portable cluster.


@dataclasses.dataclass(frozen=True)
class Device:
    """A Hopper GPU. Models differ in their number of SMs; the defaults are the H100 SXM's."""

    kind: str = "NVIDIA H100 80GB HBM3"
    sms: int = 132
    shared_bytes: int = 227 * 1024  # What one block may use.
    registers: int = 64 * 1024  # Per SM.
