"""The executor for a Dask cluster: one batch at a time on each worker.

Only the caller writes to the results directory, so a job that is retried has one record.
"""

import asyncio
import concurrent.futures
import logging
import secrets
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from distributed import CancelledError, Client, Future, wait
from distributed.comm import get_address_host_port

from scnnbench.data.cache import serialize_dataset
from scnnbench.data.loading import load_dataset
from scnnbench.errors import InputError, JobError
from scnnbench.results.store import Store
from scnnbench.suite.executors.base import Executor
from scnnbench.suite.executors.bundle import create_bundle
from scnnbench.suite.executors.dask_worker import (
    WorkerResponse,
    delete_job_directory,
    get_worker_info,
    run_bundle,
)
from scnnbench.suite.executors.local_worker import START_EVENT
from scnnbench.suite.jobs.base import DatasetSource, JobResult, ProgressEvent
from scnnbench.suite.jobs.batch import JobBatch, describe_error
from scnnbench.system.files import write_atomically
from scnnbench.system.machine import require_posix
from scnnbench.version import __version__

CONNECT_TIMEOUT_S = 10
MAX_ATTEMPTS = 3
_CONNECTION_ERRORS = (OSError, CancelledError)
_UNASSIGNED_EVENT = ProgressEvent("waiting for a worker")


@dataclass
class _BatchState:
    worker: str | None = None  # its address; None until the batch is assigned
    future: Future | None = None
    attempt_count: int = 0
    progress: ProgressEvent = _UNASSIGNED_EVENT
    download: concurrent.futures.Future[WorkerResponse | None] | None = None  # of the result


