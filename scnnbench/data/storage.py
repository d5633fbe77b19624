"""Image arrays in memory or, above the memory limit, in memory-mapped scratch files."""

import os
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from scnnbench.data.dataset import Shape
from scnnbench.data.limits import get_data_memory_limit
from scnnbench.errors import InputError
from scnnbench.system.files import get_cache_directory

_SCRATCH_SUFFIX = ".scratch"
_VALUES_PER_SLICE = 2**22


def allocate_images(
    count: int, shape: Shape, dtype: DTypeLike = np.uint8, prefer_disk: bool = False
) -> np.ndarray:
    """Return an uninitialized array for `count` images.

    Above the memory limit it maps a scratch file, which is deleted with the array unless the cache
    has taken it over. With `prefer_disk` a smaller array does too, if the file can be created.
    """
    byte_count = count * prod(shape) * np.dtype(dtype).itemsize
    limit_bytes = get_data_memory_limit()
    if byte_count > limit_bytes or (prefer_disk and byte_count):
        directory = get_cache_directory() / "datasets"
        try:
            return _map_scratch_file(directory, (count, *shape), dtype, byte_count)
        except OSError as error:
            if byte_count > limit_bytes:
                raise InputError(
                    f"{count:,} images of {'×'.join(map(str, shape))} would take "
                    f"{byte_count / 2**30:.3g} GiB of memory, and the limit is "
                    f"{limit_bytes / 2**30:.3g} GiB. They cannot be stored in {directory} either: "
                    f"{error.strerror or error}. Choose a smaller size with --image-shape, or set "
                    "SCNNBENCH_CACHE to a writable directory with enough space."
                ) from None
    return np.empty((count, *shape), dtype)


def _map_scratch_file(
    directory: Path, shape: Shape, dtype: DTypeLike, byte_count: int
) -> np.ndarray:
    directory.mkdir(parents=True, exist_ok=True)
    _delete_orphaned_files(directory)
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise OSError(f"its disk has {free_bytes / 2**30:.3g} GiB free")
    path = directory / f"{os.getpid()}.{secrets.token_hex(8)}{_SCRATCH_SUFFIX}"
    try:
        with path.open("xb") as file:
            file.truncate(byte_count)
            if hasattr(os, "posix_fallocate"):  # writing a sparse file on a full disk is a SIGBUS
                os.posix_fallocate(file.fileno(), 0, byte_count)
        images = np.memmap(path, dtype, "r+", shape=shape)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    weakref.finalize(images.base, _delete_scratch_file, path, os.getpid())
    return images


def _delete_scratch_file(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        with suppress(OSError):
            path.unlink()


def _delete_orphaned_files(directory: Path) -> None:
    """Delete the scratch files of processes that were killed."""
    import psutil

    for path in directory.glob(f"*{_SCRATCH_SUFFIX}"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(path.name.partition(".")[0])):
                path.unlink()


def locate_scratch_file(images: np.ndarray) -> tuple[Path, int] | None:
    """Return the scratch file that `images` maps and its byte offset in it, or None."""
    if not isinstance(images, np.memmap) or not str(images.filename).endswith(_SCRATCH_SUFFIX):
        return None
    root: np.ndarray = images  # a slice inherits the `offset` attribute unchanged
    while isinstance(root.base, np.ndarray):
        root = root.base
    return Path(str(images.filename)), images.ctypes.data - root.ctypes.data


def iterate_slices(images: np.ndarray) -> Iterator[slice]:
    """Yield slices of about 4 million values, which bounds the size of temporary arrays."""
    step = max(1, _VALUES_PER_SLICE // prod(images.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(images), step))


def select_images(images: np.ndarray, mask: np.ndarray, in_place: bool = False) -> np.ndarray:
    """Return `images[mask]`, on disk if `images` is memory-mapped.

    With `in_place`, the caller no longer uses `images`, so its scratch file can hold the result.
    """
    indices = np.flatnonzero(mask)
    if in_place and images.flags.writeable and locate_scratch_file(images):
        selected = images[: len(indices)]  # no image is overwritten before it is read
    else:
        is_mapped = isinstance(images, np.memmap)
        selected = allocate_images(len(indices), images.shape[1:], images.dtype, is_mapped)
    for rows in iterate_slices(selected):
        selected[rows] = images[indices[rows]]
    return selected


def protect_mapped_images(images: np.ndarray) -> np.ndarray:
    """Make `images` read-only if it is memory-mapped, and return it."""
    if isinstance(images, np.memmap):
        images.flags.writeable = False
    return images
