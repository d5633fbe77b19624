"""The unit of execution of the fused engines: one or more layers with an explicit backward pass."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Stage(Protocol):
    """Activations and their gradients are contiguous NHWC tensors."""

    def forward(self, x: Tensor, training: bool) -> Tensor:
        """Return the output for `x`, and save what `backward` needs."""

    def backward(self, grad_output: Tensor) -> Tensor:
        """Compute the parameter gradients, and return the gradient of the last forward input.

        The first trainable stage may skip its input gradient and return `grad_output`.
        """


def run_forward(stages: Sequence[Stage], images: Tensor, training: bool) -> Tensor:
    """Pass NCHW `images` through `stages`, and return the NHWC output."""
    x = images.permute(0, 2, 3, 1).contiguous()
    for stage in stages:
        x = stage.forward(x, training)
    return x
