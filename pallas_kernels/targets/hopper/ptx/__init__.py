"""Inline PTX, and the private names of JAX that the target needs."""
