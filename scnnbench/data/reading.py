"""Detecting the format of a file or directory and reading it as a dataset."""

import re
from contextlib import suppress
from pathlib import Path

from scnnbench.data.builtin.registry import BUILTIN_DATASETS, CIFAR10_JPEG
from scnnbench.data.dataset import Dataset, LoadProgressCallback, RawDataset
from scnnbench.data.duplicates import reject_copied_classes, remove_leaked_images
from scnnbench.data.formats.cifar import is_cifar_batch, read_cifar_batches
from scnnbench.data.formats.csv.files import CsvFile, is_model_output, open_csv
from scnnbench.data.formats.csv.pixel_format import detect_pixel_format
from scnnbench.data.formats.directory_tree import is_auxiliary_image
from scnnbench.data.formats.idx import parse_idx_name, read_idx_files
from scnnbench.data.formats.image_directory import find_layout
from scnnbench.data.formats.layout import Layout, note_unused_files
from scnnbench.data.formats.npz import read_npz
from scnnbench.data.geometry import Geometry
from scnnbench.data.identity import (
    compute_array_hashes,
    get_converted_name,
    identify_builtin_dataset,
    identify_dataset,
)
from scnnbench.data.source import (
    ARCHIVE_SUFFIXES,
    TABLE_SUFFIXES,
    Source,
    SourceFile,
    is_image,
    is_table,
)
from scnnbench.data.splits import ensure_test_split
from scnnbench.errors import InputError

_SOURCE_SUFFIX_PATTERN = re.compile(
    f"({'|'.join(map(re.escape, (*ARCHIVE_SUFFIXES, *TABLE_SUFFIXES, '.npz')))})$", re.IGNORECASE
)
_CIFAR10_SPLIT_SIZES = {"train": 50_000, "test": 10_000}


def open_source(path: Path) -> Source:
    """List the files at `path`. A CSV file of labels includes the images under its directory."""
    file = SourceFile((path.name,), str(path))
    has_labels = path.is_file() and is_table(file) and not detect_pixel_format(open_csv(file))
    return Source(path, include_images=has_labels)


def get_source_name(source: Source) -> str:
    """Return the name of the file or directory, without a format's suffix."""
    name = _SOURCE_SUFFIX_PATTERN.sub("", source.path.resolve().name)
    return name.encode(errors="replace").decode() or "dataset"


def read_source(
    source: Source, geometry: Geometry | None, progress: LoadProgressCallback
) -> Dataset:
    """Decode `source` to `geometry`, give it a test split, remove leaked images and identify it."""
    name = get_source_name(source)
    progress(f"Reading {name}", 0, 1)
    content = read_content(source, geometry)
    if isinstance(content, Layout):
        content, geometry = _decode_layout(content, source.path, geometry, progress)
    content = ensure_test_split(content)  # rebinding frees the unsplit images
    dataset = complete_dataset(content, name, str(source.path))
    progress(f"Reading {name}", 1, 1)
    return convert_dataset(dataset, geometry)


def complete_dataset(raw_dataset: RawDataset, name: str, description: str) -> Dataset:
    """Remove leaked images and identify the dataset. Error messages name it by `description`."""
    dataset = identify_dataset(raw_dataset, name)
    if dataset.info.name in BUILTIN_DATASETS:  # built-in datasets keep their published protocol
        return dataset
    deduplicated = remove_leaked_images(raw_dataset, description)
    return dataset if deduplicated is raw_dataset else identify_dataset(deduplicated, name)


def convert_dataset(dataset: Dataset, geometry: Geometry | None) -> Dataset:
    """Return `dataset` converted to `geometry`. A converted dataset has a new digest."""
    info = dataset.info
    if geometry is None or geometry.is_identity(info.image_shape):
        return dataset
    from scnnbench.data.decoding.resizing import reshape_images

    raw_dataset = RawDataset(dataset.splits, info.classes, info.notes)
    converted = reshape_images(raw_dataset, geometry)
    if converted is raw_dataset:
        return dataset
    return identify_dataset(converted, get_converted_name(info.name, geometry.shape))


