"""The parent's side of one case: its sequence of workers, and the measurements they return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Concatenate

from scnnbench.backends.case import Case
from scnnbench.backends.registry import get_backend
from scnnbench.backends.runner import LayerSamples, Runner, RuntimeInfo
from scnnbench.backends.runner_process import start_runner
from scnnbench.backends.warmup import WarmupResult
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.backends.workers.pool import Worker, WorkerPool
from scnnbench.errors import InputError, JobError
from scnnbench.profiler.schedule import SampleBlock
from scnnbench.results.timing import OutputCheck
from scnnbench.system import energy
from scnnbench.system.schema import Energy

MIN_WARMUP_FRACTION = 0.25  # of the budget, in the first process, to detect a late speed-up
LAYER_SAMPLING_MS = 40  # per process
MIN_LAYER_CALLS, MAX_LAYER_CALLS = 3, 200


class CaseSampler:
    """A `Sampler`. Its first pass also checks the output and measures memory and energy."""

    runtime_info: RuntimeInfo
    warmup: WarmupResult

    def __init__(
        self,
        case: Case,
        config: WorkerConfig,
        pool: WorkerPool,
        budget_s: float,
        times_layers: bool,
    ) -> None:
        self.case, self.config, self.times_layers = case, config, times_layers
        self.output_check: OutputCheck | None = None
        self.energy: Energy | None = None
        self.peak_memory_bytes: int | None = None
        self.compute_precisions: list[str] = []
        self.layer_passes: list[tuple[list[LayerSamples], bool]] = []  # with is_contended
        self._pool, self._budget_s = pool, budget_s
        self._worker: Worker | None = None
        self._is_first_pass = True
        self._layer_call_count = MIN_LAYER_CALLS

    def start_worker(self) -> float:
        backend = get_backend(self.config.backend)
        self._worker = self._pool.start_worker(backend.library)
        with self._close_worker_on_error():
            self._worker.create_instance(backend.runner, self.config)
        if not self._is_first_pass:
            return self._call_runner(Runner.warm_up, 0, self.warmup.slow_call_count).call_ms
        self.output_check = self._validate_outputs()
        min_duration_ms = 1000 * MIN_WARMUP_FRACTION * self._budget_s
        self.warmup = self._call_runner(Runner.warm_up, min_duration_ms, 0)
        return self.warmup.call_ms

    def sample_block(self, call_count: int, call_ms: float) -> SampleBlock:
        layer_call_count = round(LAYER_SAMPLING_MS / call_ms)
        self._layer_call_count = min(max(layer_call_count, MIN_LAYER_CALLS), MAX_LAYER_CALLS)
        return SampleBlock(*self._call_runner(Runner.sample_calls, call_count, call_ms))

    def stop_worker(self) -> None:
        if self._worker is None:  # the case has failed
            return
        runtime_info = self._call_runner(Runner.get_runtime_info)
        is_first_pass, self._is_first_pass = self._is_first_pass, False
        if is_first_pass:
            self.runtime_info, self.energy = runtime_info, self._measure_energy()
        if self.times_layers:
            self.layer_passes.append(self._call_runner(Runner.time_layers, self._layer_call_count))
        self._close_worker()
        if is_first_pass:
            with start_runner(self._pool, replace(self.config, allocator="lean")) as worker:
                self.peak_memory_bytes = worker.call_method(Runner.measure_peak_memory)
                self.compute_precisions = worker.call_method(Runner.list_compute_precisions)

    def _validate_outputs(self) -> OutputCheck | None:
        if self.config.mode == "inference":
            return self._call_runner(Runner.validate_outputs)
        # Dropout makes a training step's output random, so check a separate worker in eval mode.
        inference_config = replace(self.config, mode="inference")
        with self._close_worker_on_error(), start_runner(self._pool, inference_config) as worker:
            return worker.call_method(Runner.validate_outputs)

    def _measure_energy(self) -> Energy | None:
        def process_images(seconds: float) -> int:
            call_count = self._call_runner(Runner.run_for_duration, seconds)
            return self.config.reference.batch_size * call_count

        if self.config.gpu_uuid:
            return energy.measure_gpu_energy(process_images, self.config.gpu_uuid)
        return energy.measure_cpu_energy(process_images)

    def _call_runner[**P, R](
        self, method: Callable[Concatenate[Any, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        assert self._worker is not None
        with self._close_worker_on_error():
            return self._worker.call_method(method, *args, **kwargs)

    @contextmanager
    def _close_worker_on_error(self) -> Iterator[None]:
        try:
            yield
        except (InputError, JobError):
            self._close_worker()
            raise

    def _close_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None
