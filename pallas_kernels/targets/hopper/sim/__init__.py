"""Stands in for `ptx`, so that tests can run Hopper kernels on a CPU."""