def read_content(
    source: Source, geometry: Geometry | None, for_training: bool = True
) -> Layout | RawDataset:
    """Return the layout of the source's image files, or its arrays at their stored shape.

    Without `for_training`, one class is enough, and so are held-out splits. A dataset's only
    split is always named "train".
    """
    files = source.list_files()
    images = list(filter(is_image, files))
    if array_files := [
        file for file in files if parse_idx_name(name := file.parts[-1]) or is_cifar_batch(name)
    ]:
        _reject_second_dataset(source.path, images, array_files[0])
        if not any(parse_idx_name(file.parts[-1]) for file in array_files):
            return read_cifar_batches(files)
        if not source.path.is_dir() and len(files) == 1:
            raise InputError(f"{source.path} is one IDX file. Pass the directory with all of them.")
        return read_idx_files(files)
    is_table_source = source.path.is_file() and source.path.suffix.lower() in TABLE_SUFFIXES
    tables = [
        open_csv(file)
        for file in filter(is_table, files)
        if is_table_source or not is_model_output(file)
    ]
    pixel_formats = list(filter(None, map(detect_pixel_format, tables)))
    npz_files = [file for file in files if file.parts[-1].lower().endswith(".npz")]
    try:
        layout = _choose_layout(files, tables, source.path, is_table_source, for_training)
    except InputError:
        if not all(map(is_auxiliary_image, images)) or not (npz_files or pixel_formats):
            raise
    else:
        return note_unused_files(layout, files)
    if len(npz_files) > 1:
        raise InputError(f"{source.path} contains several .npz files. Pass one of them.")
    if npz_files:
        return read_npz(npz_files[0], for_training)
    from scnnbench.data.formats.csv.pixels import read_pixel_tables

    return read_pixel_tables(pixel_formats, geometry.shape if geometry else None)


def _reject_second_dataset(path: Path, images: list[SourceFile], array_file: SourceFile) -> None:
    try:
        layout = find_layout([file for file in images if not is_auxiliary_image(file)], path)
    except InputError:
        return
    raise InputError(
        f"{path} contains two datasets: {array_file.path}, and images such as "
        f"{layout.splits['train'][0][0].path}. Pass the directory of one."
    )


def _choose_layout(
    files: list[SourceFile],
    tables: list[CsvFile],
    path: Path,
    is_table_source: bool,
    for_training: bool,
) -> Layout:
    layout, images = None, list(filter(is_image, files))
    tables = [table for table in tables if not detect_pixel_format(table)]
    if tables and images:
        from scnnbench.data.formats.csv.layout import find_csv_layout

        with suppress(InputError):  # raised again below if no table labels the images
            layout = None if is_table_source else find_layout(files, path, for_training)
        layout = find_csv_layout(tables, images, layout, for_training)
    if layout is None and is_table_source:
        raise InputError(
            f"{path} has neither pixel columns (label,pixel0,pixel1,...) nor labels for image "
            "files in or below its directory (filename,label)."
        )
    try:
        return layout or find_layout(files, path, for_training)
    except InputError as error:
        if not tables:
            raise
        raise InputError(
            f"{error} {tables[0].file.path} has no labelled rows of pixels or of these images."
        ) from None


def _decode_layout(
    layout: Layout, path: Path, geometry: Geometry | None, progress: LoadProgressCallback
) -> tuple[RawDataset, Geometry | None]:
    """Return the decoded images, and `geometry` if it has not been applied to them."""
    from scnnbench.data.decoding.images import decode_images

    sizes = {split: len(pairs) for split, pairs in layout.splits.items()}
    shape = CIFAR10_JPEG.image_shape
    if geometry and not geometry.is_identity(shape) and sizes == _CIFAR10_SPLIT_SIZES:
        # A built-in dataset is recognized only at its own shape.
        raw_dataset = decode_images(layout, Geometry(shape), progress)
        if identify_builtin_dataset(raw_dataset, compute_array_hashes(raw_dataset.splits)):
            return raw_dataset, geometry
        del raw_dataset
    raw_dataset = decode_images(layout, geometry, progress)
    reject_copied_classes(raw_dataset, str(path))
    return raw_dataset, None
