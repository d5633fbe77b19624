"""The machine's peak FLOP/s, bandwidths and launch overhead, measured once and cached on disk."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scnnbench.backends.pytorch.spec import get_bandwidth_benchmark
from scnnbench.backends.registry import get_backend, list_backends
from scnnbench.backends.spec import Microbenchmark
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.system.affinity import CONTENTION_THRESHOLD_CORES
from scnnbench.system.digest import compute_digest
from scnnbench.system.files import get_cache_directory, write_atomically
from scnnbench.system.machine import get_library_versions, get_machine_info

WORKING_SET_BYTES = [2**exponent for exponent in (20, 21, 22, 23, 24, 25, 26, 28, 29)]

CacheEntry = dict[str, Any]  # "value", and "disturbed": whether it was measured under contention


@dataclass(frozen=True)
class HardwareLimits:
    peak_flops_per_s: float
    bandwidths: list[float]  # bytes/s, for each of WORKING_SET_BYTES
    launch_ms: float
    is_contended: bool = False

    def get_bandwidth(self, working_set_bytes: float) -> float:
        """Return the highest bandwidth from the next smaller working set upwards, so that the
        roofline remains a lower bound for a model that fits in a cache."""
        smaller_indices = (
            index for index, size in enumerate(WORKING_SET_BYTES) if size <= working_set_bytes
        )
        return max(self.bandwidths[max(smaller_indices, default=0) :])


class HardwareLimitsCache:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._entries: dict[str, CacheEntry] = {}

    def get_limits(self, config: WorkerConfig, background_cores: float) -> HardwareLimits:
        """Return the limits for the config's device, thread count, precision and backend."""
        is_idle = background_cores <= CONTENTION_THRESHOLD_CORES
        peak_benchmarks = [
            benchmark
            for precision in {"fp32", config.precision}  # any precision can run on fp32 units
            for backend in list_backends()
            for benchmark in backend.list_peak_benchmarks(config.device, config.threads, precision)
        ]
        benchmarks = [
            *peak_benchmarks,
            get_backend(config.backend).get_launch_benchmark(config),
            get_bandwidth_benchmark(config, WORKING_SET_BYTES),
        ]
        entries = [self._get_entry(benchmark, config, is_idle) for benchmark in benchmarks]
        *peaks, launch_ms, bandwidths = (entry["value"] for entry in entries)
        is_contended = any(entry["disturbed"] for entry in entries)
        return HardwareLimits(max(peaks), bandwidths, launch_ms, is_contended)

    def _get_entry(
        self, benchmark: Microbenchmark, config: WorkerConfig, is_idle: bool
    ) -> CacheEntry:
        """Return the cached result, or measure it. A contended one is replaced if `is_idle`."""
        environment = (get_machine_info().id, config.gpu_uuid, get_library_versions())
        key = compute_digest(*environment, benchmark.library, benchmark.metric, benchmark.args)
        if key in self._entries:
            return self._entries[key]
        path = get_cache_directory() / "roofline" / f"{benchmark.metric}-{key}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(path.read_bytes())
            if not (entry["disturbed"] and is_idle) and entry["value"]:
                return self._entries.setdefault(key, entry)
        function = "scnnbench.backends.microbenchmark:run_microbenchmark"
        value, is_contended = self._pool.run(
            benchmark.library, function, benchmark.function, config.cores, *benchmark.args
        )
        self._entries[key] = {"value": value, "disturbed": is_contended}
        with suppress(OSError), write_atomically(path) as temporary_path:  # it may be read-only
            temporary_path.write_text(json.dumps(self._entries[key]))
        return self._entries[key]
