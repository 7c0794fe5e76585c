"""Walks a body and its plan, and emits the kernel."""
