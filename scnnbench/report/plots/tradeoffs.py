"""The plot of accuracy against cost."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.cbook import pts_to_poststep
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scnnbench.report.plots import canvas
from scnnbench.report.plots.costs import IntervalValue, get_error_bars
from scnnbench.report.plots.palette import GRAY
from scnnbench.report.plots.point_labels import label_points

MAX_LABELED_POINTS = 40


class TradeoffPoint(NamedTuple):
    label: str
    model_name: str
    color: str
    variant: str  # selects the marker
    cost: IntervalValue
    accuracy: IntervalValue  # in percent
    is_optimal: bool


def draw_pareto_front(figure: Figure, x_label: str, points: Sequence[TradeoffPoint]) -> None:
    """Draw each point with its label and its error bars, and circle the optimal ones."""
    (axes,) = canvas.create_subplots(figure, 1, 3.6 if len(points) <= 12 else 4.8)
    points = sorted(points, key=lambda point: (not point.is_optimal, point.cost.value))
    markers = canvas.assign_markers(sorted({point.variant for point in points}))
    for point in points:
        axes.errorbar(
            point.cost.value,
            point.accuracy.value,
            xerr=get_error_bars([point.cost]),
            yerr=get_error_bars([point.accuracy]),
            color=point.color,
            ecolor=(point.color, 0.45),
            elinewidth=0.9,
            marker=markers[point.variant],
        )
    centers = [(point.cost.value, point.accuracy.value) for point in points]
    xs, ys = zip(*centers[: sum(point.is_optimal for point in points)], strict=True)
    steps = pts_to_poststep(np.array(xs), np.maximum.accumulate(ys))
    axes.plot(*steps, "k--", linewidth=0.6, zorder=1)
    (front_handle,) = axes.plot(
        xs, ys, "o", color="black", markersize=10, markerfacecolor="none", markeredgewidth=0.7
    )
    canvas.set_log_scale(axes, "x", [bound for point in points for bound in point.cost], 8)
    canvas.set_percentage_scale(axes, [bound for point in points for bound in point.accuracy])
    axes.set(xlabel=x_label, ylabel="test accuracy (%)")
    handles = canvas.create_marker_handles(markers) | {"Pareto front": front_handle}
    if len(points) > MAX_LABELED_POINTS // 2:  # some points may have no label
        colors = {point.model_name: point.color for point in points if point.color != GRAY}
        handles = {name: Patch(color=color) for name, color in colors.items()} | handles
    canvas.add_legend(figure, handles)
    error_bars = [
        segment
        for (x, y), point in zip(centers, points, strict=True)
        for segment in (
            ((point.cost.low, y), (point.cost.high, y)),
            ((x, point.accuracy.low), (x, point.accuracy.high)),
        )
    ]
    segments = [*error_bars, *pairwise(zip(*steps, strict=True))]
    labels = [(point.label, point.color) for point in points[:MAX_LABELED_POINTS]]
    omitted_count = label_points(axes, centers, labels, segments) + len(points) - len(labels)
    if omitted_count:
        notice = f"{omitted_count:,} of {len(points):,} points have no label"
        figure.text(0.005, 0.005, notice, size=7, color="#555555")
