"""The program form that kernels are traced to, and the targets that run it."""
