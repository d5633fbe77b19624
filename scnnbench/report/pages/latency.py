"""The page of latency and throughput, with a section for each machine, device and mode."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, PlotBlock, TableBlock
from scnnbench.report.formatting import COLLAPSED_REMARK, format_count, make_file_stem
from scnnbench.report.labels import format_with_shapes
from scnnbench.report.plots.costs import IntervalValue, draw_dot_plot, draw_throughput
from scnnbench.report.queries import group_by, has_cpu_contention
from scnnbench.results.records import Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.tables.columns import (
    CASE_COLUMNS,
    MEDIAN_COLUMN,
    IntervalColumn,
    MeasurementColumn,
    PercentColumn,
    TextColumn,
    ThroughputColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Table, format_significant, format_with_interval

MAX_PLOTTED_SECTIONS = 4
MAX_FINDINGS = 3
MAX_SWEEP_PANELS = 6
MAX_SWEEP_SERIES = 10
_MODE_TITLES = {"inference": "Inference", "train": "Training step"}
_LATENCY_COLUMNS = (
    TextColumn("model"),
    TextColumn("input"),
    *CASE_COLUMNS,
    MEDIAN_COLUMN,
    MeasurementColumn("p99_ms", "p99 ms", digits=2),
    ThroughputColumn("images_per_s", "images/s"),
    MeasurementColumn("forward_ms", "forward ms", digits=2),
    MeasurementColumn("backward_ms", "backward ms", digits=2),
    MeasurementColumn("optimizer_ms", "optimizer ms", digits=2),
    MeasurementColumn("peak_memory_bytes", "peak MiB", unit=2**20, digits=2),
    MeasurementColumn("joules_per_image", "mJ/image", unit=1e-3, digits=2),
    PercentColumn("test_accuracy", "this run's test accuracy %"),
    TextColumn("remarks"),
)
_COMPARISON_COLUMNS = (
    *map(TextColumn, ("baseline", "model", "machine", "device", "mode")),
    *CASE_COLUMNS,
    IntervalColumn("ratio", "ratio_low", "ratio_high", "time relative to baseline [95%]"),
    TextColumn("verdict"),
)

Profiles = Sequence[ProfileRecord]


def build_latency_page(catalog: Catalog) -> Page | None:
    def get_section_key(profile: ProfileRecord) -> tuple[str, str, str]:
        return catalog.labeler.format_machine(profile), profile.device, profile.mode

    latest_profiles = catalog.latest_profiles
    if not latest_profiles:
        return None
    sections = group_by(latest_profiles, get_section_key)
    plotted_keys, notices = catalog.limit_items(
        sorted(sections, key=lambda key: -len(sections[key])),
        "sets of figures, one for each machine, device and mode",
        MAX_PLOTTED_SECTIONS,
    )
    blocks: list[Block] = [*notices]
    if superseded_count := len(catalog.profiles) - len(latest_profiles):
        blocks.append(
            "The tables show the latest measurement of each case. tables/records.csv also has "
            f"{format_count(superseded_count, 'earlier measurement')}."
        )
    for key, profiles in sections.items():
        machine, device, mode = key
        device_stem = make_file_stem(machine.lower(), device)
        name = f"{mode if mode in _MODE_TITLES else 'other'}-{device_stem}"
        rows = [_build_row(catalog, profile) for profile in profiles]
        blocks += [
            Heading(_format_title(catalog, profiles[0])),
            *(_build_plots(catalog, name, profiles) if key in plotted_keys else ()),
            TableBlock(name, Table(drop_empty_columns(_LATENCY_COLUMNS, rows), rows), profiles),
        ]
    blocks += _build_comparison_section(catalog)
    findings = [_format_finding(catalog, sections[key]) for key in plotted_keys[:MAX_FINDINGS]]
    if contended_count := sum(map(has_cpu_contention, latest_profiles)):
        findings.append(
            f"{contended_count:,} of {format_count(len(latest_profiles), 'timing')} had fewer free "
            "cores than threads because of background load, and may overstate the latency. The "
            "tables mark them."
        )
    summary = "Median times with 95% intervals, by backend, precision, batch size and thread count."
    return Page("latency", "Latency and throughput", summary, blocks, findings)


def _format_title(catalog: Catalog, profile: ProfileRecord) -> str:
    mode_title = _MODE_TITLES.get(profile.mode, profile.mode)
    return f"{mode_title} on {catalog.labeler.format_hardware(profile)}"


def _build_row(catalog: Catalog, profile: ProfileRecord) -> dict[str, Any]:
    run, conditions = catalog.find_source_run(profile), profile.conditions
    remark_flags = {
        COLLAPSED_REMARK: run is not None and run.is_collapsed,
        f"background load of {conditions.cores_taken:.1f} cores": has_cpu_contention(profile),
        "system allocator": conditions.allocator == "system",
        "warm-up did not stabilize": not profile.setup.settled,
        "output not checked": profile.check is None,
    }
    remarks = "; ".join(remark for remark, applies in remark_flags.items() if applies)
    case_row = catalog.build_case_row(profile)
    # `case_row` determines both the order of the first keys and their values.
    return case_row | catalog.summary_rows[profile.id] | case_row | {"remarks": remarks}


def _get_latency(profile: ProfileRecord) -> IntervalValue:
    return IntervalValue(profile.median_ms, profile.ci_low_ms, profile.ci_high_ms)


def _get_throughput(profile: ProfileRecord) -> IntervalValue:
    scale = profile.images_per_s * profile.median_ms
    low, high = scale / profile.ci_high_ms, scale / profile.ci_low_ms
    return IntervalValue(profile.images_per_s, low, high)


def _build_plots(catalog: Catalog, name: str, profiles: Profiles) -> Iterator[PlotBlock]:
    studied_profiles = [
        item for item in profiles if catalog.full or not catalog.is_fit_sample(item)
    ]
    profiles = _rank_profiles(catalog, studied_profiles or profiles)
    labeler = catalog.labeler
    weights_counts = {
        model: len(set(map(labeler.format_model_with_weights, model_profiles)))
        for model, model_profiles in group_by(profiles, labeler.format_model).items()
    }

    def format_label(record: Record) -> str:
        model = labeler.format_model(record)
        return labeler.format_model_with_weights(record) if weights_counts[model] > 1 else model

    label_list = format_with_shapes(profiles, format_label)
    labels = {profile.id: label for profile, label in zip(profiles, label_list, strict=True)}
    by_threads = group_by(profiles, lambda profile: profile.threads)
    thread_counts = by_threads if catalog.full else _sample_evenly(by_threads, 2)
    for threads in sorted(thread_counts, reverse=True):
        yield _build_latency_plot(catalog, f"{name}-threads-{threads}", by_threads[threads], labels)
    for parameter, x_label in (("batch", "batch size"), ("threads", "threads")):
        if sweeps := _collect_sweeps(catalog, profiles, labels, parameter):
            plot = _build_throughput_plot(f"{name}-by-{parameter}", x_label, sweeps)
            yield replace(
                plot, kind=f"throughput {parameter}", title=_format_title(catalog, profiles[0])
            )


def _rank_profiles(catalog: Catalog, profiles: Profiles) -> Profiles:
    """Sort by model rank, with each model's first weights before any model's second weights."""

    def get_label(profile: ProfileRecord) -> str:
        return catalog.get_case_key(profile).model

    weights_indices = {
        label: index
        for model_profiles in group_by(profiles, catalog.labeler.format_model).values()
        for index, label in enumerate(dict.fromkeys(map(get_label, model_profiles)))
    }
    return sorted(
        profiles,
        key=lambda profile: (weights_indices[get_label(profile)], catalog.get_model_rank(profile)),
    )


def _sample_evenly(values: Iterable[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced values, including the minimum and maximum."""
    values = sorted(values)
    indices = {step * (len(values) - 1) // (max_count - 1) for step in range(max_count)}
    return [values[index] for index in sorted(indices)]


def _build_latency_plot(
    catalog: Catalog, name: str, profiles: Profiles, labels: Mapping[str, str]
) -> PlotBlock:
    """`profiles` are ranked and have one thread count. `labels` are keyed by record id."""
    ranked_labels = list(dict.fromkeys(labels[profile.id] for profile in profiles))
    plotted_labels = set(ranked_labels[: catalog.max_plotted_models])
    by_batch = group_by(
        (profile for profile in profiles if labels[profile.id] in plotted_labels),
        lambda profile: profile.batch,
    )
    plotted_profiles: list[ProfileRecord] = []
    panels = {}
    for batch in _sample_evenly(by_batch, 3):
        plotted_profiles += by_batch[batch]
        by_backend = group_by(
            by_batch[batch], lambda profile: catalog.get_case_key(profile).backend_label
        )
        title = catalog.get_case_key(by_batch[batch][0]).workload_label
        panels[title, "median time (ms)"] = {
            backend: {labels[profile.id]: _get_latency(profile) for profile in by_backend[backend]}
            for backend in sorted(by_backend)
        }
    plotted_profiles.sort(key=lambda profile: (profile.batch, profile.median_ms))
    row_labels = list(dict.fromkeys(labels[profile.id] for profile in plotted_profiles))
    caption = "Median time of one call, with 95% intervals, on logarithmic axes."
    if len(plotted_profiles) < len(profiles):
        caption += (
            f" {len(plotted_profiles):,} of the {len(profiles):,} cases at this thread count."
        )
    colors = {labels[profile.id]: catalog.get_color(profile) for profile in plotted_profiles}
    draw = partial(draw_dot_plot, row_labels=row_labels, row_colors=colors, panels=panels)
    return PlotBlock(name, caption, draw, "latency", _format_title(catalog, profiles[0]))


def _collect_sweeps(
    catalog: Catalog, profiles: Profiles, labels: Mapping[str, str], parameter: str
) -> dict[tuple[str, str], dict[int, IntervalValue]]:
    """Return throughput by (model, fixed settings) and by the value of `parameter`.

    `parameter` is "batch" or "threads". A sweep needs at least two values of it.
    """

    def get_sweep_key(profile: ProfileRecord) -> tuple[str, str]:
        case = catalog.get_case_key(profile)
        fixed_setting = (
            format_count(case.threads, "thread") if parameter == "batch" else f"batch {case.batch}"
        )
        return labels[profile.id], f"{case.backend_label}, {fixed_setting}"

    return {
        key: {getattr(profile, parameter): _get_throughput(profile) for profile in sweep}
        for key, sweep in group_by(profiles, get_sweep_key).items()
        if len(sweep) > 1
    }


def _build_throughput_plot(
    name: str, x_label: str, sweeps: Mapping[tuple[str, str], dict[int, IntervalValue]]
) -> PlotBlock:
    models = list(dict.fromkeys(model for model, _ in sweeps))[:MAX_SWEEP_PANELS]
    series_labels = list(dict.fromkeys(series for model, series in sweeps if model in models))
    panels: dict[str, dict[str, dict[int, IntervalValue]]] = {}
    for model in models:
        for series in series_labels[:MAX_SWEEP_SERIES]:
            if (model, series) in sweeps:
                panels.setdefault(model, {})[series] = sweeps[model, series]
    caption = f"Throughput by {x_label}, with 95% intervals, on logarithmic axes."
    if (plotted_count := sum(map(len, panels.values()))) < len(sweeps):
        caption += f" {plotted_count} of the {len(sweeps):,} sweeps in the table."
    return PlotBlock(name, caption, partial(draw_throughput, x_label=x_label, panels=panels))


def _build_comparison_section(catalog: Catalog) -> list[Block]:
    profiles_by_id = {profile.id: profile for profile in catalog.profiles}
    rows, records = [], []
    for profile in catalog.profiles:
        comparison = profile.comparison
        if comparison and (baseline := profiles_by_id.get(comparison.baseline_id)):
            row = {"baseline": catalog.labeler.format_model_with_weights(baseline)}
            rows.append(row | catalog.build_case_row(profile) | dict(comparison))
            records += [baseline, profile]
    if not rows:
        return []
    table = Table(_COMPARISON_COLUMNS, rows)
    return [Heading("Paired comparisons"), TableBlock("comparisons", table, records)]


def _format_finding(catalog: Catalog, profiles: Profiles) -> str:
    """Describe the top-ranked model, at its smallest batch size and largest thread count."""
    get_case_key = catalog.get_case_key
    top_profile = min(
        profiles,
        key=lambda profile: (catalog.get_model_rank(profile), profile.batch, -profile.threads),
    )
    case = get_case_key(top_profile)
    model_profiles = [
        profile
        for profile in profiles
        if (get_case_key(profile).model, get_case_key(profile).input) == (case.model, case.input)
    ]
    backend_profiles = sorted(
        (
            profile
            for profile in model_profiles
            if (profile.batch, profile.threads) == (case.batch, case.threads)
        ),
        key=_get_latency,
    )
    fastest, slowest = backend_profiles[0], backend_profiles[-1]
    input_text = f" on {case.input} inputs" if case.input else ""
    text = (
        f"{_MODE_TITLES.get(case.mode, case.mode)} of {case.model}{input_text} at "
        f"{case.workload_label} takes {format_with_interval(*_get_latency(fastest))} ms with "
        f"{get_case_key(fastest).backend_label}"
    )
    if fastest.ci_high_ms < slowest.ci_low_ms:
        speedup = format_significant(slowest.median_ms / fastest.median_ms, 2)
        text += f", {speedup}× as fast as {get_case_key(slowest).backend_label}"
    peak_profile = max(model_profiles, key=_get_throughput)
    if peak_profile.batch != fastest.batch:
        peak_case = get_case_key(peak_profile)
        text += (
            f", and reaches {format_with_interval(*_get_throughput(peak_profile))} images per "
            f"second with {peak_case.backend_label} at {peak_case.workload_label}"
        )
    return f"{text} ({catalog.labeler.format_hardware(top_profile)})."
