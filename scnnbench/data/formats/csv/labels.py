"""One CSV file that gives a label for each image file."""

from dataclasses import dataclass, field
from itertools import repeat

import pandas as pd

from scnnbench.data.formats.csv.columns import (
    Columns,
    extract_labels,
    extract_splits,
    is_label_name,
)
from scnnbench.data.formats.csv.files import CsvFile
from scnnbench.data.formats.csv.image_index import ImageIndex
from scnnbench.data.formats.directory_tree import format_names
from scnnbench.data.source import IMAGE_SUFFIXES, SourceFile
from scnnbench.data.splits import split_words
from scnnbench.errors import InputError

_REFERENCE_WORDS = {"id", "image", "img", "file", "filename", "fname", "name", "path", "filepath"}


@dataclass(frozen=True, slots=True)
class LabelledImage:
    file: SourceFile
    label: str
    split: str | None


@dataclass
class LabelTable:
    """`error` is deferred, because it does not matter if the table is only metadata."""

    csv_file: CsvFile
    images: list[LabelledImage] = field(default_factory=list)
    declares_labels: bool = False  # by a column or file name such as `label`
    label_header: str | None = None  # None for one-hot columns
    error: InputError | None = None


def read_label_table(csv_file: CsvFile, index: ImageIndex) -> LabelTable | None:
    """Return None if the file does not refer to the images."""
    reference_columns = _find_reference_columns(csv_file, index)
    if not reference_columns:
        return None
    table = LabelTable(csv_file)
    table.declares_labels = any(map(is_label_name, split_words(csv_file.file.parts[-1])))
    try:
        _read_rows(table, index, reference_columns)
    except InputError as error:
        table.error = table.error or error
    return table


def _find_reference_columns(csv_file: CsvFile, index: ImageIndex) -> list[int]:
    """Return the columns that name nearly as many distinct images as any column does."""
    references: list[set[str]] = [set() for _ in range(csv_file.column_count)]
    for row in csv_file.preview.values():
        for column, cell in enumerate(row):
            if index.find_files(cell):
                references[column].add(cell)
    max_count = max(map(len, references), default=0)
    columns = [column for column, cells in enumerate(references) if len(cells) > 0.8 * max_count]
    with_extension = [
        column for column in columns if min(references[column]).lower().endswith(IMAGE_SUFFIXES)
    ]
    return with_extension or columns


def _find_header(csv_file: CsvFile, index: ImageIndex, column: int) -> tuple[list[str], int]:
    """Return the header, empty if there is none, and the number of the first data row."""
    candidates = {}
    for number, row in csv_file.preview.items():
        if column < len(row) and index.find_files(row[column]):
            break
        if sum(map(bool, row)) > 1:
            candidates[number] = row
    # Title rows precede the header, and rows of missing images may follow it.
    for header_number, row in reversed(candidates.items()):
        if any(map(is_label_name, row)) or any(map(_is_reference_name, row)):
            return row, header_number + 1
    if candidates and not candidates[last := max(candidates)][0].lower().endswith(IMAGE_SUFFIXES):
        return candidates[last], last + 1
    return [], min(candidates, default=number)


def _is_reference_name(name: str) -> bool:
    return not any(map(str.isdigit, name)) and not _REFERENCE_WORDS.isdisjoint(split_words(name))


def _read_rows(table: LabelTable, index: ImageIndex, reference_columns: list[int]) -> None:
    csv_file, path = table.csv_file, table.csv_file.file.path
    header, first_row = _find_header(csv_file, index, reference_columns[0])
    cells = pd.concat(csv_file.read_chunks(first_row, dtype=str, keep_default_na=False))
    cells = cells.fillna("").apply(lambda values: values.str.strip())
    names = dict(enumerate(header + [""] * (csv_file.column_count - len(header))))
    is_header = (cells[list(names)] == list(names.values())).all(axis=1)  # of concatenated files
    cells = cells[(cells != "").any(axis=1) & ~is_header]
    table.declares_labels |= any(map(is_label_name, header))
    columns = Columns(path, cells, names)
    references = cells[_choose_reference_column(columns, reference_columns, index)]
    for column in reference_columns:
        if not is_label_name(names[column]):
            columns = columns.drop_column(column)
    splits, columns = extract_splits(columns)
    labels = extract_labels(columns, allow_any_name=True)
    if labels is None:
        raise InputError(
            f"{path} has no label column among {format_names(filter(None, header))}. Name the "
            "column of classes 'label'."
        )
    table.label_header = names.get(labels.name)
    row_splits = repeat(csv_file.split) if splits is None else splits
    unresolved_rows = []
    for row, reference, label, split in zip(
        cells.index, references, labels, row_splits, strict=False
    ):
        files = index.resolve_reference(reference, csv_file.file, split, label) if label else []
        if len(files) == 1:
            table.images.append(LabelledImage(files[0], label, split))
        elif label:
            cause = f"both {files[0].path} and {files[1].path}" if files else "no image file"
            unresolved_rows.append(f"row {row}: '{reference}' matches {cause}")
    if unresolved_rows:
        raise InputError(
            f"{path}, {unresolved_rows[0]}. {len(unresolved_rows):,} row(s) do not identify one "
            "image: correct or delete them."
        )
    last_column = max((column for column in names if names[column]), default=len(names) - 1)
    if (is_long := (cells.loc[:, last_column + 1 :] != "").any(axis=1)).any():
        raise InputError(
            f"{path}, row {is_long.idxmax()} has more cells than the header. Quote values that "
            f"contain {csv_file.delimiter!r}."
        )


def _choose_reference_column(columns: Columns, candidates: list[int], index: ImageIndex) -> int:
    """With numeric file names, a row index can also match the images."""
    names = columns.names
    candidates = [column for column in candidates if not is_label_name(names[column])] or candidates
    candidates = [
        column for column in candidates if _is_reference_name(names[column])
    ] or candidates
    matches = {column: list(map(index.find_files, columns.cells[column])) for column in candidates}
    best = min(candidates, key=lambda column: sum(len(files) != 1 for files in matches[column]))
    for column in candidates:
        pairs = zip(matches[column], matches[best], strict=True)
        if any(len(files) == 1 and files != best_files for files, best_files in pairs):
            raise InputError(
                f"In {columns.path}, both '{names[best]}' and '{names[column]}' may identify the "
                "images. Delete one, or write file names with their extensions."
            )
    return best
