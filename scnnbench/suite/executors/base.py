"""The interface through which a suite, or any other driver, runs jobs."""

from abc import ABC, abstractmethod
from collections import deque

from scnnbench.suite.jobs.base import JobResult, ProgressEvent
from scnnbench.suite.jobs.batch import JobBatch


class Executor(ABC):
    """Runs batches in worker processes, and starts them in the order of submission.

    An exclusive batch runs alone. A driver may submit more batches as results arrive.

    Example:
        >>> from contextlib import closing
        >>> from pathlib import Path
        >>> from scnnbench.models.resolve import resolve_model
        >>> from scnnbench.suite.executors.local import LocalExecutor
        >>> from scnnbench.suite.jobs.count import CountJob
        >>> batch = JobBatch([CountJob(resolve_model("scnnb"))], Path("results").absolute())
        >>> with closing(LocalExecutor()) as executor:
        ...     executor.submit(batch)
        ...     while not (finished := executor.wait()):
        ...         pass
        >>> finished[batch][0].status
        'done'
    """

    def __init__(self) -> None:
        self._queue: deque[JobBatch] = deque()

    def submit(self, batch: JobBatch) -> None:
        """Queue `batch`. It starts in a call of `wait`, once a worker is free."""
        self._queue.append(batch)

    def wait(self) -> dict[JobBatch, list[JobResult]]:
        """Start queued batches, and return those that finish within about a second.

        The records of the returned batches are in their results directories.
        """
        while self._queue and self._can_start(self._queue[0]) and self._try_start(self._queue[0]):
            self._queue.popleft()
        return self._poll()

    @abstractmethod
    def get_progress(self) -> dict[JobBatch, ProgressEvent]:
        """Return the latest event of each batch that has started and not finished."""

    @abstractmethod
    def close(self) -> None:
        """Stop the running batches, and release the workers."""

    @abstractmethod
    def _try_start(self, batch: JobBatch) -> bool:
        """Start `batch`, or return False if there is no capacity for it."""

    @abstractmethod
    def _poll(self) -> dict[JobBatch, list[JobResult]]:
        """Return the batches that finish within about a second."""

    def _can_start(self, batch: JobBatch) -> bool:
        running = self.get_progress()
        return not running or not any(other.is_exclusive for other in (batch, *running))
