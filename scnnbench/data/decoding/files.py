"""Listing and decoding image files that have no labels."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from scnnbench.data.dataset import ignore_progress
from scnnbench.data.decoding.images import decode_files
from scnnbench.data.geometry import build_geometry
from scnnbench.data.source import Source, SourceFile, is_image
from scnnbench.errors import InputError
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.system.files import StrPath


def list_image_files(paths: Iterable[StrPath]) -> list[Path]:
    """Expand files and directories to a list of image files.

    Args:
        paths: Files, which are kept whatever their suffix, and directories, which are searched
            recursively.

    Returns:
        The files in the order of `paths`, and sorted within each directory.

    Raises:
        InputError: A path does not exist, or a directory contains no image.

    Example:
        >>> list_image_files(["cat.jpg", "photos/"])  # doctest: +SKIP
    """
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not path.is_dir():
            files.append(path)
        elif images := list(filter(is_image, Source(path).list_files())):
            files += [Path(image.path) for image in images]
        else:
            raise InputError(f"{path} contains no image files.")
    return files


def decode_image_files(paths: Iterable[StrPath], preprocessing: Preprocessing) -> np.ndarray:
    """Decode files exactly as the images of a dataset are decoded.

    Args:
        paths: The image files.
        preprocessing: How to resize and crop them. Its mean and std are not applied.

    Returns:
        The uint8 pixels, N×C×H×W.

    Raises:
        InputError: A file is not a readable image.

    Example:
        >>> pixels = decode_image_files(["cat.jpg"], preprocessing)  # doctest: +SKIP
    """
    files = [SourceFile((path.name,), str(path)) for path in map(Path, paths)]
    return decode_files(files, build_geometry(None, preprocessing), ignore_progress)[0]
