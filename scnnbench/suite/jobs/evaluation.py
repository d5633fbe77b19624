"""The job that scores a model's accuracy on one backend and precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from scnnbench.backends.case import Case
from scnnbench.evaluator.config import EvaluationConfig
from scnnbench.models.identity import compute_model_digest
from scnnbench.models.spec import ModelSpec
from scnnbench.models.stored_preprocessing import get_run_fields
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import Record
from scnnbench.results.store import Store
from scnnbench.results.training import TrainRecord
from scnnbench.suite.jobs.base import (
    DatasetSource,
    Job,
    JobResult,
    ProgressCallback,
    ProgressEvent,
)
from scnnbench.suite.jobs.cases import list_run_datasets, list_run_files, to_job_result
from scnnbench.system.digest import compute_digest, compute_file_digest


@dataclass(frozen=True)
class EvaluationJob(Job):
    kind: ClassVar[str] = "evaluate"

    case: Case  # without a dataset, it scores a training run on the run's test split
    config: EvaluationConfig
    data_key: str | None = None  # from `compute_data_key`, if the case has a dataset

    @property
    def model(self) -> ModelSpec:
        return self.case.model

    def with_model(self, model: ModelSpec) -> Self:
        return replace(self, case=replace(self.case, model=model))

    def compute_key(self) -> str:
        """The record's key has the precision that ran, so `find_equivalent_record` finds it."""
        model, case = self.model, self.case
        weights = model.weights and compute_file_digest(model.weights)
        identity = model.name, compute_model_digest(model), weights, model.run_id
        return compute_digest(identity, self.data_key, case.backend, case.device, case.precision)

    def find_equivalent_record(
        self, records: Mapping[str, Record], is_local: bool
    ) -> Record | None:
        model, case = self.model, self.case
        candidates = [
            record
            for record in records.values()
            if isinstance(record, EvaluationRecord)
            if (record.model.name, record.model.run_id) == (model.name, model.run_id)
            if (record.backend, record.device) == (case.backend, case.device)
            # An ONNX file that is stored below fp32 runs as it is.
            if record.precision.split()[0] == case.precision
            or (case.precision == "fp32" and not model.runs_in_torch and not record.calibration)
        ]
        if not candidates:
            return None
        if self.data_key is None:
            run = next(record for record in records.values() if record.id == model.run_id)
            return next((item for item in candidates if _scores_own_data(item, run)), None)
        identity = compute_model_digest(model), model.weights and compute_file_digest(model.weights)
        for record in candidates:
            data_key = compute_data_key(record.dataset.digest, record.preprocessing)
            if (record.model.digest, record.model.weights_digest, data_key) == (
                *identity,
                self.data_key,
            ):
                return record
        return None

    def run(self, store: Store, on_progress: ProgressCallback) -> JobResult:
        return self.run_all([self], store, on_progress)[0]

    @classmethod
    def run_all(
        cls, jobs: Sequence[Self], store: Store, on_progress: ProgressCallback
    ) -> list[JobResult]:
        """`jobs` have one config, and share the decoded images and the exported files."""
        from scnnbench.evaluator.job import evaluate_cases

        case_prefixes = tuple(f"{job.model.name} ({job.case.backend}" for job in jobs)
        started_count = 0

        def forward_progress(label: str, completed_count: int, total_count: int) -> None:
            nonlocal started_count
            started_count += completed_count == 0 and label.startswith(case_prefixes)
            fraction = min(max(started_count - 1, 0) / len(jobs), 1)
            on_progress(ProgressEvent(f"{label} {completed_count:,}/{total_count:,}", fraction))

        cases = [job.case for job in jobs]
        results = evaluate_cases(cases, store, jobs[0].config, forward_progress)
        return list(map(to_job_result, results))

    @property
    def batch_key(self) -> object:
        """Starting the worker pool takes seconds, so all jobs with one config share it."""
        return repr(self.config)

    def list_input_files(self, store: Store) -> list[Path]:
        return super().list_input_files(store) + list_run_files(self.model, store)

    def list_datasets(self, store: Store) -> list[DatasetSource]:
        if self.case.dataset is None:
            return list_run_datasets(self.model, store)
        return [DatasetSource(self.case.dataset, None)]

    def with_default_threads(self, thread_count: int) -> Self:
        return replace(self, config=replace(self.config, threads=thread_count))


def compute_data_key(dataset_digest: str, preprocessing: Preprocessing) -> str:
    """Return a digest of the scored images and of how the model receives them."""
    return compute_digest(dataset_digest, preprocessing.model_dump())


def _scores_own_data(record: EvaluationRecord, run: Record) -> bool:
    assert isinstance(run, TrainRecord)
    own_preprocessing = Preprocessing(**dict(run.scaling) | get_run_fields(run))
    own_key = compute_data_key(run.dataset.digest, own_preprocessing)
    return compute_data_key(record.dataset.digest, record.preprocessing) == own_key
