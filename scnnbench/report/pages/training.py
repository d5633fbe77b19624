"""The page of test accuracy, training curves, confusion matrices and training times."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, PlotBlock, TableBlock
from scnnbench.report.formatting import (
    COLLAPSED_REMARK,
    format_changed_settings,
    format_count,
    make_file_stem,
)
from scnnbench.report.pages.confusion import build_confusion_blocks
from scnnbench.report.plots.training import (
    CURVES_CAPTION,
    CurvePanel,
    draw_curves,
)
from scnnbench.report.queries import group_by, has_cpu_contention
from scnnbench.report.reproduction.datasets import rank_datasets
from scnnbench.report.seed_groups import AccuracyDifference, SeedGroup
from scnnbench.results.training import TrainRecord
from scnnbench.tables.columns import (
    ACCURACY_COLUMN,
    IntegerColumn,
    MeasurementColumn,
    PercentColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Table, format_with_interval

MAX_PLOTTED_CURVES = 10
SEED_STD_COLUMN = PercentColumn("seed_sd", "seed s.d., points")
_GROUP_COLUMNS = (
    *map(TextColumn, ("model", "recipe", "changed", "precision")),
    IntegerColumn("epochs"),
    IntegerColumn("seeds"),
    ACCURACY_COLUMN,
    SEED_STD_COLUMN,
    TextColumn("machines"),
    TextColumn("remarks"),
)
_GROUP_NOTE = (
    "Mean test accuracy over seeds after the last epoch, with the test set's sampling interval. If "
    "a seed was run more than once, only its first run counts."
)
_RUN_COLUMNS = (
    *map(TextColumn, ("model", "dataset", "recipe", "changed")),
    IntegerColumn("seed"),
    IntegerColumn("epochs"),
    PercentColumn("test_accuracy", "test accuracy %"),
    MeasurementColumn("train_seconds", "training s"),
    TextColumn("hardware"),
    IntegerColumn("threads"),
    TextColumn("precision"),
    TextColumn("remarks"),
)
_RUN_NOTE = "Training time includes shuffling and augmentation, and excludes evaluation."


def build_training_page(catalog: Catalog) -> Page | None:
    if not catalog.runs:
        return None
    groups_by_dataset = group_by(
        catalog.seed_groups, lambda group: catalog.labeler.format_dataset(group.first_run.dataset)
    )
    plotted_datasets, notices = catalog.limit_items(
        rank_datasets({name: len(groups) for name, groups in groups_by_dataset.items()}),
        "datasets' figures",
    )
    blocks: list[Block] = [*notices]
    for name, groups in groups_by_dataset.items():
        groups.sort(key=lambda group: -group.mean_accuracy)
        dataset = groups[0].first_run.dataset
        rows = [_build_group_row(catalog, group) for group in groups]
        table = Table(drop_empty_columns(_GROUP_COLUMNS, rows), rows, notes=[_GROUP_NOTE])
        runs = [run for group in groups for run in group.runs]
        blocks += [
            Heading(name),
            f"{dataset.train_size:,} training and {dataset.test_size:,} test images in "
            f"{len(dataset.classes):,} classes. {' '.join(dataset.notes)}".strip(),
            TableBlock(make_file_stem("accuracy", name), table, runs),
        ]
        if name in plotted_datasets:
            blocks.append(_build_curves_plot(catalog, name, groups))
            for group in groups if catalog.full else groups[:1]:
                stem = make_file_stem("confusion", name, group.label)
                title = f"{group.label} on {name}, seed {group.first_run.seed}"
                blocks += build_confusion_blocks(stem, title, group.first_run)
            if not catalog.full and len(groups) > 1:
                blocks.append("--full shows the confusion matrix of every model.")
    blocks += [Heading("All runs"), build_run_table(catalog, "runs", catalog.runs)]
    findings = [_format_finding(name, groups_by_dataset[name]) for name in plotted_datasets]
    if collapsed_count := sum(run.is_collapsed for run in catalog.runs):
        findings.append(
            f"In {collapsed_count:,} of {format_count(len(catalog.runs), 'run')} the model "
            f"{COLLAPSED_REMARK} for every test image. The tables mark these runs, and the Pareto "
            "fronts exclude them."
        )
    summary = "Test accuracy, training curves, confusion matrices and the time of each run."
    return Page("training", "Training", summary, blocks, findings)


def build_run_table(catalog: Catalog, name: str, runs: Sequence[TrainRecord]) -> TableBlock:
    """Return a table with the accuracy, training time and hardware of each run."""
    rows = [
        catalog.summary_rows[run.id]
        | {
            "model": catalog.labeler.format_model_with_weights(run),
            "dataset": catalog.labeler.format_dataset(run.dataset),
            "hardware": _format_run_hardware(catalog, run),
            "cores_taken": run.cores_taken,
            "remarks": _format_run_remarks(run),
        }
        for run in runs
    ]
    rows.sort(key=lambda row: [row[key] for key in ("dataset", "model", "recipe", "seed")])
    table = Table(drop_empty_columns(_RUN_COLUMNS, rows), rows, notes=[_RUN_NOTE])
    return TableBlock(name, table, runs)


def _build_group_row(catalog: Catalog, group: SeedGroup) -> dict[str, Any]:
    run = group.first_run
    return {
        "model": catalog.labeler.format_model_with_weights(run),
        "dataset": catalog.labeler.format_dataset(run.dataset),
        "recipe": run.recipe,
        "changed": format_changed_settings(run),
        "precision": run.precision,
        **group.compute_metrics(),
        "machines": ", ".join(sorted(set(map(catalog.labeler.format_machine, group.runs)))),
        "remarks": group.collapse_remark,
    }


def _format_run_hardware(catalog: Catalog, run: TrainRecord) -> str:
    if len(run.epochs_by_hardware) <= 1:
        return catalog.labeler.format_hardware(run)
    segments = (
        f"{format_count(epoch_count, 'epoch')} on {hardware}"
        for hardware, epoch_count in run.epochs_by_hardware.items()
    )
    return f"resumed: {'; '.join(segments)}"


def _format_run_remarks(run: TrainRecord) -> str:
    remarks = [COLLAPSED_REMARK] if run.is_collapsed else []
    if has_cpu_contention(run):
        free_cores = max(run.machine.cores - run.cores_taken, 0)
        threads = format_count(run.threads, "thread")
        remarks.append(f"CPU contention: {free_cores:.1f} free cores for {threads}")
    return "; ".join(remarks)


def _build_curves_plot(catalog: Catalog, dataset: str, groups: Sequence[SeedGroup]) -> PlotBlock:
    plotted_groups = groups[:MAX_PLOTTED_CURVES]
    # Runs share an x axis only if their epoch counts are within a factor of 3.
    buckets = group_by(plotted_groups, lambda group: math.ceil(math.log(group.epoch_count, 3)))
    panels = [
        CurvePanel(
            title="",
            y_label=y_label,
            series={group.label: group.get_curves(metric) for group in buckets[bucket]},
            is_accuracy=metric == "test_accuracy",
        )
        for bucket in sorted(buckets)
        for metric, y_label in (
            ("test_accuracy", "test accuracy (%)"),
            ("train_loss", "training loss"),
        )
    ]
    colors = {group.label: catalog.get_color(group.first_run) for group in plotted_groups}
    row_height = 3.1 if len(buckets) == 1 else 2.4
    draw = partial(draw_curves, panels=panels, row_height=row_height, colors=colors)
    caption = f"Training on {dataset}. {CURVES_CAPTION}"
    if len(plotted_groups) < len(groups):
        caption += f" The first {len(plotted_groups)} of the table's {len(groups):,} rows."
    return PlotBlock(make_file_stem("curves", dataset), caption, draw, "curves", dataset)


def _format_finding(dataset: str, groups: Sequence[SeedGroup]) -> str:
    """`groups` are sorted by descending accuracy."""
    best = groups[0]
    percentages = (100 * value for value in (best.mean_accuracy, *best.accuracy_interval))
    accuracy = format_with_interval(*percentages)
    details = f"{format_count(best.epoch_count, 'epoch')}, {format_count(len(best.runs), 'seed')}"
    if best.collapse_remark:
        details += f"; {best.collapse_remark}"
    text = f"On {dataset}, {best.label} reaches {accuracy}% test accuracy ({details})"
    if len(groups) == 1:
        return f"{text}."
    text += f", the highest of {len(groups):,}."
    second_best = groups[1]
    # A paired test needs identical test images, and `flip_test` mirrors some of them.
    if len({bool(group.first_run.settings.get("flip_test")) for group in groups[:2]}) > 1:
        return text
    difference = AccuracyDifference.from_groups(best, second_best)
    verdict = "significant in a paired test" if difference.get_sign() else "within noise"
    return f"{text} The difference from {second_best.label} is {verdict} ({difference})."
