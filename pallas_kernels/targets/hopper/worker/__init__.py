"""What all emitted code works with: the block's memory, the worker's state, and its machine."""
