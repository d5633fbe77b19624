"""Runs a plan's pending jobs: first those without dependencies, and last all timings at once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from scnnbench.results.store import read_record
from scnnbench.suite.executors.base import Executor
from scnnbench.suite.jobs.base import ProgressEvent
from scnnbench.suite.jobs.batch import JobBatch
from scnnbench.suite.plan import Plan, PlanEntry


@dataclass(frozen=True)
class RunningBatch:
    entries: list[PlanEntry]
    progress: ProgressEvent


# Receives the running batches, and the entries that have finished since the previous call.
PlanCallback = Callable[[list[RunningBatch], list[PlanEntry]], None]


def run_plan(plan: Plan, executor: Executor, on_progress: PlanCallback) -> None:
    """Run the pending jobs of `plan` on `executor`, and set the outcome of each entry."""
    results_directory = plan.store.directory.absolute()
    _run_concurrent_jobs(
        [entry for entry in plan.jobs if entry.training_entry is None], plan, executor, on_progress
    )
    remaining_entries = [entry for entry in plan.jobs if entry.is_pending]
    for entry in remaining_entries:
        if entry.training_entry is not None:
            plan.update_entry(entry)
    on_progress([], [entry for entry in remaining_entries if not entry.is_pending])
    _run_concurrent_jobs(remaining_entries, plan, executor, on_progress)
    if pending_entries := [entry for entry in remaining_entries if entry.is_pending]:
        stored_ids = {key: record.id for key, record in plan.records.items()}
        batch = JobBatch([entry.job for entry in pending_entries], results_directory, stored_ids)
        _run_batches({batch: pending_entries}, plan, executor, on_progress)


def _run_concurrent_jobs(
    entries: list[PlanEntry], plan: Plan, executor: Executor, on_progress: PlanCallback
) -> None:
    """Run the pending jobs of `entries` that are not exclusive."""
    groups: dict[object, list[PlanEntry]] = defaultdict(list)
    for entry in entries:
        if entry.is_pending and not entry.job.is_exclusive:
            groups[entry.job.kind, entry.job.batch_key].append(entry)
    batches = {
        JobBatch([entry.job for entry in group], plan.store.directory.absolute()): group
        for group in groups.values()
    }
    _run_batches(batches, plan, executor, on_progress)


def _run_batches(
    batches: dict[JobBatch, list[PlanEntry]],
    plan: Plan,
    executor: Executor,
    on_progress: PlanCallback,
) -> None:
    for batch in batches:
        executor.submit(batch)
    while batches:
        finished_entries = []
        for batch, results in executor.wait().items():
            for entry, result in zip(batches.pop(batch), results, strict=True):
                if result.record_id is not None:
                    record = read_record(plan.store.directory / f"{result.record_id}.json")
                    entry.key, plan.records[record.key] = record.key, record
                entry.outcome = result
                finished_entries.append(entry)
        running_batches = [
            RunningBatch(batches[batch], progress)
            for batch, progress in executor.get_progress().items()
        ]
        on_progress(running_batches, finished_entries)
