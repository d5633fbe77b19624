"""Combining CSV files of labels with each other and with the directory structure."""

from collections import defaultdict
from dataclasses import replace

from scnnbench.data.formats.csv.columns import describe_merged_labels, normalize_labels
from scnnbench.data.formats.csv.files import CsvFile
from scnnbench.data.formats.csv.image_index import ImageIndex
from scnnbench.data.formats.csv.labels import LabelledImage, LabelTable, read_label_table
from scnnbench.data.formats.directory_tree import format_names
from scnnbench.data.formats.layout import Layout, get_class_index
from scnnbench.data.source import SourceFile
from scnnbench.data.splits import (
    get_qualifier,
    get_scored_split_name,
    parse_split_name,
    split_words,
)
from scnnbench.errors import InputError


def find_csv_layout(
    csv_files: list[CsvFile],
    images: list[SourceFile],
    directory_layout: Layout | None,
    for_training: bool = True,
) -> Layout | None:
    """Return the layout that the CSV files give, or else `directory_layout`."""
    index = ImageIndex(images)
    tables = [table for file in csv_files if (table := read_label_table(file, index))]
    tables = _select_tables(tables)
    if directory_layout is not None:
        return _reconcile_layouts(tables, directory_layout)
    return _build_layout(tables, for_training) if tables else None


def _select_tables(tables: list[LabelTable]) -> list[LabelTable]:
    """Drop lists of class names, unlabelled test files, and metadata beside the real labels."""
    selected = []
    train_headers = {table.label_header for table in tables if table.csv_file.split == "train"}
    for table in tables:
        label_count = len({image.label for image in table.images})
        is_held_out = table.csv_file.split in ("test", "validation")
        if is_held_out:
            # One constant label is a placeholder, and a column under another name is metadata.
            is_selected = label_count > 1 and train_headers <= {table.label_header}
            is_selected |= table.declares_labels and (label_count > 1 or bool(table.error))
        else:
            is_selected = bool(table.error) or label_count < len(table.images)
        if is_selected:
            selected.append(table)
    if any(table.csv_file.split == "train" and table.images for table in selected):
        return [table for table in selected if table.csv_file.split]
    if any(table.declares_labels and not table.csv_file.split for table in selected):
        return [table for table in selected if table.declares_labels or table.csv_file.split]
    return selected


def _reconcile_layouts(tables: list[LabelTable], layout: Layout) -> Layout:
    directory_labels = {
        file.path: layout.classes[label]
        for pairs in layout.splits.values()
        for file, label in pairs
    }
    class_names: dict[str, str] = {}  # from a CSV label to the directory that holds its images
    agreeing_tables = []
    for table in tables:
        pairs = {
            (image.label.casefold(), directory_labels[image.file.path])
            for image in table.images
            if image.file.path in directory_labels
        }
        if len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
            class_names.update(pairs)
            agreeing_tables.append(table)
        elif _are_numbered_parts(layout.classes, table):
            return _build_layout(tables)
        elif table.declares_labels or table.csv_file.split:
            labels = sorted({image.label for image in table.images})
            raise InputError(
                f"The images have two sets of labels: the directories "
                f"{format_names(layout.classes)}, and {format_names(labels)} in "
                f"{table.csv_file.file.path}. Pass that file as the dataset, or move it away."
            )
    # Directories give the classes. CSV files can still supply the splits that they lack.
    held_out_tables = [
        table
        for table in agreeing_tables
        if any(image.split not in (None, *layout.splits) for image in table.images)
    ]
    return _add_splits(layout, held_out_tables, class_names) if held_out_tables else layout


def _are_numbered_parts(classes: list[str], table: LabelTable) -> bool:
    """Test for directories such as `set1` and `set2`, unless their names occur as labels."""
    stems = {tuple(split_words(name)) for name in classes}
    labels = {image.label for image in table.images}
    is_series = len(stems) == 1 and not {"class", "label"} & set(*stems) and any(stems)
    return table.declares_labels and is_series and labels.isdisjoint(classes)


