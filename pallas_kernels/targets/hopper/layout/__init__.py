"""Arrays in registers: their layouts, conversions, and the lowering of each primitive."""
