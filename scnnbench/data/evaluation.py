"""Loading the images on which a model is scored, without decoding the training split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache as memoize
from math import prod
from pathlib import Path

import numpy as np

from scnnbench.data import cache
from scnnbench.data.builtin.registry import BUILTIN_DATASETS, CIFAR10_JPEG, find_builtin_dataset
from scnnbench.data.dataset import (
    Dataset,
    DatasetArgument,
    LoadProgressCallback,
    RawDataset,
    Split,
    ignore_progress,
)
from scnnbench.data.decoding.images import decode_files, decode_images
from scnnbench.data.decoding.resizing import reshape_images
from scnnbench.data.formats.layout import Layout
from scnnbench.data.geometry import Geometry, build_geometry
from scnnbench.data.identity import (
    PYTHON_DATA_NAME,
    check_class_count,
    choose_custom_name,
    compute_array_hashes,
    compute_content_digest,
    get_converted_name,
    identify_dataset,
    name_python_data,
)
from scnnbench.data.loading import (
    compute_cache_key,
    is_python_data,
    load_dataset,
    resolve_dataset_path,
)
from scnnbench.data.python.pixels import build_mixed_scaling_error
from scnnbench.data.python.reading import open_splits, read_splits
from scnnbench.data.reading import get_source_name, open_source, read_content
from scnnbench.data.splits import VALIDATION_AS_TEST_NOTE, get_scored_split_name, sample_indices
from scnnbench.data.storage import protect_mapped_images
from scnnbench.errors import InputError
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo
from scnnbench.system.digest import compute_digest
from scnnbench.system.files import StrPath

# Larger test splits are written straight to the cache, which saves memory and a copy.
_MAX_IN_MEMORY_BYTES = 2**26
_BUILTIN_TEST_SIZE = 10_000


@dataclass(frozen=True)
class EvaluationData:
    """The scored images of a dataset, and access to its training images."""

    info: DatasetInfo  # `train_size` is 0 if every image is scored, or if it is unknown
    test: Split
    read_training_images: Callable[[int], np.ndarray] | None = None  # given the sample size

    @property
    def calibrates_on_test_images(self) -> bool:
        """Whether `load_calibration_images` returns scored images, for lack of training images."""
        return self.read_training_images is None

    def load_calibration_images(self, count: int) -> np.ndarray:
        """Return a fixed random sample of at most `count` images, in the form of `test.images`."""
        if count < 1:
            raise InputError(f"The calibration image count must be 1 or more, not {count}.")
        if self.read_training_images:
            return self.read_training_images(count)
        return self.test.images[sample_indices(len(self.test.labels), count)]


def load_evaluation_data(
    source: DatasetArgument,
    data_dir: StrPath | Sequence[StrPath] | None,
    preprocessing: Preprocessing,
    progress: LoadProgressCallback | None = None,
) -> EvaluationData:
    """Load the test split, else the validation split, else every image of a dataset.

    Args:
        source: As for `load_dataset`. One class is enough.
        data_dir: Where to look first for a built-in dataset.
        preprocessing: How to resize and crop the images. Its mean, std and classes are not used.
        progress: Called with a label, a completed count and a total count.

    Returns:
        The images in the dataset's order, including any copies of training images.

    Raises:
        InputError: The dataset is missing, invalid, ambiguous or too large.

    Example:
        >>> data = load_evaluation_data("photos/", None, preprocessing)  # doctest: +SKIP
    """
    geometry, progress = build_geometry(None, preprocessing), progress or ignore_progress
    assert geometry is not None
    if is_python_data(source):
        return _load_python_data(source, geometry, progress)
    if find_builtin_dataset(source):
        return _convert_dataset(load_dataset(source, data_dir, progress=progress), geometry)
    return _load_path(resolve_dataset_path(source), geometry, progress)


def _load_path(path: Path, geometry: Geometry, progress: LoadProgressCallback) -> EvaluationData:
    source, key = open_source(path), f"test-{compute_cache_key(path, geometry)}"
    get_content = memoize(lambda: read_content(source, geometry, for_training=False))

    def decode_training_images(count: int) -> np.ndarray:
        pairs = get_content().splits["train"]
        assert isinstance(pairs, list)
        files = [pairs[index][0] for index in sample_indices(len(pairs), count)]
        return decode_files(files, geometry, progress)[0]

    if entry := cache.read_splits(cache.get_entry_path(key), source.fingerprint):
        info, splits = entry
        return EvaluationData(
            info, splits["test"], decode_training_images if info.train_size else None
        )
    name, layout = get_source_name(source), get_content()
    if isinstance(layout, RawDataset):
        return _convert_arrays(layout, name, geometry)
    scored_name = get_scored_split_name(layout.splits)
    train_size = 0 if scored_name == "train" else len(layout.splits["train"])
    read_training_images = decode_training_images if train_size else None
    pairs = layout.splits[scored_name]
    notes = [*layout.notes, *_describe_scored_split(scored_name)]
    layout = Layout({"test": pairs}, layout.classes, notes)
    check_class_count(layout.classes, name, min_count=1)
    if len(pairs) == _BUILTIN_TEST_SIZE and tuple(layout.classes) == CIFAR10_JPEG.classes:
        # A built-in dataset is recognized only at its own shape.
        native = decode_images(layout, Geometry(CIFAR10_JPEG.image_shape), progress)
        if builtin_info := _identify_builtin_test_split(native.splits["test"], train_size):
            data = _convert_split(builtin_info, native.splits["test"], geometry)
            return replace(data, read_training_images=read_training_images)
    raw_dataset = decode_images(layout, geometry, progress, _is_large(len(pairs), geometry))
    info = _identify_test_split(raw_dataset, name, train_size)
    splits = cache.write_splits(key, info, raw_dataset.splits, source.fingerprint)
    return EvaluationData(info, splits["test"], read_training_images)


def _load_python_data(
    source: DatasetArgument, geometry: Geometry, progress: LoadProgressCallback
) -> EvaluationData:
    sources = open_splits(source)
    scored_name = get_scored_split_name(sources)
    scored, train = sources[scored_name], None if scored_name == "train" else sources.get("train")
    scored.classes = scored.classes or (train.classes if train else None)
    raw_dataset = read_splits({"train": scored}, geometry, progress)
    check_class_count(raw_dataset.classes, scored.name, min_count=1)
    test = raw_dataset.splits["train"]
    test = Split(protect_mapped_images(test.images.view()), test.labels)

    def read_training_images(count: int) -> np.ndarray:
        assert train is not None
        sample = read_splits({"train": train}, geometry, progress, count).splits["train"]
        if sample.is_standardized != test.is_standardized:
            names = (
                (train.name, scored.name) if sample.is_standardized else (scored.name, train.name)
            )
            raise build_mixed_scaling_error(*names)
        is_sampled = train.indices is not None  # an iterable dataset is read whole
        return (
            sample.images
            if is_sampled
            else sample.images[sample_indices(len(sample.labels), count)]
        )

    train_size = len(train.indices or ()) if train else 0
    notes = [*raw_dataset.notes, *_describe_scored_split(scored_name)]
    info = _identify_builtin_test_split(test, train_size) or _identify_test_split(
        RawDataset({"test": test}, raw_dataset.classes, notes), PYTHON_DATA_NAME, train_size
    )
    return EvaluationData(name_python_data(info), test, read_training_images if train else None)


def _convert_arrays(raw_dataset: RawDataset, name: str, geometry: Geometry) -> EvaluationData:
    if raw_dataset.builtin_name:
        return _convert_dataset(identify_dataset(raw_dataset, name), geometry)
    check_class_count(raw_dataset.classes, name, min_count=1)
    scored_name = get_scored_split_name(raw_dataset.splits)
    test = raw_dataset.splits[scored_name]
    train = None if scored_name == "train" else raw_dataset.splits["train"]
    train_size = len(train.labels) if train else 0
    notes = [*raw_dataset.notes, *_describe_scored_split(scored_name)]
    info = _identify_builtin_test_split(test, train_size) or _identify_test_split(
        RawDataset({"test": test}, raw_dataset.classes, notes), name, train_size
    )
    return _convert_split(info, test, geometry, train)


def _convert_dataset(dataset: Dataset, geometry: Geometry) -> EvaluationData:
    return _convert_split(dataset.info, dataset.test, geometry, dataset.train)


def _convert_split(
    info: DatasetInfo, test: Split, geometry: Geometry, train: Split | None = None
) -> EvaluationData:
    """Convert `test`, which `info` describes. Images of `train` are converted on demand."""

    def convert_training_images(count: int) -> np.ndarray:
        assert train is not None
        indices = sample_indices(len(train.labels), count)
        sample = RawDataset({"train": Split(train.images[indices], train.labels[indices])}, [])
        return reshape_images(sample, geometry).splits["train"].images

    raw_dataset = RawDataset({"test": test}, info.classes, info.notes)
    converted = reshape_images(raw_dataset, geometry, _is_large(len(test.labels), geometry))
    if converted is not raw_dataset:
        name = get_converted_name(info.name, geometry.shape)
        info, test = (
            _identify_test_split(converted, name, info.train_size),
            converted.splits["test"],
        )
    test = Split(protect_mapped_images(test.images.view()), test.labels)
    return EvaluationData(info, test, convert_training_images if train else None)


def _identify_test_split(raw_dataset: RawDataset, name: str, train_size: int) -> DatasetInfo:
    test = raw_dataset.splits["test"]
    digest = compute_content_digest(raw_dataset.splits, raw_dataset.classes)
    name, name_notes = choose_custom_name(name, digest)
    return DatasetInfo(
        name=name,
        digest=digest,
        official=False,
        image_shape=test.images.shape[1:],
        classes=raw_dataset.classes,
        train_size=train_size,
        test_size=len(test.labels),
        notes=[*name_notes, *raw_dataset.notes],
    )


def _identify_builtin_test_split(test: Split, train_size: int) -> DatasetInfo | None:
    """Describe the built-in dataset whose test split is `test`, if there is one."""
    shape = test.images.shape[1:]
    candidates = [item for item in BUILTIN_DATASETS.values() if item.image_shape == shape]
    hashes = compute_array_hashes({"test": test}) if candidates else None
    for builtin in candidates:
        if builtin.hashes[2:] == hashes:
            return DatasetInfo(
                name=builtin.name,
                digest=compute_digest(builtin.hashes, builtin.classes),
                official=builtin.official,
                image_shape=shape,
                classes=list(builtin.classes),
                train_size=train_size,
                test_size=len(test.labels),
                notes=list(builtin.notes),
            )
    return None


def _describe_scored_split(split_name: str) -> list[str]:
    return [VALIDATION_AS_TEST_NOTE] if split_name == "validation" else []


def _is_large(image_count: int, geometry: Geometry) -> bool:
    return image_count * prod(geometry.shape) > _MAX_IN_MEMORY_BYTES