class DaskExecutor(Executor):
    """Runs batches on the workers of an existing scheduler.

    Args:
        address: The scheduler's address.
        timing_counts: The number of stored timings by machine id. Hosts with more are preferred,
            so that a suite's timings come from one machine.
    """

    def __init__(self, address: str, timing_counts: Counter[str] | None = None) -> None:
        require_posix("run")  # jobs contain the caller's paths, which must be POSIX paths
        super().__init__()
        try:
            host, _ = get_address_host_port(address)  # Client hangs on a malformed address
            if not host:
                raise ValueError("the address has no host")
            self._client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot connect to a Dask scheduler at {address} ({error}). Start one with "
                "`dask scheduler`, and pass the address that it prints."
            ) from None
        self._timing_counts = timing_counts or Counter()
        self._machine_ids: dict[str, str] = {}  # by worker address
        self._running: dict[JobBatch, _BatchState] = {}
        self._finished: dict[JobBatch, list[JobResult]] = {}
        self._uploaded_datasets: dict[DatasetSource, Future] = {}
        self._event_topic = f"scnnbench-{secrets.token_hex(8)}"
        self._client.subscribe_topic(self._event_topic, self._handle_event)

    def get_progress(self) -> dict[JobBatch, ProgressEvent]:
        return {batch: state.progress for batch, state in self._running.items()}

    def close(self) -> None:
        """Disconnect, which makes the scheduler cancel this client's tasks."""
        for state in self._running.values():
            if state.download:
                state.download.cancel()
        logger = logging.getLogger("distributed.client")
        was_disabled, logger.disabled = logger.disabled, True  # a pending reconnect logs an error
        with suppress(TimeoutError):
            self._client.close(timeout=3)
        logger.disabled = was_disabled

    def _try_start(self, batch: JobBatch) -> bool:
        """Accept one batch more than there are free workers. It waits for the next one."""
        if any(state.worker is None for state in self._running.values()):
            return False
        self._running[batch] = _BatchState()
        self._assign_batches(self._list_workers())
        return True

    def _poll(self) -> dict[JobBatch, list[JobResult]]:
        futures = [state.future for state in self._running.values() if state.future]
        if downloads := [state.download for state in self._running.values() if state.download]:
            concurrent.futures.wait(downloads, timeout=0.5, return_when="FIRST_COMPLETED")
        elif futures:
            with suppress(TimeoutError, CancelledError), self._client.as_current():
                wait(futures, timeout=1, return_when="FIRST_COMPLETED")
        elif not self._finished:
            time.sleep(0.5)
        workers = self._list_workers()
        for batch, state in list(self._running.items()):
            if state.future is not None:
                self._update_state(batch, state, state.future, state.worker in workers)
        self._assign_batches(workers)
        finished, self._finished = self._finished, {}
        return finished

    def _list_workers(self) -> list[str]:
        try:
            if self._client.status != "running":
                raise OSError
            workers = sorted(self._client.nthreads())
        except OSError:
            raise JobError(
                "The connection to the Dask scheduler was lost. Finished jobs are stored: run the "
                "same command again."
            ) from None
        if new_workers := [worker for worker in workers if worker not in self._machine_ids]:
            self._register_workers(new_workers)
        return [worker for worker in workers if worker in self._machine_ids]

    def _register_workers(self, workers: list[str]) -> None:
        responses = self._client.run(get_worker_info, workers=workers, on_error="return")
        for worker, response in responses.items():
            if isinstance(response, OSError):  # the worker has just exited
                continue
            if isinstance(response, InputError):
                raise InputError(f"Dask worker {worker}: {response}")
            if isinstance(response, Exception) or response[0] != __version__:
                raise InputError(f"Install scnnbench {__version__} for the Dask worker {worker}.")
            self._machine_ids[worker] = response[1]

    def _assign_batches(self, workers: list[str]) -> None:
        idle_workers = sorted(
            set(workers) - {state.worker for state in self._running.values()},
            key=lambda worker: (-self._timing_counts[self._machine_ids[worker]], worker),
        )
        unassigned = [batch for batch, state in self._running.items() if state.worker is None]
        for batch, worker in zip(unassigned, idle_workers, strict=False):
            try:
                future = self._send_batch(batch, worker)
            except (InputError, OSError) as error:  # an input was deleted after planning
                self._finish_batch(batch, batch.create_failures(describe_error(error)))
                continue
            attempt_count = self._running[batch].attempt_count + 1
            self._running[batch] = _BatchState(worker, future, attempt_count, START_EVENT)

    def _send_batch(self, batch: JobBatch, worker: str) -> Future:
        bundle = create_bundle(batch)
        for job in batch.jobs:
            job.save_private_values(Store(batch.results_directory))
        # The scheduler keeps task arguments, so unlike scattered data they survive the loss of a
        # worker. Dask warns about their size.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            files = [path.read_bytes() for path in bundle.files]
            datasets = list(map(self._upload_dataset, bundle.datasets))
            task_key = f"scnnbench-job-{secrets.token_hex(8)}"
            arguments = (bundle, self._event_topic, task_key, *files, *datasets)
            return self._client.submit(run_bundle, *arguments, key=task_key, workers=[worker])

    def _upload_dataset(self, dataset: DatasetSource) -> Future:
        if dataset not in self._uploaded_datasets:
            content = serialize_dataset(
                load_dataset(dataset.source, image_shape=dataset.image_shape, download=False)
            )
            self._uploaded_datasets[dataset] = self._client.submit(bytes, content, pure=False)
        return self._uploaded_datasets[dataset]

    def _update_state(
        self, batch: JobBatch, state: _BatchState, future: Future, is_worker_alive: bool
    ) -> None:
        """Download and store a finished batch, or reassign one whose worker was lost."""
        if state.download and state.download.done():
            download, state.download = state.download, None
            # After a lost connection, the code below downloads again or resubmits the batch.
            if not (download.cancelled() or isinstance(download.exception(), _CONNECTION_ERRORS)):
                response = download.result()
                if response is not None:
                    self._handle_response(batch, response, str(state.worker))
                    return
                is_worker_alive = False  # it is shutting down, and has stopped the batch
        if future.status == "error" and is_worker_alive:
            self._finish_batch(batch, batch.create_failures(describe_error(future.exception())))
        elif not is_worker_alive or future.status == "cancelled":
            future.cancel()
            if state.download:
                state.download.cancel()
            self._running[batch] = _BatchState(attempt_count=state.attempt_count)
            if state.attempt_count >= MAX_ATTEMPTS:
                cause = f"{MAX_ATTEMPTS} workers were lost while running this job."
                self._finish_batch(batch, batch.create_failures(cause))
        elif future.status == "finished" and state.download is None:
            # No timeout, which would bound the whole transfer. Polling detects a lost worker.
            event_loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
            download_coroutine = self._download_response(future)
            state.download = asyncio.run_coroutine_threadsafe(download_coroutine, event_loop)
            state.progress = ProgressEvent("downloading the result", 1.0)

    async def _download_response(self, future: Future) -> WorkerResponse | None:
        response: WorkerResponse | None = await self._client.gather(future, asynchronous=True)
        return response

    def _handle_response(self, batch: JobBatch, response: WorkerResponse, worker: str) -> None:
        self._finish_batch(batch, store_response(response, Store(batch.results_directory)))
        if not response.is_resumable:
            with suppress(OSError):  # the results are stored, so a failure only wastes disk space
                arguments = (delete_job_directory, response.directory_name)
                self._client.run(*arguments, workers=[worker], on_error="ignore")

    def _finish_batch(self, batch: JobBatch, results: list[JobResult]) -> None:
        del self._running[batch]
        self._finished[batch] = results

    def _handle_event(self, event: Any) -> None:
        _, (task_key, progress_fields) = event
        for state in list(self._running.values()):
            if state.future is not None and state.future.key == task_key:
                state.progress = ProgressEvent(**progress_fields)


def store_response(response: WorkerResponse, store: Store) -> list[JobResult]:
    """Add the host's new records and weights to `store`, and return the results of its jobs.

    `Store.add` redacts each record again, because the host does not know the caller's user name.
    """
    results = []
    for result in response.results:
        record = response.records.get(result.record_id or "")
        if record is not None and not (store.directory / f"{record.id}.json").exists():
            if record.id in response.weights:  # first, since a record marks its job as finished
                with write_atomically(store.get_weights_path(record.id)) as temporary_path:
                    temporary_path.write_bytes(response.weights[record.id])
            store.add(record)
            result = replace(result, status="done")  # "skipped" if an earlier attempt finished it
        results.append(result)
    return results
