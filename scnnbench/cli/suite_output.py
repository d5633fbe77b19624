"""The summary, progress display and job table that `scnnbench run` prints."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from scnnbench.cli.output import print_warning, print_warning_lines
from scnnbench.suite.plan import Plan, PlanEntry
from scnnbench.suite.runner import RunningBatch
from scnnbench.tables.table import Column, Row, Table, format_with_interval

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


def print_plan_summary(plan: Plan) -> None:
    """Print the job counts, the planner's notes, and the jobs that cannot run."""
    pending_counts = Counter(entry.job.kind for entry in plan.jobs if entry.is_pending)
    skipped_count = sum(entry.outcome.status == "skipped" for entry in plan.jobs)
    pending = ", ".join(f"{count:,} to {kind}" for kind, count in pending_counts.items())
    pending = pending or "none to run"
    print_warning(f"Suite {plan.suite.name}. {plan.suite.description}".strip())
    print_warning(f"{len(plan.jobs):,} job(s): {skipped_count:,} already finished, {pending}.")
    for note in plan.notes:
        print_warning(note)
    _print_causes(plan.jobs)


def _print_causes(entries: list[PlanEntry]) -> None:
    """Print each distinct cause of a failed or left-out job once."""
    entries_by_cause: dict[tuple[str, str], list[PlanEntry]] = defaultdict(list)
    for entry in entries:
        if entry.outcome.cause is not None:
            entries_by_cause[entry.outcome.status, entry.outcome.cause].append(entry)
    for (status, cause), (first_entry, *other_entries) in entries_by_cause.items():
        suffix = f" and {len(other_entries)} more" if other_entries else ""
        print_warning_lines(f"{status.capitalize()}: {first_entry.label}{suffix}: {cause}")


class SuiteDisplay:
    """Shows a bar for the suite and for each running batch on a terminal, and otherwise logs."""

    def __init__(self, bar: "Progress", plan: Plan) -> None:
        self._bar = bar
        self._finished_count = 0
        self._total_count = sum(entry.is_pending for entry in plan.jobs)
        self._suite_task_id = bar.add_task(plan.suite.name, total=self._total_count, status="")
        # A batch is identified by its first entry.
        self._batch_task_ids: dict[PlanEntry, TaskID] = {}
        self._logged_deciles: dict[PlanEntry, int] = {}

    def show_progress(
        self, running_batches: list[RunningBatch], finished_entries: list[PlanEntry]
    ) -> None:
        for entry in finished_entries:
            self._show_finished_entry(entry)
        _print_causes(finished_entries)
        for batch in running_batches:
            self._show_running_batch(batch)
        completed = self._finished_count + sum(
            batch.progress.fraction * len(batch.entries) for batch in running_batches
        )
        status = f"{int(completed)}/{self._total_count} jobs"
        self._bar.update(self._suite_task_id, completed=completed, status=status)

    def _show_finished_entry(self, entry: PlanEntry) -> None:
        self._finished_count += 1
        if entry in self._batch_task_ids:
            self._bar.remove_task(self._batch_task_ids.pop(entry))
        if self._bar.disable:
            position = f"{self._finished_count}/{self._total_count}"
            print_warning(f"[{position}] {entry.outcome.status}: {entry.label}")

    def _show_running_batch(self, batch: RunningBatch) -> None:
        entry, progress = batch.entries[0], batch.progress
        noun = "timings" if entry.job.is_exclusive else "evaluations"
        label = entry.label if len(batch.entries) == 1 else f"{len(batch.entries)} {noun}"
        if entry not in self._batch_task_ids:
            self._batch_task_ids[entry] = self._bar.add_task(label[:40], total=1, status="")
        task_id = self._batch_task_ids[entry]
        self._bar.update(task_id, completed=progress.fraction, status=progress.message[:30])
        decile = int(progress.fraction * 10)
        should_log = self._bar.disable and (decile > 0 or progress.is_blocked)
        if should_log and self._logged_deciles.get(entry) != decile:
            self._logged_deciles[entry] = decile
            print_warning(f"{label}: {progress.fraction:.0%}, {progress.message}")


def build_job_table(plan: Plan, rows: list[dict[str, Any]]) -> Table:
    """Build the table of `rows`, which are `plan.to_rows()`."""
    columns = [Column(key, key) for key in ("kind", "model", "details", "status")]
    if any(row["id"] for row in rows):
        columns.append(Column("result", "result", _format_main_metric, numeric=True))
    note = "* Background load affected this timing. Repeat it on an idle machine with --retime."
    notes = [note] if any(row.get("disturbed") for row in rows) else []
    rows = [row | {"details": entry.details} for entry, row in zip(plan.jobs, rows, strict=True)]
    return Table(columns, rows, notes=notes)


def _format_main_metric(row: Row) -> str:
    if "test_accuracy" in row:
        return f"{row['test_accuracy']:.2%} on test"
    if "accuracy" in row:
        return f"{row['accuracy']:.2%} of {row['image_count']:,}"
    if "median_ms" in row:
        latency = format_with_interval(row["median_ms"], row["ci_low_ms"], row["ci_high_ms"])
        return f"{latency} ms{'*' * row['disturbed']}"
    if "macs" in row:
        return f"{'≥ ' * bool(row['uncounted'])}{row['macs']:,} MACs"
    return "–"
