"""The CPU load of other processes during a measurement."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil


class BackgroundLoadMonitor:
    """Accumulates the CPU time of other processes and other virtual machines.

    Example:
        >>> load_monitor = BackgroundLoadMonitor()
        >>> with load_monitor.monitor():
        ...     time.sleep(0.01)
        >>> load_monitor.mean_background_cores >= 0
        True
    """

    def __init__(self) -> None:
        self._background_cpu_s = self._wall_s = 0.0

    @contextmanager
    def monitor(self, get_worker_cpu_s: Callable[[], float] = float) -> Iterator[None]:
        """Add the duration of the block to the monitored intervals.

        Args:
            get_worker_cpu_s: Returns the cumulative CPU time of this job's worker processes, which
                is not background load.
        """

        def read_background_cpu_s() -> float:
            times = psutil.cpu_times()._asdict()
            busy_states = ("user", "nice", "system", "irq", "softirq", "steal")
            return (
                sum(times.get(name, 0) for name in busy_states)
                - time.process_time()
                - get_worker_cpu_s()
            )

        initial_cpu_s, start = read_background_cpu_s(), time.perf_counter()
        yield
        self._background_cpu_s += read_background_cpu_s() - initial_cpu_s
        self._wall_s += time.perf_counter() - start

    @property
    def mean_background_cores(self) -> float:
        """The mean background load over all monitored intervals, in cores."""
        return round(max(0.0, self._background_cpu_s / self._wall_s), 2) if self._wall_s else 0.0
