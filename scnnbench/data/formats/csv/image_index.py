"""Resolving the file names and ids in a CSV file to image files."""

from collections import defaultdict
from collections.abc import Callable

from scnnbench.data.formats.directory_tree import is_auxiliary_name
from scnnbench.data.source import IMAGE_SUFFIXES, SourceFile, normalize_text, split_path
from scnnbench.data.splits import parse_split_name

_MAX_CANDIDATES = 16


class ImageIndex:
    def __init__(self, images: list[SourceFile]) -> None:
        self._files_by_suffix: dict[str, list[SourceFile]] = defaultdict(list)
        self._directory_names: set[str] = set()
        for file in images:
            parts = _normalize_parts(file.parts)
            self._directory_names.update(parts[:-1])
            for start in range(len(parts)):
                self._files_by_suffix["/".join(parts[start:])].append(file)

    def find_files(self, reference: str) -> list[SourceFile]:
        """Return the images that match a path, a file name or a name without its extension."""
        parts = _normalize_parts(split_path(reference))
        for start, part in enumerate(parts):
            if files := self._files_by_suffix.get("/".join(parts[start:])):
                return files
            if part in self._directory_names:  # only a prefix from another machine is dropped
                break
        return []

    def resolve_reference(
        self, reference: str, table: SourceFile, split: str | None, label: str
    ) -> list[SourceFile]:
        """Like `find_files`, but use the row's context to choose among several matches."""
        files = self.find_files(reference)
        if len(files) < 2:
            return files
        parts, directory = split_path(reference), table.parts[:-1]
        criteria: list[Callable[[SourceFile], bool]] = [
            lambda file: file.parts[: len(directory)] == directory,
            lambda file: (split or "train") in map(parse_split_name, file.parts[:-1]),
            lambda file: label in file.parts[:-1],
            lambda file: parts[-1] in (file.parts[-1], file.parts[-1].rpartition(".")[0]),
            lambda file: len(parts) > 1 and file.parts == (*directory, *parts),
            lambda file: not any(map(is_auxiliary_name, file.parts[:-1])),
        ]
        # Classes often reuse the names 0.png, 1.png, ..., which would make filtering quadratic.
        if len(files) > _MAX_CANDIDATES:
            in_class = self._files_by_suffix.get("/".join(_normalize_parts((label, parts[-1]))))
            if not in_class:
                return files
            files = in_class
        for criterion in criteria:
            files = list(filter(criterion, files)) or files
        return files


def _normalize_parts(parts: tuple[str, ...]) -> list[str]:
    """Ignore letter case, the extension, and leading zeros, which spreadsheets drop."""
    names = [normalize_text(part).casefold() for part in parts]
    if names:
        stem = names[-1].rpartition(".")[0] if names[-1].endswith(IMAGE_SUFFIXES) else names[-1]
        number = stem.removesuffix(".0")
        names[-1] = number.lstrip("0") or "0" if number.isdecimal() else stem
    return names
