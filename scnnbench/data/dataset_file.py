"""The file format of a decoded dataset.

A file is a sequence of .npy arrays: the metadata, then each split's images and labels. In place of
images it can have a string array that locates them in a raw pixel file in the same directory.
"""

import glob
import os
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from scnnbench.data.dataset import Split
from scnnbench.data.limits import get_data_memory_limit
from scnnbench.data.storage import locate_scratch_file
from scnnbench.results.records import DatasetInfo
from scnnbench.system.files import write_atomically


def save_dataset_file(
    path: Path, info: DatasetInfo, splits: dict[str, Split], fingerprint: str
) -> None:
    """Write a dataset to `path`. Scratch files become its pixel files without being copied."""
    pixel_paths: dict[Path, Path] = {}
    references = {}
    for name, split in splits.items():
        if location := locate_scratch_file(split.images):
            scratch_path, offset = location
            pixel_path = pixel_paths.setdefault(
                scratch_path, path.with_name(f"{path.name}.{scratch_path.stem}.pixels")
            )
            fields = (pixel_path.name, split.images.dtype.str, offset, *split.images.shape)
            references[name] = np.array(list(map(str, fields)))
    stale_paths = list(path.parent.glob(f"{glob.escape(path.name)}.*.pixels"))
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_dataset(file, info, splits, fingerprint, references)
        for scratch_path, pixel_path in pixel_paths.items():
            scratch_path.replace(pixel_path)
    for stale_path in stale_paths:
        with suppress(OSError):
            stale_path.unlink()


def write_dataset(
    file: IO[bytes],
    info: DatasetInfo,
    splits: dict[str, Split],
    fingerprint: str,
    references: dict[str, np.ndarray],
) -> None:
    """Write a dataset to `file`, with `references` in place of those splits' images."""
    np.save(file, np.array([fingerprint, info.model_dump_json(), *splits]))
    for name, split in splits.items():
        np.save(file, references.get(name, split.images))
        np.save(file, split.labels)


def read_dataset_file(path: Path, fingerprint: str) -> tuple[DatasetInfo, dict[str, Split]] | None:
    """Read a dataset without verifying it, or return None if it has another fingerprint."""
    with path.open("rb") as file:
        stored_fingerprint, info, *split_names = np.load(file).tolist()
        if stored_fingerprint != fingerprint:
            return None
        splits = {name: Split(_read_images(file, path), np.load(file)) for name in split_names}
    return DatasetInfo.model_validate_json(info), splits


def _read_images(file: IO[bytes], path: Path) -> np.ndarray:
    start = file.tell()
    npy.read_magic(file)
    shape, _, dtype = npy.read_array_header_1_0(file)
    if dtype.kind in "uf" and os.fstat(file.fileno()).st_size > get_data_memory_limit():
        offset = file.tell()
        images = np.memmap(file, dtype, "r", offset, shape)  # type: ignore[call-overload]
        file.seek(offset + prod(shape) * dtype.itemsize)
        return images
    file.seek(start)
    array: np.ndarray = np.load(file)
    if dtype.kind != "U":
        return array
    name, type_code, offset, *lengths = array.tolist()
    return np.memmap(path.with_name(name), type_code, "r", int(offset), tuple(map(int, lengths)))
