"""The page of cost and accuracy over a model's argument or over the resolution."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, PlotBlock
from scnnbench.report.formatting import make_file_stem
from scnnbench.report.labels import add_distinguishing_suffixes
from scnnbench.report.plots import canvas
from scnnbench.report.plots.costs import IntervalValue
from scnnbench.report.plots.sweeps import ACCURACY_LABEL, SweepSeries, draw_sweep
from scnnbench.report.queries import group_by
from scnnbench.report.scored_models import FULL_PRECISION, list_scored_models
from scnnbench.report.summary_rows import SummaryRow, build_summaries

RESOLUTION_AXIS = "resolution"
MAX_LINES = 12
MAX_BASELINES = 6
_CONTEXT_KEYS = ("training", "precision")


class _Sweep(NamedTuple):
    axis: str
    subject: str
    get_value: Callable[[SummaryRow], Any]
    lines: list[list[SummaryRow]]  # the rows of a line differ only in the axis's value
    line_labels: list[str]
    baselines: Sequence[SummaryRow] = ()


def build_sweeps_page(catalog: Catalog) -> Page | None:
    summary = build_summaries(catalog, list_scored_models(catalog))[0]
    sweeps = [*_iter_argument_sweeps(catalog, summary.rows), *_iter_resolution_sweeps(summary.rows)]
    if not sweeps:
        return None
    sweeps, notices = catalog.limit_items(sweeps, "sweeps")
    blocks: list[Block] = [*notices]
    for sweep in sweeps:
        title = f"{sweep.subject}, by {sweep.axis}"
        blocks += [Heading(title), _build_plot(catalog, sweep, title, summary.conditions)]
    description = "The summary's values over each swept argument, and over the resolution."
    return Page("sweeps", "Sweeps", description, blocks)


def _iter_argument_sweeps(catalog: Catalog, rows: Sequence[SummaryRow]) -> Iterator[_Sweep]:
    list_axes = catalog.labeler.list_varying_args
    for (dataset, shape), peers in group_by(
        rows, lambda row: (row.values["dataset"], row.values["input"])
    ).items():
        baselines = [
            row
            for row in peers
            if not list_axes(row.record) and row.values["precision"] in (None, FULL_PRECISION)
        ]
        for name, model_rows in group_by(peers, lambda row: row.record.model.name).items():
            subject = f"{name} at {shape}" + (f" on {dataset}" if dataset else "")
            axes = list_axes(model_rows[0].record)
            for axis in axes:
                get_value = partial(_get_argument, axis)
                fixed_keys = [f"args.{other}" for other in axes if other != axis]
                axis_rows = [row for row in model_rows if axis in row.record.model.args]
                if lines := _split_lines(axis_rows, [*fixed_keys, *_CONTEXT_KEYS], get_value):
                    labels = _label_lines(lines, [name] * len(lines), fixed_keys)
                    yield _Sweep(axis, subject, get_value, lines, labels, baselines)


def _iter_resolution_sweeps(rows: Sequence[SummaryRow]) -> Iterator[_Sweep]:
    image_rows = [row for row in rows if _parse_image_shape(row)]
    for (dataset, channels), peers in group_by(
        image_rows, lambda row: (row.values["dataset"], _parse_image_shape(row)[0])
    ).items():
        if lines := _split_lines(peers, ["model", *_CONTEXT_KEYS], _get_resolution):
            labels = _label_lines(lines, [line[0].values["model"] for line in lines], [])
            subject = f"{channels}-channel inputs" + (f" of {dataset}" if dataset else "")
            yield _Sweep(RESOLUTION_AXIS, subject, _get_resolution, lines, labels)


def _get_argument(name: str, row: SummaryRow) -> Any:
    return row.record.model.args[name]


def _parse_image_shape(row: SummaryRow) -> tuple[int, ...]:
    """Return the channels, height and width, or () for any other kind of input."""
    sizes = row.values["input"].split("×")
    return tuple(map(int, sizes)) if len(sizes) == 3 and all(map(str.isdecimal, sizes)) else ()


def _get_resolution(row: SummaryRow) -> int | str:
    _, height, width = _parse_image_shape(row)
    return height if height == width else f"{height}×{width}"


def _split_lines(
    rows: Sequence[SummaryRow], fixed_keys: Sequence[str], get_value: Callable[[SummaryRow], Any]
) -> list[list[SummaryRow]]:
    """Group `rows` by their values of `fixed_keys`, and keep the groups that span an axis."""

    def get_line_key(row: SummaryRow) -> str:
        values = row.values | {"precision": row.values["precision"] or FULL_PRECISION}
        return repr([values.get(key) for key in fixed_keys])

    groups = group_by(rows, get_line_key).values()
    return [line for line in groups if len({repr(get_value(row)) for row in line}) > 1]


def _label_lines(
    lines: Sequence[Sequence[SummaryRow]], names: Sequence[str], argument_keys: Sequence[str]
) -> list[str]:
    def format_value(key: str, row: SummaryRow) -> str:
        if key in argument_keys:
            return f"{key.removeprefix('args.')}={row.values.get(key)}"
        return row.values[key] or ""

    formatters = [partial(format_value, key) for key in (*argument_keys, *_CONTEXT_KEYS)]
    return add_distinguishing_suffixes([line[0] for line in lines], names, formatters)


def _get_metrics(row: SummaryRow) -> dict[str, IntervalValue]:
    """Return the row's values by axis label. A lower bound on the MACs is omitted."""
    values, metrics = row.values, {}
    if params := values["params"]:
        metrics["parameters"] = IntervalValue(params, params, params)
    if (macs := values["macs"]) and values["counts_complete"]:
        metrics["MACs per image"] = IntervalValue(macs, macs, macs)
    if values["median_ms"]:
        times = (values[key] for key in ("median_ms", "ci_low_ms", "ci_high_ms"))
        metrics["median time (ms)"] = IntervalValue(*times)
    if accuracy := row.accuracy:
        fractions = accuracy.value, *accuracy.bounds
        metrics[ACCURACY_LABEL] = IntervalValue(*(100 * fraction for fraction in fractions))
    return metrics


