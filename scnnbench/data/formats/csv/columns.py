"""Finding the label and split columns of a CSV file."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from scnnbench.data.builtin.registry import normalize_name
from scnnbench.data.formats.csv.files import is_number, parse_number
from scnnbench.data.formats.directory_tree import format_names
from scnnbench.data.source import normalize_text
from scnnbench.data.splits import parse_split_name
from scnnbench.errors import InputError

_LABEL_NAMES = (  # in order of precedence
    re.compile(r"(label|class|category|target|y)(s|es)?(name|id|index|idx)?"),
    re.compile(r"species|breed|diagnosis|dx|emotion|digit|character|groundtruth"),
)
_SPLIT_NAMES = ("split", "usage", "set", "subset", "dataset", "partition", "phase")
_MISSING_LABELS = ("", "n/a", "#n/a", "nan")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


@dataclass(frozen=True)
class Columns:
    """Text cells, indexed by row number. `names` maps a column index to its header cell."""

    path: str
    cells: pd.DataFrame
    names: dict[int, str]

    def drop_column(self, column: int) -> "Columns":
        names = {index: name for index, name in self.names.items() if index != column}
        return Columns(self.path, self.cells, names)


def is_label_name(name: str) -> bool:
    return any(pattern.fullmatch(normalize_name(name)) for pattern in _LABEL_NAMES)


def extract_splits(columns: Columns) -> tuple[pd.Series | None, Columns]:
    """Return each row's split, if a column gives it, and the other columns."""
    for column, name in columns.names.items():
        values, key = columns.cells[column], normalize_name(name)
        if key in _SPLIT_NAMES:
            splits = values.map({value: parse_split_name(value) for value in values.unique()})
        elif key.startswith("is") and (flagged := parse_split_name(key[2:])):
            other = "test" if flagged == "train" else "train"
            splits = values.str.lower().map(_FLAGS).map({True: flagged, False: other})
        else:
            continue
        if splits.notna().all():
            return splits, columns.drop_column(column)
        if key == "split" or splits.notna().any():
            row = splits.isna().idxmax()
            raise InputError(
                f"{columns.path}, row {row}: '{values[row]}' in column '{name}' is not a split. "
                "Use train, test or validation."
            )
    return None, columns


def extract_labels(columns: Columns, allow_any_name: bool) -> pd.Series | None:
    """Return each row's label, with "" for none, or None if no column holds labels.

    With `allow_any_name`, a sole remaining column holds the labels whatever its name.
    """
    cells, names = columns.cells, columns.names
    for pattern in _LABEL_NAMES:
        matches = [
            column for column, name in names.items() if pattern.fullmatch(normalize_name(name))
        ]
        if matches and _decode_one_hot(columns, matches[0]) is None:
            return _clean_labels(cells[_choose_label_column(columns, matches)])
    if (labels := _decode_one_hot(columns)) is not None:
        return labels
    remaining = [column for column in names if (cells[column] != "").any()]
    remaining = [column for column in remaining if names[column]] or remaining
    return _clean_labels(cells[remaining[0]]) if allow_any_name and len(remaining) == 1 else None


def _choose_label_column(columns: Columns, matches: list[int]) -> int:
    cells = columns.cells[matches]
    if len(cells.drop_duplicates()) == cells.nunique().min():  # one labelling, as names and ids
        return min(matches, key=lambda column: all(map(is_number, cells[column].unique())))
    exact_matches = [
        column for column in matches if normalize_name(columns.names[column]) == "label"
    ]
    if len(exact_matches) != 1:
        raise InputError(
            f"{columns.path} has several columns that may hold the labels: "
            f"{format_names(columns.names[column] for column in matches)}. Name one 'label'."
        )
    return exact_matches[0]


def _clean_labels(values: pd.Series) -> pd.Series:
    return values.mask(values.str.lower().isin(_MISSING_LABELS), "")


