"""Column types for the tables of the command line and the report.

`key` selects the row's value and `title` is the heading. A missing value is printed as a dash.
"""

from collections.abc import Callable, Sequence
from typing import Any

from scnnbench.tables.table import (
    MISSING_VALUE,
    Column,
    Row,
    format_significant,
    format_with_interval,
    round_to_uncertainty,
)


class TextColumn(Column):
    """Left-aligned text. `title` defaults to `key`."""

    def __init__(self, key: str, title: str = "") -> None:
        super().__init__(key, title or key)


class IntegerColumn(Column):
    """An integer with thousands separators. `title` defaults to `key`."""

    def __init__(self, key: str, title: str = "") -> None:
        super().__init__(key, title or key, numeric=True)


class NumberColumn(Column):
    """A number that `format_value` converts to text."""

    def __init__(self, key: str, title: str, format_value: Callable[[Any], str]) -> None:
        def format_row(row: Row) -> str:
            return MISSING_VALUE if row.get(key) is None else format_value(row[key])

        super().__init__(key, title, format_row, numeric=True)


class MeasurementColumn(NumberColumn):
    """A value divided by `unit` and rounded to `digits` significant digits."""

    def __init__(self, key: str, title: str, unit: float = 1, digits: int = 3) -> None:
        super().__init__(key, title, lambda value: format_significant(value / unit, digits))


class PercentColumn(NumberColumn):
    """A fraction printed as a percentage, without the percent sign."""

    def __init__(self, key: str, title: str, decimals: int = 2) -> None:
        super().__init__(key, title, lambda value: f"{100 * value:.{decimals}f}")


class IntervalColumn(Column):
    """A value and its confidence interval, each multiplied by `scale`."""

    def __init__(self, key: str, low_key: str, high_key: str, title: str, scale: float = 1) -> None:
        def format_row(row: Row) -> str:
            return format_with_interval(*(scale * row[name] for name in (key, low_key, high_key)))

        super().__init__(key, title, format_row, numeric=True)


class ThroughputColumn(Column):
    """A rate derived from the row's median time, rounded to that time's relative error."""

    def __init__(self, key: str, title: str) -> None:
        def format_row(row: Row) -> str:
            relative_error = (row["ci_high_ms"] - row["ci_low_ms"]) / 2 / row["median_ms"]
            return round_to_uncertainty(row[key], row[key] * min(relative_error, 0.5))

        super().__init__(key, title, format_row, numeric=True)


class CountColumn(Column):
    """An operation count, marked as a lower bound if the row's `counts_complete` is false."""

    def __init__(self, key: str, title: str) -> None:
        def format_row(row: Row) -> str:
            prefix = "" if row.get("counts_complete", True) else "≥ "
            return MISSING_VALUE if row.get(key) is None else f"{prefix}{row[key]:,}"

        super().__init__(key, title, format_row, numeric=True)


def drop_empty_columns(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    """Return the columns that have a value other than None or "" in at least one row."""
    return [
        column for column in columns if any(row.get(column.key) not in (None, "") for row in rows)
    ]


CONV_MACS_TITLE = "conv MACs (Eq. 3)"
MEDIAN_COLUMN = IntervalColumn("median_ms", "ci_low_ms", "ci_high_ms", "median ms [95%]")
ACCURACY_COLUMN = IntervalColumn(
    "test_accuracy", "interval_low", "interval_high", "accuracy % [95%]", scale=100
)
CASE_COLUMNS = (
    TextColumn("backend"),
    TextColumn("precision"),
    IntegerColumn("batch"),
    IntegerColumn("threads"),
)
