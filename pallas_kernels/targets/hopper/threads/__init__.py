"""The Hopper target for levels with lanes or warps: each thread loads and holds its own cells."""
