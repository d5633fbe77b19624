"""The timing job, from planned cases to stored records."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scnnbench.backends.artifacts import ArtifactCache
from scnnbench.backends.availability import get_unavailable_reason, query_gpu
from scnnbench.backends.case import Case
from scnnbench.backends.failures import CaseFailure
from scnnbench.backends.registry import get_backend
from scnnbench.errors import InputError, JobError
from scnnbench.exporter.onnx_files import OnnxFileCache, create_worker_pool, start_fork_servers
from scnnbench.profiler.case_sampler import CaseSampler
from scnnbench.profiler.cases import TimingConfig
from scnnbench.profiler.grouping import group_cases, split_by_memory
from scnnbench.profiler.record_builder import GroupInfo, RecordBuilder, add_comparison
from scnnbench.profiler.schedule import Schedule
from scnnbench.results.store import Store
from scnnbench.results.timing import ProfileRecord
from scnnbench.system.affinity import rank_cores
from scnnbench.system.load_monitor import BackgroundLoadMonitor
from scnnbench.system.lock import acquire_timing_lock
from scnnbench.system.machine import get_usable_cpu_count

# The default budget of a case is its part of the job's budget, clamped to this range.
JOB_BUDGET_S = 16
MIN_CASE_BUDGET_S, MAX_CASE_BUDGET_S = 0.4, 2.0
PAIRED_CASE_BUDGET_S = 3.0
WAITING_STATUS = "waiting for another timing job on this machine to end"

CaseResult = ProfileRecord | CaseFailure
ProgressCallback = Callable[[str, float], None]  # a status, and the completed fraction


def measure_cases(
    cases: Sequence[Case],
    store: Store,
    method: TimingConfig | None = None,
    *,
    data_dir: Path | None = None,
    on_progress: ProgressCallback | None = None,
) -> list[CaseResult]:
    """Return a result for each case, in order. A group's records are stored as soon as it ends."""
    return _run_job(cases, store, method or TimingConfig(), data_dir, on_progress, is_paired=False)


def measure_pairs(
    pairs: Sequence[tuple[Case, Case]],
    store: Store,
    method: TimingConfig | None = None,
    *,
    data_dir: Path | None = None,
    on_progress: ProgressCallback | None = None,
) -> list[tuple[CaseResult, CaseResult]]:
    """Time each pair as a separate group. Its second record contains the comparison."""
    cases, config = [case for pair in pairs for case in pair], method or TimingConfig()
    results = _run_job(cases, store, config, data_dir, on_progress, is_paired=True)
    return list(zip(results[::2], results[1::2], strict=True))


def _run_job(
    cases: Sequence[Case],
    store: Store,
    config: TimingConfig,
    data_dir: Path | None,
    on_progress: ProgressCallback | None,
    is_paired: bool,
) -> list[CaseResult]:
    if not cases:
        return []
    store.check_writable()
    report_progress = on_progress or (lambda status, fraction: None)
    with (
        create_worker_pool(cases, config.timeout_s) as pool,
        acquire_timing_lock(lambda: report_progress(WAITING_STATUS, 0)),
    ):
        report_progress("starting", 0)
        start_fork_servers(pool, cases)
        core_count = get_usable_cpu_count()
        thread_count = min(max(case.threads or core_count for case in cases), core_count)
        artifacts = ArtifactCache(pool, store, data_dir, thread_count)
        return _TimingJob(cases, store, config, is_paired, report_progress, artifacts).run()


