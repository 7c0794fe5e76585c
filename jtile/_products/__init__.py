"""Dense products: `matmul`, `dot_general` and `einsum`."""
