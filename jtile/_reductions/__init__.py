"""Reductions, and the operations that are made of them: softmax, norms, top-k, recurrences."""
