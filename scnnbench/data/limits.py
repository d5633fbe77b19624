"""Size limits for datasets."""

import os

from scnnbench.errors import InputError
from scnnbench.system.machine import get_memory_limit

DEFAULT_LIMIT_GIB = 8
MAX_FILES = 5_000_000
MAX_CLASSES = 10_000  # a run's record stores a square confusion matrix


def get_data_memory_limit() -> int:
    """Return the maximum size of a decoded dataset, in bytes."""
    setting = os.environ.get("SCNNBENCH_DATA_LIMIT_GIB")
    if not setting:
        return min(DEFAULT_LIMIT_GIB * 2**30, get_memory_limit() // 2)
    try:
        return int(float(setting) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"SCNNBENCH_DATA_LIMIT_GIB must be a number, not '{setting}'.") from None


def check_memory_limit(
    required_bytes: int, description: str, hint: str = "Use fewer or smaller images"
) -> None:
    """Raise InputError, naming `description` and `hint`, if the size exceeds the limit."""
    if required_bytes > (limit_bytes := get_data_memory_limit()):
        raise InputError(
            f"{description} would take {required_bytes / 2**30:.3g} GiB of memory, and the limit "
            f"is {limit_bytes / 2**30:.3g} GiB. {hint}, or raise SCNNBENCH_DATA_LIMIT_GIB."
        )
