"""Detecting, on training data alone, that a learning rate has collapsed a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from scnnbench.trainer.device_split import DeviceSplit

RATE_DIVISOR = 5
MAX_RESTART_COUNT = 2
_MIN_LOSS_RATIO = 0.98  # to the loss of always predicting the class frequencies
_SAMPLE_SIZE = 256


@torch.no_grad()
def has_collapsed(
    infer: Callable[[Tensor], Tensor], data: DeviceSplit, train_loss: float, batch_size: int
) -> bool:
    """Return whether `train_loss` is at chance level and `infer` predicts one class for `data`."""
    frequencies = data.labels.bincount() / len(data)
    if train_loss < _MIN_LOSS_RATIO * float(torch.special.entr(frequencies).sum()):
        return False
    # Strided, since a dataset may be sorted by class.
    sample = torch.arange(0, len(data), max(1, len(data) // _SAMPLE_SIZE), device="cpu")
    logits = torch.cat([infer(data.read_inputs(indices)) for indices in sample.split(batch_size)])
    return len(logits.argmax(1).unique()) == 1
