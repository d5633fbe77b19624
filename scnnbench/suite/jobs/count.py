"""The job that counts a model's operations and parameters."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from scnnbench.analyzer.job import compute_count_key, store_count_record
from scnnbench.models.spec import ModelSpec
from scnnbench.results.store import Store
from scnnbench.suite.jobs.base import Job, JobResult, ProgressCallback


@dataclass(frozen=True)
class CountJob(Job):
    kind: ClassVar[str] = "count"

    model_spec: ModelSpec

    @property
    def model(self) -> ModelSpec:
        return self.model_spec

    def with_model(self, model: ModelSpec) -> Self:
        return replace(self, model_spec=model)

    def compute_key(self) -> str:
        return compute_count_key(self.model)

    def run(self, store: Store, on_progress: ProgressCallback) -> JobResult:
        return JobResult("done", store_count_record(self.model, store).id)
