"""The job that measures the latency of one case."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from scnnbench.errors import InputError, JobError
from scnnbench.models.spec import ModelSpec
from scnnbench.profiler.cases import Case, CaseFailure, TimingConfig, compute_case_key
from scnnbench.results.store import Store
from scnnbench.suite.jobs.base import (
    DatasetSource,
    Job,
    JobResult,
    ProgressCallback,
    ProgressEvent,
)
from scnnbench.suite.jobs.cases import list_run_datasets, list_run_files, to_job_result


@dataclass(frozen=True)
class TimingJob(Job):
    kind: ClassVar[str] = "profile"
    is_exclusive: ClassVar[bool] = True

    case: Case
    config: TimingConfig

    @property
    def model(self) -> ModelSpec:
        return self.case.model

    def with_model(self, model: ModelSpec) -> Self:
        return replace(self, case=replace(self.case, model=model))

    def compute_key(self) -> str:
        return compute_case_key(self.case, self.config)

    def run(self, store: Store, on_progress: ProgressCallback) -> JobResult:
        return self.run_all([self], store, on_progress)[0]

    @classmethod
    def run_all(
        cls, jobs: Sequence[Self], store: Store, on_progress: ProgressCallback
    ) -> list[JobResult]:
        """Measure the cases that share a config and a device together, in interleaved rounds."""
        from scnnbench.profiler.measure import WAITING_STATUS, measure_cases

        results: dict[int, JobResult] = {}
        groups: dict[tuple[TimingConfig, str], list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            groups[job.config, job.case.device].append(index)

        def forward_progress(status: str, group_fraction: float) -> None:
            fraction = (len(results) + group_fraction * len(indices)) / len(jobs)
            on_progress(ProgressEvent(status, fraction, is_blocked=status == WAITING_STATUS))

        for (config, _), indices in groups.items():
            cases = [jobs[index].case for index in indices]
            try:
                case_results = measure_cases(cases, store, config, on_progress=forward_progress)
            except (InputError, JobError) as error:  # for example, the device is unavailable
                case_results = [CaseFailure(case, str(error)) for case in cases]
            results.update(zip(indices, map(to_job_result, case_results), strict=True))
        return [results[index] for index in range(len(jobs))]

    def list_input_files(self, store: Store) -> list[Path]:
        return super().list_input_files(store) + list_run_files(self.model, store)

    def list_datasets(self, store: Store) -> list[DatasetSource]:
        return list_run_datasets(self.model, store)
