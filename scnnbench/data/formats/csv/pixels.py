"""CSV files with one image per row, as in Kaggle's copies of MNIST."""

from dataclasses import dataclass, replace
from math import isqrt, prod

import numpy as np
import pandas as pd

from scnnbench.data.dataset import RawDataset, Shape
from scnnbench.data.formats.arrays import convert_arrays
from scnnbench.data.formats.csv.columns import (
    Columns,
    describe_merged_labels,
    extract_labels,
    extract_splits,
    is_label_name,
    normalize_labels,
)
from scnnbench.data.formats.csv.files import is_number, parse_number
from scnnbench.data.formats.csv.pixel_format import PixelFormat
from scnnbench.data.formats.directory_tree import format_names
from scnnbench.data.limits import check_memory_limit
from scnnbench.errors import InputError


@dataclass(frozen=True)
class _Rows:
    path: str
    pixels: np.ndarray  # N×D
    labels: np.ndarray


def read_pixel_tables(formats: list[PixelFormat], shape: Shape | None) -> RawDataset:
    """Read one dataset from CSV files of pixels. `shape` is required for non-square images."""
    paths_by_split: dict[str, str] = {}
    for pixel_format in formats:
        path = pixel_format.csv_file.file.path
        other = paths_by_split.setdefault(pixel_format.csv_file.split or "train", path)
        if other != path:
            raise InputError(f"{other} and {path} are two datasets. Pass one of them.")
    train_columns = {
        name.lower()
        for pixel_format in formats
        if pixel_format.csv_file.split in (None, "train")
        for name in pixel_format.header
    }
    splits: dict[str, _Rows] = {}
    notes: list[str] = []
    for pixel_format in formats:
        default_split = (len(formats) > 1 and pixel_format.csv_file.split) or "train"
        used_bytes = sum(rows.pixels.nbytes for rows in splits.values())
        # A held-out file without labels lacks a column of the training file.
        has_all_columns = train_columns <= set(map(str.lower, pixel_format.header))
        table = _read_table(pixel_format, default_split, has_all_columns, used_bytes, notes)
        for split, rows in table.items():
            if splits.setdefault(split, rows) is not rows:
                raise InputError(
                    f"{splits[split].path} and {rows.path} both contain a {split} split."
                )
    if "train" not in splits:
        raise InputError(f"{formats[0].csv_file.file.path} has no labelled training rows.")
    train = splits["train"]
    class_names = normalize_labels(
        [label for rows in splits.values() for label in rows.labels], train.path
    )
    label_type = int if all(map(is_number, class_names)) else str
    image_shape, is_interleaved = _infer_image_shape(train, shape)
    pairs = {}
    for split, rows in splits.items():
        if rows.pixels.shape[1] != train.pixels.shape[1]:
            raise InputError(
                f"{rows.path} has {rows.pixels.shape[1]} pixels per row, but {train.path} has "
                f"{train.pixels.shape[1]}."
            )
        images = _reshape_rows(rows.pixels, image_shape, is_interleaved)
        labels = np.array([label_type(class_names[label]) for label in rows.labels])
        pairs[split] = (rows.path, images.transpose(0, 2, 3, 1)), (rows.path, labels)
    raw_dataset = convert_arrays(pairs)
    return replace(
        raw_dataset, notes=notes + describe_merged_labels(class_names) + raw_dataset.notes
    )


