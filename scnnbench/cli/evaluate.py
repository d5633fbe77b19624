"""`scnnbench evaluate`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from scnnbench.backends.failures import raise_if_all_cases_invalid
from scnnbench.cli import options, timing_options
from scnnbench.cli.output import print_results, print_warning
from scnnbench.cli.timing_tables import collect_notes
from scnnbench.evaluator.config import EvaluationConfig
from scnnbench.models.layers.types import format_shape
from scnnbench.tables.columns import (
    IntegerColumn,
    IntervalColumn,
    MeasurementColumn,
    PercentColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Row, Table

_CASE_KEYS = ("model", "backend", "precision")
_MAX_LISTED_CLASSES = 20
_MAX_CONFUSION_COLUMNS = 11


def command(
    context: typer.Context,
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=options.MODEL_HELP)],
    dataset: Annotated[
        str | None,
        typer.Option(
            "--dataset",
            metavar="NAME_OR_PATH",
            help="Its test split is scored, or every image if it has no splits. Default: a run's.",
        ),
    ] = None,
    device: timing_options.Device = EvaluationConfig.device,
    backend: timing_options.Backends = None,
    precision: timing_options.Precisions = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    classes: options.Classes = None,
    batch: timing_options.BatchSize = None,
    threads: timing_options.ThreadCount = None,
    timeout_s: timing_options.Timeout = EvaluationConfig.timeout_s,
    inputs: options.Inputs = None,
    data_dir: options.DataDir = None,
    args: options.Args = None,
    weights: options.Weights = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    output_format: options.Format = "table",
) -> None:
    """Measure a trained model's accuracy on a dataset, for each backend and precision."""
    from scnnbench.system.machine import require_posix

    require_posix("evaluate")
    from scnnbench.evaluator.job import evaluate_cases
    from scnnbench.results.evaluation import EvaluationRecord
    from scnnbench.results.store import Store

    config = EvaluationConfig.from_options(context.params)
    specs = timing_options.resolve_models(
        models, inputs, dataset, config.preprocessing, args, weights, results, is_scored=True
    )
    plan = config.plan_cases(specs)
    for message in plan.left_out:
        print_warning(message)
    with timing_options.show_image_progress() as on_progress:
        case_results = evaluate_cases(plan.cases, Store(results), config, on_progress)
    raise_if_all_cases_invalid(case_results)
    records = [result for result in case_results if isinstance(result, EvaluationRecord)]
    rows = [record.to_summary() for record in records]
    dataset_notes = [
        f"{record.dataset.name}: {note}" for record in records for note in record.dataset.notes
    ]
    print_results(output_format, rows, _build_tables(rows) if rows else [])
    for note in [*dict.fromkeys(dataset_notes), *collect_notes(rows, _CASE_KEYS)]:
        print_warning(note)
    if timing_options.report_failures(case_results):
        raise typer.Exit(1)


def describe_resizing(preprocessing: Row) -> str:
    """Describe how the JSON form of a `Preprocessing` gives an image the input's size."""
    size, method = format_shape(preprocessing["image_shape"][1:]), preprocessing["interpolation"]
    if preprocessing["resize"] is None:
        return f"stretched to {size} ({method})"
    return f"shorter side to {preprocessing['resize']} ({method}), center crop of {size}"


def _build_tables(rows: Sequence[Row]) -> list[Table]:
    columns = [
        *map(TextColumn, _CASE_KEYS),
        IntegerColumn("image_count", "images"),
        IntervalColumn("accuracy", "accuracy_low", "accuracy_high", "accuracy % [95%]", scale=100),
        PercentColumn("top5_accuracy", "top-5 %"),
        MeasurementColumn("file_bytes", "file MiB", unit=2**20),
    ]
    notes = [f"{row['model']}: {describe_resizing(row['preprocessing'])}." for row in rows]
    title = f"Accuracy on {', '.join(dict.fromkeys(row['dataset'] for row in rows))}"
    table = Table(drop_empty_columns(columns, rows), rows, title, list(dict.fromkeys(notes)))
    return [table, *map(_build_class_table, rows)]


def _build_class_table(row: Row) -> Table:
    """List each class's accuracy, with its row of the confusion matrix if that is narrow."""
    classes, confusion = row["classes"], row["confusion"]
    class_rows = [
        {"class": name, "image_count": sum(counts), "accuracy": row["class_accuracy"][name]}
        | {f"predicted_{column}": count for column, count in enumerate(counts)}
        for name, counts in zip(classes, confusion, strict=True)
    ]
    columns = [
        TextColumn("class"),
        IntegerColumn("image_count", "images"),
        PercentColumn("accuracy", "accuracy %", decimals=1),
    ]
    if len(confusion[0]) <= _MAX_CONFUSION_COLUMNS:
        titles = [*map(str, range(len(classes))), "other"][: len(confusion[0])]
        columns += [IntegerColumn(f"predicted_{i}", title) for i, title in enumerate(titles)]
        for index, class_row in enumerate(class_rows):
            if class_row["class"] != str(index):
                class_row["class"] = f"{index}: {class_row['class']}"
        notes = ["The numbered columns count the images by predicted class."]
    else:
        notes = ["--format json has every class and the confusion matrix."]
    title = "Classes"
    if len(class_rows) > _MAX_LISTED_CLASSES:
        scored_rows = [class_row for class_row in class_rows if class_row["image_count"]]
        scored_rows.sort(key=lambda class_row: class_row["accuracy"])
        class_rows, title = scored_rows[:_MAX_LISTED_CLASSES], "Least accurate classes"
    case = ", ".join(row[key] for key in _CASE_KEYS)
    return Table(columns, class_rows, f"{title} of {case}", notes)
