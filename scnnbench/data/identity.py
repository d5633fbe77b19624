"""A dataset's digest and name, which are derived from its content."""

import hashlib
import struct

import numpy as np

from scnnbench.data.builtin.registry import BUILTIN_DATASETS, BuiltinDataset, normalize_name
from scnnbench.data.dataset import Dataset, RawDataset, Shape, Split
from scnnbench.data.limits import MAX_CLASSES
from scnnbench.data.parallel import map_in_threads
from scnnbench.errors import InputError
from scnnbench.results.records import DatasetInfo
from scnnbench.system.digest import compute_digest

PYTHON_DATA_NAME = "python"
_BLOCK_BYTES = 2**22  # part of the definition of a test split's digest


def identify_dataset(raw_dataset: RawDataset, dataset_name: str) -> Dataset:
    """Compute a dataset's digest and choose its name.

    Args:
        raw_dataset: The decoded data, with a test split.
        dataset_name: The name to use unless the content is that of a built-in dataset. A built-in
            name is prefixed with `unofficial-` if the content differs.

    Returns:
        The dataset with its `DatasetInfo`.

    Raises:
        InputError: The class count is below 2 or above `MAX_CLASSES`.

    Example:
        >>> split = Split(np.zeros((2, 1, 4, 4), np.uint8), np.array([0, 1]))
        >>> raw_dataset = RawDataset({"train": split, "test": split}, ["cat", "dog"])
        >>> identify_dataset(raw_dataset, "pets").info.image_shape
        (1, 4, 4)
    """
    splits, classes, notes = raw_dataset.splits, raw_dataset.classes, raw_dataset.notes
    check_class_count(classes, dataset_name)
    hashes = compute_array_hashes(splits)
    builtin = identify_builtin_dataset(raw_dataset, hashes)
    if builtin is not None:
        dataset_name, classes, notes = builtin.name, list(builtin.classes), list(builtin.notes)
    else:
        dataset_name, name_notes = choose_custom_name(dataset_name, compute_digest(hashes, classes))
        notes = [*name_notes, *notes]
    info = DatasetInfo(
        name=dataset_name,
        digest=compute_digest(hashes, classes),
        official=builtin is not None and builtin.official,
        image_shape=splits["train"].images.shape[1:],
        classes=classes,
        train_size=len(splits["train"].labels),
        test_size=len(splits["test"].labels),
        notes=notes,
    )
    return Dataset(info, **splits)


def check_class_count(classes: list[str], dataset_name: str, min_count: int = 2) -> None:
    """Raise InputError if there are fewer than `min_count` classes, or more than MAX_CLASSES."""
    if not min_count <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{dataset_name} needs {min_count} to {MAX_CLASSES:,} classes, and has "
            f"{len(classes):,}."
        )


def choose_custom_name(dataset_name: str, digest: str) -> tuple[str, list[str]]:
    """Return a name that no built-in dataset has, and a note if it is not `dataset_name`."""
    for name in BUILTIN_DATASETS:
        if normalize_name(name) == normalize_name(dataset_name):
            note = f"Its content is not that of the dataset {name}."
            return f"unofficial-{name}-{digest[:6]}", [note]
    return dataset_name, []


def name_python_data(info: DatasetInfo) -> DatasetInfo:
    """Name data from Python by its digest, unless it is a built-in dataset."""
    name = info.name if info.name in BUILTIN_DATASETS else f"{PYTHON_DATA_NAME}-{info.digest[:6]}"
    return info.model_copy(update={"name": name})


def get_converted_name(dataset_name: str, shape: Shape) -> str:
    """Return the name of a dataset after its images are converted to `shape`."""
    suffix = f"-at-{'x'.join(map(str, shape))}" if dataset_name in BUILTIN_DATASETS else ""
    return dataset_name + suffix


def identify_builtin_dataset(
    raw_dataset: RawDataset, hashes: tuple[str, ...]
) -> BuiltinDataset | None:
    """Return the built-in dataset with this content, given its `compute_array_hashes`."""
    matches = (builtin for builtin in BUILTIN_DATASETS.values() if builtin.hashes == hashes)
    return BUILTIN_DATASETS.get(raw_dataset.builtin_name or "") or next(matches, None)


def compute_content_digest(splits: dict[str, Split], classes: list[str]) -> str:
    """Return the `DatasetInfo.digest` of a whole dataset, or of a test split alone."""
    if "train" in splits:
        return compute_digest(compute_array_hashes(splits), classes)
    # Hashing blocks on all cores keeps this from dominating the load time of an evaluation.
    images, labels = splits["test"].images, splits["test"].labels
    content = images.reshape(-1).view(np.uint8)
    block_hashes = map_in_threads(
        lambda start: hashlib.sha256(content[start : start + _BLOCK_BYTES].data).hexdigest(),
        range(0, len(content), _BLOCK_BYTES),
    )
    return compute_digest(images.shape, list(block_hashes), labels.tolist(), classes)


def compute_array_hashes(splits: dict[str, Split]) -> tuple[str, ...]:
    """Return each array's SHA-256 as an IDX file. For MNIST, these are the published hashes."""
    hashes = []
    for split in (splits[name] for name in ("train", "test", "validation") if name in splits):
        images = split.images[:, 0] if split.images.shape[1] == 1 else split.images
        labels = split.labels.astype("u1" if split.labels.max() < 256 else ">i4")
        hashes += [_hash_as_idx(images), _hash_as_idx(labels)]
    return tuple(hashes)


def _hash_as_idx(array: np.ndarray) -> str:
    type_code = 0x08 if array.itemsize == 1 else 0x0C
    hasher = hashlib.sha256(
        struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape)
    )
    hasher.update(array.data)
    return hasher.hexdigest()
