"""The in-memory form of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scnnbench.results.records import DatasetInfo

LoadProgressCallback = Callable[[str, int, int], None]  # label, completed count, total count
Shape = tuple[int, ...]
# A name or a path; or a torch Dataset, a DataLoader, (images, labels) or a dict of these.
DatasetArgument = Any


@dataclass(frozen=True)
class Split:
    # N×C×H×W and contiguous: uint8 pixels, or float32 if standardized. A large array is a
    # read-only np.memmap.
    images: np.ndarray
    labels: np.ndarray  # int64, from 0

    @property
    def is_standardized(self) -> bool:
        """Whether `images` are model inputs already, to which no scaling is applied."""
        return self.images.dtype.kind == "f"


@dataclass(frozen=True)
class Dataset:
    """An identified dataset, as `load_dataset` returns it."""

    info: DatasetInfo
    train: Split
    test: Split
    validation: Split | None = None  # only if the source has both validation and test splits

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that are present, by name."""
        splits = {"train": self.train, "test": self.test, "validation": self.validation}
        return {name: split for name, split in splits.items() if split is not None}


@dataclass(frozen=True)
class RawDataset:
    """A format reader's result, which has no name yet and may lack a test split."""

    splits: dict[str, Split]  # "train", and optionally "test" and "validation"
    classes: list[str]
    notes: list[str] = field(default_factory=list)
    builtin_name: str | None = None  # set if the file hashes match a built-in dataset


def slice_splits(images: np.ndarray, labels: dict[str, np.ndarray]) -> dict[str, Split]:
    """Divide `images` into consecutive splits, given each split's labels."""
    splits, start = {}, 0
    for name, values in labels.items():
        splits[name] = Split(images[start : start + len(values)], values)
        start += len(values)
    return splits


def ignore_progress(label: str, completed_count: int, total_count: int) -> None:
    """The default `LoadProgressCallback`."""