def _read_table(
    pixel_format: PixelFormat,
    default_split: str,
    has_all_columns: bool,
    used_bytes: int,
    notes: list[str],
) -> dict[str, _Rows]:
    """Return the labelled rows by split, and append to `notes` what was left out."""
    file = pixel_format.csv_file.file
    if not pixel_format.header:
        pixel_format = _infer_header(pixel_format)
    pixels, columns = _read_cells(pixel_format, used_bytes)
    splits, columns = extract_splits(columns)
    labels = extract_labels(columns, allow_any_name=has_all_columns)
    if labels is not None and labels.nunique() == len(labels) > 10:  # a column of ids
        name = columns.names.get(labels.name, "")
        labels = labels if labels.name is None or is_label_name(name) else None
    if default_split != "train" and (labels is None or labels.nunique() < 2):
        notes.append(f"Left out {file.parts[-1]}, which has no labels or one constant label.")
        return {}
    if labels is None:
        names = format_names(filter(None, columns.names.values())) or "none"
        raise InputError(
            f"{file.path} has no label column (its other columns: {names}). Name the column of "
            "classes 'label'."
        )
    is_labelled = (labels != "").to_numpy()
    if not is_labelled.all():
        notes.append(f"Left out {(~is_labelled).sum():,} unlabelled row(s) of {file.parts[-1]}.")
    row_splits = np.full(len(labels), default_split) if splits is None else splits.to_numpy(str)
    masks = {str(split): is_labelled & (row_splits == split) for split in np.unique(row_splits)}
    return {
        split: _Rows(file.path, pixels if mask.all() else pixels[mask], labels.to_numpy()[mask])
        for split, mask in masks.items()
        if mask.any()
    }


def _infer_header(pixel_format: PixelFormat) -> PixelFormat:
    """Decide whether the first, the last or no column of a headerless file holds the labels."""
    csv_file, columns = pixel_format.csv_file, pixel_format.pixel_columns
    header = ["pixel"] * len(columns)
    if _get_square_shape(len(columns)):
        return replace(pixel_format, header=header)
    ends = [columns[0], columns[-1]]
    chunks = csv_file.read_chunks(pixel_format.first_row, dtype=str)
    cells = pd.concat(chunk[ends] for chunk in chunks).dropna()
    candidates = [
        column
        for column in ends
        if _resembles_labels(cells[column].str.strip().unique(), len(cells))
    ]
    if len(candidates) != 1:
        raise InputError(
            f"{csv_file.file.path} has no header, and its labels may be in the first or the last "
            "column. Add a header such as label,pixel0,pixel1,..."
        )
    header[candidates[0]] = "label"
    pixel_columns = [column for column in columns if column != candidates[0]]
    return replace(pixel_format, header=header, pixel_columns=pixel_columns)


def _resembles_labels(values: list[str], row_count: int) -> bool:
    """Test for class names, or for nearly consecutive integers from 0 or 1 that repeat."""
    if not all(map(is_number, values)):
        return True
    numbers = [parse_number(value) for value in values]
    is_dense = min(numbers) <= 1 and max(numbers) <= 1.2 * len(numbers)
    return is_dense and 1 < len(numbers) <= row_count / 2 and all(map(float.is_integer, numbers))


def _read_cells(pixel_format: PixelFormat, used_bytes: int) -> tuple[np.ndarray, Columns]:
    csv_file, header, path = (
        pixel_format.csv_file,
        pixel_format.header,
        pixel_format.csv_file.file.path,
    )
    width = max(column + 1 for column, name in enumerate(header) if name)
    text_columns = sorted(set(range(csv_file.column_count + 1)) - set(pixel_format.pixel_columns))
    pixel_chunks, text_chunks = [], []
    for chunk in csv_file.read_chunks(
        pixel_format.first_row,
        converters=dict.fromkeys(text_columns, str.strip),
        decimal="," if csv_file.delimiter == ";" else ".",
    ):
        text = chunk[text_columns].astype(str).fillna("")
        cells = chunk[pixel_format.pixel_columns]
        is_used = cells.notna().any(axis=1) | (text != "").any(axis=1)
        is_used &= cells.iloc[:, 0] != header[pixel_format.pixel_columns[0]]  # a repeated header
        if not is_used.any():
            continue
        if (is_long := (text.loc[:, width:] != "").any(axis=1)).any():
            raise InputError(f"{path}, row {is_long.idxmax()} has more than {width} cells.")
        parse_cells = _parse_packed_cells if pixel_format.is_packed else _parse_pixel_cells
        pixels = parse_cells(cells[is_used], pixel_format)
        is_8_bit = (
            pixels.min() >= 0 and 1 < pixels.max() <= 255 and (pixels == np.rint(pixels)).all()
        )
        pixel_chunks.append(pixels.astype(np.uint8) if is_8_bit else pixels)
        text_chunks.append(text[is_used])
        used_bytes += pixel_chunks[-1].nbytes
        check_memory_limit(used_bytes, path)
    names = {column: header[column] for column in text_columns if column < width}
    return np.concatenate(pixel_chunks), Columns(path, pd.concat(text_chunks), names)


