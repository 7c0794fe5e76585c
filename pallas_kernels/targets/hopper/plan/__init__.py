"""Every decision about a kernel, made and checked before any code is emitted."""
