"""The page of `evaluate` records: accuracy by backend and precision, and by class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, TableBlock
from scnnbench.report.formatting import make_file_stem
from scnnbench.report.labels import add_distinguishing_suffixes
from scnnbench.report.pages.confusion import build_confusion_blocks
from scnnbench.report.queries import get_image_shape, group_by
from scnnbench.report.reproduction.datasets import rank_datasets
from scnnbench.report.scored_models import list_scored_models
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.tables.columns import (
    ACCURACY_COLUMN,
    IntegerColumn,
    NumberColumn,
    PercentColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Table, format_with_interval, format_with_prefix

_COLUMNS = (
    *map(TextColumn, ("model", "input", "backend", "precision", "device", "machine")),
    IntegerColumn("test_images", "images"),
    ACCURACY_COLUMN,
    PercentColumn("top5_accuracy", "top-5 %"),
    NumberColumn("file_bytes", "file size", lambda size: format_with_prefix(size, "B")),
    TextColumn("remarks"),
)
_NOTE = "The latest evaluation of each case, with the test set's sampling interval."


class _Case(NamedTuple):
    label: str  # of the model and its weights
    record: EvaluationRecord

    @property
    def title(self) -> str:
        return f"{self.label} ({self.record.backend} {self.record.precision})"


def build_evaluation_page(catalog: Catalog) -> Page | None:
    cases_by_dataset = group_by(
        _list_latest_cases(catalog),
        lambda case: catalog.labeler.format_dataset_family(case.record.dataset),
    )
    if not cases_by_dataset:
        return None
    datasets = rank_datasets({name: len(cases) for name, cases in cases_by_dataset.items()})
    plotted_datasets, notices = catalog.limit_items(datasets, "datasets' figures")
    blocks: list[Block] = [*notices]
    findings = []
    for dataset in datasets:
        cases = sorted(cases_by_dataset[dataset], key=lambda case: -case.record.accuracy)
        rows = [_build_row(catalog, case) for case in cases]
        table = Table(drop_empty_columns(_COLUMNS, rows), rows, notes=[_NOTE])
        records = [case.record for case in cases]
        blocks += [
            Heading(dataset),
            TableBlock(make_file_stem("evaluation", dataset), table, records),
        ]
        if dataset not in plotted_datasets:
            continue
        for case in cases if catalog.full else cases[:1]:
            id_suffix = case.record.id.rpartition("-")[2]
            name = make_file_stem("confusion", dataset, case.record.precision, id_suffix)
            blocks += build_confusion_blocks(name, f"{case.title} on {dataset}", case.record)
        if not catalog.full and len(cases) > 1:
            blocks.append("--full shows the confusion matrix of every case.")
        findings.append(_format_finding(dataset, cases))
    summary = "The accuracy of each evaluated model, by backend and precision, and by class."
    return Page("evaluation", "Evaluation", summary, blocks, findings)


def _list_latest_cases(catalog: Catalog) -> list[_Case]:
    cases: list[_Case] = []
    for model in list_scored_models(catalog) if catalog.evaluations else ():
        latest = {
            (item.record.model.run_id, item.runtime): (item.record, item.run)
            for item in model.measurements
            if isinstance(item.record, EvaluationRecord)
        }
        pairs = list(latest.values())
        labels = add_distinguishing_suffixes(
            [run for _, run in pairs],
            [model.label] * len(pairs),
            [lambda run: f"seed {run.seed}" if run else ""],
        )
        cases += map(_Case, labels, (record for record, _ in pairs))
    return cases


def _build_row(catalog: Catalog, case: _Case) -> dict[str, Any]:
    record = case.record
    return {
        "model": case.label,
        "input": get_image_shape(record),
        **{key: getattr(record, key) for key in ("backend", "precision", "device")},
        "machine": catalog.labeler.format_machine(record),
        "test_images": record.image_count,
        "test_accuracy": record.accuracy,
        "interval_low": record.accuracy_low,
        "interval_high": record.accuracy_high,
        "top5_accuracy": record.top5_accuracy,
        "file_bytes": record.file_bytes,
        "remarks": " ".join(record.notes),
        "id": record.id,
    }


def _format_finding(dataset: str, cases: Sequence[_Case]) -> str:
    """`cases` are sorted by descending accuracy."""
    record = cases[0].record
    fractions = record.accuracy, record.accuracy_low, record.accuracy_high
    accuracy = format_with_interval(*(100 * fraction for fraction in fractions))
    suffix = f", the highest of {len(cases):,} cases" if len(cases) > 1 else ""
    return (
        f"On {record.image_count:,} images of {dataset}, {cases[0].title} reaches {accuracy}% "
        f"accuracy{suffix}."
    )
