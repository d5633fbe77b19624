"""Placement of a label next to each point of a scatter plot, without overlaps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from scnnbench.report.plots import canvas

FONT_SIZE = 7.5
TEXT_BRIGHTNESS = 0.72  # relative to the point's color, so that a light color is legible
MARKER_RADIUS = 6.0  # all lengths are in typographic points
PADDING = 1.5
_DISTANCES = (8, 14, 22, 32, 44, 58, 76, 100, 130)
_ANGLES = np.radians(np.arange(0, 360, 22.5))
_LEADER_FRACTIONS = np.linspace(0.05, 1, 20)  # where a leader line is tested for crossings
# The cost of a position is its distance, plus these for each line that crosses a label.
_SEGMENT_COST, _LEADER_COST = 25, 60


def label_points(
    axes: Axes,
    points: Sequence[tuple[float, float]],
    labels: Sequence[tuple[str, str]],
    segments: Sequence[tuple[tuple[float, float], tuple[float, float]]],
) -> int:
    """Label the first `len(labels)` points, and return how many labels did not fit.

    `labels` has each one's text and its point's color. A label covers no other label and no
    point, and avoids the horizontal and vertical `segments`. Call this last, because it fixes the
    figure's layout.
    """
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    scale = 72 / figure.dpi
    centers = axes.transData.transform(points) * scale
    ends = axes.transData.transform(np.reshape(segments, (-1, 2))).reshape(-1, 2, 2) * scale
    segment_boxes = np.hstack([ends.min(1), ends.max(1)])
    occupied_boxes = np.hstack([centers - MARKER_RADIUS, centers + MARKER_RADIUS])
    leader_samples = np.empty((0, 2))
    limits = np.array(axes.get_window_extent().extents) * scale
    directions = np.tile(np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]), (len(_DISTANCES), 1))
    distances = np.repeat(_DISTANCES, len(_ANGLES))
    omitted_count = 0
    for point, center, (label, color) in zip(points, centers, labels, strict=False):
        text = axes.annotate(
            canvas.truncate_label(label, 44),
            point,
            (0, 0),
            textcoords="offset points",
            size=FONT_SIZE,
            color=tuple(TEXT_BRIGHTNESS * channel for channel in to_rgb(color)),
            ha="center",
            va="center",
            in_layout=False,
        )
        half_size = np.array(text.get_window_extent().size) * scale / 2 + PADDING
        # An anchor is the point of the label's outline that faces the marker.
        anchors = center + directions * distances[:, None]
        box_centers = anchors + np.sign(directions.round(6)) * half_size
        boxes = np.hstack([box_centers - half_size, box_centers + half_size])
        leaders = center + (anchors - center)[:, None] * _LEADER_FRACTIONS[:, None]
        crossings = _count_overlaps(
            np.tile(leaders.reshape(-1, 2), 2), occupied_boxes[len(centers) :]
        )
        costs = (
            distances
            + _SEGMENT_COST * _count_overlaps(boxes, segment_boxes)
            + _LEADER_COST * (_count_overlaps(boxes, np.tile(leader_samples, 2)) > 0)
            + _LEADER_COST * crossings.reshape(len(boxes), -1).any(1)
        )
        is_inside = (boxes[:, :2] >= limits[:2]).all(1) & (boxes[:, 2:] <= limits[2:]).all(1)
        is_free = is_inside & (_count_overlaps(boxes, occupied_boxes) == 0)
        if not is_free.any():
            text.remove()
            omitted_count += 1
            continue
        best = np.where(is_free, costs, np.inf).argmin()
        text.set_position(tuple(box_centers[best] - center))
        neighbor_distances = np.linalg.norm(centers - anchors[best], axis=1)
        if distances[best] > _DISTANCES[0] or (neighbor_distances < 2 * _DISTANCES[0]).sum() > 1:
            end = axes.transData.inverted().transform(anchors[best] / scale)
            xs, ys = zip(point, end, strict=True)
            axes.plot(xs, ys, color="#777777", linewidth=0.5, zorder=1, scalex=False, scaley=False)
            leader_samples = np.vstack([leader_samples, leaders[best]])
        occupied_boxes = np.vstack([occupied_boxes, boxes[best]])
    return omitted_count


def _count_overlaps(boxes: np.ndarray, obstacles: np.ndarray) -> np.ndarray:
    """Return how many `obstacles` each box overlaps. A row is left, bottom, right and top."""
    starts_before_end = (boxes[:, None, :2] < obstacles[:, 2:]).all(2)
    ends_after_start = (boxes[:, None, 2:] > obstacles[:, :2]).all(2)
    return (starts_before_end & ends_after_start).sum(1)
