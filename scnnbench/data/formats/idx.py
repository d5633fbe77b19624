"""MNIST's IDX format, optionally gzipped."""

import gzip
import re
import struct
from collections import defaultdict
from math import prod
from typing import IO, Any

import numpy as np

from scnnbench.data.dataset import RawDataset
from scnnbench.data.formats.arrays import convert_arrays
from scnnbench.data.limits import check_memory_limit
from scnnbench.data.source import SourceFile, wrap_read_errors
from scnnbench.data.splits import parse_split_name
from scnnbench.errors import InputError

_NAME_PATTERN = re.compile(r".*(images|labels)[-._]idx\d[-._]\w+( \(\d+\))?(\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def parse_idx_name(name: str) -> tuple[str, str] | None:
    """Return the split and "images" or "labels" for a name like `t10k-images-idx3-ubyte.gz`."""
    match = _NAME_PATTERN.fullmatch(name)
    return (parse_split_name(name) or "train", match[1].lower()) if match else None


def read_idx_files(files: list[SourceFile]) -> RawDataset:
    """Read the IDX files among `files`, which must form one dataset."""
    files_by_role: dict[tuple[str, str], list[SourceFile]] = defaultdict(list)
    for file in files:
        if role := parse_idx_name(file.parts[-1]):
            files_by_role[role].append(file)
    selected_files = {role: _select_file(candidates) for role, candidates in files_by_role.items()}
    splits = sorted({"train", *(split for split, _ in selected_files)})
    for role in ((split, kind) for split in splits for kind in ("images", "labels")):
        if role not in selected_files:
            sibling_path = next(iter(selected_files.values())).path
            raise InputError(f"The IDX file of {' '.join(role)} is missing beside {sibling_path}.")
    arrays, size = {}, 0
    for role, file in selected_files.items():
        arrays[role] = file.path, _read_idx_array(file, size)
        size += arrays[role][1].nbytes
    return convert_arrays(
        {name: (arrays[name, "images"], arrays[name, "labels"]) for name in splits}
    )


def _select_file(files: list[SourceFile]) -> SourceFile:
    """Choose among files with the same role, or raise InputError if they are different datasets.

    torchvision keeps each file both gzipped and extracted, and Kaggle repeats it in a directory
    with the file's name.
    """

    def get_dataset_key(file: SourceFile) -> tuple[str, ...]:
        directories = [part for part in file.parts[:-1] if not parse_idx_name(part)]
        return *directories, re.split("images|labels", file.parts[-1].lower())[0]

    if other := next(
        (file for file in files if get_dataset_key(file) != get_dataset_key(files[0])), None
    ):
        raise InputError(
            f"{files[0].path} and {other.path} belong to two datasets. Pass the directory of one."
        )
    return min(files, key=lambda file: len(file.path))


def _read_idx_array(file: SourceFile, used_bytes: int) -> np.ndarray:
    with wrap_read_errors(file.path, "an IDX file"), file.open() as raw_stream:
        is_gzipped = (
            raw_stream.read(2) == b"\x1f\x8b"
        )  # browsers may decompress a file and keep its name
        raw_stream.seek(0)
        stream: Any = gzip.open(raw_stream) if is_gzipped else raw_stream  # noqa: SIM115
        zeros, type_code, rank = struct.unpack(">HBB", _read_exactly(stream, 4))
        if zeros or type_code not in _DTYPES:
            raise ValueError
        shape = struct.unpack(f">{rank}I", _read_exactly(stream, 4 * rank))
        size = prod(shape) * np.dtype(_DTYPES[type_code]).itemsize
        check_memory_limit(used_bytes + size, file.path)
        content = np.empty(size, np.uint8)
        for start in range(0, size, 2**20):  # gzip would make a second copy of one large read
            chunk = content[start : start + 2**20]
            chunk.data[:] = _read_exactly(stream, len(chunk))
        if stream.read(1):
            raise ValueError
        return content.view(_DTYPES[type_code]).reshape(shape)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if len(content := stream.read(size)) < size:
        raise EOFError
    return content
