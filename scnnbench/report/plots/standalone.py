"""Figures that are returned to the caller instead of written to the report."""

import io
import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from scnnbench.report.plots.canvas import PDF_RC_PARAMS, truncate_label, use_report_style

TITLE_LINE_LENGTH = 84


class StandaloneFigure(Figure):
    """A figure that pyplot does not manage, and that a notebook displays without it."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with matplotlib.rc_context(PDF_RC_PARAMS):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def create_figure(draw: Callable[[Figure], None], title: str, caption: str) -> Figure:
    """Draw a figure in the report's style. `caption` becomes its `get_label()`."""
    with use_report_style():
        figure = StandaloneFigure(layout="constrained")
        FigureCanvasAgg(figure)
        figure.set_label(caption)
        if title:
            figure.suptitle(textwrap.fill(truncate_label(title, 200), TITLE_LINE_LENGTH), size=9)
        draw(figure)
        figure.draw_without_rendering()  # ticks take their style when they are first drawn
    return figure
