"""The memory use of this process, from Linux's procfs."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

_STATUS_PATH = Path("/proc/self/status")


def release_freed_memory() -> None:
    """Collect garbage and, with glibc, return free heap pages to the operating system."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def get_resident_bytes() -> int | None:
    """Release freed memory, then read the anonymous resident set size.

    Returns:
        The size in bytes, which excludes mapped files such as libraries. None without procfs.

    Example:
        >>> (get_resident_bytes() or 0) >= 0
        True
    """
    release_freed_memory()
    return _read_memory_status().get("RssAnon")


def measure_peak_growth(function: Callable[[], object]) -> int | None:
    """Measure the peak increase in anonymous resident memory during a call.

    Args:
        function: Called once, unless the peak cannot be measured.

    Returns:
        The increase in bytes, or None if procfs is missing or read-only.

    Example:
        >>> peak_bytes = measure_peak_growth(lambda: b"x" * 2**20)
    """
    initial_bytes = get_resident_bytes()
    if initial_bytes is None:
        return None
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    function()
    status = _read_memory_status()
    return max(0, status["VmHWM"] - status["RssFile"] - status["RssShmem"] - initial_bytes)


def _read_memory_status() -> dict[str, int]:
    lines = _STATUS_PATH.read_text().splitlines() if _STATUS_PATH.exists() else []
    fields = (line.split() for line in lines if line.endswith(" kB"))
    return {name.rstrip(":"): int(size) * 1024 for name, size, _ in fields}
