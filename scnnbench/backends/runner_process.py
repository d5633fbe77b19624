"""The parent's access to a `Runner` in a worker process."""

from collections.abc import Iterator
from contextlib import contextmanager

from scnnbench.backends.registry import get_backend
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.backends.workers.pool import Worker, WorkerPool


@contextmanager
def start_runner(pool: WorkerPool, config: WorkerConfig) -> Iterator[Worker]:
    """Yield a new worker whose runner has loaded the model and made its first call."""
    backend = get_backend(config.backend)
    with pool.start_worker(backend.library) as worker:
        worker.create_instance(backend.runner, config)
        yield worker
