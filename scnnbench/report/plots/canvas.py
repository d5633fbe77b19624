"""The style, layout helpers and file output that all figures share."""

import io
import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from PIL import Image

from scnnbench.report.plots.palette import COLORS
from scnnbench.tables.table import escape_control_characters

FIGURE_WIDTH_INCHES = 7.5
MARKERS = "osD^vP<>Xph"
LINE_STYLES = ["-", ":", "-.", (0, (4, 1, 1, 1, 1, 1)), (0, (6, 1.5)), (0, (1, 3))]
PDF_RC_PARAMS: dict[Any, Any] = {"pdf.fonttype": 42}  # journals reject Type 3 fonts
_RC_PARAMS: dict[Any, Any] = {
    "figure.dpi": 130,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "lines.linewidth": 1.3,
    "lines.markersize": 5,
    "legend.frameon": False,
    **PDF_RC_PARAMS,
    "text.parse_math": False,  # a $ in a model's name is literal
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Replace the user's matplotlib settings with the report's."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def render_figure(draw: Callable[[Figure], None], pdf: bool) -> dict[str, bytes]:
    """Return the image files by extension. The user's matplotlibrc has no effect on them."""
    with use_report_style():
        figure = Figure(layout="constrained")
        canvas = FigureCanvasAgg(figure)
        draw(figure)
        canvas.draw()
        image = Image.frombytes("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba()))
        buffers = {"png": io.BytesIO()}
        # An indexed PNG is a third of the size.
        image.convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE).save(buffers["png"], "png")
        if pdf:
            buffers["pdf"] = io.BytesIO()
            figure.savefig(buffers["pdf"], format="pdf", metadata={"CreationDate": None})
    return {extension: buffer.getvalue() for extension, buffer in buffers.items()}


def create_subplots(
    figure: Figure, count: int, row_height: float = 2.9, max_columns: int = 3, **options: Any
) -> list[Axes]:
    """Size `figure` and return `count` axes in a grid. `options` go to `Figure.subplots`."""
    column_count = 2 if count == 4 and max_columns == 3 else min(count, max_columns)
    row_count = math.ceil(count / column_count)
    figure.set_size_inches(FIGURE_WIDTH_INCHES, row_count * row_height)
    grid = list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)
    for unused_axes in grid[count:]:
        unused_axes.remove()
    return grid[:count]


def truncate_label(text: str, max_length: int = 34) -> str:
    """Elide the middle of a long label, because labels usually differ at their ends."""
    text = escape_control_characters(text)
    if len(text) <= max_length:
        return text
    prefix_length = max_length // 2
    return f"{text[:prefix_length]}…{text[-(max_length - prefix_length - 1) :]}"


def wrap_label(text: str, width: int) -> str:
    """Wrap `text` to about three lines of `width` characters."""
    return textwrap.fill(truncate_label(text, 3 * width - 8), width)


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def assign_series_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return a color and marker for each distinct label."""
    return {label: get_series_style(index) for index, label in enumerate(dict.fromkeys(labels))}


def assign_variant_styles(colors: Iterable[str]) -> list[dict[str, Any]]:
    """Return a style for each of `colors`. Repeats of a color differ in marker and line style."""
    repeat_counts: Counter[str] = Counter()
    styles = []
    for color in colors:
        index = repeat_counts[color]
        marker, line_style = MARKERS[index % len(MARKERS)], LINE_STYLES[index % len(LINE_STYLES)]
        styles.append({"color": color, "marker": marker, "linestyle": line_style})
        repeat_counts[color] += 1
    return styles


def assign_markers(labels: Iterable[str]) -> dict[str, str]:
    """Return a marker for each distinct label."""
    return dict(zip(dict.fromkeys(labels), cycle(MARKERS)))


def create_marker_handles(markers: Mapping[str, str]) -> dict[str, Artist]:
    """Return a colorless legend handle for each marker that has a label."""
    style = {"linestyle": "", "color": "black", "markerfacecolor": "none"}
    return {
        label: create_legend_handle(marker=marker, **style)
        for label, marker in markers.items()
        if label
    }


def create_legend_handle(**style: Any) -> Artist:
    return Line2D([], [], **style)


def add_legend(figure: Figure, handles: dict[str, Artist]) -> None:
    """Add a legend below the axes, and increase the figure's height to fit it."""
    labels = [truncate_label(label, 60) for label in handles]
    if not labels:
        return
    widths = [len(label) + 8 for label in labels]  # in characters, including the marker
    row_count = 1 if sum(widths) <= 100 else math.ceil(len(labels) / max(1, 100 // max(widths)))
    column_count = math.ceil(len(labels) / row_count)
    figure.set_figheight(figure.get_figheight() + 0.2 * row_count + 0.1)
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=column_count)


def set_log_scale(axes: Axes, axis_name: str, values: Sequence[float], max_ticks: int = 6) -> None:
    """Make axis "x" or "y" logarithmic, with limits around `values` and at least two ticks."""
    low, high = min(values), max(values)
    margin = max((high / low) ** 0.06, 1.6 / (high / low) ** 0.5, 1.1)
    low, high = low / margin, high * margin
    axes.set(**{f"{axis_name}scale": "log", f"{axis_name}lim": (low, high)})
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks: list[float] = []
    for mantissas in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        candidates = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        finer_ticks = [tick for tick in candidates if low <= tick <= high]
        if len(finer_ticks) <= max_ticks or len(ticks) < 2:
            ticks = finer_ticks
    stride = math.ceil(len(ticks) / max_ticks) or 1
    set_ticks(getattr(axes, f"{axis_name}axis"), ticks[::stride])


def set_percentage_scale(axes: Axes, percentages: Sequence[float]) -> None:
    """Set the y limits around `percentages`, with no tick outside 0 to 100."""
    low, high = min(percentages), max(percentages)
    margin = 0.08 * (high - low) or 1
    axes.set_ylim(low - margin, high + margin)
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin)
    min_tick, max_tick = max(low - margin, 0), min(high + margin, 100)
    axes.set_yticks([tick for tick in ticks if min_tick <= round(tick, 9) <= max_tick])


def set_ticks(axis: Axis, ticks: Sequence[float]) -> None:
    """Set the major ticks, labelled with SI prefixes, and remove the minor ticks."""
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value)))
    axis.set_minor_locator(NullLocator())


def _format_tick(value: float) -> str:
    for unit, si_prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= unit and value % (unit / 10) < 1:  # 1024 is not abbreviated
            return f"{value / unit:g}{si_prefix}"
    return f"{value:g}"


def set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Make the y axis categorical, with the first label at the top."""
    axes.set_yticks(range(len(labels)), list(map(truncate_label, labels)))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
