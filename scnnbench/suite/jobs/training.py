"""The job that trains a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from scnnbench.data.builtin.registry import find_builtin_dataset
from scnnbench.models.spec import ModelSpec
from scnnbench.results.records import DatasetInfo, Record
from scnnbench.results.store import Store
from scnnbench.results.training import TrainRecord
from scnnbench.suite.jobs.base import (
    DatasetSource,
    Job,
    JobResult,
    PathMapper,
    ProgressCallback,
    ProgressEvent,
)
from scnnbench.system.machine import get_machine_info
from scnnbench.trainer.job import TrainConfig, compute_training_key, load_job_dataset

if TYPE_CHECKING:
    from scnnbench.trainer.run import TrainingProgress


@dataclass(frozen=True)
class TrainingJob(Job):
    kind: ClassVar[str] = "train"

    config: TrainConfig
    dataset_info: DatasetInfo | None = None  # if None, `compute_key` loads the dataset

    @property
    def model(self) -> ModelSpec:
        return self.config.model

    def with_model(self, model: ModelSpec) -> Self:
        return replace(self, config=replace(self.config, model=model))

    def compute_key(self) -> str:
        dataset_info = self.dataset_info or load_job_dataset(self.config).info
        return compute_training_key(self.config, dataset_info)

    def run(self, store: Store, on_progress: ProgressCallback) -> JobResult:
        from scnnbench.trainer.run import run_training

        def forward_progress(progress: "TrainingProgress") -> None:
            message = f"epoch {min(int(progress.done) + 1, progress.epochs)}/{progress.epochs}"
            message += f", test {progress.last.test_accuracy:.2%}" if progress.last else ""
            on_progress(ProgressEvent(message, progress.done / progress.epochs))

        record = run_training(self.config, store, forward_progress, load_job_dataset(self.config))
        return JobResult("done", record.id)

    def list_datasets(self, store: Store) -> list[DatasetSource]:
        return [DatasetSource(self.config.dataset, self.config.image_shape)]

    def relocate(self, map_path: PathMapper) -> Self:
        job, dataset = super().relocate(map_path), self.config.dataset
        if find_builtin_dataset(dataset):
            return job
        return replace(job, config=replace(job.config, dataset=str(map_path(Path(dataset)))))

    @property
    def can_use_any_gpu(self) -> bool:
        return self.config.device != "cpu"

    def with_default_threads(self, thread_count: int) -> Self:
        threads = self.config.threads or thread_count
        return replace(self, config=replace(self.config, threads=threads))

    def find_equivalent_record(
        self, records: Mapping[str, Record], is_local: bool
    ) -> Record | None:
        """The key has the requested device, but "auto" is equivalent to the one that it selects."""
        device, equivalent_device = self.config.device, "auto"
        if device == "auto":
            if not is_local:
                return None
            device = equivalent_device = "cuda" if get_machine_info().gpus else "cpu"
        equivalent_job = replace(self, config=replace(self.config, device=equivalent_device))
        record = records.get(equivalent_job.compute_key())
        return record if isinstance(record, TrainRecord) and record.device == device else None

    def save_private_values(self, store: Store) -> None:
        store.save_private_args(self.model.to_info(store.directory))
        if Path(self.config.dataset).is_absolute():
            store.encode_path(self.config.dataset)
