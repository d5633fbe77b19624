"""The splits and input scaling of a run. Must not import torch: the ONNX worker imports it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scnnbench.data.dataset import Dataset, Split
from scnnbench.data.duplicates import hash_images
from scnnbench.data.identity import PYTHON_DATA_NAME
from scnnbench.data.loading import load_dataset, read_cached_python_data
from scnnbench.data.storage import iterate_slices, protect_mapped_images, select_images
from scnnbench.errors import InputError
from scnnbench.results.store import Store
from scnnbench.results.training import Scaling, TrainRecord
from scnnbench.system.files import get_cache_directory


def prepare_splits(dataset: Dataset, settings: Mapping[str, Any]) -> Dataset:
    """Apply a recipe's split settings, identically for every seed.

    Args:
        dataset: The dataset, which is not modified.
        settings: `validation` is the fraction of training images to hold out, unless the dataset
            has a validation split. `flip_test` mirrors a random half of the test images.

    Returns:
        The dataset with the resulting splits.

    Example:
        >>> dataset = load_dataset("mnist")  # doctest: +SKIP
        >>> settings = {"validation": 0.1, "flip_test": False}
        >>> len(prepare_splits(dataset, settings).validation.labels)  # doctest: +SKIP
        6000
    """
    if settings["validation"] and dataset.validation is None:
        dataset = _split_validation(dataset, settings["validation"])
    if settings["flip_test"]:
        dataset = replace(dataset, test=_flip_half(dataset.test))
    return dataset


def _flip_half(split: Split) -> Split:
    images = select_images(split.images, np.ones(len(split.labels), bool))
    is_flipped = np.random.default_rng(0).random(len(images)) < 0.5
    for rows in iterate_slices(images):
        images[rows][is_flipped[rows]] = images[rows][is_flipped[rows], :, :, ::-1]
    return Split(protect_mapped_images(images), split.labels)


def _select_rows(split: Split, mask: np.ndarray) -> Split:
    indices = np.flatnonzero(mask)
    if isinstance(split.images, np.memmap) and indices[-1] - indices[0] < len(indices):
        return Split(split.images[indices[0] : indices[-1] + 1], split.labels[mask])
    return Split(protect_mapped_images(select_images(split.images, mask)), split.labels[mask])


def _split_validation(dataset: Dataset, fraction: float) -> Dataset:
    images, labels = dataset.train.images, dataset.train.labels
    is_held_out = np.zeros(len(labels), bool)
    if dataset.info.official:  # the last images, as in Keras's validation_split
        is_held_out[len(labels) - round(len(labels) * fraction) :] = True
    else:  # a user's data may be sorted by class
        generator = np.random.default_rng(0)
        for label in np.unique(labels):
            indices = generator.permutation(np.flatnonzero(labels == label))
            is_held_out[indices[: round(len(indices) * fraction)]] = True
    is_scored = is_held_out
    if not dataset.info.official:  # a copy of a training image would inflate the score
        hashes = hash_images(images)
        is_scored = is_held_out & ~np.isin(hashes, hashes[~is_held_out])
    if is_held_out.all() or not is_scored.any():
        raise InputError(
            f"validation={fraction} leaves the training or validation split of "
            f"{len(is_held_out)} images empty."
        )
    train, validation = (_select_rows(dataset.train, mask) for mask in (~is_held_out, is_scored))
    return replace(dataset, train=train, validation=validation)


def fit_scaling(images: np.ndarray, method: str) -> Scaling:
    """Compute the per-channel input normalization.

    Args:
        images: The training images, N×C×H×W. Standardized floats give mean 0 and std 1.
        method: "unit" maps pixels to 0..1. Any other value standardizes each channel.

    Returns:
        The mean and standard deviation of each channel, on the 0..1 scale.

    Example:
        >>> fit_scaling(np.array([[[[0, 255]]]], np.uint8), "standard").mean
        [0.5]
    """
    channels = images.shape[1]
    if method == "unit" or images.dtype.kind == "f":
        return Scaling(mean=[0.0] * channels, std=[1.0] * channels)
    # Integer sums are exact, and einsum accumulates in uint64 without copying the images.
    value_count = images.size // channels
    mean = np.einsum("nchw->c", images, dtype=np.uint64) / value_count
    variance = np.einsum("nchw,nchw->c", images, images, dtype=np.uint64) / value_count - mean**2
    std = np.sqrt(np.where(variance > 1e-6, variance, 255**2))  # a constant channel is not rescaled
    return Scaling(mean=(mean / 255).tolist(), std=(std / 255).tolist())


def get_pixel_transform(scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """Express a scaling as `pixels * factor + offset`.

    Args:
        scaling: The result of `fit_scaling`.

    Returns:
        The float32 factor and offset, each C×1×1.

    Example:
        >>> factor, offset = get_pixel_transform(Scaling(mean=[0.5], std=[0.25]))
        >>> offset.item()
        -2.0
    """
    mean, std = (np.array(values)[:, None, None] for values in (scaling.mean, scaling.std))
    return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)


def scale_images(images: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Convert pixels to model inputs.

    Args:
        images: uint8 images, N×C×H×W. Standardized floats are returned unchanged.
        scaling: The result of `fit_scaling`.

    Returns:
        A float32 array of the same shape.

    Example:
        >>> scale_images(np.zeros((1, 1, 1, 1), np.uint8), Scaling(mean=[0.5], std=[0.5])).item()
        -1.0
    """
    if images.dtype.kind == "f":
        return np.asarray(images, np.float32)
    factor, offset = get_pixel_transform(scaling)
    return images * factor + offset


def load_run_dataset(record: TrainRecord, results: Path, data_dir: Path | None = None) -> Dataset:
    """Load the dataset of a finished run, with the splits that the run used.

    Args:
        record: The run's record.
        results: The directory that contains the record.
        data_dir: Where to look first for a built-in dataset.

    Returns:
        The dataset after `prepare_splits`.

    Raises:
        InputError: The dataset is missing, or its digest differs from the record's.

    Example:
        >>> record = Store("results").load_training_run(run_id)  # doctest: +SKIP
        >>> test_split = load_run_dataset(record, Path("results")).test  # doctest: +SKIP
    """
    info, path = record.dataset, record.dataset_path
    if not path and (dataset := read_cached_python_data(info)):
        return prepare_splits(dataset, record.settings)
    if not path and info.name.startswith(f"{PYTHON_DATA_NAME}-"):
        raise InputError(
            f"Run {record.id} was trained on data from Python, which is not in the cache "
            f"{get_cache_directory()}. Call scnnbench.train again with the same data to restore "
            "it, or pass a dataset with --dataset."
        )
    source = str(Store(results).decode_path(path)) if path else info.name.partition("-at-")[0]
    preprocessing = record.preprocessing
    if preprocessing and preprocessing.resize:
        dataset = load_dataset(source, data_dir, preprocessing=preprocessing)
    else:
        dataset = load_dataset(source, data_dir, image_shape=info.image_shape)
        if preprocessing and dataset.info.digest != info.digest:
            # The run may have used its model's interpolation, or decoded JPEGs at full scale.
            dataset = load_dataset(source, data_dir, preprocessing=preprocessing)
    if dataset.info.digest != info.digest:
        raise InputError(
            f"The dataset {source} has changed since run {record.id}, or scnnbench "
            f"{record.versions.get('scnnbench')} read it differently. Train on it again."
        )
    return prepare_splits(dataset, record.settings)
