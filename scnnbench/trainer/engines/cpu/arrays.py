"""Conversion of tensors to the arrays that the numba kernels take."""

import numpy as np
import torch
from torch import Tensor


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a zero-copy view of `tensor`. NumPy has no bf16, so that is viewed as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
