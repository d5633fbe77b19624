"""The executor for this machine: one batch at a time, or one training run per GPU."""

import os
import subprocess
import sys
from multiprocessing.connection import wait

from scnnbench.models.identity import compute_model_digest
from scnnbench.suite.executors.base import Executor
from scnnbench.suite.executors.local_worker import JobProcess
from scnnbench.suite.jobs.base import JobResult, ProgressEvent
from scnnbench.suite.jobs.batch import JobBatch
from scnnbench.system.machine import get_machine_info, get_usable_cpu_count, require_posix

GpuId = str | None  # a worker's CUDA_VISIBLE_DEVICES; None inherits the caller's


def list_assignable_gpus() -> list[str]:
    """Return the GPUs as CUDA_VISIBLE_DEVICES names them, or [] unless torch can use several."""
    if len(get_machine_info().gpus) < 2:
        return []
    script = "import torch; print(torch.cuda.device_count())"
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    gpu_count = int(process.stdout.split()[-1]) if process.returncode == 0 else 0
    if gpu_count < 2:
        return []
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in visible_devices.split(",")][:gpu_count]
    return list(map(str, range(gpu_count)))


class LocalExecutor(Executor):
    """Reuses each worker for later batches, because importing torch takes seconds."""

    def __init__(self) -> None:
        require_posix("run")
        super().__init__()
        self._gpu_ids: list[str] | None = None  # listed on first use
        self._workers: dict[GpuId, JobProcess] = {}
        self._running: dict[GpuId, JobBatch] = {}
        self._imported_digests: dict[GpuId, str] = {}  # of the user's code in each worker

    def get_progress(self) -> dict[JobBatch, ProgressEvent]:
        return {batch: self._workers[gpu_id].progress for gpu_id, batch in self._running.items()}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.interrupt()
        for gpu_id in list(self._workers):
            self._stop_worker(gpu_id)

    def _try_start(self, batch: JobBatch) -> bool:
        gpu_ids = self._list_eligible_gpus(batch)
        free_gpu_ids = [gpu_id for gpu_id in gpu_ids if gpu_id not in self._running]
        if not free_gpu_ids:
            return False
        gpu_id = free_gpu_ids[0]
        self._stop_stale_workers(batch, gpu_id)
        if gpu_id not in self._workers:
            environment = {} if gpu_id is None else {"CUDA_VISIBLE_DEVICES": gpu_id}
            self._workers[gpu_id] = JobProcess(sys.argv, environment)
        thread_count = max(1, get_usable_cpu_count() // len(gpu_ids))
        self._workers[gpu_id].start(
            batch if gpu_id is None else batch.with_default_threads(thread_count)
        )
        self._running[gpu_id] = batch
        return True

    def _poll(self) -> dict[JobBatch, list[JobResult]]:
        wait([self._workers[gpu_id].connection for gpu_id in self._running], timeout=1)
        finished = {}
        for gpu_id in list(self._running):
            if (results := self._workers[gpu_id].poll()) is not None:
                finished[self._running.pop(gpu_id)] = results
                if any(result.status == "failed" for result in results):
                    self._stop_worker(gpu_id)  # a failure can leave its CUDA context unusable
        return finished

    def _list_eligible_gpus(self, batch: JobBatch) -> list[GpuId]:
        if not batch.jobs[0].can_use_any_gpu:
            return [None]
        if self._gpu_ids is None:
            self._gpu_ids = list_assignable_gpus()
        return [*self._gpu_ids] or [None]

    def _stop_stale_workers(self, batch: JobBatch, gpu_id: GpuId) -> None:
        """Stop the workers whose state would affect `batch`."""
        model = batch.jobs[0].model
        if batch.is_exclusive:  # idle workers hold host and GPU memory
            self.close()
        elif model.is_python_source and model.path is not None:
            # sys.modules caches a module by name, regardless of its directory and content.
            digest = compute_model_digest(model) if model.path.exists() else ""
            if self._imported_digests.setdefault(gpu_id, digest) != digest:
                self._stop_worker(gpu_id)
                self._imported_digests[gpu_id] = digest

    def _stop_worker(self, gpu_id: GpuId) -> None:
        self._imported_digests.pop(gpu_id, None)
        self._workers.pop(gpu_id).close()
