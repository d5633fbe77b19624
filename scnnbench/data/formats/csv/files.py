"""Reading CSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median_low
from typing import TYPE_CHECKING, Any

from scnnbench.data.source import SourceFile, wrap_read_errors
from scnnbench.data.splits import get_qualifier, parse_split_name, split_words
from scnnbench.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_DELIMITERS = ",;\t|"
_PREVIEW_LINE_COUNT = 200
_CELLS_PER_CHUNK = 2**22
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]\d+)?")
_OUTPUT_WORDS = {"submission", "submissions", "prediction", "predictions", "preds"}


@dataclass(frozen=True)
class CsvFile:
    file: SourceFile
    delimiter: str
    preview: dict[int, list[str]]  # the first non-empty rows, by row number from 1

    @property
    def column_count(self) -> int:
        return max(map(len, self.preview.values()), default=0)

    @property
    def split(self) -> str | None:
        """The split that the file's name, or else its directory's name, indicates."""
        *directories, name = self.file.parts
        if parse_split_name(name) or not directories or get_qualifier(directories[-1]):
            return parse_split_name(name)
        return parse_split_name(directories[-1])

    def read_chunks(self, first_row: int, **options: Any) -> Iterator["pd.DataFrame"]:
        """Yield the rows from `first_row`, indexed by row number, with columns numbered from 0."""
        import pandas as pd

        width = self.column_count + 1  # pandas may truncate a long row, so read a spare column
        with wrap_read_errors(self.file.path, "a CSV file"), self.file.open() as stream:
            try:
                with pd.read_csv(
                    stream,
                    sep=self.delimiter,
                    names=range(width),
                    skiprows=first_row - 1,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    encoding="utf-8-sig",
                    encoding_errors="replace",
                    chunksize=min(2**16, max(1, _CELLS_PER_CHUNK // width)),
                    low_memory=False,
                    **options,
                ) as reader:
                    for chunk in reader:
                        yield chunk.set_axis(chunk.index + first_row)
            except pd.errors.ParserError as error:
                raise InputError(f"Cannot parse {self.file.path}: {str(error).strip()}") from None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def is_model_output(file: SourceFile) -> bool:
    """Test for a file such as `sample_submission.csv`, whose labels are not ground truth."""
    return not _OUTPUT_WORDS.isdisjoint(split_words(file.parts[-1]))


def open_csv(file: SourceFile) -> CsvFile:
    """Detect the file's delimiter and parse its first rows."""
    with wrap_read_errors(file.path, "a CSV file"), file.open() as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
        lines = list(islice(text, _PREVIEW_LINE_COUNT))
    if any("\0" in line for line in lines):
        raise InputError(f"{file.path} is not UTF-8 text. Save it as CSV UTF-8.")
    previews = (
        CsvFile(file, delimiter, _parse_preview(lines, delimiter)) for delimiter in _DELIMITERS
    )
    return max(previews, key=_score_delimiter)


def _parse_preview(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    rows = {}
    try:
        for number, row in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
        ):
            if any(cells := [cell.strip() for cell in row]):
                rows[number] = cells
    except csv.Error:  # a field exceeds the size limit, as a whole row does with a wrong delimiter
        return {}
    return rows


def _score_delimiter(table: CsvFile) -> tuple[int, int]:
    """The right delimiter splits the most rows. A decimal comma does not split the header."""
    widths = [len(row) for row in table.preview.values() if len(row) > 1]
    return len(widths), median_low(widths or [0])
