"""`rope`, `write_pages` and `sample`."""
