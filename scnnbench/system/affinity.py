"""Choosing the cores that timing workers are pinned to."""

import os
from collections import Counter
from pathlib import Path

import psutil

CONTENTION_THRESHOLD_CORES = 0.3  # background load above this value causes a warning


def rank_cores() -> list[int]:
    """Rank the cores in this process's affinity mask by their suitability for timing.

    Returns:
        Core indices, best first. Empty if the platform does not allow pinning.

    Example:
        >>> all(core >= 0 for core in rank_cores())
        True
    """
    try:
        os.sched_setaffinity(0, os.sched_getaffinity(0))
    except (AttributeError, OSError):  # macOS lacks the call, and a seccomp filter may deny it
        return []
    utilization = psutil.cpu_percent(interval=0.05, percpu=True)
    ranks = {}
    sibling_counts: Counter[str] = Counter()
    # Sort performance cores first, so that results on a hybrid CPU are reproducible. Then prefer
    # idle cores, and high indices because core 0 handles most interrupts.
    for core in sorted(
        os.sched_getaffinity(0),
        key=lambda core: (
            _is_efficiency_core(core),
            utilization[core % len(utilization)] > 50,
            -core,
        ),
    ):
        siblings = _read_core_attribute(core, "topology/thread_siblings_list") or str(core)
        ranks[core] = sibling_counts[siblings]  # SMT siblings rank after all physical cores
        sibling_counts[siblings] += 1
    return sorted(ranks, key=ranks.__getitem__)


def _is_efficiency_core(core: int) -> bool:
    return (
        core in _list_atom_cores() or int(_read_core_attribute(core, "cpu_capacity") or 1024) < 768
    )


def _list_atom_cores() -> range:
    """Return the indices of Intel's efficiency cores."""
    path = Path("/sys/devices/cpu_atom/cpus")
    if not path.exists():
        return range(0)
    numbers = [int(number) for number in path.read_text().replace(",", "-").split("-")]
    return range(numbers[0], numbers[-1] + 1)


def _read_core_attribute(core: int, name: str) -> str:
    path = Path(f"/sys/devices/system/cpu/cpu{core}/{name}")
    return path.read_text().strip() if path.exists() else ""
