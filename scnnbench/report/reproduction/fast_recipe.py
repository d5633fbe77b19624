"""The section on the fast recipe, and on two smaller networks compared with SCNNB."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, TableBlock
from scnnbench.report.formatting import format_count
from scnnbench.report.pages.training import SEED_STD_COLUMN, build_run_table
from scnnbench.report.queries import (
    get_image_shape,
    get_macs_per_image,
    group_by,
    has_cpu_contention,
)
from scnnbench.report.reproduction.accuracy import (
    format_accuracy_cell,
    get_published_accuracy,
    meets_target,
)
from scnnbench.report.reproduction.cost import PAPER_IMAGE_SHAPE, is_scnnb
from scnnbench.report.reproduction.runs import FAST_RECIPE, PAPER_RECIPE, PaperRuns
from scnnbench.report.reproduction.verdicts import NOT_RUN
from scnnbench.report.seed_groups import AccuracyDifference, SeedGroup
from scnnbench.results.training import TrainRecord
from scnnbench.tables.columns import (
    CASE_COLUMNS,
    MEDIAN_COLUMN,
    IntegerColumn,
    MeasurementColumn,
    PercentColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Column, Table, format_significant

DATASETS = ("mnist", "fashion-mnist")
MODELS = ("scnnb", "scnnb-gap", "lenet5")
MIN_SEEDS = 3
MAX_EPOCHS = 30
_GOAL_TEXT = (
    f"The goal is the paper's accuracy with the unchanged scnnb within {MAX_EPOCHS} epochs: after "
    f"the last epoch, as the mean of at least {MIN_SEEDS} seeds, without test-time augmentation. "
    "The paper's recipe mirrors half of the fashion-mnist test images; the fast recipe does not."
)
_GOAL_COLUMNS = (
    TextColumn("dataset"),
    PercentColumn("paper_accuracy", "paper %"),
    PercentColumn("paper_recipe_accuracy", "ours, paper's recipe %"),
    Column("test_accuracy", "ours, fast recipe %", format_accuracy_cell, numeric=True),
    IntegerColumn("epochs"),
    IntegerColumn("seeds"),
    SEED_STD_COLUMN,
    TextColumn("goal"),
    TextColumn("saving", "median training time, fast against paper's"),
)
_ALTERNATIVE_COLUMNS = (
    TextColumn("model"),
    TextColumn("dataset"),
    IntegerColumn("params", "parameters"),
    MeasurementColumn("params_ratio", "% of scnnb's", unit=0.01, digits=2),
    IntegerColumn("macs", "MACs"),
    PercentColumn("test_accuracy", "test accuracy %"),
    IntegerColumn("seeds"),
    SEED_STD_COLUMN,
    TextColumn("against_scnnb", "against scnnb (paired test)"),
)
_LATENCY_COLUMNS = (
    *map(TextColumn, ("model", "machine", "device")),
    *CASE_COLUMNS,
    MEDIAN_COLUMN,
    MeasurementColumn("ratio", "time relative to scnnb", digits=2),
    TextColumn("remarks"),
)


def build_fast_recipe_section(catalog: Catalog, runs: PaperRuns) -> tuple[list[Block], list[str]]:
    """Return the blocks and findings. Both are empty without a fast run of scnnb."""
    groups = {
        (model, dataset): group
        for dataset in DATASETS
        for model in MODELS
        if (group := runs.find_group(model, dataset, FAST_RECIPE))
    }
    if not any(model == "scnnb" for model, _ in groups):
        return [], []
    records = [run for group in groups.values() for run in group.runs]
    goal_block = _build_goal_table(catalog, runs)
    blocks: list[Block] = [
        Heading("Beyond the papers"),
        Heading("The fast recipe", 3),
        _GOAL_TEXT,
        goal_block,
        Heading("scnnb-gap and lenet5 against scnnb", 3),
        "scnnb-gap is the SCNNB paper's proposed future work. All three use the fast recipe here.",
        TableBlock("alternatives", _build_alternatives_table(groups), records),
        _build_latency_block(catalog),
        Heading("Training time with the fast recipe", 3),
        build_run_table(catalog, "fast-times", records),
    ]
    findings = [
        f"With the fast recipe, scnnb reaches {format_accuracy_cell(row)}% on {row['dataset']} in "
        f"{format_count(row['epochs'], 'epoch')} ({format_count(row['seeds'], 'seed')}); the paper "
        f"reports {row['paper_accuracy']:.2%}. Goal: {row['goal']}."
        for row in goal_block.table.rows
        if row["seeds"]
    ]
    return blocks, findings


def _build_goal_table(catalog: Catalog, runs: PaperRuns) -> TableBlock:
    rows: list[dict[str, Any]] = []
    records: list[TrainRecord] = []
    for dataset in DATASETS:
        fast_group = runs.find_group("scnnb", dataset, FAST_RECIPE)
        paper_group = runs.find_group("scnnb", dataset, PAPER_RECIPE)
        target = get_published_accuracy("scnnb", dataset)
        assert target is not None
        row = {"dataset": dataset, "paper_accuracy": target, "seeds": 0, "goal": NOT_RUN}
        if fast_group:
            row |= fast_group.compute_metrics() | {"goal": _evaluate_goal(fast_group, target)}
            records += runs.list_runs("scnnb", dataset, FAST_RECIPE)
        if fast_group and paper_group:
            row["paper_recipe_accuracy"] = paper_group.mean_accuracy
            row["saving"] = _format_speedup(catalog, runs, dataset)
            records += runs.list_runs("scnnb", dataset, PAPER_RECIPE)
        rows.append(row)
    return TableBlock("fast-recipe", Table(drop_empty_columns(_GOAL_COLUMNS, rows), rows), records)


def _evaluate_goal(group: SeedGroup, target: float) -> str:
    if len(group.runs) < MIN_SEEDS:
        return "too few seeds"
    is_met = meets_target(group.mean_accuracy, target) and group.epoch_count <= MAX_EPOCHS
    return "met" if is_met else "missed"


def _format_speedup(catalog: Catalog, runs: PaperRuns, dataset: str) -> str:
    """Compare the recipes' median training times, over uncontended runs on the same hardware."""

    def format_conditions(run: TrainRecord) -> str:
        threads = format_count(run.threads, "thread")
        return f"{catalog.labeler.format_hardware(run)}, {threads}, {run.precision}"

    def compute_median_times(recipe: str) -> dict[str, float]:
        comparable_runs = (
            run
            for run in runs.list_runs("scnnb", dataset, recipe)
            if not has_cpu_contention(run) and len(run.epochs_by_hardware) <= 1
        )
        return {
            conditions: median(run.train_seconds for run in group)
            for conditions, group in group_by(comparable_runs, format_conditions).items()
        }

    fast_times, paper_times = compute_median_times(FAST_RECIPE), compute_median_times(PAPER_RECIPE)
    for conditions in sorted(fast_times.keys() & paper_times.keys()):
        fast_s, paper_s = fast_times[conditions], paper_times[conditions]
        if fast_s > 0:
            times = f"{format_significant(fast_s)} s against {format_significant(paper_s)} s"
            return f"{times}, a factor of {format_significant(paper_s / fast_s, 2)} ({conditions})"
    return "not comparable: no uncontended runs of both on the same hardware"


