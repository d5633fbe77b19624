"""The `tuned` engine: layer lists on the CPU, with numba kernels and no autograd graph."""
