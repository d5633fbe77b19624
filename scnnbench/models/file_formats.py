"""Detecting a model file's format from its content, without executing it."""

import contextlib
from pathlib import Path
from typing import IO

from scnnbench.errors import InputError

_WEIGHTS_HINT = "Pass the model's class with the file, as in nets.py:MyNet --weights {name}."
_ERROR_MESSAGES = {
    "empty": "is empty. Copy or download it again.",
    "lfs": "is a Git LFS pointer, not the file itself. Fetch the file with `git lfs pull`.",
    "html": "is a web page, probably from a failed download. Download the file itself.",
    "weights": f"is a checkpoint with weights only, and no architecture. {_WEIGHTS_HINT}",
    "safetensors": f"is a safetensors file: weights only, with no architecture. {_WEIGHTS_HINT}",
    "pickled": (
        "is a pickled model, and loading one runs any code in it. Save its state_dict() and "
        "pass nets.py:MyNet --weights FILE, or export it to .pt2 or ONNX."
    ),
    "torchscript": (
        "is a TorchScript archive, which needs torch 2.15 or older. If you trust it, pass "
        "torch.jit:load --arg f={name}, with --input."
    ),
    "keras": "is a Keras or HDF5 file. Convert the model to ONNX.",
    "archive": "is a compressed archive, not a model. Extract it.",
    "truncated": "is a truncated or corrupt archive. Copy or download it again.",
    "pt2": "is an exported PyTorch program. Rename it to end in .pt2, and pass it as the model.",
    "onnx": "appears to be an ONNX file. Rename it to end in .onnx, and pass it as the model.",
}


def check_file_format(path: Path, *accepted_formats: str) -> str:
    """Detect a file's format and reject a known format that the caller cannot read.

    Args:
        path: The file. Its suffix is ignored.
        *accepted_formats: Keys of `_ERROR_MESSAGES`.

    Returns:
        An accepted format, or "unknown", which the caller's parser must validate.

    Raises:
        InputError: The file is unreadable or has another known format.

    Example:
        >>> check_file_format(Path(__file__), "onnx")
        'unknown'
    """
    try:
        file_format = _detect_format(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if file_format != "unknown" and file_format not in accepted_formats:
        raise InputError(f"{path.name} {_ERROR_MESSAGES[file_format].format(name=path.name)}")
    return file_format


def _detect_format(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(64)
        if not header:
            return "empty"
        if header[4:9] == b"\0\0\0\0{":  # the length of a JSON header, then the header
            return "safetensors"
        if header.startswith(b"PK\x03\x04"):
            return _detect_zip_format(file)
        if header[0] == 0x80:
            file.seek(0)
            return _detect_pickle_format(file)
    text = header.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    matches = {
        "lfs": text.startswith(b"version https://git-lfs"),
        "html": text.startswith((b"<!doctype", b"<html", b"<?xml")),
        "keras": header.startswith(b"\x89HDF"),
        "archive": header.startswith(b"\x1f\x8b"),
        "onnx": header[0] == 0x08,  # the protobuf tag of `ir_version`
    }
    return next((file_format for file_format, is_match in matches.items() if is_match), "unknown")


def _detect_zip_format(file: IO[bytes]) -> str:
    import zipfile

    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/")[2]: name for name in archive.namelist()}
            if names.keys() & {"archive_format", "serialized_exported_program.json"}:
                return "pt2"
            if "constants.pkl" in names:
                return "torchscript"
            if "data.pkl" in names:
                with archive.open(names["data.pkl"]) as stream:
                    return _detect_pickle_format(stream)
            return "keras" if "model.weights.h5" in names else "archive"
    except zipfile.BadZipFile:
        return "truncated"


def _detect_pickle_format(file: IO[bytes]) -> str:
    import pickletools

    # torch's legacy format has three header pickles before the payload.
    with contextlib.suppress(ValueError):
        for _ in range(4):
            if any(value == "_modules" for _, value, _ in pickletools.genops(file)):
                return "pickled"
    return "weights"
