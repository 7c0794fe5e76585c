"""Quantised arrays: their formats, how they are made, and how they are stored."""
