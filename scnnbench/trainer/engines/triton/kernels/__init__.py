"""Triton kernels. Activations are NHWC. A pointer argument of None disables its operation."""
