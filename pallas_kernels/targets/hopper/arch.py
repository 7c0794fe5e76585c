"""What a Hopper GPU has. `space.device.Device` holds the figures that differ between models."""

from pallas_kernels.space.device import LANES_PER_WARP, WARPS_PER_WARPGROUP

THREADS = LANES_PER_WARP * WARPS_PER_WARPGROUP  # In a warpgroup.
MAX_REGISTERS = 255  # For one thread.
WORD_BYTES = 16  # The widest load or store that a thread can make.
SECTOR_BYTES = 32  # L2 writes a part of a sector much more slowly than all of it.

WGMMA_ROWS = 64
WGMMA_DEPTH = 32  # Bytes along the contracted axis in one instruction.
ATOM = 8  # The step of wgmma's columns, and the rows of a swizzle pattern.
SWIZZLES = (128, 64, 32)  # The bytes across a swizzled panel in shared memory.

COPY_ALIGNMENT = 4  # The fewest bytes that `cp.async` moves.
TMA_ALIGNMENT = 16  # Bytes, of every stride and of every start along the last axis.
MAX_BOX = 256  # Elements along each dimension of one TMA copy.
BOX_ALIGNMENT = 128  # Bytes, of where a TMA copy lands in shared memory.
