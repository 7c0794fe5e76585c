"""`quantize`, and its kernel. The arrays that it makes are in `_quantized`."""
