"""NumPy archives in Keras's form: x_train, y_train, x_test, y_test."""

import zipfile
from math import prod

import numpy as np
from numpy.lib import format as npy

from scnnbench.data.dataset import RawDataset
from scnnbench.data.formats.arrays import convert_arrays
from scnnbench.data.limits import check_memory_limit
from scnnbench.data.source import SourceFile, wrap_read_errors
from scnnbench.data.splits import parse_split_name, split_words
from scnnbench.errors import InputError

_ROLES_BY_WORD = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}


def read_npz(file: SourceFile, for_training: bool = True) -> RawDataset:
    """Read an archive, after checking its size from the array headers."""
    with (
        wrap_read_errors(file.path, "an .npz file"),
        file.open() as stream,
        zipfile.ZipFile(stream) as archive,
    ):
        members = _find_members(archive.namelist(), file.path, for_training)
        size = sum(
            _read_array_size(archive, name, file.path) for pair in members.values() for name in pair
        )
        check_memory_limit(size, file.path)

        def read_member(name: str) -> tuple[str, np.ndarray]:
            with archive.open(name) as member:
                return f"{name.removesuffix('.npy')} in {file.path}", npy.read_array(member)

        return convert_arrays(
            {
                split: (read_member(images_name), read_member(labels_name))
                for split, (images_name, labels_name) in members.items()
            }
        )


def _find_members(names: list[str], path: str, for_training: bool) -> dict[str, tuple[str, str]]:
    """Return the member names of each split's images and labels."""
    members_by_split: dict[str, dict[str, list[str]]] = {"train": {}}
    has_train = any(parse_split_name(name) == "train" for name in names)
    for name in names:
        name_words = split_words(name.removesuffix(".npy"))
        split = parse_split_name(name) or (None if has_train or len(name_words) > 1 else "train")
        role = next(
            (_ROLES_BY_WORD[word] for word in reversed(name_words) if word in _ROLES_BY_WORD), None
        )
        if split and role:
            members_by_split.setdefault(split, {}).setdefault(role, []).append(name)
    if not for_training and not members_by_split["train"]:
        held_out = members_by_split.get("test") or members_by_split.get("validation", {})
        members_by_split = {"train": held_out}
    if any(
        [len(names) for names in members_by_role.values()] != [1, 1]
        for members_by_role in members_by_split.values()
    ):
        name_list = ", ".join(name.removesuffix(".npy") for name in names[:12]) or "nothing"
        raise InputError(
            f"{path} contains {name_list}. It needs x_train and y_train, with x_test and y_test or "
            "neither: np.savez(path, x_train=…, y_train=…, x_test=…, y_test=…)."
        )
    return {
        split: (members_by_role["images"][0], members_by_role["labels"][0])
        for split, members_by_role in members_by_split.items()
    }


def _read_array_size(archive: zipfile.ZipFile, name: str, path: str) -> int:
    with archive.open(name) as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise InputError(
            f"{name.removesuffix('.npy')} in {path} contains pickled Python objects, which are "
            "never loaded. Save an array of numbers, or of text with .astype(str)."
        )
    return prod(shape) * dtype.itemsize
