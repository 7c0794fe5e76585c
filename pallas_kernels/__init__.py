"""The tile language, its targets and the kernels written in it. Internal: import `jtile`."""
