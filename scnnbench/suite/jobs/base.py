"""The protocol that every kind of job implements, and what a running job reports."""

import importlib.util
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, Protocol, Self

from scnnbench.models.dependencies import find_dependencies
from scnnbench.models.identity import list_source_files
from scnnbench.models.python_files import is_file, is_installed_module
from scnnbench.models.spec import ModelSpec
from scnnbench.results.records import Record
from scnnbench.results.store import Store

JobStatus = Literal["to do", "done", "skipped", "failed", "left out"]


@dataclass(frozen=True)
class JobResult:
    status: JobStatus
    record_id: str | None = None  # if the status is "done" or "skipped"
    cause: str | None = None  # if the status is "failed" or "left out"


@dataclass(frozen=True)
class ProgressEvent:
    message: str
    fraction: float = 0.0  # of the work that is complete
    is_blocked: bool = False  # another process holds the timing lock


ProgressCallback = Callable[[ProgressEvent], None]
PathMapper = Callable[[Path], Path]


@dataclass(frozen=True)
class DatasetSource:
    """A dataset that a job loads."""

    source: str  # a built-in name or an absolute path
    image_shape: tuple[int, ...] | None
    run_id: str | None = None  # the training run whose record gives `source` as its path


class Job(Protocol):
    """Immutable, picklable work that produces one record.

    An implementation subclasses this protocol, to inherit the defaults.
    """

    kind: ClassVar[str]  # of its record
    # It measures the host: no other job may run meanwhile, and only the host can compute its key.
    is_exclusive: ClassVar[bool] = False

    @property
    @abstractmethod
    def model(self) -> ModelSpec: ...

    @abstractmethod
    def with_model(self, model: ModelSpec) -> Self:
        """Return the same job for another model."""

    @abstractmethod
    def compute_key(self) -> str:
        """Return the key of the record that `run` stores."""

    @abstractmethod
    def run(self, store: Store, on_progress: ProgressCallback) -> JobResult:
        """Run the job in this process, and add its record to `store`."""

    @classmethod
    def run_all(
        cls, jobs: Sequence[Self], store: Store, on_progress: ProgressCallback
    ) -> list[JobResult]:
        """Run `jobs`, and return their results in the same order."""
        return [job.run(store, on_progress) for job in jobs]

    @property
    def batch_key(self) -> object:
        """Non-exclusive jobs of one kind with equal keys share a call of `run_all`."""
        return id(self)

    def list_input_files(self, store: Store) -> list[Path]:
        """Return the files that the job reads, except datasets and installed packages."""
        return list_model_files(self.model)

    def list_datasets(self, store: Store) -> list[DatasetSource]:
        """Return the datasets that the job loads."""
        return []

    def relocate(self, map_path: PathMapper) -> Self:
        """Return the job with `map_path` applied to each of its paths."""
        model = self.model
        path, weights = (path and map_path(path) for path in (model.path, model.weights))
        return self.with_model(replace(model, path=path, weights=weights))

    @property
    def can_use_any_gpu(self) -> bool:
        """Whether an executor may assign the job to any one of the host's GPUs."""
        return False

    def with_default_threads(self, thread_count: int) -> Self:
        """Return the job limited to `thread_count` threads, if it leaves the count to the host."""
        return self

    def find_equivalent_record(
        self, records: Mapping[str, Record], is_local: bool
    ) -> Record | None:
        """Return a record that has another key but the same result. `records` maps keys."""
        return None

    def save_private_values(self, store: Store) -> None:
        """Save the values that a remote host redacts from the record, and that a reader needs."""
        return None


def list_model_files(model: ModelSpec) -> list[Path]:
    """Return the model's source files, its weights, and the files that its arguments name."""
    argument_paths = [
        Path(value).absolute() for value in model.args.values() if isinstance(value, str)
    ]
    return [
        *list_source_files(model),
        *_list_user_package_files(model),
        *filter(None, [model.weights]),
        *filter(is_file, argument_paths),
    ]


def _list_user_package_files(model: ModelSpec) -> list[Path]:
    """Return the files of a `package.module:name` model that is not in site-packages."""
    if not model.is_python_source or model.path is not None:
        return []
    package_name = str(model.target).partition(":")[0].partition(".")[0]
    if package_name == "__main__" or is_installed_module(package_name):
        return []
    # The model's digest covers the whole package, so the host needs even unimported modules.
    module_spec = importlib.util.find_spec(package_name)
    directories = (module_spec and module_spec.submodule_search_locations) or ()
    sources = [path for directory in directories for path in Path(directory).rglob("*.py")]
    return [*sources, *find_dependencies(model).files]
