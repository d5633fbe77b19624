"""Recomputation of batch norm's running statistics for a run's final weights."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from scnnbench.models.user_errors import wrap_user_errors
from scnnbench.trainer.device_split import DeviceSplit
from scnnbench.trainer.loop import compute_batch_boundaries

MAX_IMAGE_COUNT = 8192
# After n steps, the initial statistics have a weight of about exp(-n × momentum).
_MIN_DECAY_EXPONENT = 20


def has_converged_statistics(module: nn.Module, step_count: int) -> bool:
    """Return whether every moving average's initial value is negligible after `step_count`."""
    norms = (layer for layer in module.modules() if isinstance(layer, _NormBase))
    return all(step_count * (norm.momentum or 1) >= _MIN_DECAY_EXPONENT for norm in norms)


@torch.no_grad()
def recompute_statistics(module: nn.Module, split: DeviceSplit, batch_size: int) -> None:
    """Replace each moving average, which lags behind the weights, by the mean over `split`.

    Dropout and augmentation are off, as in inference. A layer that the module keeps in eval mode
    during training keeps its statistics.
    """
    norms = [
        layer
        for layer in module.train().modules()
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats
    ]
    module.eval()
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    counters = [norm.num_batches_tracked for norm in norms if norm.num_batches_tracked is not None]
    step_counts = [counter.clone() for counter in counters]
    # Shuffled, since a dataset may be sorted by class.
    indices = torch.randperm(len(split), generator=torch.Generator().manual_seed(0), device="cpu")
    indices = indices[:MAX_IMAGE_COUNT]
    for start, end in pairwise(compute_batch_boundaries(len(indices), batch_size)):
        for norm in norms:
            norm.train().momentum = (end - start) / end
        with wrap_user_errors():
            module(split.read_inputs(indices[start:end]))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
    for counter, step_count in zip(counters, step_counts, strict=True):
        counter.copy_(step_count)
