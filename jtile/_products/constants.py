"""The constants of the cost model. `benchmarks/fit_costs.py` fits them to measured times."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Constants:
    """Fitted to kernel times on an H100 SXM. Times are in µs, and rates are per µs.

    A constant of zero turns its term off, and no fit changes it.
    """

    launch: float = 1.43  # Of a kernel, to its first product.
    cluster: float = 0.682  # More to launch clusters.
    kernel: float = 1.91  # A further, small kernel.
    tensor: float = 7.53e6  # One SM's 16-bit flops,
    power: float = 13e6  # and the same within its share of the chip's power.
    energy: float = 25  # The 16-bit flops whose power one byte from shared memory takes.
    fetch: float = 4500  # The same for a line from L2.
    sideways: float = 1.07  # The extra power of a tile whose rows lie along wgmma's columns.
    promotion: float = 72  # The columns whose product takes as long as scaling a pass's sums,
    scales: float = 32  # and the rows whose product takes as long as loading the columns' scales.
    scalar: float = 435e3  # One SM's float32 flops.
    addressing: float = 1.04  # Their cost where a warpgroup's columns start at a run-time place.
    shared: float = 226e3  # Bytes from shared memory to the tensor cores.
    intake: float = 162e3  # Bytes into one SM,
    requests: float = 886  # and the cache lines that it can ask for.
    row: float = 0.103  # What each new row adds to those requests,
    narrow: float = 3.43  # and what one that is much shorter than a line costs.
    multicast: float = 1.61  # How much slower bytes arrive by multicast.
    outside: float = 0  # The requests that TMA takes to fill a panel's row with zeros,
    clipped: float = 0  # or to fill the end of one,
    half_sector: float = 0  # and what that adds if the row ends inside a sector.
    batch: float = 0.7  # For a filler's threads to load as many 16-byte words as they can hold,
    word: float = 0.06  # and to shift and store each.
    async_runs: float = 10e3  # The runs of 4 or 8 bytes that one filler can start with `cp.async`.
    small_l1: float = 1.7  # What both lose if stages take all of shared memory, and so of L1.
    handover: float = 0.63  # How long a filler with a single stage waits to have it back.
    starved: float = 1.7  # The cost of having only two stages.
    latency: float = 0.652  # Of a load.
    step: float = 0.0287  # The least that a step takes,
    copy: float = 0.00969  # and each of its TMA copies.
    lines: float = 160e3  # That L2 serves to all SMs,
    split_line: float = 1  # and how many more it takes to serve a row that straddles two.
    memory: float = 3.09e6  # Bytes.
    idle: float = 0  # How much slower they come while some SMs have no tile.
    straddle: float = 0.182  # The extra memory traffic of a line that two steps share,
    apart: float = 0.41  # the same if those steps run in different clusters,
    overfetch: float = 0.19  # for rows that threads load,
    reread: float = 0  # and for an operand that several clusters read.
    sector: float = 181  # The bytes that writing part of a sector costs,
    drift: float = 0  # and how that grows with each wave, as persistent blocks drift apart.
    pad: float = 2.98e6  # Bytes of XLA's copies.
    tile: float = 0.00546  # Between two tiles.
    relaunch: float = 0.5  # The same where each has a block of its own.
    piece: float = 0.0459  # For each piece of a drain.
    drain: float = 50.1e3  # Bytes by TMA, from one SM;
    by_threads: float = 31.8e3  # by threads;
    scatter: float = 18.4e3  # and straight from registers.
    alone: float = 1.29  # How much slower one warpgroup drains than two.
    deferred: float = 0.57  # What is saved of a piece that leaves during the next tile.
    instruction: float = 253e3  # An epilogue's, on one SM.
    arguments: float = 22e3  # Bytes that an epilogue loads, on one SM.
    spill: float = 24.3e3  # Bytes of partial sums, to or from one SM.
    each_split: float = 0  # For a merge to visit one of a split's runs.
    meet: float = 0.0756  # A merge's barrier or counter.
    shallow: float = 1.04  # The cost of a ring too short to ride out a slow load.
    sharing: float = 1.015  # A factor, where more than two blocks wait for a stage they share.
    stream: float = 1.2  # The cost of blocks being out of step in stream-K.
    blend: float = 4.41  # How sharply the largest of several limits decides,
    overlap: float = 4.41  # and the longer of a walk and a drain that runs beside it.


H100 = Constants()
# Fitted apart, to the products that `straddles_lines` picks out. There L2 is the usual limit.
STRADDLING = Constants(
    launch=1.74, cluster=0.518, kernel=1.26, power=9.71e6, energy=1.77, fetch=176, sideways=1,
    intake=548e3, requests=1900, row=0.698, narrow=2.58, multicast=3.45, outside=5.26, clipped=2.03,
    half_sector=6.24, batch=0.481, word=0.0824, async_runs=8630, small_l1=1.49, handover=0.631,
    starved=1.58, latency=0.678, step=0.0944, copy=0.02, lines=157e3, split_line=1.81,
    memory=3.11e6, idle=0.0815, straddle=0.074, apart=0.315, overfetch=0.149, reread=0.311,
    sector=145, drift=0.0127, pad=2.96e6, tile=0.000845, relaunch=0.266, piece=0.0197, drain=46.2e3,
    by_threads=39.8e3, alone=1.05, deferred=0.443, spill=25.1e3, each_split=0.0189, meet=0.637,
    shallow=1.03, sharing=1.002, stream=1.05, blend=3.79, overlap=1.3,
)  # fmt: skip
