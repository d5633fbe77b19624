"""The base class that runs one case inside a worker. Each backend has a subclass."""

import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scnnbench.backends import warmup
from scnnbench.backends.output_check import check_outputs
from scnnbench.backends.workers.config import WorkerConfig, to_model_inputs
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.timing import OutputCheck
from scnnbench.system.allocator import disable_malloc_trim, lower_mmap_threshold
from scnnbench.system.contention import run_with_contention_check

MAX_PAGE_FAULT_RETRIES = 8  # per process


@dataclass
class RuntimeInfo:
    """The settings that were in effect, which can differ from the requested ones."""

    provider: str = ""
    precision: str = ""
    threads: int = 0
    allocator: str = "system"
    first_call_ms: float = 0.0
    compile_ms: float | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LayerSamples:
    name: str
    kind: str
    samples_ms: list[float]
    source_layers: tuple[str, ...] = ()  # the names of the counted layers that these times cover


class Runner(ABC):
    """A subclass's constructor calls this one, loads the model, sets `runtime_info.provider` and
    calls `run_first_call`. The parent calls the other methods through `Worker.call_method`."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.runtime_info = RuntimeInfo(precision=config.precision, threads=config.threads)
        set_cpu_affinity(config.cores)
        max_retries = 0
        if config.allocator == "held" and disable_malloc_trim():
            self.runtime_info.allocator = "held"
            max_retries = MAX_PAGE_FAULT_RETRIES
        elif config.allocator == "lean":
            lower_mmap_threshold()
        self._page_fault_filter = warmup.PageFaultFilter(max_retries)
        # Randomizes the heap layout, which forked workers would otherwise share with its bias.
        self._padding = [bytes(random.SystemRandom().randrange(1024, 65536)) for _ in range(4)]

    @abstractmethod
    def time_call(self) -> warmup.CallTimes:
        """Make one call, wait for the device, and return its times."""

    @abstractmethod
    def compute_outputs(self, images: np.ndarray | None = None) -> list[np.ndarray]:
        """Run inference on the reference inputs, or on `images`. Those may have another batch
        size, unless the ONNX file or the backend (`requires_static_shapes`) fixes it."""

    def measure_peak_memory(self) -> int | None:
        """Return the peak bytes of the model and one call, or None if that is unknown."""
        return None

    def sample_layers(self, call_count: int) -> list[LayerSamples]:
        """Return each layer's times in `call_count` calls. See `supports_layer_timing`."""
        return []

    def list_compute_precisions(self) -> list[str]:
        """Return the precisions of an inference call's convolutions and matmuls, if known."""
        return []

    def get_runtime_info(self) -> RuntimeInfo:
        """Called after timing, so that an override can reject a fallback that occurred in it."""
        return self.runtime_info

    def run_first_call(self) -> None:
        self.runtime_info.first_call_ms = self.time_call()[0]

    def load_reference_inputs(self) -> list[np.ndarray]:
        return self.config.reference.load().inputs

    def validate_outputs(self) -> OutputCheck | None:
        config = self.config
        reference = config.reference.load()
        return check_outputs(self.compute_outputs(), reference, config.precision, config.has_labels)

    def warm_up(self, min_duration_ms: float, min_calls: int) -> warmup.WarmupResult:
        return warmup.warm_up(self.time_call, min_duration_ms, min_calls)

    def sample_calls(self, call_count: int, call_ms: float) -> tuple[list[warmup.CallTimes], bool]:
        """Return one block of samples, and whether it was contended."""
        warmup.refill_caches(self.time_call, call_ms)
        return run_with_contention_check(
            lambda: [self._page_fault_filter.time_call(self.time_call) for _ in range(call_count)]
        )

    def time_layers(self, call_count: int) -> tuple[list[LayerSamples], bool]:
        """Return `sample_layers`, and whether it was contended."""
        return run_with_contention_check(lambda: self.sample_layers(call_count))

    def run_for_duration(self, seconds: float) -> int:
        """Return the number of calls made."""
        deadline, call_count = time.perf_counter() + seconds, 0
        while time.perf_counter() < deadline:
            self.time_call()
            call_count += 1
        return call_count

    def run_images(self, images: np.ndarray, preprocessing: Preprocessing) -> list[np.ndarray]:
        """Normalize a batch of a dataset's images, and return the model's outputs."""
        return self.compute_outputs(to_model_inputs(images, preprocessing))


def set_cpu_affinity(cores: tuple[int, ...]) -> None:
    """Call this before any thread starts, so that all threads inherit the mask."""
    if cores:
        os.sched_setaffinity(0, cores)


def measure_ms(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)
