"""The limits of a GPU that plans are chosen for and checked against."""

import dataclasses

LANES_PER_WARP = 32
WARPS_PER_WARPGROUP = 4
MAX_WARPGROUPS = 8  # 1024 threads to a block.
MAX_CLUSTER = 8  # The largest portable cluster.
# By a cluster's size, from cudaOccupancyMaxActiveClusters on an H100 SXM with one block to an SM.
_CLUSTERS_AT_ONCE = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}


@dataclasses.dataclass(frozen=True)
class Device:
    """A Hopper GPU. Models differ in their number of SMs; the defaults are the H100 SXM's."""

    kind: str = "NVIDIA H100 80GB HBM3"
    sms: int = 132
    shared_bytes: int = 227 * 1024  # What one block may use.
    registers: int = 64 * 1024  # Per SM.

    def sms_for(self, cluster: int) -> int:
        """How many SMs can hold clusters of this many blocks.

        A cluster's blocks share one group of up to 18 SMs (a GPC), and each group has SMs left
        over, though never for pairs. Groups differ from chip to chip. Plans use one uneven chip's
        figures, in proportion to the SMs, so that every host of a job makes the same plans.
        """
        size = min(cluster, MAX_CLUSTER)  # A larger one is refused where the plan is checked.
        return self.sms * _CLUSTERS_AT_ONCE[size] * size // Device.sms

    def resident(self, cluster: int, blocks_per_sm: int = 1) -> int:
        """How many clusters of this many blocks run at once."""
        return max(1, self.sms_for(cluster) * blocks_per_sm // cluster)
