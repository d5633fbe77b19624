"""Detection of CPU contention from Linux's per-thread run-queue delays."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MAX_DELAY_FRACTION = 0.05  # run-queue delay as a fraction of the elapsed time
_TASK_DIRECTORY = Path("/proc/self/task")


def can_detect_contention() -> bool:
    """Test whether the kernel reports run-queue delays.

    Returns:
        False if `run_with_contention_check` can never report contention.

    Example:
        >>> can_detect_contention() in (True, False)
        True
    """
    # With scheduler statistics compiled in but turned off, every field is 0.
    return any(any(fields) for fields in _read_schedstats().values())


def run_with_contention_check[T](
    function: Callable[[], T], max_delay_fraction: float = MAX_DELAY_FRACTION
) -> tuple[T, bool]:
    """Call a function and check whether any thread of this process waited for a core.

    The maximum over threads is used, because one delayed thread stalls a parallel operator.

    Args:
        function: Called once, without arguments.
        max_delay_fraction: The tolerated run-queue delay, as a fraction of the elapsed time.

    Returns:
        The function's result, and whether the delay exceeded the tolerance.

    Example:
        >>> result, is_contended = run_with_contention_check(lambda: 6 * 7)
        >>> result
        42
    """
    initial_delays, start_ns = _read_delays_ns(), time.perf_counter_ns()
    result = function()
    elapsed_ns = time.perf_counter_ns() - start_ns
    delays = (total - initial_delays.get(thread, 0) for thread, total in _read_delays_ns().items())
    return result, max(delays, default=0) > max_delay_fraction * elapsed_ns


def _read_delays_ns() -> dict[Path, int]:
    return {thread: fields[1] for thread, fields in _read_schedstats().items()}


def _read_schedstats() -> dict[Path, list[int]]:
    """Return each thread's CPU time in ns, run-queue delay in ns, and timeslice count."""
    schedstats = {}
    for thread in _TASK_DIRECTORY.glob("*"):
        with suppress(OSError):
            schedstats[thread] = list(map(int, (thread / "schedstat").read_bytes().split()))
    return schedstats
