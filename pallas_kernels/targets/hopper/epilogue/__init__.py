"""Merging partial results and writing tiles to global memory."""
