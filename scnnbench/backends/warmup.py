"""Worker-side warm-up: convergence of the call time, cache refill and heap growth."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

CallTimes = tuple[float, ...]  # milliseconds: the whole call, then a training step's phases
TimedCall = Callable[[], CallTimes]

BLOCK_MS = 4
CONVERGENCE_RATIO = 0.97  # of the latest time to the previous one
SLOW_CALL_FACTOR = 1.5  # times the final call time
MAX_WARMUP_MS = 10_000
MAX_REFILL_CALL_MS = 50  # cache misses are a negligible fraction of a longer call
REFILL_MS = 2
MAX_FAULTS_PER_MS = 5  # a page fault costs up to a few µs, so fewer cannot change a time by 2%


@dataclass(frozen=True)
class WarmupResult:
    call_ms: float
    elapsed_ms: float
    slow_call_count: int  # calls before the time first came within SLOW_CALL_FACTOR of `call_ms`
    has_converged: bool


def warm_up(call: TimedCall, min_duration_ms: float = 0, min_calls: int = 0) -> WarmupResult:
    """Repeat `call` until the latest third of the times is no faster than the previous third.

    Times can plateau and then decrease again. A case's first process therefore runs for
    `min_duration_ms`, and later ones pass its `slow_call_count` as `min_calls`.
    """
    block_medians: list[float] = []
    block_offsets: list[int] = []
    call_count, elapsed_ms = 0, 0.0
    while True:
        block = _sample_for_duration(call, BLOCK_MS)
        block_medians.append(median(block))
        block_offsets.append(call_count)
        call_count, elapsed_ms = call_count + len(block), elapsed_ms + sum(block)
        window = max(1, len(block_medians) // 3)
        latest, previous = block_medians[-window:], block_medians[-2 * window : -window]
        # Compare minima, because noise only adds time.
        has_converged = min(latest) > CONVERGENCE_RATIO * min(previous, default=math.inf)
        has_met_minimum = elapsed_ms >= min_duration_ms and call_count >= min_calls
        if (has_converged and has_met_minimum) or elapsed_ms > MAX_WARMUP_MS:
            call_ms = median(latest)
            slow_call_count = next(
                offset
                for offset, block_median in zip(block_offsets, block_medians, strict=True)
                if block_median <= SLOW_CALL_FACTOR * call_ms
            )
            return WarmupResult(call_ms, elapsed_ms, slow_call_count, has_converged)


def refill_caches(call: TimedCall, call_ms: float) -> None:
    """Make unrecorded calls to reload the CPU caches that the previous case has evicted."""
    if call_ms < MAX_REFILL_CALL_MS:
        _sample_for_duration(call, REFILL_MS)


def get_page_fault_count() -> int:
    import resource  # POSIX only, and this module must import on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


@dataclass
class PageFaultFilter:
    """Repeats calls in which the heap grew, since their page faults belong to the warm-up.

    With trimming disabled, the heap can grow long after the times have converged, whenever no free
    chunk fits a large allocation.
    """

    remaining_retries: int  # finite, so that a model that always faults is timed with its faults
    get_fault_count: Callable[[], int] = get_page_fault_count

    def time_call(self, call: TimedCall) -> CallTimes:
        while self.remaining_retries:
            initial_fault_count = self.get_fault_count()
            times = call()
            if self.get_fault_count() - initial_fault_count <= MAX_FAULTS_PER_MS * times[0]:
                return times
            self.remaining_retries -= 1
        return call()


def _sample_for_duration(call: TimedCall, duration_ms: float) -> list[float]:
    times_ms: list[float] = []
    while duration_ms > 0:
        times_ms.append(call()[0])
        duration_ms -= times_ms[-1]
    return times_ms
