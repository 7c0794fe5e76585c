"""Lowers every public operation for Hopper, with its gradient, over all pairs of its options."""
