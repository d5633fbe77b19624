"""Estimation of a training run's memory, and out-of-memory errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from scnnbench.data.dataset import Dataset
from scnnbench.errors import JobError
from scnnbench.system.machine import get_memory_limit
from scnnbench.trainer.recipes import Recipe

_HINT = "Use a smaller --image-shape, --batch-size or model."


def estimate_min_bytes(counts: Mapping[str, Any], recipe: Recipe, dataset: Dataset) -> int:
    """Return a lower bound on the peak memory of a run. `counts` are for batch size 1."""
    trainable_bytes = 0 if recipe.freeze else 4 * counts["trainable_params"]
    optimizer_bytes = trainable_bytes * (1 if recipe.optimizer == "sgd" else 2)
    state_bytes = counts["weight_bytes"] + optimizer_bytes
    batch_size = min(recipe.batch_size, len(dataset.train.labels))
    step_bytes = batch_size * (counts["peak_activation_bytes"] or 0)
    # A file is serialized in memory from a copy: the whole state, or at the end the weights.
    save_bytes = 2 * (state_bytes if recipe.epochs > 1 else counts["weight_bytes"])
    arrays = (split.images for split in dataset.splits.values())
    image_bytes = sum(array.nbytes for array in arrays if not isinstance(array, np.memmap))
    return image_bytes + state_bytes + trainable_bytes + max(step_bytes, save_bytes)


@contextmanager
def guard_memory(min_bytes: int, device: str) -> Iterator[None]:
    """Raise JobError if `min_bytes` cannot fit, or if an allocation fails within the block."""
    message = f"Out of memory: this run needs more than {min_bytes / 2**30:,.1f} GiB"
    if device == "cpu" and min_bytes > (limit := get_memory_limit()):
        raise JobError(f"{message}, and the limit is {limit / 2**30:,.1f} GiB. {_HINT}")
    try:
        yield
    except Exception as error:
        if _is_allocation_failure(error) or _is_allocation_failure(error.__cause__):
            raise JobError(f"{message}, and an allocation failed. {_HINT}") from None
        raise


def _is_allocation_failure(error: BaseException | None) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    is_cpu_failure = isinstance(error, RuntimeError) and "DefaultCPUAllocator:" in str(error)
    return is_cpu_failure or isinstance(error, MemoryError | torch.OutOfMemoryError)
