"""CIFAR-10's batch files, in their Python and binary forms."""

import hashlib
import pickle
import warnings

import numpy as np

from scnnbench.data.builtin.registry import CIFAR10
from scnnbench.data.dataset import RawDataset, Split
from scnnbench.data.source import SourceFile, wrap_read_errors
from scnnbench.errors import InputError

# The members of cifar-10-python.tar.gz and cifar-10-binary.tar.gz, as torchvision and MXNet
# publish their hashes.
PYTHON_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
}
BINARY_SHA1 = {
    "data_batch_1.bin": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
    "data_batch_2.bin": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
    "data_batch_3.bin": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
    "data_batch_4.bin": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
    "data_batch_5.bin": "26e2849e66a845b7f1e4614ae70f4889ae604628",
    "test_batch.bin": "67eb016db431130d61cd03c7ad570b013799c88c",
}
_RECORD_BYTES = 1 + 3 * 32 * 32  # a label, then the pixels
_MAX_BATCH_BYTES = 2**26  # twice an official batch


def is_cifar_batch(name: str) -> bool:
    return name in PYTHON_MD5 or name in BINARY_SHA1


def read_cifar_batches(files: list[SourceFile]) -> RawDataset:
    """Read the six batch files. A pickle is loaded only after its hash is verified."""
    files_by_name = {file.parts[-1]: file for file in files if is_cifar_batch(file.parts[-1])}
    is_binary = any(name in BINARY_SHA1 for name in files_by_name)
    hashes = BINARY_SHA1 if is_binary else PYTHON_MD5
    if missing := [name for name in hashes if name not in files_by_name]:
        raise InputError(
            f"{missing[0]} is missing beside {next(iter(files_by_name.values())).path}."
        )
    batches, is_official = [], True
    for name, expected in hashes.items():
        file = files_by_name[name]
        with wrap_read_errors(file.path, "a CIFAR-10 batch"), file.open() as stream:
            content = stream.read(_MAX_BATCH_BYTES)
            is_official &= (
                hashlib.new("sha1" if is_binary else "md5", content).hexdigest() == expected
            )
            if not is_binary and not is_official:
                raise InputError(
                    f"{file.path} is not the official CIFAR-10 file, and a pickle is loaded only "
                    "if its hash is the official one. Replace it with a valid copy."
                )
            batches.append(
                _parse_binary_batch(content) if is_binary else _parse_pickled_batch(content)
            )
    *train, test = batches
    splits = {"train": _concatenate_batches(train), "test": _concatenate_batches([test])}
    return RawDataset(
        splits, list(CIFAR10.classes), builtin_name=CIFAR10.name if is_official else None
    )


def _parse_binary_batch(content: bytes) -> Split:
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    if records[:, 0].max() >= len(CIFAR10.classes):
        raise ValueError
    return Split(records[:, 1:], records[:, 0])


def _parse_pickled_batch(verified_content: bytes) -> Split:
    with warnings.catch_warnings(action="ignore"):  # numpy deprecates names in these pickles
        batch = pickle.loads(verified_content, encoding="latin1")
    return Split(batch["data"], np.array(batch["labels"]))


def _concatenate_batches(batches: list[Split]) -> Split:
    images = np.concatenate([batch.images for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches], dtype=np.int64)
    return Split(images.reshape(-1, *CIFAR10.image_shape), labels)
