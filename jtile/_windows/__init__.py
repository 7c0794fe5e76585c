"""Operations on sliding windows: convolution, pooling and resizing."""
