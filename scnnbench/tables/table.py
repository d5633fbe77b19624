"""The table type, number formatting, and the Markdown, LaTeX and CSV writers.

Every command imports this module, so it depends on the standard library only.
"""

import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from scnnbench.tables.latex import escape_latex

Row = Mapping[str, Any]
MISSING_VALUE = "–"
MAX_TABULAR_ROWS = 40
LATEX_NOTE_LENGTH = 90  # characters in a line of a printed note
LATEX_WRAP_LENGTH = 48  # a text column wraps if a cell has more characters than this


@dataclass(frozen=True)
class Column:
    """A table column. `scnnbench.tables.columns` has subclasses for the common formats."""

    key: str
    title: str
    formatter: Callable[[Row], str] | None = None  # receives the whole row; default: str(value)
    numeric: bool = False  # right-aligned, and integers get thousands separators

    def format_cell(self, row: Row) -> str:
        if self.formatter is not None:
            return self.formatter(row)
        value = row.get(self.key)
        if value is None:
            return MISSING_VALUE
        return f"{value:,}" if self.numeric and isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Table:
    """Rows of raw values and unescaped text. Each writer escapes for its own format."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    title: str = ""
    notes: Sequence[str] = field(default_factory=list)
    bold_cells: Collection[tuple[int, str]] = ()  # by row index and column key
    section_starts: Collection[int] = ()  # the indices of rows that LaTeX precedes with a rule
    has_printed_notes: bool = False  # LaTeX prints the notes below the rows, not as comments

    def format_cells(self) -> list[list[str]]:
        """Return the text of each cell, indexed by row and then column."""
        return [[column.format_cell(row) for column in self.columns] for row in self.rows]

    def format_markup(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Return the escaped cells, with the bold ones inserted at the `%s` of `bold_template`."""
        return [
            [
                bold_template % escape(cell)
                if (index, column.key) in self.bold_cells
                else escape(cell)
                for column, cell in zip(self.columns, cells, strict=True)
            ]
            for index, cells in enumerate(self.format_cells())
        ]


def round_to_uncertainty(value: float, uncertainty: float) -> str:
    """Format `value` down to the leading digit of `uncertainty`, an interval's half-width.

    >>> round_to_uncertainty(12345.6, 420)
    '12,300'
    """
    return _format_fixed(value, _choose_decimals(value, uncertainty))


def format_with_interval(value: float, low: float, high: float) -> str:
    """Format `value` and its interval. `low` and `high` are rounded outwards.

    >>> format_with_interval(0.45213, 0.4471, 0.4582)
    '0.452 [0.447, 0.459]'
    """
    decimals = _choose_decimals(value, (high - low) / 2)
    if low > 0:  # a positive lower bound must not round to 0
        decimals = max(decimals, -_get_exponent(low))
    scale = 10.0**decimals
    bounds = math.floor(round(low * scale, 6)) / scale, math.ceil(round(high * scale, 6)) / scale
    interval = ", ".join(_format_fixed(bound, decimals) for bound in bounds)
    return f"{_format_fixed(value, decimals)} [{interval}]"


