"""Attention in the tile language: forward, backward, forward mode, and paged."""
