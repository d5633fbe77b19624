"""Training curves and confusion matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scnnbench.report.plots import canvas

MAX_LABELED_CLASSES = 30  # class names on the axes of a confusion matrix
MAX_ANNOTATED_CLASSES = 12  # counts in its cells
CURVES_CAPTION = (
    "Each line is the mean over seeds, and its band spans the minimum and maximum. The first "
    "epochs of a long run may be outside the axis range."
)


@dataclass(frozen=True)
class CurvePanel:
    title: str
    y_label: str
    series: Mapping[str, Sequence[Sequence[float]]]  # [label][seed][epoch]
    is_accuracy: bool = True
    reference_values: Mapping[str, float] = field(default_factory=dict)  # dashed lines, by series


def draw_curves(
    figure: Figure,
    panels: Sequence[CurvePanel],
    row_height: float = 3.1,
    share_y: bool = False,
    reference_label: str = "reference",
    colors: Mapping[str, str] | None = None,
) -> None:
    """Draw each series' mean over seeds as a line, and its range as a band.

    With `share_y`, the panels of a column have the same y limits. `colors` has each series'
    color, if the series are models.
    """
    styles = canvas.assign_series_styles(series for panel in panels for series in panel.series)
    if colors:
        styles = dict(zip(colors, canvas.assign_variant_styles(colors.values()), strict=True))
    grid = canvas.create_subplots(figure, len(panels), row_height, max_columns=2)
    for axes, panel in zip(grid, panels, strict=True):
        scale = 100 if panel.is_accuracy else 1
        arrays = []
        for series, curves in panel.series.items():
            values, color = scale * np.array(curves), styles[series]["color"]
            epochs = np.arange(1, values.shape[1] + 1)
            style: dict[str, Any] = styles[series] | ({} if len(epochs) <= 15 else {"marker": ""})
            axes.plot(epochs, values.mean(0), ms=3.5, lw=1, **style)
            if len(curves) > 1:
                band = values.min(0), values.max(0)
                axes.fill_between(epochs, *band, color=color, alpha=0.2, linewidth=0)
            if series in panel.reference_values:
                reference_value = scale * panel.reference_values[series]
                axes.axhline(reference_value, color=color, linestyle="--", linewidth=0.9)
            arrays.append(values)
        _fit_y_limits(axes, arrays, panel)
        low, high = axes.get_ylim()
        margin = (high - low) / 30
        axes.set_ylim(max(low, -margin), min(high, 100 + margin) if panel.is_accuracy else high)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.set(title=panel.title, xlabel="epoch", ylabel=panel.y_label)
    for column in (grid[::2], grid[1::2]) if share_y else ():
        limits = [limit for axes in column for limit in axes.get_ylim()]
        for axes in column:
            axes.set_ylim(min(limits), max(limits))
    handles = {
        series: canvas.create_legend_handle(**style, ms=3.5) for series, style in styles.items()
    }
    if any(panel.reference_values for panel in panels):
        handles[reference_label] = canvas.create_legend_handle(color="black", ls="--", lw=0.9)
    canvas.add_legend(figure, handles)


def _fit_y_limits(axes: Axes, arrays: Sequence[np.ndarray], panel: CurvePanel) -> None:
    """Exclude the first epochs of long runs from the y range, which they would dominate."""
    visible = [values[:, 1 + values.shape[1] // 100 :] for values in arrays if values.shape[1] > 20]
    if not visible:
        return
    visible += [values for values in arrays if values.shape[1] <= 20]
    references = [100 * value for value in panel.reference_values.values()]
    low = min([values.min() for values in visible] + references)
    high = max([values.max() for values in visible] + references)
    margin = 0.08 * (high - low) or 0.1
    axes.set_ylim(low - margin, high + margin)


def draw_confusion_matrix(figure: Figure, classes: Sequence[str], counts: np.ndarray) -> None:
    """Draw `counts[true, predicted]`. The diagonal is masked, as it would dominate the colors.

    `classes` names the columns. The rows may lack the last of them.
    """
    has_labels = len(classes) <= MAX_LABELED_CLASSES
    labels = [canvas.truncate_label(name, 18) for name in classes]
    max_label_length = max(map(len, labels)) if has_labels else 3
    size_inches = min(2.2 + 0.25 * len(classes), 6) + 0.05 * max_label_length
    figure.set_size_inches(size_inches + 1, size_inches)
    axes = figure.subplots()
    percentages = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    errors = np.ma.masked_array(percentages, np.eye(len(counts), len(classes), dtype=bool))
    max_error = float(errors.filled(0).max()) or 1
    axes.set_facecolor("#e4e4e4")
    # An equal aspect ratio is applied after the layout, and would clip the color bar.
    image = axes.imshow(
        errors, "Blues", vmin=0, vmax=max_error, interpolation="nearest", aspect="auto"
    )
    figure.colorbar(image, shrink=0.7, label="errors (% of the true class)")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.grid(visible=False)
    if has_labels:
        axes.set_xticks(range(len(classes)), labels)
        for label in axes.get_xticklabels() if max_label_length > 2 else ():
            label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
        axes.set_yticks(range(len(counts)), labels[: len(counts)])
    if len(classes) <= MAX_ANNOTATED_CLASSES:
        for row, column in zip(*counts.nonzero(), strict=True):
            is_dark = row != column and percentages[row, column] > 0.6 * max_error
            axes.text(
                column,
                row,
                str(counts[row, column]),
                ha="center",
                va="center",
                size=7,
                color="white" if is_dark else "black",
                in_layout=False,
            )