def format_significant(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits and no exponent.

    >>> format_significant(1234.5)
    '1,230'
    """
    return _format_fixed(value, digits - 1 - _get_exponent(float(f"{value:.{digits}g}")))


def format_with_error(value: float, error: float) -> str:
    """Format `value` with at most three significant digits, and `error` rounded up to match.

    >>> format_with_error(0.45213, 0.0161)
    '0.452 ± 0.017'
    """
    decimals = min(_choose_decimals(value, error), max(2 - _get_exponent(value), 0))
    decimals = max(decimals, -_get_exponent(value))  # a positive value must not round to 0
    rounded_error = math.ceil(round(error * 10.0**decimals, 6)) / 10.0**decimals
    return f"{_format_fixed(value, decimals)} ± {_format_fixed(rounded_error, decimals)}"


def format_with_prefix(count: int, unit: str = "") -> str:
    """Format `count` with three significant digits and a decimal SI prefix.

    >>> format_with_prefix(11_279_000), format_with_prefix(999_600, "B")
    ('11.3 M', '1.00 MB')
    """
    rounded = float(f"{count:.3g}")
    for scale, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rounded >= scale:
            return f"{format_significant(rounded / scale)} {prefix}{unit}"
    return f"{count} {unit}".strip()


def _choose_decimals(value: float, uncertainty: float) -> int:
    """Return the decimal places that reach the first digit of `uncertainty`, or its second if the
    first is 1. `value` keeps at most five significant digits."""
    max_decimals = 4 - _get_exponent(value)
    if not 0 < uncertainty < math.inf:
        return max_decimals - 1
    return min(max_decimals, -_get_exponent(uncertainty / 2))


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)) + 1e-9) if value else 0


def _format_fixed(value: float, decimals: int) -> str:
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def escape_control_characters(text: str) -> str:
    """Replace control characters, bidirectional overrides and lone surrogates with spaces."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", " ", text)


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax, except the brackets of a numeric interval.

    Some renderers parse a pair of escaped brackets as display math.
    """
    pattern = r"(\[[-+\d.,% ]+\](?![(\[:]))|[\\`*_\[\]<>|&~$#]|^[-+]\B|(?<=^\d)[.)](?= )"
    return re.sub(
        pattern, lambda match: match[1] or f"\\{match[0]}", escape_control_characters(text)
    )


def to_markdown(table: Table) -> str:
    """Return `table` as a GitHub-flavored Markdown table, followed by its notes."""

    def format_line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    header = format_line([escape_markdown(column.title) for column in table.columns])
    delimiter = format_line(["---:" if column.numeric else "---" for column in table.columns])
    body = "".join(map(format_line, table.format_markup(escape_markdown, "**%s**")))
    notes = "".join(f"\n{escape_markdown(note)}\n" for note in table.notes)
    return header + delimiter + body + notes


def to_latex(table: Table) -> str:
    """Return `table` as LaTeX that requires only booktabs.

    The title, and the notes unless `has_printed_notes`, become comments.
    A tabular cannot break across pages, so a long table is split into several.
    """

    def escape_text(text: str) -> str:
        return escape_latex(escape_control_characters(text))

    def format_line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + " \\\\\n"

    def get_alignment(index: int, column: Column) -> str:
        should_wrap = any(len(row[index]) > LATEX_WRAP_LENGTH for row in cells)
        return "r" if column.numeric else r"p{0.3\linewidth}" if should_wrap else "l"

    cells = table.format_cells()
    alignment = "".join(starmap(get_alignment, enumerate(table.columns)))
    header = format_line([escape_text(column.title) for column in table.columns])
    rows_per_tabular = MAX_TABULAR_ROWS // (4 if "p{" in alignment else 1)  # wrapped rows are tall
    lines = [
        "\\midrule\n" * (index in table.section_starts and index % rows_per_tabular > 0)
        + format_line(row)
        for index, row in enumerate(table.format_markup(escape_text, "\\textbf{%s}"))
    ]
    printed_notes = table.notes if table.has_printed_notes else ()
    # An `l` cell does not wrap, and a `p` cell would need the table's width.
    footer = "".join(
        f"\\multicolumn{{{len(table.columns)}}}{{l}}{{\\footnotesize {escape_text(line)}}} \\\\\n"
        for note in printed_notes
        for line in textwrap.wrap(note, LATEX_NOTE_LENGTH, break_on_hyphens=False)
    )
    tabulars = [
        f"\\begin{{tabular}}{{{alignment}}}\n\\toprule\n{header}\\midrule\n"
        + "".join(lines[start : start + rows_per_tabular])
        + f"\\bottomrule\n{footer}\\end{{tabular}}\n"
        for start in range(0, len(lines) or 1, rows_per_tabular)
    ]
    comments = (table.title, *(() if printed_notes else table.notes))
    return "".join(f"% {escape_text(text)}\n" for text in comments if text) + "\n".join(tabulars)


def to_csv(rows: Sequence[Row]) -> str:
    """Return the scalar values of `rows` as CSV, unrounded, with their keys as the header."""
    keys = _list_scalar_keys(rows)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_csv_value, keys))
    writer.writerows([_escape_csv_value(row.get(key)) for key in keys] for row in rows)
    return buffer.getvalue()


def _list_scalar_keys(rows: Sequence[Row]) -> list[str]:
    """Return the keys that never hold a list, tuple or dict, in order of first appearance."""
    is_scalar: dict[str, bool] = {}
    for row in rows:
        for key, value in row.items():
            is_scalar[key] = is_scalar.get(key, True) and not isinstance(value, (list, tuple, dict))
    return [key for key in is_scalar if is_scalar[key]]


def _escape_csv_value(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
