"""Attention as JAX operations."""
