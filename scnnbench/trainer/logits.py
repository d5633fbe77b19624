"""Extraction of logits from a module's output, and the gradient of the loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from scnnbench.models.user_errors import wrap_user_errors


def extract_logits(output: object) -> Tensor:
    """Return the logits in a module's output.

    Args:
        output: A tensor, a tuple or list that starts with one, or a dict with the key "logits".

    Returns:
        That tensor.

    Example:
        >>> extract_logits({"logits": torch.zeros(1, 2)})
        tensor([[0., 0.]])
    """
    if isinstance(output, dict):
        output = output.get("logits", output)
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"The model must return a tensor of logits, not {type(output).__name__}.")
    return output


@torch.no_grad()
def compute_logits(module: nn.Module, images: Tensor) -> Tensor:
    """Switch `module` to eval mode and run it. Raise UserCodeError if it fails."""
    with wrap_user_errors():
        return extract_logits(module.eval()(images))


def compute_loss_gradient(logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    """Differentiate the mean cross-entropy with respect to the logits.

    Args:
        logits: A tensor of batch size × class count.
        labels: The class index of each image.
        label_smoothing: The probability mass that is spread evenly over all classes.

    Returns:
        The gradient, in the shape and dtype of `logits`.

    Example:
        >>> compute_loss_gradient(torch.zeros(1, 2), torch.tensor([0]), 0.0)
        tensor([[-0.5000,  0.5000]])
    """
    batch_size, class_count = logits.shape
    gradient = logits.softmax(1, dtype=torch.float32) - label_smoothing / class_count
    gradient.scatter_add_(
        1, labels[:, None], gradient.new_full((batch_size, 1), label_smoothing - 1)
    )
    # Most entries tend to zero as the model converges, and denormals would slow every matmul.
    return functional.hardshrink(gradient, 1e-12).div_(batch_size).to(logits.dtype)
