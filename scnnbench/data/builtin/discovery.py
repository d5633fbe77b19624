"""Finding local copies of a built-in dataset."""

import os
from collections.abc import Iterator
from pathlib import Path

from scnnbench.data.builtin.registry import CIFAR10, CIFAR10_JPEG, BuiltinDataset, normalize_name
from scnnbench.data.formats.cifar import is_cifar_batch
from scnnbench.data.formats.idx import parse_idx_name
from scnnbench.data.source import ARCHIVE_SUFFIXES, Source
from scnnbench.data.splits import parse_split_name

SYSTEM_DIRECTORY = Path("/usr/share/datasets")  # Debian's dataset-fashion-mnist
_CONTAINER_NAMES = ("raw", "data", "datasets", "keras")
_MAX_DEPTH = 4  # .keras/datasets/cifar-10-batches-py-target/cifar-10-batches-py


def list_default_directories() -> list[Path]:
    """Return the directories that are searched in addition to `--data-dir`."""
    configured = os.environ.get("SCNNBENCH_DATA_DIR", "").split(os.pathsep)
    keras_home = os.environ.get("KERAS_HOME") or "~/.keras"
    directories = filter(None, (*configured, str(SYSTEM_DIRECTORY), keras_home))
    return [Path(directory).expanduser() for directory in directories]


def find_copies(builtin: BuiltinDataset, path: Path, depth: int = _MAX_DEPTH) -> Iterator[Source]:
    """Yield the unverified sources at or below `path` whose file names match the dataset."""
    try:
        children = sorted(path.iterdir())
    except NotADirectoryError:
        if path.name.lower().endswith((*ARCHIVE_SUFFIXES, ".npz")):
            yield Source(path)
        return
    except OSError:
        return
    candidates = [child for child in children if depth and _may_contain(builtin, child.name)]
    for child in candidates:
        yield from find_copies(builtin, child, depth - 1)
    if builtin is CIFAR10_JPEG:
        if {"train", "test"} <= {
            parse_split_name(child.name) for child in children if child.is_dir()
        }:
            yield Source(path)
        return
    is_data_file = is_cifar_batch if builtin is CIFAR10 else parse_idx_name
    if data_files := [child for child in children if is_data_file(child.name)]:
        yield Source(path, recursive=all(file.is_dir() for file in data_files))


def _may_contain(builtin: BuiltinDataset, name: str) -> bool:
    name = normalize_name(name)
    if builtin is CIFAR10_JPEG:
        return name in _CONTAINER_NAMES or name.startswith(
            (normalize_name(builtin.name), "cifar10images")
        )
    is_other_dataset = name.startswith(
        (normalize_name(CIFAR10_JPEG.name), "cifar10images", "cifar100")
    )
    return name in _CONTAINER_NAMES or (
        name.startswith(normalize_name(builtin.name)) and not is_other_dataset
    )
