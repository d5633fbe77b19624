"""The path type, the cache directory and atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def get_cache_directory() -> Path:
    """Locate the cache directory, which may not exist yet.

    Returns:
        SCNNBENCH_CACHE if it is set, or else the platform's user cache directory.

    Example:
        >>> dataset_cache = get_cache_directory() / "datasets"
    """
    from platformdirs import user_cache_path

    return Path(os.environ.get("SCNNBENCH_CACHE") or user_cache_path("scnnbench"))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file so that readers never see partial content.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        A temporary path, which replaces `path` only if the block raises no exception.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with write_atomically(Path(directory, "a.txt")) as temporary_path:
        ...         _ = temporary_path.write_text("complete")
        ...     Path(directory, "a.txt").read_text()
        'complete'
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
