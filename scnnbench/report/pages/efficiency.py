"""The page of roofline plots, per-layer times and latency predictors."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, PlotBlock, TableBlock
from scnnbench.report.formatting import format_count, make_file_stem
from scnnbench.report.pages.predictors import build_predictor_section
from scnnbench.report.plots.costs import ScatterPoint, draw_layer_percentages, draw_roofline
from scnnbench.report.queries import group_by
from scnnbench.results.timing import ProfileRecord
from scnnbench.tables.columns import (
    CASE_COLUMNS,
    CONV_MACS_TITLE,
    IntegerColumn,
    MeasurementColumn,
    PercentColumn,
    TextColumn,
)
from scnnbench.tables.table import Table

MAX_PLOTTED_LAYERS = 24
_ROOFLINE_COLUMNS = (
    *map(TextColumn, ("machine", "device", "mode", "model", "input")),
    *CASE_COLUMNS,
    MeasurementColumn("achieved_flops_per_s", "GFLOP/s", unit=1e9, digits=2),
    MeasurementColumn("peak_flops_per_s", "peak GFLOP/s", unit=1e9, digits=2),
    MeasurementColumn("share", "% of the roofline", unit=0.01, digits=2),
    TextColumn("bound", "bound by"),
)
_LAYER_COLUMNS = (
    TextColumn("name", "layer"),
    TextColumn("kind"),
    MeasurementColumn("median_ms", "ms", digits=2),
    PercentColumn("time_share", "% of time", 0),
    IntegerColumn("conv_macs", CONV_MACS_TITLE),
    IntegerColumn("macs", "MACs"),
    PercentColumn("macs_share", "% of MACs", 0),
)
_LAYER_SERIES = {"measured time": "time_share", CONV_MACS_TITLE: "eq3_share", "MACs": "macs_share"}


def build_efficiency_page(catalog: Catalog) -> Page | None:
    layer_profiles = catalog.select_latest(
        profile for profile in catalog.profiles if profile.layers_share
    )
    layer_profiles.sort(key=catalog.get_model_rank)
    predictor_blocks, findings = build_predictor_section(catalog)
    blocks = [
        *_build_roofline_section(catalog),
        *_build_layer_section(catalog, layer_profiles),
        *predictor_blocks,
    ]
    if not blocks:
        return None
    if layer_profiles:
        findings.insert(0, _format_layer_finding(catalog, layer_profiles[0]))
    summary = "Achieved FLOP/s against the hardware's limits, and the time of each layer."
    return Page("efficiency", "Efficiency", summary, blocks, findings)


def _build_roofline_section(catalog: Catalog) -> Iterator[Block]:
    def get_roofline_key(profile: ProfileRecord) -> tuple:
        """Profiles share a plot only if they share one measurement of the peak."""
        case, peak = catalog.get_case_key(profile), _get_hardware_limits(profile)[0]
        return case.machine, case.device, case.precision, case.threads, peak

    profiles = [profile for profile in catalog.latest_profiles if profile.roofline]
    if not profiles:
        return
    yield Heading("Roofline")
    groups = sorted(
        group_by(profiles, get_roofline_key).values(),
        key=lambda group: (sum(map(catalog.is_fit_sample, group)) - len(group), -len(group)),
    )
    groups, notices = catalog.limit_items(groups, "roofline plots")
    yield from notices
    for plot_number, group in enumerate(groups, 1):
        peaks, bandwidths = zip(*map(_get_hardware_limits, group), strict=True)
        points = _list_roofline_points(catalog, group)
        if points and min(peaks + bandwidths) > 0:
            title = (
                f"{group[0].precision} with {format_count(group[0].threads, 'thread')} on "
                f"{catalog.labeler.format_hardware(group[0])}"
            )
            caption = (
                f"{title}, one point per batch size. The peak and bandwidth are measured. "
                "Bandwidth depends on a case's working set, and the band spans the values used."
            )
            draw = partial(draw_roofline, peak=peaks[0], bandwidths=bandwidths, points=points)
            yield PlotBlock(f"roofline-{plot_number}", caption, draw, "roofline", title)
    rows = [
        catalog.build_case_row(profile) | dict(roofline) | {"bound": roofline.attained_bound}
        for profile in profiles
        if (roofline := profile.roofline)
    ]
    yield TableBlock("roofline", Table(_ROOFLINE_COLUMNS, rows), profiles)


def _get_hardware_limits(profile: ProfileRecord) -> tuple[float, float]:
    """Return the peak in GFLOP/s and the bandwidth in GB/s."""
    assert profile.roofline is not None
    return profile.roofline.peak_flops_per_s / 1e9, profile.roofline.bandwidth_bytes_per_s / 1e9


def _list_roofline_points(
    catalog: Catalog, profiles: Sequence[ProfileRecord]
) -> list[ScatterPoint]:
    points = []
    for profile in sorted(profiles, key=catalog.get_model_rank):
        if (roofline := profile.roofline) is None:
            continue
        if min(roofline.flops, roofline.bytes_moved, roofline.achieved_flops_per_s) > 0:
            points.append(
                ScatterPoint(
                    series=profile.model.name,
                    label=catalog.labeler.format_model(profile),
                    color=catalog.get_color(profile),
                    x=roofline.flops / roofline.bytes_moved,
                    y=roofline.achieved_flops_per_s / 1e9,
                    variant=profile.backend + (", training" if profile.mode == "train" else ""),
                )
            )
    return points


def _build_layer_section(catalog: Catalog, profiles: Sequence[ProfileRecord]) -> Iterator[Block]:
    if not profiles:
        return
    profiles, notices = catalog.limit_items(profiles, "per-layer profiles")
    yield Heading("Time by layer")
    yield from notices
    for profile in profiles:
        case, rows = catalog.get_case_key(profile), _build_layer_rows(profile)
        id_suffix = profile.id.rpartition("-")[2]
        name = make_file_stem("time-by-layer", case.model, profile.backend, id_suffix)
        caption = f"Input {case.input}, on {catalog.labeler.format_hardware(profile)}."
        note = f"The layer times sum to {profile.layers_share:.0%} of the model's time."
        title = f"{case.model}: {case.backend_label}, {case.workload_label}"
        yield Heading(title, 3)
        yield _build_layer_plot(name, rows, caption, title)
        yield TableBlock(name, Table(_LAYER_COLUMNS, rows, notes=[note]), [profile])


def _build_layer_rows(profile: ProfileRecord) -> list[dict[str, Any]]:
    rows = [dict(layer) for layer in profile.layers]
    counts = profile.counts
    # Divide counts by the model's totals, so that an unmatched layer does not inflate the others.
    for key, fraction_key, model_total in (
        ("median_ms", "time_share", None),
        ("conv_macs", "eq3_share", counts.conv_macs if counts else None),
        ("macs", "macs_share", counts.macs if counts else None),
    ):
        total = model_total or sum(row[key] or 0 for row in rows)
        for row in rows:
            row[fraction_key] = row[key] / total if total and row[key] is not None else None
    return rows


def _build_layer_plot(name: str, rows: list[dict[str, Any]], caption: str, title: str) -> PlotBlock:
    indices_by_time = sorted(range(len(rows)), key=lambda index: -rows[index]["median_ms"])
    plotted_rows = [rows[index] for index in sorted(indices_by_time[:MAX_PLOTTED_LAYERS])]
    if len(plotted_rows) < len(rows):
        caption += f" The {len(plotted_rows)} slowest of {len(rows):,} layers."
    percentages = {
        series: [100 * (row[key] or 0) for row in plotted_rows]
        for series, key in _LAYER_SERIES.items()
    }
    layer_names = [row["name"] for row in plotted_rows]
    draw = partial(draw_layer_percentages, layer_names=layer_names, percentages=percentages)
    return PlotBlock(name, caption, draw, "layers", title)


def _format_layer_finding(catalog: Catalog, profile: ProfileRecord) -> str:
    case, rows = catalog.get_case_key(profile), _build_layer_rows(profile)
    slowest_row = max(rows, key=lambda row: row["median_ms"])
    non_conv_fraction = sum(row["time_share"] for row in rows if row["kind"] != "conv")
    return (
        f"In {case.model} ({case.backend_label}, {case.workload_label}, machine {case.machine}), "
        f"the slowest layer is {slowest_row['name']}, with {slowest_row['time_share']:.0%} of the "
        f"time. Layers other than convolutions, which {CONV_MACS_TITLE} exclude, take "
        f"{non_conv_fraction:.0%}."
    )
