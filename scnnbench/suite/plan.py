"""A suite's jobs, and the state of each."""

from dataclasses import dataclass, field, replace
from typing import Any

from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import Record
from scnnbench.results.store import Store
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord
from scnnbench.suite.config import Suite
from scnnbench.suite.jobs.base import Job, JobResult

_PENDING = JobResult("to do")
_UNLABELED_DEFAULTS = {"device": "cpu", "mode": "inference", "precision": "fp32"}


@dataclass(eq=False)
class PlanEntry:
    """A job, its position in the suite's grid, and its outcome."""

    job: Job
    attributes: dict[str, Any]  # the grid's values that distinguish it from the other jobs
    key: str | None = None  # None while its dataset, weights or machine is unknown
    training_entry: "PlanEntry | None" = None  # of the run whose weights the job uses
    outcome: JobResult = _PENDING

    @property
    def is_pending(self) -> bool:
        return self.outcome.status == "to do"

    @property
    def details(self) -> str:
        """The attributes as text, without the model and the default values."""
        return ", ".join(
            _format_attribute(name, value)
            for name, value in self.attributes.items()
            if name != "model" and value not in (_UNLABELED_DEFAULTS.get(name), {}, None)
        )

    @property
    def label(self) -> str:
        return f"{self.job.kind} {self.attributes['model']} ({self.details})".removesuffix(" ()")


def _format_attribute(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}".lower() for key, item in value.items())
    return f"{name} {value}" if isinstance(value, int) else str(value)


@dataclass
class Plan:
    suite: Suite
    store: Store
    is_local: bool  # on a cluster, only a host knows its devices and its timings' keys
    records: dict[str, Record]  # the newest for each key
    notes: list[str]
    jobs: list[PlanEntry] = field(default_factory=list)

    def update_entry(self, entry: PlanEntry) -> None:
        """Mark a pending entry as skipped if it has a record, or left out if it lacks weights."""
        training_entry = entry.training_entry
        if training_entry is not None and entry.is_pending:
            self._bind_weights(entry, training_entry)
        if not entry.is_pending:
            return
        has_weights = training_entry is None or training_entry.outcome.record_id is not None
        if self.is_local if entry.job.is_exclusive else training_entry is not None:
            entry.key = entry.job.compute_key() if has_weights else None
        if entry.key is None:
            return
        record = self.records.get(entry.key) or entry.job.find_equivalent_record(
            self.records, self.is_local
        )
        if record is not None:
            entry.key, entry.outcome = record.key, JobResult("skipped", record.id)

    def to_rows(self) -> list[dict[str, Any]]:
        """Return the objects that `run --format json` prints: one per job, with its metrics."""
        return [
            {
                "kind": entry.job.kind,
                **entry.attributes,
                "status": entry.outcome.status,
                "id": entry.outcome.record_id,
                "cause": entry.outcome.cause,
                **_select_metrics(self.records.get(entry.key or "")),
            }
            for entry in self.jobs
        ]

    def _bind_weights(self, entry: PlanEntry, training_entry: PlanEntry) -> None:
        if run_id := training_entry.outcome.record_id:
            weights_path = self.store.get_weights_path(run_id).absolute()
            trained_model = replace(entry.job.model, weights=weights_path, run_id=run_id)
            entry.job = entry.job.with_model(trained_model)
            if not weights_path.is_file():
                entry.outcome = JobResult("left out", cause=f"The weights of {run_id} are missing.")
        elif not training_entry.is_pending or training_entry not in self.jobs:
            entry.outcome = JobResult("left out", cause="Its training run has not finished.")


def _select_metrics(record: Record | None) -> dict[str, Any]:
    if isinstance(record, TrainRecord):
        return {"test_accuracy": record.test_accuracy, "train_seconds": record.train_seconds}
    if isinstance(record, EvaluationRecord):
        keys = ("image_count", "accuracy", "accuracy_low", "accuracy_high")
        return {key: getattr(record, key) for key in keys}
    if isinstance(record, ProfileRecord):
        timing_keys = ("batch", "threads", "median_ms", "ci_low_ms", "ci_high_ms", "images_per_s")
        metrics = {key: getattr(record, key) for key in timing_keys}
        return metrics | {"disturbed": record.conditions.disturbed}
    if record is not None and record.counts:
        return {
            key: getattr(record.counts, key) for key in ("conv_macs", "macs", "params", "uncounted")
        }
    return {}
