"""Reading samples twice, to find their shapes and to detect random augmentation."""

import hashlib
import pickle
import random
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from scnnbench.data.dataset import Shape
from scnnbench.data.limits import MAX_FILES
from scnnbench.data.python.streams import Sample, SampleStream
from scnnbench.errors import InputError

SURVEY_SIZE = 64  # samples of a map-style dataset


class SampleSummary(NamedTuple):
    digest: bytes
    shape: Shape
    is_8_bit: bool


@dataclass(frozen=True)
class Survey:
    sample_count: int
    summaries: list[SampleSummary]  # of every sample if the dataset is iterable


def survey_samples(stream: SampleStream, indices: Sequence[int] | None) -> Survey:
    """Describe the samples at `indices`. Raise InputError if a second pass differs."""
    if indices is None:
        first, second = (_summarize_samples(stream, None) for _ in range(2))
        if len(first) != len(second):
            raise InputError(
                f"{stream.name} gave {len(first):,} samples on the first pass and "
                f"{len(second):,} on the second. Make its __iter__ start again, or pass a list."
            )
        survey = Survey(len(first), first if first == second else sorted(first))
        is_repeatable = sorted(first) == sorted(second)
    else:
        selection = indices[:: max(1, len(indices) // SURVEY_SIZE)]
        random_state = _get_random_state()
        survey = Survey(len(indices), _summarize_samples(stream, selection))
        is_repeatable = survey.summaries == _summarize_samples(stream, selection)
        if is_repeatable and _get_random_state() != random_state:
            # An augmentation with a low probability may have changed none of the selection.
            first, second = (_summarize_samples(stream, indices) for _ in range(2))
            is_repeatable = first == second
    if not is_repeatable:
        raise InputError(
            f"{stream.name} returns different values each time a sample is read, as with random "
            "augmentation. Samples are read once and stored, which would fix them to one random "
            "draw. Remove the random transforms, and for training use the recipe's augmentation "
            "(see docs/training.md)."
        )
    if not survey.summaries:
        raise InputError(f"{stream.name} has no samples.")
    return survey


def compute_sample_digest(sample: Sample) -> bytes:
    hasher = hashlib.sha256(repr((sample.image.shape, sample.label.tolist())).encode())
    hasher.update(sample.image.tobytes())
    return hasher.digest()


def recover_pixels(image: np.ndarray) -> np.ndarray | None:
    """Return a grayscale or RGB image as uint8 if that is lossless, as it is after `ToTensor`."""
    if len(image) not in (1, 3):
        return None
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind != "f" or not 0 <= image.min() <= image.max() <= 1 + 1e-6:
        return None
    pixels = np.rint(scaled := image * np.float32(255))
    return pixels.astype(np.uint8) if np.abs(scaled - pixels).max() < 1e-3 else None


def _summarize_samples(stream: SampleStream, indices: Iterable[int] | None) -> list[SampleSummary]:
    summaries = [
        SampleSummary(
            compute_sample_digest(sample),
            sample.image.shape,
            recover_pixels(sample.image) is not None,
        )
        for sample in islice(stream.iterate_samples(indices), MAX_FILES + 1)
    ]
    if len(summaries) > MAX_FILES:
        raise InputError(f"{stream.name} has more samples than the limit of {MAX_FILES:,}.")
    return summaries


def _get_random_state() -> bytes:
    """Return the state of the global generators of Python, numpy and torch."""
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state().numpy().tobytes() if torch else b""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch_state))