@dataclass
class _TimingJob:
    cases: Sequence[Case]
    store: Store
    config: TimingConfig
    is_paired: bool
    on_progress: ProgressCallback
    artifacts: ArtifactCache

    def __post_init__(self) -> None:
        self.pool = self.artifacts.pool
        uses_cuda = any(case.device == "cuda" for case in self.cases)
        self.gpu = query_gpu(self.pool) if uses_cuda else None
        self.ranked_cores = rank_cores()
        self.onnx_files = OnnxFileCache(self.artifacts)
        self.record_builder = RecordBuilder(self.artifacts, self.store, self.config, self.gpu)
        self.results: dict[int, CaseResult] = {}

    def run(self) -> list[CaseResult]:
        if self.is_paired:
            for index in range(0, len(self.cases), 2):
                self._measure_pair([index, index + 1])
        else:
            for indices in group_cases(self.cases):
                samplers = self._create_samplers(indices)
                cases = {index: self.cases[index] for index in samplers}
                for group in split_by_memory(cases, self.artifacts, self.gpu):
                    self._measure_group({index: samplers[index] for index in group})
        return [self.results[index] for index in range(len(self.cases))]

    @property
    def budget_s(self) -> float:
        default_s = min(max(JOB_BUDGET_S / len(self.cases), MIN_CASE_BUDGET_S), MAX_CASE_BUDGET_S)
        return self.config.budget_s or (PAIRED_CASE_BUDGET_S if self.is_paired else default_s)

    def _measure_pair(self, indices: list[int]) -> None:
        samplers = self._create_samplers(indices)
        if len(samplers) == len(indices):
            self._measure_group(samplers)
        for index in indices:  # a case has no result if the other one failed
            self.results.setdefault(index, CaseFailure(self.cases[index], "", "left_out"))

    def _create_samplers(self, indices: list[int]) -> dict[int, CaseSampler]:
        """Return the samplers by case index. A case that cannot be prepared gets a failure."""
        samplers = {}
        for index in indices:
            case = self.cases[index]
            self._report_progress(f"preparing {case.model.name}")
            try:
                if reason := get_unavailable_reason(case, self.pool, self.gpu):
                    self.results[index] = CaseFailure(case, reason, "left_out")
                else:
                    samplers[index] = self._create_sampler(case)
            except (InputError, JobError) as error:
                self._record_failure(index, error)
        return samplers

    def _create_sampler(self, case: Case) -> CaseSampler:
        worker_config = self.onnx_files.build_worker_config(case)
        worker_config = replace(
            worker_config,
            cores=tuple(sorted(self.ranked_cores[: worker_config.threads])),
            allocator=self.config.allocator,
            gpu_uuid=self.gpu.uuid if self.gpu and case.device == "cuda" else None,
        )
        times_layers = self.config.layers and case.mode == "inference"
        times_layers &= get_backend(case.backend).supports_layer_timing
        return CaseSampler(case, worker_config, self.pool, self.budget_s, times_layers)

    def _measure_group(self, samplers: dict[int, CaseSampler]) -> None:
        model_names = dict.fromkeys(self.cases[index].model.name for index in samplers)
        status, load_monitor = f"timing {', '.join(model_names)}"[:40], BackgroundLoadMonitor()
        self._report_progress(status)
        sampling_weight = 0.95 * len(samplers)  # building the records is the remainder
        schedule = Schedule(
            self.budget_s,
            self.config.target,
            self.is_paired,
            monitor_rounds=lambda: load_monitor.monitor(self.pool.get_cpu_time_s),
            on_progress=lambda fraction: self._report_progress(status, fraction * sampling_weight),
        )
        all_samples, stop_reason = schedule.run(list(samplers.values()))
        samples_by_index = {}
        for index, samples in zip(samplers, all_samples, strict=True):
            if samples.error is None:
                samples_by_index[index] = samples
            else:
                self._record_failure(index, samples.error)
        if self.is_paired and len(samples_by_index) < len(samplers):
            return
        self._report_progress("recording", sampling_weight)
        group = GroupInfo(secrets.token_hex(6), stop_reason, load_monitor.mean_background_cores)
        baseline = None
        for index, samples in samples_by_index.items():
            record = self.record_builder.build_record(samplers[index], samples, group)
            if self.is_paired and baseline is not None:
                record = add_comparison(record, baseline)
            self.store.add(record)
            self.results[index] = baseline = record

    def _record_failure(self, index: int, error: InputError | JobError) -> None:
        self.results[index] = CaseFailure.from_error(self.cases[index], error)

    def _report_progress(self, status: str, partial_case_count: float = 0) -> None:
        self.on_progress(status, (len(self.results) + partial_case_count) / len(self.cases))
