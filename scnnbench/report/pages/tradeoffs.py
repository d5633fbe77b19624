"""The page of accuracy against MACs and against latency."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap, zip_longest
from typing import Any

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, PlotBlock, TableBlock
from scnnbench.report.formatting import make_file_stem
from scnnbench.report.operating_points import (
    OperatingPoint,
    iter_latency_points,
    iter_macs_points,
    mark_pareto_front,
)
from scnnbench.report.plots.costs import IntervalValue
from scnnbench.report.plots.tradeoffs import TradeoffPoint, draw_pareto_front
from scnnbench.report.queries import group_by
from scnnbench.report.reproduction.datasets import rank_datasets
from scnnbench.report.scored_models import ScoredModel, list_scored_models
from scnnbench.tables.columns import (
    ACCURACY_COLUMN,
    MEDIAN_COLUMN,
    IntegerColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Column, Table

MAX_LABELS_IN_FINDING = 5
_MACS_COLUMN = IntegerColumn("macs", "MACs per image")
_LATENCY_COLUMNS = (
    TextColumn("engine", "backend"),
    MEDIAN_COLUMN,
    TextColumn("accuracy_from", "accuracy from"),
)
_FRONT_COLUMN = Column(
    "pareto_front", "Pareto front", lambda row: "yes" if row["pareto_front"] else ""
)
_FRONT_CAPTION = (
    "Circled points form the Pareto front. A point is excluded only if another dominates it beyond "
    "their intervals and the range of their seeds, or if it predicts one class. Error bars are 95% "
    "intervals; an accuracy's also spans its seeds."
)
_ACCURACY_SOURCE_TEXT = (
    "An fp32 timing is paired with the model's mean accuracy over seeds, as on the training page, "
    "or with its evaluated accuracy. At a lower precision, a seed without a measured accuracy gets "
    "the mean change of the other seeds. A lower precision without any is omitted."
)


def build_tradeoffs_page(catalog: Catalog) -> Page | None:
    models = list_scored_models(catalog)
    latency_blocks, findings = _build_latency_section(catalog, models)
    blocks = [*_build_macs_section(catalog, models), *latency_blocks]
    summary = "Test accuracy against MACs and against latency, with the Pareto front."
    return Page("tradeoffs", "Accuracy against cost", summary, blocks, findings) if blocks else None


def _build_macs_section(catalog: Catalog, models: Sequence[ScoredModel]) -> Iterator[Block]:
    points_by_dataset = group_by(
        iter_macs_points(catalog, models),
        lambda point: catalog.labeler.format_dataset_family(point.model.dataset),
    )
    datasets, notices = catalog.limit_items(
        rank_datasets({dataset: len(points) for dataset, points in points_by_dataset.items()}),
        "datasets, by number of models",
    )
    if datasets:
        yield Heading("Accuracy against MACs")
        yield from notices
    for dataset in datasets:
        name, points = make_file_stem("pareto-macs", dataset), points_by_dataset[dataset]
        yield Heading(dataset, 3)
        yield from _build_front_blocks(catalog, name, dataset, points)


def _build_latency_section(
    catalog: Catalog, models: Sequence[ScoredModel]
) -> tuple[list[Block], list[str]]:
    groups: dict[tuple[str, str], list[OperatingPoint]] = {}  # by dataset and conditions
    timed_points = [
        (point.profile, point) for point in iter_latency_points(catalog, models) if point.profile
    ]
    for profile, point in sorted(timed_points, key=lambda pair: pair[0].batch):
        workload = catalog.get_case_key(profile).workload_label
        conditions = f"{workload}, {catalog.labeler.format_hardware(profile)}"
        dataset = catalog.labeler.format_dataset_family(point.model.dataset)
        groups.setdefault((dataset, conditions), []).append(point)
    # Round-robin over datasets: each one's largest group precedes any one's second largest.
    keys_by_dataset = group_by(
        sorted(groups, key=lambda key: -len(groups[key])), lambda key: key[0]
    )
    datasets = rank_datasets({name: len(groups[keys[0]]) for name, keys in keys_by_dataset.items()})
    rounds = zip_longest(*(keys_by_dataset[name] for name in datasets))
    keys, notices = catalog.limit_items(
        (key for round_keys in rounds for key in round_keys if key),
        "combinations of dataset and conditions, by number of points",
    )
    if not keys:
        return [], []
    blocks: list[Block] = [Heading("Accuracy against latency"), _ACCURACY_SOURCE_TEXT, *notices]
    for section_number, key in enumerate(sorted(keys, key=lambda key: key[0]), 1):
        name = f"pareto-latency-{section_number}"
        blocks.append(Heading(": ".join(key), 3))
        blocks += _build_front_blocks(catalog, name, ": ".join(key), groups[key])
    (dataset, conditions), points = keys[0], groups[keys[0]]
    front_text = _format_front(points)
    finding = (
        f"The Pareto front of accuracy and latency on {dataset} ({conditions}), fastest first: "
        f"{front_text}."
    )
    return blocks, [finding] if len(points) > 1 and front_text else []


def _build_front_blocks(
    catalog: Catalog, name: str, title: str, points: Sequence[OperatingPoint]
) -> Iterator[Block]:
    is_timed = points[0].profile is not None
    marked_points = mark_pareto_front(points)
    if len(points) > 1 and any(is_optimal for _, is_optimal in marked_points):
        draw = partial(
            draw_pareto_front,
            x_label="median time (ms)" if is_timed else _MACS_COLUMN.title,
            points=[_build_plot_point(catalog, *pair) for pair in marked_points],
        )
        kind = f"tradeoff {'latency' if is_timed else 'macs'}"
        yield PlotBlock(name, f"{title}. {_FRONT_CAPTION}", draw, kind, title)
    rows = list(starmap(_build_row, marked_points))
    cost_columns = _LATENCY_COLUMNS if is_timed else [_MACS_COLUMN]
    columns = [TextColumn("model"), ACCURACY_COLUMN, *cost_columns, _FRONT_COLUMN]
    columns += drop_empty_columns([TextColumn("remarks")], rows)
    records = [
        item for point in points for item in (point.profile, *point.accuracy.records) if item
    ]
    yield TableBlock(name, Table(columns, rows), records)


def _build_plot_point(catalog: Catalog, point: OperatingPoint, is_optimal: bool) -> TradeoffPoint:
    record, fractions = point.model.record, (point.accuracy.value, *point.accuracy.bounds)
    return TradeoffPoint(
        label=point.model.label,
        model_name=record.model.name,
        color=catalog.get_color(record),
        variant=point.backend_label,
        cost=IntervalValue(point.cost, *point.bounds.cost),
        accuracy=IntervalValue(*(100 * fraction for fraction in fractions)),
        is_optimal=is_optimal,
    )


def _build_row(point: OperatingPoint, is_optimal: bool) -> dict[str, Any]:
    cost_values: dict[str, Any] = {"macs": point.cost}
    if profile := point.profile:
        cost_values = {
            **{key: getattr(profile, key) for key in ("median_ms", "ci_low_ms", "ci_high_ms")},
            "engine": point.backend_label,
            "accuracy_from": point.accuracy.source,
            "id": profile.id,
        }
    interval_low, interval_high = point.accuracy.interval
    return {
        "model": point.model.label,
        "test_accuracy": point.accuracy.value,
        "interval_low": interval_low,
        "interval_high": interval_high,
        **cost_values,
        "pareto_front": is_optimal,
        "remarks": point.model.exclusion_reason,
    }


def _format_front(points: Sequence[OperatingPoint]) -> str:
    labels = [point.full_label for point, is_optimal in mark_pareto_front(points) if is_optimal]
    omitted_count = len(labels) - MAX_LABELS_IN_FINDING
    suffix = f"; and {omitted_count:,} more" if omitted_count > 0 else ""
    return "; ".join(labels[:MAX_LABELS_IN_FINDING]) + suffix
