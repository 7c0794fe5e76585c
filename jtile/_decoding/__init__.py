"""`rope`, `write_pages`, `write_qkv` and `sample`."""
