"""Values that records omit, stored outside the results directory for the current user only."""

import os
from pathlib import Path

from scnnbench.system.files import write_atomically


def save_private_value(name: str, value: str) -> None:
    """Store `value` under `name`. Write errors are ignored, so that the record is still stored."""
    path = _get_directory() / name
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(value, encoding="utf-8")
    except OSError:
        return


def load_private_value(name: str) -> str | None:
    """Return the value stored under `name`, or None if there is none."""
    path = _get_directory() / name
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _get_directory() -> Path:
    """Default to the state directory, because users and operating systems may clear caches."""
    from platformdirs import user_state_path

    return Path(os.environ.get("SCNNBENCH_CACHE") or user_state_path("scnnbench")) / "private"
