"""Worker-side timing loops of the microbenchmarks. They keep the minimum: noise only adds time."""

import pkgutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scnnbench.backends.runner import measure_ms, set_cpu_affinity
from scnnbench.system.allocator import disable_malloc_trim
from scnnbench.system.contention import run_with_contention_check

Workload = Callable[[], object]

LAUNCH_OPERATOR_COUNT = 8  # in the network that measures the launch overhead
AMORTIZED_CALL_S = 0.004  # fixed overhead is negligible in a call of this duration
MAX_WAIT_FRACTION = 0.3  # tolerant, since a minimum needs only one uncontended call


@dataclass
class _RetryBudget:
    remaining_s: float = 0.5
    is_exhausted: bool = False


_retry_budget = _RetryBudget()  # each microbenchmark has its own process


def run_microbenchmark(function: str, cores: tuple[int, ...], *args: Any) -> tuple[Any, bool]:
    """Call `module:function` on `cores`. Return its result and whether it was contended."""
    set_cpu_affinity(cores)
    disable_malloc_trim()
    result = pkgutil.resolve_name(function)(*args)
    return result, _retry_budget.is_exhausted


def measure_min_seconds(workload: Workload, window_s: float) -> float:
    """Return the shortest call within `window_s`. A contended window is repeated."""

    def measure_window() -> float:
        deadline, min_ms = time.perf_counter() + window_s, measure_ms(workload)
        while time.perf_counter() < deadline:
            min_ms = min(min_ms, measure_ms(workload))
        return min_ms / 1000

    min_s = measure_ms(workload) / 1000
    while True:
        window_min_s, is_contended = run_with_contention_check(measure_window, MAX_WAIT_FRACTION)
        min_s = min(min_s, window_min_s)
        if not is_contended or _retry_budget.remaining_s <= 0:
            _retry_budget.is_exhausted |= is_contended
            return min_s
        _retry_budget.remaining_s -= max(window_s, window_min_s)


def measure_max_flops(
    build_workload: Callable[[int], tuple[Workload, float]], sizes: Sequence[int]
) -> float:
    """Return the highest FLOP/s over `sizes`. `build_workload` returns a workload and its FLOPs.

    Larger sizes are skipped once a call exceeds AMORTIZED_CALL_S, since an emulated precision can
    be a thousand times slower than a GPU's native one.
    """
    max_flops_per_s = 0.0
    for size in sizes:
        workload, flops = build_workload(size)
        seconds = measure_min_seconds(workload, 0.05)
        max_flops_per_s = max(max_flops_per_s, flops / seconds)
        if seconds > AMORTIZED_CALL_S:
            break
    return max_flops_per_s


def measure_ms_per_operator(network: Workload) -> float:
    """Return the time per operator of a network of LAUNCH_OPERATOR_COUNT operators."""
    return 1000 * measure_min_seconds(network, 0.02) / LAUNCH_OPERATOR_COUNT
