"""Plots of operation counts and times."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scnnbench.report.plots import canvas
from scnnbench.report.plots.palette import COLORS, GRAY
from scnnbench.report.plots.point_labels import label_points
from scnnbench.report.statistics import PowerLawFit
from scnnbench.tables.table import format_significant

MAX_LABELED_ROOFLINE_POINTS = 20  # beyond this, only the legend identifies them


class IntervalValue(NamedTuple):
    value: float
    low: float
    high: float


class ScatterPoint(NamedTuple):
    series: str
    label: str
    color: str
    x: float
    y: float
    variant: str = ""  # selects the marker


def draw_dot_plot(
    figure: Figure,
    row_labels: Sequence[str],
    row_colors: Mapping[str, str],
    panels: Mapping[tuple[str, str], Mapping[str, Mapping[str, IntervalValue]]],
) -> None:
    """Draw a dot with an error bar for each `panels[title, x_label][series][row_label]`."""
    markers = canvas.assign_markers(series for panel in panels.values() for series in panel)
    row_height = max(0.2 if len(row_labels) > 12 else 0.3, 0.07 * len(markers))
    height = 1.0 + len(row_labels) * row_height
    grid = canvas.create_subplots(figure, len(panels), height, sharey=True)
    row_indices = {label: index for index, label in enumerate(row_labels)}
    for axes, ((title, x_label), panel) in zip(grid, panels.items(), strict=True):
        for index, (series, estimates) in enumerate(panel.items()):
            offset = 0.6 * ((index + 0.5) / len(panel) - 0.5)  # so that equal values do not overlap
            for label, estimate in estimates.items():
                axes.errorbar(
                    estimate.value,
                    row_indices[label] + offset,
                    xerr=get_error_bars([estimate]),
                    color=row_colors[label],
                    marker=markers[series] if series else "o",
                )
        canvas.set_log_scale(axes, "x", _list_bounds(panel), 6 if len(panels) < 3 else 4)
        axes.set(title=title, xlabel=x_label)
    canvas.set_row_labels(grid[0], row_labels)
    handles = canvas.create_marker_handles(markers)
    canvas.add_legend(figure, handles)


def draw_throughput(
    figure: Figure, x_label: str, panels: Mapping[str, Mapping[str, Mapping[int, IntervalValue]]]
) -> None:
    """Draw `panels[model][series][x]`, where x is a batch size or a thread count."""
    styles = canvas.assign_series_styles(series for panel in panels.values() for series in panel)
    grid = canvas.create_subplots(figure, len(panels), 2.4 if len(panels) > 2 else 3)
    for axes, (title, panel) in zip(grid, panels.items(), strict=True):
        for series, estimates_by_x in panel.items():
            xs, estimates = zip(*sorted(estimates_by_x.items()), strict=True)
            ys = [estimate.value for estimate in estimates]
            axes.errorbar(xs, ys, yerr=get_error_bars(estimates), **styles[series])
        x_values = sorted({x for estimates_by_x in panel.values() for x in estimates_by_x})
        canvas.set_log_scale(axes, "x", x_values)
        ticks, min_tick_ratio = x_values[:1], (x_values[-1] / x_values[0]) ** 0.17
        for x in x_values:
            if x / ticks[-1] > min_tick_ratio:  # closer labels would overlap
                ticks.append(x)
        canvas.set_ticks(axes.xaxis, ticks)
        canvas.set_log_scale(axes, "y", _list_bounds(panel))
        axes.set(title=canvas.wrap_label(title, 28), xlabel=x_label, ylabel="images per second")
    handles = {series: canvas.create_legend_handle(**style) for series, style in styles.items()}
    canvas.add_legend(figure, handles)


def draw_roofline(
    figure: Figure, peak: float, bandwidths: Sequence[float], points: Sequence[ScatterPoint]
) -> None:
    """`points` are (FLOPs per byte, GFLOP/s); `peak` is in GFLOP/s and `bandwidths` in GB/s."""
    (axes,) = canvas.create_subplots(figure, 1, 3.8)
    bandwidth_range = min(bandwidths), max(bandwidths)
    max_ridge, min_ridge = (peak / bandwidth for bandwidth in bandwidth_range)
    xs = [*(point.x for point in points), min_ridge / 3, max_ridge * 3]
    vertices = np.array([min(xs) / 10, min_ridge, max_ridge, max(xs) * 10])
    lower, upper = (np.minimum(peak, vertices * bandwidth) for bandwidth in bandwidth_range)
    axes.fill_between(vertices, lower, upper, color="black", alpha=0.1, linewidth=0)
    line, _ = axes.plot(vertices, upper, "k", vertices, lower, "k")
    handles = _draw_points(axes, points)
    canvas.set_log_scale(axes, "x", xs, 8)
    canvas.set_log_scale(axes, "y", [*(point.y for point in points), peak * 1.1, peak / 4], 8)
    axes.set(xlabel="arithmetic intensity (FLOPs per byte)", ylabel="achieved GFLOP/s")
    range_text = "–".join(dict.fromkeys(format_significant(value, 2) for value in bandwidth_range))
    axes.set_title(f"peak {format_significant(peak, 2)} GFLOP/s, bandwidth {range_text} GB/s")
    canvas.add_legend(figure, handles | {"roofline": line})
    if len(points) <= MAX_LABELED_ROOFLINE_POINTS:
        labels = [(point.label, point.color) for point in points]
        peak_segment = (min_ridge, peak), (max(xs) * 10, peak)
        label_points(axes, [(point.x, point.y) for point in points], labels, [peak_segment])


def draw_layer_percentages(
    figure: Figure, layer_names: Sequence[str], percentages: Mapping[str, Sequence[float]]
) -> None:
    """Draw a group of bars for each layer, from `percentages[series][layer index]`."""
    (axes,) = canvas.create_subplots(figure, 1, 0.7 + 0.33 * len(layer_names))
    bar_height = 0.8 / len(percentages)
    handles: dict[str, Artist] = {}
    for index, (series, values) in enumerate(percentages.items()):
        positions = np.arange(len(layer_names)) + bar_height * (index + 0.5) - 0.4
        axes.barh(positions, values, bar_height, color=COLORS[index])
        handles[series] = Patch(color=COLORS[index])
    canvas.set_row_labels(axes, layer_names)
    axes.grid(axis="y", visible=False)
    axes.set_xlabel("% of the model's total")
    canvas.add_legend(figure, handles)


def draw_latency_fits(
    figure: Figure,
    times: Sequence[float],
    panels: Mapping[str, tuple[Sequence[float], PowerLawFit]],
) -> None:
    """Draw `times` against each predictor, from `panels[x_label] = (values, fit)`."""
    grid = canvas.create_subplots(figure, len(panels), 2.8, sharey=True)
    style = canvas.get_series_style(0)
    for axes, (x_label, (values, fit)) in zip(grid, panels.items(), strict=True):
        axes.plot(values, times, linestyle="", markersize=3.5, alpha=0.8, **style)
        x_range = np.array([min(values), max(values)], float)
        axes.plot(x_range, fit.scale * x_range**fit.slope, color=COLORS[1])
        canvas.set_log_scale(axes, "x", values, 4)
        axes.set(xlabel=x_label, title=f"R² {fit.r_squared:.2f}, error {fit.median_error:.2f}×")
    canvas.set_log_scale(grid[0], "y", times)
    grid[0].set_ylabel("measured median (ms)")


def get_error_bars(estimates: Iterable[IntervalValue]) -> np.ndarray:
    """Return the `xerr` or `yerr` argument of `Axes.errorbar`."""
    return np.abs([[value - low, high - value] for value, low, high in estimates]).T


def _list_bounds(panel: Mapping[str, Mapping[Any, IntervalValue]]) -> list[float]:
    return [bound for series in panel.values() for triple in series.values() for bound in triple]


def _draw_points(axes: Axes, points: Sequence[ScatterPoint]) -> dict[str, Artist]:
    """Draw a scatter plot and return its legend handles. Gray series share one handle."""
    markers = canvas.assign_markers(sorted({point.variant for point in points}))
    groups: dict[tuple[str, str, str], list[ScatterPoint]] = {}
    for point in points:
        series = "others" if point.color == GRAY else point.series
        groups.setdefault((series, point.color, point.variant), []).append(point)
    handles: dict[str, Artist] = {}
    for (series, color, variant), group in groups.items():
        xs, ys = [point.x for point in group], [point.y for point in group]
        zorder = 1.5 if color == GRAY else 2
        axes.plot(xs, ys, ls="", alpha=0.85, color=color, marker=markers[variant], zorder=zorder)
        handles[series] = Patch(color=color)
    return handles | canvas.create_marker_handles(markers)
