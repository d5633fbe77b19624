"""Plots of cost and accuracy over one swept value."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scnnbench.report.plots import canvas
from scnnbench.report.plots.costs import IntervalValue, get_error_bars

ACCURACY_LABEL = "test accuracy (%)"
MIN_LOG_AXIS_RATIO = 4  # of the largest swept value to the smallest
_BASELINE_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9}


class SweepSeries(NamedTuple):
    label: str
    style: dict[str, Any]
    points: Sequence[tuple[Any, Mapping[str, IntervalValue]]]  # x, and the values by y label


def draw_sweep(
    figure: Figure, x_label: str, series: Sequence[SweepSeries], baselines: Sequence[SweepSeries]
) -> None:
    """Draw a panel for each metric of `series`. A baseline has one point, and is a level line."""
    points = [point for item in series for point in item.points]
    y_labels = list(dict.fromkeys(label for _, metrics in points for label in metrics))
    values = {str(x): x for x, _ in points}
    is_numeric = all(type(x) in (int, float) for x in values.values())
    positions = values if is_numeric else {text: index for index, text in enumerate(values)}
    for axes, y_label in zip(
        canvas.create_subplots(figure, max(len(y_labels), 1), 2.5), y_labels, strict=False
    ):
        y_values = [
            bound for item in series for bound in _draw_line(axes, item, y_label, positions)
        ]
        for baseline in baselines:
            if estimate := baseline.points[0][1].get(y_label):
                axes.axhline(estimate.value, zorder=1.5, **baseline.style, **_BASELINE_STYLE)
                y_values.append(estimate.value)
        if y_label == ACCURACY_LABEL:
            canvas.set_percentage_scale(axes, y_values)
        else:
            canvas.set_log_scale(axes, "y", y_values)
        _set_x_axis(axes, positions, is_numeric)
        axes.set(xlabel=canvas.truncate_label(x_label), ylabel=y_label)
    handles = {item.label: canvas.create_legend_handle(**item.style) for item in series}
    for baseline in baselines:
        handles[baseline.label] = canvas.create_legend_handle(**baseline.style, **_BASELINE_STYLE)
    canvas.add_legend(figure, handles)


def _draw_line(
    axes: Axes, series: SweepSeries, y_label: str, positions: Mapping[str, float]
) -> list[float]:
    """Draw the points that have the metric `y_label`, and return their values and bounds."""
    points = sorted(
        (positions[str(x)], metrics[y_label]) for x, metrics in series.points if y_label in metrics
    )
    if not points:
        return []
    xs, estimates = zip(*points, strict=True)
    # Two models at one value differ in something else, such as their source code.
    style: dict[str, Any] = series.style | ({"linestyle": ""} if len(set(xs)) < len(xs) else {})
    ys = [estimate.value for estimate in estimates]
    axes.errorbar(xs, ys, yerr=get_error_bars(estimates), elinewidth=0.8, **style)
    return [bound for estimate in estimates for bound in estimate]


def _set_x_axis(axes: Axes, positions: Mapping[str, float], is_numeric: bool) -> None:
    low, high = min(positions.values()), max(positions.values())
    if is_numeric and low > 0 and high / low >= MIN_LOG_AXIS_RATIO:
        canvas.set_log_scale(axes, "x", [low, high])
    else:
        axes.set_xlim(low - 0.08 * (high - low), high + 0.08 * (high - low))
    to_fraction = (axes.transScale + axes.transLimits).transform
    ticks: dict[float, str] = {}
    previous_fraction = -1.0
    for text, position in sorted(positions.items(), key=lambda item: item[1]):
        fraction = to_fraction((position, 1))[0]
        if not is_numeric or fraction - previous_fraction > 0.1:  # closer labels would overlap
            ticks[position], previous_fraction = canvas.truncate_label(text, 18), fraction
    is_crowded = sum(len(text) + 2 for text in ticks.values()) > 36
    rotation: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(list(ticks), list(ticks.values()), **rotation if is_crowded else {})
