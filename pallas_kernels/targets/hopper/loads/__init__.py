"""Filling stages in shared memory, and reading them."""