def _add_splits(layout: Layout, tables: list[LabelTable], class_names: dict[str, str]) -> Layout:
    class_indices = {name: index for index, name in enumerate(layout.classes)}
    added: dict[str, list[tuple[SourceFile, int]]] = defaultdict(list)
    for image in _merge_rows(tables):
        if image.split is not None and image.split not in layout.splits:
            name = class_names.get(image.label.casefold(), image.label)
            label = get_class_index(name, class_indices, image.file.path)
            added[image.split].append((image.file, label))
    moved_paths = {file.path for pairs in added.values() for file, _ in pairs}
    splits = {
        split: remaining
        for split, pairs in layout.splits.items()
        if (remaining := [pair for pair in pairs if pair[0].path not in moved_paths])
    }
    if "train" not in splits:
        return layout
    return replace(layout, splits=splits | added, tables=[table.csv_file.file for table in tables])


def _merge_rows(tables: list[LabelTable]) -> list[LabelledImage]:
    """Return the rows without repeats, sorted by path so that row order does not matter."""
    rows: dict[tuple[str, str | None], LabelledImage] = {}
    tables_by_split: dict[tuple[str | None, tuple[str, ...]], SourceFile] = {}
    for table in tables:
        file = table.csv_file.file
        if table.error:
            raise table.error
        other = tables_by_split.setdefault((table.csv_file.split, file.parts[:-1]), file)
        if other is not file:
            raise InputError(f"Both {other.path} and {file.path} label the images. Pass one.")
        for image in table.images:
            previous = rows.setdefault((image.file.path, image.split), image)
            if previous.label.casefold() != image.label.casefold():
                raise InputError(
                    f"{file.path} gives {image.file.path} two labels, '{previous.label}' and "
                    f"'{image.label}'. Multi-label data is not supported: keep one."
                )
    return sorted(rows.values(), key=lambda image: image.file.parts)


def _infer_directory_splits(images: list[LabelledImage]) -> dict[tuple[str, ...], str]:
    """Map directories to splits, if the images lie under `train` and a matching held-out name."""
    directories = {(image.file.parts[:-1], image.label) for image in images}
    names = {name for parts, label in directories for name in parts if name != label}
    qualifiers = {get_qualifier(name) for name in names if parse_split_name(name) == "train"}
    splits = {
        name: split
        for name in names
        if (split := parse_split_name(name)) and get_qualifier(name) in qualifiers
    }
    return {parts: splits[name] for parts, _ in directories for name in parts if name in splits}


def _build_layout(tables: list[LabelTable], for_training: bool = True) -> Layout:
    images, files = _merge_rows(tables), [table.csv_file.file for table in tables]
    class_names = normalize_labels([image.label for image in images], files[0].path)
    directory_splits = _infer_directory_splits(images)
    by_split: dict[str, list[LabelledImage]] = defaultdict(list)
    for image in images:
        by_split[image.split or directory_splits.get(image.file.parts[:-1], "train")].append(image)
    if "train" not in by_split and not for_training:
        by_split = {"train": by_split[get_scored_split_name(by_split)]}
    if "train" not in by_split:
        raise InputError(f"{files[0].path} labels no training images. Add a train.csv.")
    train_names = {class_names[image.label] for image in by_split["train"]}
    classes = [name for name in dict.fromkeys(class_names.values()) if name in train_names]
    class_indices = {name: index for index, name in enumerate(classes)}
    splits: dict[str, list[tuple[SourceFile, int]]] = {
        split: [
            (image.file, get_class_index(class_names[image.label], class_indices, image.file.path))
            for image in by_split[split]
        ]
        for split in ("train", "test", "validation")
        if split in by_split
    }
    for pairs in splits.values():  # the order of class directories, for an equal digest
        pairs.sort(key=lambda pair: pair[1])
    note = f"Its labels are from {format_names('/'.join(file.parts) for file in files)}."
    return Layout(splits, classes, [note, *describe_merged_labels(class_names)], files)