def _parse_pixel_cells(cells: pd.DataFrame, pixel_format: PixelFormat) -> np.ndarray:
    numbers = cells.copy(deep=False)
    for column in cells.select_dtypes(exclude="number"):
        text = cells[column].astype(str).str.replace(",", ".")
        numbers[column] = pd.to_numeric(text, errors="coerce")
    pixels = numbers.to_numpy(np.float32)
    if not np.isfinite(pixels).all():
        row, column = np.argwhere(~np.isfinite(pixels))[0]
        value = cells.iloc[row, column]
        raise InputError(
            f"{pixel_format.csv_file.file.path}, row {cells.index[row]}, column "
            f"{cells.columns[column] + 1}: expected a pixel value, found "
            f"{'an empty cell' if pd.isna(value) else repr(str(value))}."
        )
    return pixels


def _parse_packed_cells(cells: pd.DataFrame, pixel_format: PixelFormat) -> np.ndarray:
    first_cell = pixel_format.csv_file.preview[pixel_format.first_row][cells.columns[0]]
    pixels = np.empty((len(cells), len(first_cell.split())), np.float32)
    for target, (row, cell) in zip(pixels, cells.iloc[:, 0].items(), strict=True):
        try:
            target[:] = np.array(str(cell).split(), np.float32).reshape(target.shape)
        except ValueError:
            path = pixel_format.csv_file.file.path
            raise InputError(f"{path}, row {row}: expected {len(target)} pixel values.") from None
    return pixels


def _get_square_shape(value_count: int) -> Shape | None:
    shapes = ((channels, *[isqrt(value_count // channels)] * 2) for channels in (1, 3))
    return next((shape for shape in shapes if prod(shape) == value_count), None)


def _infer_image_shape(rows: _Rows, shape: Shape | None) -> tuple[Shape, bool]:
    """Return C×H×W, and whether the channels are interleaved (RGBRGB) instead of planar."""
    value_count = rows.pixels.shape[1]
    if shape is None or prod(shape) != value_count:
        shape = _get_square_shape(value_count)
    if shape is None:
        raise InputError(
            f"{rows.path} has {value_count:,} pixel values per row, which is not a square image. "
            "Pass their shape with --image-shape."
        )
    if shape[0] == 1:
        return shape, False
    # Neighboring pixels of a correctly ordered image differ less.
    sample = rows.pixels[:: max(1, len(rows.pixels) // 200)].astype(np.float32)
    planar, interleaved = (
        sum(
            np.square(np.diff(_reshape_rows(sample, shape, order), axis=axis)).sum()
            for axis in (2, 3)
        )
        for order in (False, True)
    )
    if min(planar, interleaved) >= 0.9 * max(planar, interleaved):
        raise InputError(
            f"The color values in {rows.path} are ambiguous: interleaved (RGBRGB...) or planar "
            "(RR...GG...BB...). Save them as an N×H×W×3 array in an .npz file."
        )
    return shape, bool(interleaved < planar)


def _reshape_rows(pixels: np.ndarray, shape: Shape, is_interleaved: bool) -> np.ndarray:
    if is_interleaved:
        return pixels.reshape(-1, *shape[1:], shape[0]).transpose(0, 3, 1, 2)
    return pixels.reshape(-1, *shape)
