"""The training loop of one epoch, and the evaluation of one split."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from scnnbench.errors import JobError
from scnnbench.trainer.augment import augment_images, sample_augmentation
from scnnbench.trainer.device_split import DeviceSplit
from scnnbench.trainer.engines.protocol import Engine
from scnnbench.trainer.recipes import Recipe

# Elements that are augmented at once: few enough for the CPU's cache, or many per GPU launch.
_CHUNK_SIZES = {"cpu": 2**20, "cuda": 2**26}


@dataclass
class RunningMetrics:
    """The mean cross-entropy and the accuracy of the images accumulated so far."""

    image_count: int = 0
    loss_sum: float = 0.0
    correct_count: int = 0

    def add_batch(self, logits: Tensor, labels: Tensor) -> None:
        """Accumulate a batch. Raise JobError if the loss is not finite."""
        self.image_count += len(labels)
        self.loss_sum += cross_entropy(logits.float(), labels, reduction="sum").item()
        self.correct_count += int((logits.argmax(1) == labels).sum())
        if not math.isfinite(self.loss_sum):
            raise JobError("The loss is NaN or infinite")

    @property
    def loss(self) -> float:
        return self.loss_sum / self.image_count

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.image_count


def compute_batch_boundaries(image_count: int, batch_size: int) -> list[int]:
    """Split a range of images into batches.

    A final batch of one image is merged into the previous one, since batch norm needs two.

    Args:
        image_count: The number of images.
        batch_size: The size of a full batch.

    Returns:
        The start index of each batch, followed by `image_count`.

    Example:
        >>> compute_batch_boundaries(9, 4)
        [0, 4, 9]
    """
    if batch_size == 1:
        return list(range(image_count + 1))
    return [*range(0, max(image_count - 1, 1), batch_size), image_count]


def train_epoch(
    engine: Engine,
    split: DeviceSplit,
    recipe: Recipe,
    seed: int,
    epoch: int,
    on_progress: Callable[[RunningMetrics], None],
) -> RunningMetrics:
    """Shuffle, augment and train on a split once.

    Args:
        engine: The engine to train.
        split: The training images.
        recipe: The batch size, the learning rate schedule and the augmentation.
        seed: The run's seed. With `epoch`, it determines all of the epoch's random numbers.
        epoch: The epoch's number, from 1.
        on_progress: Called with the metrics so far, after each chunk of steps.

    Returns:
        The metrics of the training steps, with augmentation and dropout applied.

    Example:
        >>> from scnnbench.data.dataset import Split
        >>> from scnnbench.results.training import Scaling
        >>> from scnnbench.trainer.engines.eager import EagerEngine
        >>> images, labels = np.zeros((8, 1, 2, 2), np.uint8), np.arange(8) % 2
        >>> split = DeviceSplit(Split(images, labels), Scaling(mean=[0], std=[1]), "cpu")
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
        >>> engine = EagerEngine(module, split.scale_pixels(split.pixels), Recipe(), torch.float32)
        >>> train_epoch(engine, split, Recipe(), 0, 1, lambda metrics: None).image_count
        8
    """
    rng = np.random.default_rng([seed, epoch])
    permutation = torch.from_numpy(rng.permutation(len(split))).to(split.device)
    augmentation = sample_augmentation(recipe, split.pixels.shape, rng, split.device)
    engine.begin_epoch(int(rng.integers(2**63)))
    boundaries = compute_batch_boundaries(len(split), recipe.batch_size)
    step_count = len(boundaries) - 1
    learning_rates = torch.from_numpy(recipe.compute_step_rates(epoch, step_count)).to(split.device)
    elements_per_batch = recipe.batch_size * split.pixels[0].numel()
    steps_per_chunk = max(1, _CHUNK_SIZES[split.device] // elements_per_batch)
    fill = split.black_pixel if recipe.shift else None
    metrics = RunningMetrics()
    for first_step in range(0, step_count, steps_per_chunk):
        chunk_boundaries = boundaries[first_step : first_step + steps_per_chunk + 1]
        chunk = slice(chunk_boundaries[0], chunk_boundaries[-1])
        batch_sizes = [end - start for start, end in pairwise(chunk_boundaries)]
        indices = permutation[chunk]
        pixels, labels = split.read_pixels(indices), split.labels[indices]
        images = split.scale_pixels(augment_images(pixels, augmentation, chunk, recipe.shift, fill))
        chunk_rates = learning_rates[first_step : first_step + steps_per_chunk]
        metrics.add_batch(engine.run_steps(images, labels, batch_sizes, chunk_rates), labels)
        on_progress(metrics)
    return metrics


@torch.no_grad()
def evaluate_split(
    compute_logits: Callable[[Tensor], Tensor], split: DeviceSplit, batch_size: int
) -> tuple[RunningMetrics, Tensor]:
    """Classify every image of a split.

    Args:
        compute_logits: Maps a batch of scaled images to logits.
        split: The images and their labels.
        batch_size: The batch size on the CPU. On CUDA it is at least 8 times larger.

    Returns:
        The metrics, and the predicted class of each image.

    Example:
        >>> from scnnbench.data.dataset import Split
        >>> from scnnbench.results.training import Scaling
        >>> images = np.array([[[[255, 0]]], [[[0, 255]]]], np.uint8)
        >>> split = DeviceSplit(Split(images, np.array([0, 0])), Scaling(mean=[0], std=[1]), "cpu")
        >>> metrics, predictions = evaluate_split(torch.nn.Flatten(), split, 2)
        >>> metrics.accuracy, predictions.tolist()
        (0.5, [0, 1])
    """
    if split.device == "cuda":  # a larger batch fits, since no activations are saved for backward
        batch_size = max(8 * batch_size, 2**21 // split.pixels[0].numel())
    batches = (slice(start, start + batch_size) for start in range(0, len(split), batch_size))
    logits = torch.cat([compute_logits(split.read_inputs(batch)) for batch in batches])
    metrics = RunningMetrics()
    metrics.add_batch(logits, split.labels)
    return metrics, logits.argmax(1)
