"""Results go to standard output; progress and warnings go to standard error."""

import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from scnnbench.tables.table import (
    Row,
    Table,
    escape_control_characters,
    to_csv,
    to_latex,
    to_markdown,
)

if TYPE_CHECKING:
    from rich.progress import Progress

COLUMN_GAP = 2
MIN_TEXT_WIDTH = 8


def print_results(output_format: str, rows: Sequence[Row], tables: Sequence[Table]) -> None:
    """Print `rows` as JSON or CSV, or print `tables` in any other `output_format`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack × or a model's name
        sys.stdout.reconfigure(errors="backslashreplace")
    if output_format == "json":
        import json

        print(json.dumps(rows, indent=2, allow_nan=False))
    elif output_format == "csv":
        print(to_csv(rows), end="")
    elif output_format == "table":
        for table in tables:
            print_table(table)
    else:
        render_table = to_markdown if output_format == "markdown" else to_latex
        print("\n".join(map(render_table, tables)), end="")


def print_table(table: Table) -> None:
    """Print `table`, wrapped to the terminal's width."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable

    console = Console(markup=False, highlight=False, emoji=False)
    cells = [list(map(escape_control_characters, row)) for row in table.format_cells()]
    widths = _compute_column_widths(table, cells, console.width)
    console.width = max(console.width, _compute_table_width(widths))
    rich_table = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for column, width in zip(table.columns, widths, strict=True):
        justify: Literal["left", "right"] = "right" if column.numeric else "left"
        rich_table.add_column(
            escape_control_characters(column.title), justify=justify, overflow="fold", width=width
        )
    for row in cells:
        rich_table.add_row(*row)
    if table.title:
        console.print(escape_control_characters(table.title), style="bold")
    console.print(rich_table)
    for note in table.notes:
        console.print(escape_control_characters(note))
    console.print()


def _compute_table_width(column_widths: Sequence[int]) -> int:
    return sum(column_widths) + COLUMN_GAP * (len(column_widths) - 1)


def _compute_column_widths(
    table: Table, cells: Sequence[Sequence[str]], available_width: int
) -> list[int]:
    """Shrink the columns in four stages until the table fits: wrap titles first, then text.

    A number is never split, even if the table then overflows.
    """
    from rich.cells import cell_len

    def measure_max_width(texts: Sequence[str]) -> int:
        return max(map(cell_len, texts), default=0) or 1

    widths, min_widths_by_column = [], []
    for index, column in enumerate(table.columns):
        texts = [row[index] for row in cells]
        word_width = measure_max_width(" ".join([column.title, *texts]).split())
        cell_width = max(measure_max_width(texts), word_width)
        widths.append(max(cell_width, cell_len(column.title)))
        if column.numeric:
            min_widths_by_column.append((cell_width, cell_width, word_width, word_width))
        else:
            title_word_width = measure_max_width(column.title.split())
            min_width = max(min(word_width, MIN_TEXT_WIDTH), title_word_width)
            wrapped_width = max(min(cell_width, 3 * MIN_TEXT_WIDTH), min_width)
            word_wrapped_width = max(min(word_width, wrapped_width), min_width)
            min_widths_by_column.append((cell_width, wrapped_width, word_wrapped_width, min_width))
    overflow = _compute_table_width(widths) - available_width
    for min_widths in zip(*min_widths_by_column, strict=True):
        while overflow > 0:
            slack = [width - minimum for width, minimum in zip(widths, min_widths, strict=True)]
            if max(slack) <= 0:
                break
            widths[slack.index(max(slack))] -= 1
            overflow -= 1
    return widths


def print_warning(message: str) -> None:
    """Print `message` to standard error as one line."""
    print(escape_control_characters(message), file=sys.stderr)


def print_warning_lines(message: str) -> None:
    """Like `print_warning`, but keep the line breaks, as a traceback needs."""
    for line in message.splitlines():
        print_warning(line)


def create_progress_bar() -> "Progress":
    """Create a progress display, disabled outside a terminal. Each task needs a `status` field."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,  # the rendering thread competes for cores with the measured code
    )
