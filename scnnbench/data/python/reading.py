"""Reading a `Dataset`, a `DataLoader`, a tuple of arrays, or a dict of these by split name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scnnbench.data.dataset import LoadProgressCallback, RawDataset, Split
from scnnbench.data.decoding.resizing import reshape_images
from scnnbench.data.formats.arrays import NamedArray, assemble_dataset, decode_labels
from scnnbench.data.geometry import Geometry
from scnnbench.data.python.collection import (
    CollectedSplit,
    choose_default_geometry,
    collect_samples,
)
from scnnbench.data.python.metadata import find_class_names
from scnnbench.data.python.pixels import convert_pixels
from scnnbench.data.python.streams import SampleStream, is_map_style
from scnnbench.data.python.survey import survey_samples
from scnnbench.data.python.values import convert_batch, convert_to_array, is_tensor
from scnnbench.data.splits import parse_split_name, sample_indices
from scnnbench.errors import InputError


class SplitSource:
    """One split as the caller passed it: either `arrays` or `stream` is set."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.arrays: tuple[np.ndarray, np.ndarray] | None = None
        if isinstance(value, tuple):
            images, labels = _check_pair(name, value)
            if is_tensor(images) or getattr(images, "dtype", np.dtype(object)) != np.dtype(object):
                self.arrays = convert_batch(name, images), labels
            else:  # such as a list of Pillow images
                value = list(zip(images, labels, strict=True))
        self.stream = None if self.arrays else SampleStream(name, value)
        self.classes = find_class_names(name, self.stream.dataset) if self.stream else None

    @property
    def indices(self) -> Sequence[int] | None:
        """The indices of the samples, or None for an iterable dataset."""
        if self.arrays:
            return range(len(self.arrays[1]))
        return self.stream.indices if self.stream else None


def _check_pair(name: str, pair: tuple[Any, ...]) -> tuple[Any, np.ndarray]:
    if len(pair) != 2 or not all(map(is_map_style, pair)) or any(map(_is_dataset_like, pair)):
        raise InputError(
            f"A tuple must be (images, labels), and {name} is "
            f"({', '.join(type(item).__name__ for item in pair[:4])}). To pass several splits, use "
            "{'train': ..., 'test': ...}."
        )
    images, labels = pair
    if len(images) != len(labels):
        raise InputError(f"{name} has {len(images):,} images and {len(labels):,} labels.")
    return images, convert_to_array(labels)


def _is_dataset_like(value: Any) -> bool:
    """Test for a value that is itself a split, as in Keras's ((x, y), (x, y))."""
    if isinstance(value, tuple):
        return len({np.ndim(item) for item in value[:2]}) > 1
    return not (isinstance(value, list | range) or hasattr(value, "__array__"))


def open_splits(source: Any) -> dict[str, SplitSource]:
    """Return the splits of `source`, starting with "train". An only split has that name."""
    if not isinstance(source, Mapping):
        return {"train": SplitSource("the dataset", source)}
    splits = {}
    for key, value in source.items():
        if (split := parse_split_name(str(key))) is None or split in splits:
            raise InputError(
                "The keys of a dataset dict are 'train', 'validation' and 'test', each at most "
                f"once, not {list(source)}. Pass images and labels as a tuple (images, labels)."
            )
        splits[split] = SplitSource(f"the {split} split", value)
    if not splits:
        raise InputError("The dataset dict is empty. Pass {'train': ..., 'test': ...}.")
    return {name: splits[name] for name in ("train", "test", "validation") if name in splits}


def read_splits(
    sources: dict[str, SplitSource],
    geometry: Geometry | None,
    progress: LoadProgressCallback,
    sample_size: int | None = None,
) -> RawDataset:
    """Read the splits, or a fixed random sample of each, and convert them to `geometry`."""
    collected = _collect_splits(sources, geometry, progress, sample_size)
    notes = [note for split in collected.values() for note in split.notes]
    arrays, pixel_notes = convert_pixels(
        [(split.name, split.images) for split in collected.values()]
    )
    notes += pixel_notes
    images: dict[str, NamedArray] = {}
    for (name, split), array in zip(collected.items(), arrays, strict=True):
        converted = RawDataset({name: Split(array, split.labels)}, [])
        if split.geometry:
            converted = reshape_images(converted, split.geometry)
        images[name] = split.name, converted.splits[name].images
        notes += converted.notes
    labels = {
        name: (split.name, decode_labels(f"The labels of {split.name}", split.labels))
        for name, split in collected.items()
    }
    raw_dataset = assemble_dataset(images, *_index_labels(sources, labels))
    return replace(raw_dataset, notes=list(dict.fromkeys(notes + raw_dataset.notes)))


def _collect_splits(
    sources: dict[str, SplitSource],
    geometry: Geometry | None,
    progress: LoadProgressCallback,
    sample_size: int | None,
) -> dict[str, CollectedSplit]:
    indices = {name: source.indices for name, source in sources.items()}
    for name, values in indices.items():
        if sample_size and values is not None:
            indices[name] = [values[row] for row in sample_indices(len(values), sample_size)]
    surveys = {
        name: survey_samples(source.stream, indices[name])
        for name, source in sources.items()
        if source.stream
    }
    default_geometry, splits = choose_default_geometry(list(surveys.values())), {}
    for name, source in sources.items():
        if source.stream:
            splits[name] = collect_samples(
                source.stream, indices[name], surveys[name], geometry, default_geometry, progress
            )
        elif source.arrays:
            images, labels = (
                array[indices[name]] if sample_size else array for array in source.arrays
            )
            splits[name] = CollectedSplit(source.name, images, labels, geometry)
    return splits


def _index_labels(
    sources: dict[str, SplitSource], labels: dict[str, NamedArray]
) -> tuple[dict[str, NamedArray], list[str] | None]:
    """If a split names its classes, return all labels as indices of one list, and that list.

    Splits are matched by class name, since each `ImageFolder` numbers its own classes.
    """
    declared = [source.classes for source in sources.values() if source.classes]
    if not declared:
        return labels, None
    classes, indexed = list(declared[0]), {}
    for split, (name, values) in labels.items():
        own_classes = sources[split].classes or declared[0]
        if values.dtype.kind == "U":
            distinct_names, values = np.unique(values, return_inverse=True)
            own_classes = distinct_names.tolist()
        if not 0 <= values.min() <= values.max() < len(own_classes):
            raise InputError(
                f"The labels of {name} run from {values.min()} to {values.max()}, but `classes` "
                f"has {len(own_classes)} names. Labels must be indices of `classes`."
            )
        if own_classes != declared[0]:
            classes += [item for item in own_classes if item not in classes]
            values = np.array([classes.index(item) for item in own_classes])[values]
        indexed[split] = name, values
    return indexed, classes