def _build_plot(catalog: Catalog, sweep: _Sweep, title: str, conditions: str) -> PlotBlock:
    lines = sweep.lines if catalog.full else sweep.lines[:MAX_LINES]
    baselines = sweep.baselines[:MAX_BASELINES]
    styles = canvas.assign_variant_styles(catalog.get_color(line[0].record) for line in lines)
    series = []
    for label, line, style in zip(sweep.line_labels, lines, styles, strict=False):
        if sweep.axis == RESOLUTION_AXIS:
            line = sorted(line, key=lambda row: prod(_parse_image_shape(row)))
        points = [(sweep.get_value(row), _get_metrics(row)) for row in line]
        series.append(SweepSeries(label, style, points))
    baseline_labels = _label_lines(
        [[row] for row in baselines], [row.values["model"] for row in baselines], []
    )
    baseline_series = [
        SweepSeries(label, {"color": catalog.get_color(row.record)}, [(None, _get_metrics(row))])
        for label, row in zip(baseline_labels, baselines, strict=True)
    ]
    rows = [*(row for line in lines for row in line), *baselines]
    is_timed = any(row.values["median_ms"] for row in rows)
    remarks = {
        "Error bars are 95% intervals; an accuracy's also spans its seeds.": True,
        f"Times are for {conditions}.": is_timed,
        "Some were measured under background load.": any(row.values["contended"] for row in rows),
        "Horizontal lines are other models, in fp32.": bool(baselines),
        "A run predicts one class: see the summary.": any(row.values["remarks"] for row in rows),
        f"The first {len(lines)} of {len(sweep.lines):,} lines.": len(lines) < len(sweep.lines),
        f"The first {MAX_BASELINES} other models.": len(baselines) < len(sweep.baselines),
    }
    caption = " ".join([f"{title}.", *(text for text, applies in remarks.items() if applies)])
    draw = partial(draw_sweep, x_label=sweep.axis, series=series, baselines=baseline_series)
    name = make_file_stem("sweep", sweep.axis, sweep.subject.replace(" ", "-").lower())
    full_title = f"{title}; {conditions}" if is_timed else title
    return PlotBlock(name, caption, draw, f"sweep {sweep.axis}", full_title)