def _build_alternatives_table(groups: Mapping[tuple[str, str], SeedGroup]) -> Table:
    rows = []
    for dataset in DATASETS:
        baseline = groups.get(("scnnb", dataset))
        for model in MODELS:
            row: dict[str, Any] = {"model": model, "dataset": dataset, "seeds": 0}
            group = groups.get((model, dataset))
            if group is None:
                rows.append(row | {"against_scnnb": NOT_RUN})
                continue
            row |= group.compute_metrics()
            if counts := group.first_run.counts:
                row |= {"params": counts.params, "macs": round(get_macs_per_image(group.first_run))}
            if baseline and baseline is not group:
                difference = AccuracyDifference.from_groups(group, baseline)
                suffix = "" if difference.get_sign() else " (within noise)"
                row["against_scnnb"] = f"{difference}{suffix}"
                if counts and (baseline_counts := baseline.first_run.counts):
                    row["params_ratio"] = counts.params / baseline_counts.params
            rows.append(row)
    return Table(drop_empty_columns(_ALTERNATIVE_COLUMNS, rows), rows)


def _build_latency_block(catalog: Catalog) -> Block:
    profiles = [
        profile
        for profile in catalog.latest_profiles
        if profile.model.builtin and profile.model.name in MODELS and not profile.model.weights
        if profile.mode == "inference" and get_image_shape(profile) == PAPER_IMAGE_SHAPE
    ]
    groups = group_by(profiles, lambda profile: catalog.get_case_key(profile).without_model())
    rows, records = [], []
    for _, group in sorted(groups.items()):
        baseline = next(filter(is_scnnb, group), None)
        if baseline is None or len(group) == 1:
            continue
        for profile in sorted(group, key=lambda profile: MODELS.index(profile.model.name)):
            row = catalog.summary_rows[profile.id] | catalog.build_case_row(profile)
            row["ratio"] = None if profile is baseline else profile.median_ms / baseline.median_ms
            row["remarks"] = "timed under CPU contention" if has_cpu_contention(profile) else ""
            rows.append(row)
            records.append(profile)
    if not rows:
        return "Latency relative to scnnb: not run."
    table = Table(drop_empty_columns(_LATENCY_COLUMNS, rows), rows)
    return TableBlock("alternatives-latency", table, records)
