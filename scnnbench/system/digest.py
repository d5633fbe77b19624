"""Content digests, which identify models, datasets and jobs."""

import hashlib
import json
from pathlib import Path
from typing import Any


def compute_digest(*parts: Any) -> str:
    """Hash values by their JSON form.

    Args:
        *parts: The values. An object that JSON cannot encode is represented by its `repr`.

    Returns:
        The first 20 hexadecimal digits of the SHA-256.

    Example:
        >>> compute_digest({"a": 1, "b": 2}) == compute_digest({"b": 2, "a": 1})
        True
    """
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def compute_file_digest(path: Path) -> str:
    """Hash a file's content.

    Args:
        path: The file.

    Returns:
        The SHA-256 in hexadecimal.

    Example:
        >>> len(compute_file_digest(Path(__file__)))
        64
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
