"""The `triton` engine: layer lists on CUDA, with Triton kernels and no autograd graph."""
