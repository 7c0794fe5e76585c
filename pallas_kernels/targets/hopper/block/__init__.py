"""What a running block has: its memory, its barriers, and the instructions that it can issue."""
