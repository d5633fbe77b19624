"""Loading a dataset by name or path."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from scnnbench.data import cache
from scnnbench.data.builtin.discovery import find_copies, list_default_directories
from scnnbench.data.builtin.registry import (
    BUILTIN_DATASETS,
    CIFAR10,
    CIFAR10_JPEG,
    IDX_FILES,
    BuiltinDataset,
    find_builtin_dataset,
)
from scnnbench.data.dataset import Dataset, DatasetArgument, LoadProgressCallback, ignore_progress
from scnnbench.data.geometry import Geometry, build_geometry
from scnnbench.data.geometry import validate_image_shape as validate_image_shape
from scnnbench.data.identity import PYTHON_DATA_NAME, compute_array_hashes, name_python_data
from scnnbench.data.reading import complete_dataset, convert_dataset, open_source, read_source
from scnnbench.data.source import Source
from scnnbench.data.splits import ensure_test_split
from scnnbench.errors import InputError, format_suggestion
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo
from scnnbench.system.digest import compute_digest
from scnnbench.system.files import StrPath


class DatasetNotFoundError(InputError):
    """A built-in dataset is not on this machine and could not be downloaded."""


def load_dataset(
    source: DatasetArgument,
    data_dir: StrPath | Sequence[StrPath] | None = None,
    *,
    image_shape: Sequence[int] | None = None,
    preprocessing: Preprocessing | None = None,
    progress: LoadProgressCallback | None = None,
    download: bool = True,
) -> Dataset:
    """Load a built-in dataset, or decode a file or directory. The result is cached on disk.

    Args:
        source: A built-in dataset's name; a path in any format in docs/datasets.md; or a torch
            `Dataset`, a `DataLoader`, a tuple `(images, labels)` or a dict of these by split name.
        data_dir: Where to look first for a built-in dataset. An invalid copy is an error if this is
            one path, and is skipped if it is a sequence of paths.
        image_shape: The channels, height and width to convert to.
        preprocessing: How to resize and crop the images. Its mean, std and classes are not used.
        progress: Called with a label, a completed count and a total count.
        download: Whether a missing built-in dataset may be downloaded.

    Returns:
        The dataset, which always has training and test splits.

    Raises:
        InputError: The dataset is missing, invalid, ambiguous or too large.

    Example:
        >>> import numpy as np
        >>> images = np.random.default_rng(0).integers(0, 256, (10, 4, 4), np.uint8)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     np.savez(Path(directory, "noise.npz"), x=images, y=np.arange(10) % 2)
        ...     info = load_dataset(Path(directory, "noise.npz")).info
        >>> info.train_size, info.test_size
        (8, 2)
    """
    geometry = build_geometry(image_shape, preprocessing)
    progress = progress or ignore_progress
    if is_python_data(source):
        return _load_python_data(source, geometry, progress)
    if builtin := find_builtin_dataset(source):
        return _convert_builtin(
            _BuiltinLoader(builtin, progress).load(data_dir, download), geometry
        )
    path = resolve_dataset_path(source)
    if dataset := cache.read_transferred_dataset(path, geometry):
        return dataset if geometry and geometry.resize else convert_dataset(dataset, geometry)
    files, key = open_source(path), compute_cache_key(path, geometry)
    if dataset := cache.read_entry(key, files.fingerprint):
        return dataset
    if dataset := _read_cached_copy(files):
        return _convert_builtin(dataset, geometry)
    dataset = read_source(files, geometry, progress)
    if dataset.info.name in BUILTIN_DATASETS:
        return _cache_builtin(dataset, files)
    return cache.write_entry(key, dataset, files.fingerprint)


def is_python_data(source: DatasetArgument) -> bool:
    """Test whether `source` holds the data itself, instead of a name or a path."""
    return not isinstance(source, str | os.PathLike)


def _load_python_data(
    source: DatasetArgument, geometry: Geometry | None, progress: LoadProgressCallback
) -> Dataset:
    from scnnbench.data.python.reading import open_splits, read_splits

    if "train" not in (sources := open_splits(source)):
        raise InputError(f"The dataset dict has the splits {list(sources)}. Add a 'train' split.")
    raw_dataset = ensure_test_split(read_splits(sources, geometry, progress))
    dataset = complete_dataset(raw_dataset, PYTHON_DATA_NAME, "the dataset")
    dataset = replace(dataset, info=name_python_data(dataset.info))
    return cache.write_entry(_get_python_data_key(dataset.info), dataset)


def read_cached_python_data(info: DatasetInfo) -> Dataset | None:
    """Return the Python data that `info` describes, if `load_dataset` has left it in the cache."""
    return cache.read_entry(_get_python_data_key(info))


def _get_python_data_key(info: DatasetInfo) -> str:
    return f"{PYTHON_DATA_NAME}-{info.digest}"


def resolve_dataset_path(source: StrPath) -> Path:
    """Return `source` as a path, or raise InputError if it does not exist."""
    path = Path(source).expanduser()
    if not os.fspath(source).strip() or not path.exists():
        raise InputError(
            f"'{source}' is neither a built-in dataset nor a file or directory. "
            + format_suggestion(path.name, BUILTIN_DATASETS)
        )
    return path


def compute_cache_key(path: Path, geometry: Geometry | None) -> str:
    """Return the key of the cache entry for the dataset at `path`."""
    is_shape_only = geometry and geometry == Geometry(geometry.shape)
    return compute_digest(
        os.fsencode(path.resolve()), geometry.shape if geometry and is_shape_only else geometry
    )


def _convert_builtin(dataset: Dataset, geometry: Geometry | None) -> Dataset:
    """Convert a built-in dataset. The result is cached only if it exceeds the memory limit."""
    if geometry is None or geometry.is_identity(dataset.info.image_shape):
        return dataset
    key = compute_digest(dataset.info.digest, geometry)
    if converted := cache.read_entry(key):
        return converted
    converted = convert_dataset(dataset, geometry)
    return cache.write_entry(key, converted) if cache.is_large(converted.splits) else converted


def _read_cached_copy(source: Source) -> Dataset | None:
    """Return the cached built-in dataset that `source` is already known to contain."""
    name = cache.read_builtin_name(source.fingerprint)
    return _read_cached_builtin(BUILTIN_DATASETS[name]) if name in BUILTIN_DATASETS else None


def _read_cached_builtin(builtin: BuiltinDataset) -> Dataset | None:
    dataset = cache.read_entry(builtin.name)
    return dataset if dataset and dataset.info.name == builtin.name else None


def _cache_builtin(dataset: Dataset, source: Source) -> Dataset:
    cache.write_builtin_name(source.fingerprint, dataset.info.name)
    return cache.write_entry(dataset.info.name, dataset)


class _BuiltinLoader:
    """Finds or downloads one built-in dataset, and collects the errors of the invalid copies."""

    def __init__(self, builtin: BuiltinDataset, progress: LoadProgressCallback) -> None:
        self.builtin, self.progress = builtin, progress
        self.error_messages: list[str] = []

    def load(self, data_dir: StrPath | Sequence[StrPath] | None, download: bool) -> Dataset:
        is_single_path = isinstance(data_dir, str | os.PathLike)
        paths = [data_dir] if isinstance(data_dir, str | os.PathLike) else data_dir or ()
        requested_directories = [Path(path).expanduser() for path in paths]
        if is_single_path:
            if not requested_directories[0].exists():
                raise InputError(f"The data directory {requested_directories[0]} does not exist.")
            if dataset := self._load_first_copy(requested_directories):
                return dataset
            if self.error_messages:
                raise InputError(self.error_messages[0])
        directories = [
            *([] if is_single_path else requested_directories),
            *list_default_directories(),
        ]
        dataset = _read_cached_builtin(self.builtin) or self._load_first_copy(directories)
        if dataset is None and download and self.builtin.mirrors:
            dataset = self._download()
        if dataset is None:
            raise DatasetNotFoundError(
                self._describe_failure([*requested_directories, *list_default_directories()])
            )
        return dataset

    def _load_first_copy(self, directories: Iterable[Path]) -> Dataset | None:
        for directory in directories:
            for source in find_copies(self.builtin, directory):
                try:
                    return self._load_verified(source)
                except InputError as error:
                    self.error_messages.append(str(error))
        return None

    def _load_verified(self, source: Source) -> Dataset:
        dataset = _read_cached_copy(source)
        if dataset is None:
            dataset = read_source(source, None, self.progress)
            if dataset.info.name in BUILTIN_DATASETS:
                dataset = _cache_builtin(dataset, source)
        expected_name, actual_name = self.builtin.name, dataset.info.name
        if actual_name == expected_name:
            return dataset
        if actual_name in BUILTIN_DATASETS:
            raise InputError(f"{source.path} contains {actual_name}, not {expected_name}.")
        raise InputError(
            f"{source.path} is not {expected_name}: {self._describe_difference(dataset)}. "
            "Replace it with an official copy, or use it as a custom dataset: "
            f"--dataset {source.path.absolute()}"
        )

    def _describe_difference(self, dataset: Dataset) -> str:
        if self.builtin.files == IDX_FILES:
            hashes = zip(self.builtin.hashes, compute_array_hashes(dataset.splits), strict=False)
            differing_names = [
                name.removesuffix(".gz")
                for name, (expected, actual) in zip(IDX_FILES, hashes, strict=False)
                if expected != actual
            ]
            if differing_names:
                return f"it differs from the official {', '.join(differing_names)}"
        return "its content differs"

    def _download(self) -> Dataset | None:
        from scnnbench.data.builtin import download

        name, base_urls = self.builtin.name, download.list_mirrors(self.builtin)
        mirror_errors = dict.fromkeys(base_urls, "No response.")
        with cache.lock_entry(name, self.progress) as cache_directory:
            if dataset := _read_cached_builtin(self.builtin):  # another process downloaded it
                return dataset
            suffix = f".{name}.partial"
            for leftover in cache_directory.glob(f"*{suffix}"):  # from a killed process
                shutil.rmtree(leftover, ignore_errors=True)
            for base_url in download.find_reachable_mirrors(base_urls, self.builtin.files[0]):
                with tempfile.TemporaryDirectory(suffix=suffix, dir=cache_directory) as directory:
                    try:
                        return self._download_from(base_url, Path(directory))
                    except InputError as error:
                        mirror_errors[base_url] = str(error)
        for base_url, message in mirror_errors.items():
            self.error_messages.append(f"{download.get_host(base_url)}: {message}")
        return None

    def _download_from(self, base_url: str, directory: Path) -> Dataset:
        from scnnbench.data.builtin import download

        for file_name in self.builtin.files:
            download.download_file(base_url, file_name, directory, self.progress)
        # Use a new loader, whose messages about the temporary directory are discarded.
        dataset = _BuiltinLoader(self.builtin, self.progress)._load_first_copy([directory])
        if dataset is None:
            raise InputError("Its files are not the official ones.")
        return dataset

    def _describe_failure(self, directories: list[Path]) -> str:
        builtin = self.builtin
        expected_files = ", ".join(builtin.files)
        if builtin is CIFAR10_JPEG:
            expected_files += ", or the extracted directory cifar10-jpeg,"
        download_status = "could not be downloaded" if builtin.mirrors else "is never downloaded"
        origin = f" (from {builtin.mirrors[-1]}/)" if builtin.mirrors else ""
        lines = [
            " ".join(
                [
                    f"{builtin.name} is not on this machine and {download_status}.",
                    *self.error_messages,
                ]
            ),
            f"Put {expected_files}{origin} in a directory, and pass that as --data-dir.",
        ]
        if builtin is CIFAR10 and any(
            any(find_copies(CIFAR10_JPEG, directory)) for directory in directories
        ):
            lines.append("Its JPEG copy is available: use --dataset cifar10-jpeg.")
        return "\n".join(lines)
