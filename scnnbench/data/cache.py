"""The disk cache of decoded datasets. A missing, stale or corrupt entry is a cache miss."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from scnnbench.data.dataset import Dataset, LoadProgressCallback, Split
from scnnbench.data.dataset_file import read_dataset_file, save_dataset_file, write_dataset
from scnnbench.data.geometry import Geometry, build_geometry
from scnnbench.data.identity import compute_content_digest
from scnnbench.data.limits import check_memory_limit, get_data_memory_limit
from scnnbench.data.storage import protect_mapped_images
from scnnbench.errors import InputError
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo
from scnnbench.system.digest import compute_digest
from scnnbench.system.files import get_cache_directory, write_atomically

FORMAT_VERSION = 1
# On a cluster worker, a file with this name replaces the source files of its directory.
SERIALIZED_FILE_NAME = ".scnnbench-packed"


def get_entry_path(key: str) -> Path:
    """Locate a cache entry, which may not exist.

    Args:
        key: A built-in dataset's name, or a digest of a source path and geometry.

    Returns:
        The entry's path in the cache directory.

    Example:
        >>> get_entry_path("mnist").name
        'mnist.v1'
    """
    return get_cache_directory() / "datasets" / f"{key}.v{FORMAT_VERSION}"


def read_entry(key: str, fingerprint: str = "") -> Dataset | None:
    """Return the cached dataset, or None on a cache miss."""
    return read_serialized_dataset(get_entry_path(key), fingerprint)


def read_serialized_dataset(path: Path, fingerprint: str = "") -> Dataset | None:
    """Return the dataset in `path`, or None if it is corrupt or has another fingerprint."""
    entry = read_splits(path, fingerprint)
    return Dataset(entry[0], **entry[1]) if entry else None


def read_splits(path: Path, fingerprint: str) -> tuple[DatasetInfo, dict[str, Split]] | None:
    """Like `read_serialized_dataset`, for a file with any splits."""
    with suppress(Exception):  # numpy raises many exception types for a corrupt header
        if entry := read_dataset_file(path, fingerprint):
            info, splits = entry
            return entry if compute_content_digest(splits, info.classes) == info.digest else None
    return None


def write_entry(key: str, dataset: Dataset, fingerprint: str = "") -> Dataset:
    """Cache a dataset, and return the instance to use. See `write_splits`."""
    return Dataset(dataset.info, **write_splits(key, dataset.info, dataset.splits, fingerprint))


def write_splits(
    key: str, info: DatasetInfo, splits: dict[str, Split], fingerprint: str
) -> dict[str, Split]:
    """Cache `splits`. Return them, mapped from the cache if they are large.

    Errors from a full or read-only cache directory are ignored.
    """
    path = get_entry_path(key)
    with suppress(OSError):
        save_dataset_file(path, info, splits, fingerprint)
        entry = read_dataset_file(path, fingerprint) if is_large(splits) else None
        if entry and entry[0] == info:  # unless another process has replaced it
            return entry[1]
    return {
        name: Split(protect_mapped_images(split.images), split.labels)
        for name, split in splits.items()
    }


def is_large(splits: dict[str, Split]) -> bool:
    """Test whether `splits` are memory-mapped or exceed the memory limit."""
    arrays = [split.images for split in splits.values()]
    is_mapped = any(isinstance(images, np.memmap) for images in arrays)
    return is_mapped or sum(images.nbytes for images in arrays) > get_data_memory_limit()


def serialize_dataset(dataset: Dataset, preprocessing: Preprocessing | None = None) -> bytes:
    """Serialize a dataset for transfer to another machine.

    Args:
        dataset: The dataset.
        preprocessing: The value with which it was loaded.

    Returns:
        The content for a file named `SERIALIZED_FILE_NAME`, whose directory `load_dataset` accepts.

    Raises:
        InputError: The dataset exceeds the memory limit.

    Example:
        >>> from scnnbench.data.loading import load_dataset
        >>> content = serialize_dataset(load_dataset("mnist"))  # doctest: +SKIP
    """
    check_memory_limit(
        sum(split.images.nbytes for split in dataset.splits.values()),
        f"Sending {dataset.info.name} to another machine",
        "Run the job on this machine",
    )
    fingerprint = _get_crop_fingerprint(build_geometry(None, preprocessing))
    write_dataset(file := io.BytesIO(), dataset.info, dataset.splits, fingerprint, {})
    return file.getvalue()


def read_transferred_dataset(directory: Path, geometry: Geometry | None) -> Dataset | None:
    """Return the result of `serialize_dataset` in `directory`, or None if there is none.

    If `geometry` has a crop, the dataset has had it applied already.
    """
    path, fingerprint = directory / SERIALIZED_FILE_NAME, _get_crop_fingerprint(geometry)
    dataset = read_serialized_dataset(path, fingerprint)
    if dataset is None and geometry and fingerprint and path.is_file():
        raise InputError(
            f"The images in {path} were not {geometry.describe_resizing()} before they were "
            "sent to this machine. Run the job on the machine that has the dataset."
        )
    return dataset


def _get_crop_fingerprint(geometry: Geometry | None) -> str:
    return compute_digest(geometry) if geometry and geometry.resize else ""


def read_builtin_name(fingerprint: str) -> str | None:
    """Return the name of the built-in dataset that the source with `fingerprint` contains."""
    with suppress(OSError, ValueError):
        return get_entry_path(f"seen/{fingerprint}").read_text()
    return None


def write_builtin_name(fingerprint: str, name: str) -> None:
    """Record that the source with `fingerprint` contains the built-in dataset `name`."""
    with (
        suppress(OSError),
        write_atomically(get_entry_path(f"seen/{fingerprint}")) as temporary_path,
    ):
        temporary_path.write_text(name)


@contextmanager
def lock_entry(key: str, progress: LoadProgressCallback) -> Iterator[Path]:
    """Hold the interprocess download lock of `key`, and yield the directory of the entries."""
    from filelock import FileLock, Timeout

    path = get_entry_path(key)
    lock = FileLock(f"{path}.lock")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                progress(f"Waiting for another download of {key}", 0, 1)
                stack.enter_context(lock)
        except OSError as error:
            raise InputError(
                f"Cannot download into {path.parent}: {error.strerror}. Set SCNNBENCH_CACHE to a "
                "writable directory, or pass a copy with --data-dir."
            ) from None
        yield path.parent
