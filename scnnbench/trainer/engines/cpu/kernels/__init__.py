"""Numba kernels of the CPU engine. They operate on contiguous NHWC arrays."""
