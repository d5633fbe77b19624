"""The functions that run in a Dask worker."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from distributed import Status, get_worker
from filelock import FileLock, Timeout

from scnnbench.results.records import Record
from scnnbench.results.store import Store
from scnnbench.suite.executors.bundle import JobBundle, to_host_path, unpack_bundle
from scnnbench.suite.executors.local_worker import JobProcess
from scnnbench.suite.jobs.base import JobResult
from scnnbench.suite.jobs.batch import JobBatch
from scnnbench.system.files import get_cache_directory
from scnnbench.system.machine import get_machine_info, get_usable_cpu_count, require_posix
from scnnbench.version import __version__


@dataclass(frozen=True)
class WorkerResponse:
    results: list[JobResult]
    records: dict[str, Record]  # by id
    weights: dict[str, bytes]  # by record id
    directory_name: str
    is_resumable: bool  # the job failed, and left a checkpoint for the next attempt


def get_worker_info() -> tuple[str, str]:
    """Return the host's scnnbench version and machine id."""
    require_posix("run")
    return __version__, get_machine_info().id


def run_bundle(
    bundle: JobBundle, event_topic: str, task_key: str, *contents: bytes
) -> WorkerResponse | None:
    """Unpack and run `bundle`. Return None if the Dask task `task_key` is cancelled."""
    with _lock_job_directory(bundle.directory_name) as root:
        batch = unpack_bundle(bundle, contents, root)
        store = Store(batch.results_directory)
        host_ids = {record.key: record.id for record in store.read_all()[0]}
        batch = replace(batch, stored_ids={**host_ids, **batch.stored_ids})
        batch = batch.with_default_threads(min(get_worker().state.nthreads, get_usable_cpu_count()))
        results = _run_in_subprocess(batch, bundle, root, event_topic, task_key)
        if results is None:
            return None
        record_ids = {result.record_id for result in results}
        records = {record.id: record for record in store.read_all()[0] if record.id in record_ids}
        weights = {
            record_id: path.read_bytes()
            for record_id in records
            if (path := store.get_weights_path(record_id)).exists()
        }
        has_checkpoint = any(store.directory.glob("*/*.safetensors"))
        is_resumable = results[0].status == "failed" and has_checkpoint
        return WorkerResponse(results, records, weights, bundle.directory_name, is_resumable)


def delete_job_directory(directory_name: str) -> None:
    """Delete a bundle's directory, unless another attempt is using it.

    It has the only copy of the results until the caller has stored them.
    """
    with suppress(Timeout), _lock_job_directory(directory_name, timeout_s=0) as root:
        shutil.rmtree(root, ignore_errors=True)


@contextmanager
def _lock_job_directory(directory_name: str, timeout_s: float = -1) -> Iterator[Path]:
    root = get_cache_directory() / "cluster" / directory_name
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock"), timeout=timeout_s):
        yield root


def _run_in_subprocess(
    batch: JobBatch, bundle: JobBundle, root: Path, event_topic: str, task_key: str
) -> list[JobResult] | None:
    worker, published_progress = get_worker(), None
    process = JobProcess(
        bundle.argv,
        working_directory=to_host_path(root, bundle.working_directory),
        import_directories=[to_host_path(root, path) for path in bundle.import_directories],
    )
    with closing(process):
        process.start(batch)
        while (results := process.poll(timeout_s=0.5)) is None:
            # Dask cannot stop a running task. It marks it cancelled, also if the client exits.
            task_state = getattr(worker.state.tasks.get(task_key), "state", "cancelled")
            if task_state == "cancelled" or worker.status in (Status.closing, Status.closed):
                return None
            if process.progress != published_progress:
                published_progress = process.progress
                worker.log_event(event_topic, [task_key, asdict(published_progress)])
    # Without the root, a path in an error message is the caller's.
    return [
        replace(result, cause=result.cause and result.cause.replace(str(root), ""))
        for result in results
    ]
