"""Loading of a results directory: valid records without duplicates, and a summary row for each."""

import gc
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError
from scnnbench.report.formatting import format_changed_settings
from scnnbench.results.counts import CountsInfo
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import Record
from scnnbench.results.redaction import Redactor
from scnnbench.results.store import Store, read_record
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord

NO_RECORDS_HINT = (
    "Create records with `scnnbench run`, or pass the directory that contains them as --results."
)
_COUNT_KEYS = ("conv_macs", "macs", "flops", "params")


@dataclass(frozen=True)
class RecordSet:
    records: list[Record]  # oldest first, without samples, predictions and layer lists
    summary_rows: dict[str, dict[str, Any]]  # each record's scalar values, by record id
    errors: list[str]  # a message for each skipped file

    def list_summary_rows(self) -> list[dict[str, Any]]:
        """Return the summary rows, oldest first."""
        return [self.summary_rows[record.id] for record in self.records]

    def select(self, record_ids: Container[str | None]) -> "RecordSet":
        """Return the records that have one of `record_ids`."""
        records = [record for record in self.records if record.id in record_ids]
        summary_rows = {record.id: self.summary_rows[record.id] for record in records}
        return RecordSet(records, summary_rows, self.errors)

    @staticmethod
    def merge(record_sets: Sequence["RecordSet"]) -> "RecordSet":
        """Return the union of `record_sets`."""
        records = {record.id: record for item in record_sets for record in item.records}
        rows = {key: row for item in record_sets for key, row in item.summary_rows.items()}
        errors = [message for item in record_sets for message in item.errors]
        return RecordSet(_sort_by_age(records.values()), rows, errors)


def create_record_set(records: Sequence[Record]) -> RecordSet:
    """Return the set of `records`, which are already redacted."""
    summary_rows = {record.id: _build_summary_row(record) for record in records}
    return RecordSet(_sort_by_age(records), summary_rows, [])


def load_record_set(directory: Path) -> RecordSet:
    """Read and redact the records in `directory`. Copies of one file count as one record."""
    if not directory.is_dir():
        raise InputError(f"There is no results directory {directory}. {NO_RECORDS_HINT}")
    records: dict[str, Record] = {}
    summary_rows: dict[str, dict[str, Any]] = {}
    counts_cache: dict[tuple, CountsInfo] = {}
    errors, redactor = [], Redactor()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # records have no reference cycles, and collection doubles the load time
    try:
        for path in Store(directory).list_record_paths():
            try:
                record = _read_valid_record(path, redactor)
            except InputError as error:
                errors.append(redactor.redact_text(str(error)))
                continue
            row = _build_summary_row(record)
            if summary_rows.setdefault(record.id, row) == row:
                records[record.id] = _compact_record(record, counts_cache)
            else:
                errors.append(f"Cannot use {path.name}: another record has its id, {record.id}.")
    finally:
        if was_gc_enabled:
            gc.enable()
    return RecordSet(_sort_by_age(records.values()), summary_rows, errors)


def _sort_by_age(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (record.created, record.id))


def _read_valid_record(path: Path, redactor: Redactor) -> Record:
    record = read_record(path)
    if reason := record.get_invalid_reason():
        raise InputError(f"Cannot use {path.name}: {reason}.")
    return redactor.redact_record(record)  # version 0.2.1 stored records unredacted


def _compact_record(record: Record, counts_cache: dict[tuple, CountsInfo]) -> Record:
    """Drop the large fields that no page reads, and share equal counts between records."""
    model = record.model
    update: dict[str, Any] = {"model": model.model_copy(update={"layer_list": None})}
    if record.counts is not None:
        cache_key = model.name, model.digest, *model.inputs
        if counts_cache.get(cache_key) != record.counts:
            counts_cache[cache_key] = record.counts
        update["counts"] = counts_cache[cache_key]
    if isinstance(record, ProfileRecord):
        update["samples_ms"] = []
    if isinstance(record, TrainRecord):
        update["predictions"] = []
    return record.model_copy(update=update)


def _to_scalar(value: Any) -> Any:
    return str(value) if isinstance(value, list | tuple | dict) else value


def _build_summary_row(record: Record) -> dict[str, Any]:
    row: dict[str, Any] = {
        "id": record.id,
        "kind": record.kind,
        "created": record.created,
        "model": record.model.name,
        "input": " ".join(record.model.inputs),
    }
    if isinstance(record, ProfileRecord | TrainRecord | EvaluationRecord):
        summary = record.to_summary()
        row |= {key: value for key, value in summary.items() if not isinstance(value, list | dict)}
    if isinstance(record, TrainRecord):
        row["changed"] = format_changed_settings(record)
    if record.counts:
        row |= {key: getattr(record.counts, key) for key in _COUNT_KEYS}
        row["counts_complete"] = record.counts.is_complete
    versions = (f"{name} {version}" for name, version in sorted(record.versions.items()))
    return row | {
        "model_digest": record.model.digest,
        "weights_digest": record.model.weights_digest,
        "run_id": record.model.run_id,
        "machine_id": record.machine.id,
        "cpu": record.machine.cpu,
        "gpus": ", ".join(record.machine.gpus),
        "versions": ", ".join(versions),
        "command": record.command,
        **{f"args.{name}": _to_scalar(value) for name, value in record.model.args.items()},
    }
