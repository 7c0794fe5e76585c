"""The Hopper target: Mosaic GPU kernels with a producer warpgroup, TMA rings and wgmma."""
