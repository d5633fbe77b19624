"""The unit of work that an executor sends to a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from scnnbench.errors import InputError, JobError
from scnnbench.results.store import Store
from scnnbench.suite.jobs.base import Job, JobResult, ProgressCallback


@dataclass(frozen=True, eq=False)
class JobBatch:
    """Jobs of one kind that one worker runs: a count, a training run, or several cases."""

    jobs: Sequence[Job]
    results_directory: Path  # absolute
    stored_ids: Mapping[str, str] = field(default_factory=dict)  # by key; these jobs are skipped

    @property
    def is_exclusive(self) -> bool:
        return self.jobs[0].is_exclusive

    def map_jobs(self, transform: Callable[[Job], Job]) -> Self:
        """Return the batch with `transform` applied to each job."""
        return replace(self, jobs=list(map(transform, self.jobs)))

    def with_default_threads(self, thread_count: int) -> Self:
        return self.map_jobs(lambda job: job.with_default_threads(thread_count))

    def run(self, on_progress: ProgressCallback) -> list[JobResult]:
        """Run the jobs in this process, and return a result for each. Any error fails them all."""
        try:
            stored_ids = list(map(self._find_stored_id, self.jobs))
            pending_jobs = [
                job for job, record_id in zip(self.jobs, stored_ids, strict=True) if not record_id
            ]
            store = Store(self.results_directory)
            new_results = iter(self.jobs[0].run_all(pending_jobs, store, on_progress))
        except Exception as error:
            return self.create_failures(describe_error(error))
        return [
            JobResult("skipped", record_id) if record_id else next(new_results)
            for record_id in stored_ids
        ]

    def create_failures(self, cause: str) -> list[JobResult]:
        """Return a failed result for each job."""
        return [JobResult("failed", cause=cause)] * len(self.jobs)

    def _find_stored_id(self, job: Job) -> str | None:
        # Computing a key may build the model, so avoid it when no record can match.
        return self.stored_ids.get(job.compute_key()) if self.stored_ids else None


def describe_error(error: BaseException) -> str:
    """Return the error's message, with its type unless it is an expected error."""
    is_expected = isinstance(error, InputError | JobError)
    return str(error) if is_expected else f"{type(error).__name__}: {error}"