def _decode_one_hot(columns: Columns, required_column: int | None = None) -> pd.Series | None:
    """Decode the 0/1 columns. With `required_column`, only if they are one-hot and include it."""
    indicators = {}
    for column in filter(columns.names.get, columns.names):
        flags = {value: _parse_flag(value) for value in columns.cells[column].unique()}
        if None not in flags.values() and set(flags) != {""}:
            indicators[column] = columns.cells[column].map(flags).to_numpy(bool)
    if len(indicators) < 2 or required_column not in (None, *indicators):
        return None
    matrix = np.stack(list(indicators.values()), axis=1)
    names, counts = np.array([columns.names[column] for column in indicators]), matrix.sum(1)
    if required_column is not None and (len(indicators) < 3 or (counts != 1).any()):
        return None
    if not counts.any():
        return pd.Series("", columns.cells.index)
    if (counts != 1).any():
        index = (counts != 1).argmax()
        raise InputError(
            f"{columns.path}, row {columns.cells.index[index]}: {counts[index]} of the columns "
            f"{format_names(names)} are 1, and one-hot labels need exactly one. Multi-label data "
            "is not supported; add a column 'label'."
        )
    return pd.Series(names[matrix.argmax(1)], columns.cells.index)


def _parse_flag(text: str) -> bool | None:
    if is_number(text):
        return {0.0: False, 1.0: True}.get(parse_number(text))
    return _FLAGS.get(text.lower() or "0")


def normalize_labels(labels: list[str], path: str) -> dict[str, str]:
    """Map each label to its class name, ordered by class: `1.0` is `1`, and `CAT` is `cat`."""
    counts = Counter(labels)
    if undecodable := [label for label in counts if "\ufffd" in label]:
        raise InputError(f"The label '{undecodable[0]}' in {path} is not UTF-8. Save as CSV UTF-8.")
    _reject_invalid_labels(counts, path)
    if all(map(is_number, counts)):
        numbers = {label: parse_number(label) for label in counts}
        if fractions := [label for label, number in numbers.items() if not number.is_integer()]:
            raise InputError(
                f"The label '{fractions[0]}' in {path} is not an integer or a class name."
            )
        return {
            label: str(int(numbers[label])) for label in sorted(counts, key=numbers.__getitem__)
        }
    spellings: dict[str, str] = {}
    names = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        name = " ".join(normalize_text(label).split())
        # Case distinguishes single characters, as in handwriting datasets.
        names[label] = spellings.setdefault(name.casefold() if len(name) > 1 else name, name)
    for name in spellings.values():
        parts = re.split(r"\s*[|;,]\s*|(?<=\d) (?=\d)", name.casefold())
        if len(parts) > 1 and all(part in spellings for part in parts):
            raise InputError(
                f"The label '{name}' in {path} lists several classes. Multi-label data is not "
                "supported: give each image one class."
            )
    return dict(sorted(names.items(), key=lambda pair: pair[1]))


def _reject_invalid_labels(counts: Counter[str], path: str) -> None:
    """Reject spreadsheet errors, and a label that occurs once and looks like a typing error."""
    repeated = [label for label, count in counts.items() if count > 1]
    is_numeric = bool(repeated) and all(map(is_number, repeated))
    spellings = {" ".join(normalize_text(label).casefold().split()) for label in repeated}
    stems = {normalize_name(label) for label in repeated if len(normalize_name(label)) > 1}
    for label, count in counts.items():
        is_new = count == 1 and " ".join(normalize_text(label).casefold().split()) not in spellings
        is_typo = is_new and not is_number(label) and (is_numeric or normalize_name(label) in stems)
        if is_typo or _SPREADSHEET_ERROR.fullmatch(label):
            raise InputError(
                f"The label '{label}' in {path} does not match the other labels "
                f"({format_names(repeated)}). Correct it or delete its row."
            )


def describe_merged_labels(class_names: dict[str, str]) -> list[str]:
    merged = [
        (label, name)
        for label, name in class_names.items()
        if label != name and not is_number(label)
    ]
    return [
        f"{len(merged):,} label spelling(s) were normalized, such as '{label}' to '{name}'."
        for label, name in merged[:1]
    ]
