"""The section that fits measured latency to conv MACs, MACs and the roofline bound."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from scnnbench.report.catalog import MIN_FIT_MODEL_COUNT, Catalog
from scnnbench.report.document import Block, Heading, PlotBlock, TableBlock
from scnnbench.report.plots.costs import draw_latency_fits
from scnnbench.report.queries import get_counts, group_by, has_cpu_contention
from scnnbench.report.statistics import PowerLawFit, fit_power_law
from scnnbench.results.timing import ProfileRecord
from scnnbench.tables.columns import (
    CASE_COLUMNS,
    CONV_MACS_TITLE,
    IntegerColumn,
    NumberColumn,
    TextColumn,
)
from scnnbench.tables.table import Table

SECTION_TITLE = "How well counts predict latency"
PREDICTOR_COLUMNS = (
    *map(TextColumn, ("machine", "device", "mode")),
    *CASE_COLUMNS,
    IntegerColumn("models"),
    TextColumn("predictor"),
    NumberColumn("rank_correlation", "Spearman's ρ", "{:.2f}".format),
    NumberColumn("r_squared", "R²", "{:.2f}".format),
    NumberColumn("slope", "slope", "{:.2f}".format),
    NumberColumn("median_error", "median error", "{:.2f}×".format),
    NumberColumn("p90_error", "90th percentile", "{:.1f}×".format),
)
_AXIS_LABELS = {"roofline": "roofline lower bound (ms)"}
_METHOD_TEXT = (
    "Each fit is a linear regression of log time on the log of the predictor. Errors are "
    "leave-one-out prediction errors, as factors. A slope of 1 means that time is proportional to "
    "the predictor. Models without a convolution, or with an uncounted operator, are excluded."
)


def build_predictor_section(catalog: Catalog) -> tuple[list[Block], list[str]]:
    """Return the blocks and findings. Both are empty unless MIN_FIT_MODEL_COUNT models were
    timed under the same conditions."""
    groups = group_by(
        filter(_has_usable_counts, catalog.latest_profiles),
        lambda profile: catalog.get_case_key(profile)._replace(model="", input=""),
    )
    plots: list[PlotBlock] = []
    rows, records, findings = [], [], []
    for case, group in sorted(groups.items()):
        # An architecture is one data point, whatever its name or weights.
        by_architecture = {
            (profile.model.digest, catalog.get_case_key(profile).input): profile
            for profile in group
        }
        profiles = list(by_architecture.values())
        if len(profiles) < MIN_FIT_MODEL_COUNT or not (fits := _fit_predictors(profiles)):
            continue
        records += profiles
        case_row = {key: value for key, value in case._asdict().items() if value != ""}
        rows += [
            case_row | {"models": len(profiles), "predictor": name} | asdict(fit)
            for name, (_, fit) in fits.items()
        ]
        hardware = catalog.labeler.format_hardware(profiles[0])
        conditions = f"{case.mode}, {case.backend_label}, {case.workload_label}, {hardware}"
        if contended_count := sum(map(has_cpu_contention, profiles)):
            conditions += f"; {contended_count} timed under CPU contention"
        draw = partial(
            draw_latency_fits,
            times=[profile.median_ms for profile in profiles],
            panels={_AXIS_LABELS.get(name, name): panel for name, panel in fits.items()},
        )
        caption = f"{len(profiles)} models: {conditions}."
        plots.append(PlotBlock(f"predictors-{len(plots) + 1}", caption, draw))
        errors = ", ".join(f"{name} {fit.median_error:.2f}×" for name, (_, fit) in fits.items())
        findings.append(
            f"As predictors of latency over {len(profiles)} models, the median errors are: "
            f"{errors} ({conditions})."
        )
    if not rows:
        return [], []
    plots, notices = catalog.limit_items(plots, "figures")
    table_block = TableBlock("predictors", Table(PREDICTOR_COLUMNS, rows), records)
    return [Heading(SECTION_TITLE), _METHOD_TEXT, table_block, *plots, *notices], findings[:1]


def _has_usable_counts(profile: ProfileRecord) -> bool:
    counts = profile.counts
    return counts is not None and counts.is_complete and min(counts.conv_macs, counts.macs) > 0


def _fit_predictors(
    profiles: Sequence[ProfileRecord],
) -> dict[str, tuple[list[float], PowerLawFit]]:
    """Return the values and fit of each predictor that all `profiles` have."""
    predictors: dict[str, list[float]] = {
        CONV_MACS_TITLE: [get_counts(profile).conv_macs for profile in profiles],
        "MACs": [get_counts(profile).macs for profile in profiles],
        "roofline": [profile.roofline.floor_ms if profile.roofline else 0 for profile in profiles],
    }
    times = [profile.median_ms for profile in profiles]
    return {
        name: (values, fit)
        for name, values in predictors.items()
        if min(values) > 0 and (fit := fit_power_law(values, times))
    }
