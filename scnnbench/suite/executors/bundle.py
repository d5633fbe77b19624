"""A batch and its inputs, for a host that shares no file system with the caller.

The host recreates the caller's absolute paths below a root directory. Imports between the files
therefore work on the host, and the relative paths in its records are valid for the caller.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from scnnbench.data.builtin.registry import find_builtin_dataset
from scnnbench.data.cache import SERIALIZED_FILE_NAME, get_entry_path
from scnnbench.results.store import Store
from scnnbench.suite.jobs.base import DatasetSource
from scnnbench.suite.jobs.batch import JobBatch
from scnnbench.system.digest import compute_digest
from scnnbench.system.files import StrPath, write_atomically
from scnnbench.system.machine import get_machine_info


@dataclass(frozen=True)
class JobBundle:
    """All paths are the caller's. The contents of `files` and `datasets` are sent separately."""

    batch: JobBatch
    files: list[Path]
    datasets: list[DatasetSource]
    dataset_paths: dict[str, Path]  # by run id, since a record may have only a private reference
    import_directories: list[Path]  # the entries of sys.path that contain modules in `files`
    directory_name: str  # of the root; a retry finds the earlier attempt's results there
    argv: list[str]
    working_directory: Path


def create_bundle(batch: JobBatch) -> JobBundle:
    """Collect the files and datasets that the jobs of `batch` read."""
    store = Store(batch.results_directory)
    jobs_by_model = {repr(replace(job.model, inputs=(), batch=None)): job for job in batch.jobs}
    jobs = jobs_by_model.values() if batch.is_exclusive else batch.jobs
    files = list(dict.fromkeys(path for job in jobs for path in job.list_input_files(store)))
    datasets = [dataset for job in jobs for dataset in job.list_datasets(store)]
    # The key of an exclusive job depends on the host, so all such batches share one directory.
    keys = [None] if batch.is_exclusive else [job.compute_key() for job in batch.jobs]
    return JobBundle(
        batch,
        files,
        datasets=list(dict.fromkeys(map(_normalize_dataset, datasets))),
        dataset_paths={
            dataset.run_id: Path(dataset.source) for dataset in datasets if dataset.run_id
        },
        import_directories=_list_import_directories(files),
        directory_name=compute_digest(get_machine_info().id, batch.results_directory, *keys),
        argv=sys.argv,
        working_directory=Path.cwd(),
    )


def unpack_bundle(bundle: JobBundle, contents: Sequence[bytes], root: Path) -> JobBatch:
    """Write the bundle below `root`, and return its batch with the host's paths.

    `contents` has an item for each of `bundle.files`, then for each of `bundle.datasets`.
    """
    map_path = partial(to_host_path, root)
    paths = list(map(map_path, bundle.files))
    for dataset in bundle.datasets:
        paths.append(
            get_entry_path(dataset.source)
            if find_builtin_dataset(dataset.source)
            else map_path(dataset.source) / SERIALIZED_FILE_NAME
        )
    for path, content in zip(paths, contents, strict=True):
        if path.parent in paths:  # the dataset is an .npz file that is also one of `bundle.files`
            continue
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    store = Store(map_path(bundle.batch.results_directory))
    for run_id, dataset_path in bundle.dataset_paths.items():  # patch the host's copy only
        relative_path = os.path.relpath(dataset_path, bundle.batch.results_directory)
        run = store.load_training_run(run_id).model_copy(update={"dataset_path": relative_path})
        (store.directory / f"{run_id}.json").write_text(run.model_dump_json(), encoding="utf-8")
    map_path(bundle.working_directory).mkdir(parents=True, exist_ok=True)
    batch = bundle.batch.map_jobs(lambda job: job.relocate(map_path))
    return replace(batch, results_directory=store.directory)


def to_host_path(root: Path, caller_path: StrPath) -> Path:
    """Return the path below `root` that corresponds to the absolute `caller_path`."""
    return root.joinpath(*Path(os.path.normpath(caller_path)).parts[1:])


def _normalize_dataset(dataset: DatasetSource) -> DatasetSource:
    """A built-in dataset is sent at its original shape, and the host resizes it."""
    image_shape = None if find_builtin_dataset(dataset.source) else dataset.image_shape
    return DatasetSource(dataset.source, image_shape)


def _list_import_directories(files: Sequence[Path]) -> list[Path]:
    modules = [Path(os.path.normpath(path)) for path in files if path.suffix.lower() == ".py"]
    entries = dict.fromkeys(Path(os.path.normpath(Path(entry).absolute())) for entry in sys.path)
    return [entry for entry in entries if any(path.is_relative_to(entry) for path in modules)]
