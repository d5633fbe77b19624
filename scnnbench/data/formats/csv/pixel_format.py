"""Recognizing a CSV file with one image per row, from its first rows."""

import re
from collections import defaultdict
from dataclasses import dataclass

from scnnbench.data.formats.csv.files import CsvFile, is_number, parse_number

_MIN_PIXEL_COUNT = 9
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class PixelFormat:
    csv_file: CsvFile
    first_row: int
    header: list[str]  # empty if the file has none
    pixel_columns: list[int]  # in pixel order; without a header, the label column is included
    is_packed: bool = False  # one column holds all pixels, separated by spaces


def detect_pixel_format(csv_file: CsvFile) -> PixelFormat | None:
    """Return the pixel columns and header, or None if the rows are not images."""
    rows = csv_file.preview
    header: list[str] = []
    for number, row in rows.items():
        packed_columns = [column for column, cell in enumerate(row) if _is_packed(cell)]
        if packed_columns and header:
            return PixelFormat(csv_file, number, header, packed_columns[:1], is_packed=True)
        if columns := _find_pixel_columns(header):
            if _is_one_hot(csv_file, number, columns):
                return None
            is_default_header = all(map(str.isdigit, header)) and len(columns) == len(header)
            return PixelFormat(csv_file, number, [] if is_default_header else header, columns)
        numbers = [parse_number(cell) for cell in row if is_number(cell)]
        if len(numbers) < _MIN_PIXEL_COUNT or _is_column_index(numbers):
            header = row
        elif 2 * sum(map(bool, header)) < len(numbers):  # a title, not a header
            width = max(column + 1 for column, cell in enumerate(row) if cell)
            return PixelFormat(csv_file, number, [], list(range(width)))
        else:
            return None
    return None


def _is_column_index(numbers: list[float]) -> bool:
    """Test for pandas's default header. Numbered label columns may follow the pixel columns."""
    prefix = numbers[:_MIN_PIXEL_COUNT]
    return prefix[0] in (0, 1) and prefix == [prefix[0] + index for index in range(len(prefix))]


def _is_one_hot(csv_file: CsvFile, first_row: int, columns: list[int]) -> bool:
    """Test for numbered label columns, such as `class_0` to `class_9`."""
    for number, row in csv_file.preview.items():
        cells = [row[column] for column in columns if column < len(row)]
        values = [parse_number(cell) for cell in cells if is_number(cell)]
        if number >= first_row and list(filter(None, values)) != [1]:
            return False
    return True


def _is_packed(cell: str) -> bool:
    values = cell.split()
    return len(values) >= _MIN_PIXEL_COUNT and all(map(is_number, values))


def _find_pixel_columns(header: list[str]) -> list[int]:
    """Return the longest numbered series of names (`pixel0`, `1x1`), or several (`r0`, `g0`)."""
    series = defaultdict(list)
    for column, name in enumerate(header):
        if _DIGITS.search(name):
            series[re.sub(r"[\s_]", "", _DIGITS.sub("#", name.lower()))].append(column)
    size = max(map(len, series.values()), default=0)
    if size < _MIN_PIXEL_COUNT:
        return []
    return [
        column
        for columns in series.values()
        if len(columns) == size
        for column in sorted(
            columns, key=lambda column: [*map(int, _DIGITS.findall(header[column]))]
        )
    ]
