"""The assignment of image files to splits and classes."""

from dataclasses import dataclass, field, replace

from scnnbench.data.source import SourceFile, is_image, normalize_text
from scnnbench.errors import InputError, format_suggestion


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[tuple[SourceFile, int]]]  # each image with its class index
    classes: list[str]
    notes: list[str] = field(default_factory=list)
    tables: list[SourceFile] = field(default_factory=list)  # the CSV files that supplied labels


def note_unused_files(layout: Layout, files: list[SourceFile]) -> Layout:
    """Return `layout` with notes on the `files` that it does not use."""
    used_paths = {file.path for pairs in layout.splits.values() for file, _ in pairs}
    used_paths.update(file.path for file in layout.tables)
    unused_files = [file for file in files if file.path not in used_paths]
    return replace(layout, notes=[*layout.notes, *describe_unused_files(unused_files)])


def describe_unused_files(files: list[SourceFile]) -> list[str]:
    return [
        f"Left out {len(group):,} {description}, such as "
        f"{normalize_text('/'.join(group[0].parts))}."
        for description, images in (
            ("image(s) outside its classes", True),
            ("other file(s)", False),
        )
        if (group := [file for file in files if is_image(file) == images])
    ]


def get_class_index(name: str, class_indices: dict[str, int], example_path: str) -> int:
    """Letter case distinguishes classes only where the training split has both spellings."""
    if name in class_indices:
        return class_indices[name]
    matches = [
        index for other, index in class_indices.items() if other.casefold() == name.casefold()
    ]
    if len(matches) != 1:
        raise InputError(
            f"The class '{name}' of {example_path} has no training images. "
            + format_suggestion(name, list(class_indices)[:50])
        )
    return matches[0]
