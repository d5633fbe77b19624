"""What the jobs that run a backend's case share: timings and evaluations."""

from pathlib import Path

from scnnbench.backends.failures import CaseFailure
from scnnbench.data.preprocessing import load_run_dataset
from scnnbench.errors import InputError
from scnnbench.models.spec import ModelSpec
from scnnbench.results.records import Record
from scnnbench.results.store import Store
from scnnbench.suite.jobs.base import DatasetSource, JobResult


def list_run_files(model: ModelSpec, store: Store) -> list[Path]:
    """Return the record of the training run that produced the model's weights, if any."""
    return [store.directory / f"{model.run_id}.json"] if model.run_id else []


def list_run_datasets(model: ModelSpec, store: Store) -> list[DatasetSource]:
    """A training run's dataset is needed for int8 calibration and for test accuracy."""
    if model.run_id is None:
        return []
    try:
        run = store.load_training_run(model.run_id)
        load_run_dataset(run, store.directory)
    except InputError:  # the job reports what it cannot measure without the dataset
        return []
    image_shape = run.dataset.image_shape
    if run.dataset_path:
        return [DatasetSource(str(store.decode_path(run.dataset_path)), image_shape, run.id)]
    # A resized built-in dataset is recorded as NAME-at-SHAPE.
    return [DatasetSource(run.dataset.name.partition("-at-")[0], image_shape)]


def to_job_result(case_result: Record | CaseFailure) -> JobResult:
    if isinstance(case_result, Record):
        return JobResult("done", case_result.id)
    is_unsupported = case_result.kind == "left_out"
    return JobResult("left out" if is_unsupported else "failed", cause=case_result.cause)
