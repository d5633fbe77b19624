"""The directories that contain images, and what their names indicate."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from scnnbench.data.source import SourceFile, normalize_text
from scnnbench.data.splits import GENERIC_WORDS, split_words

_AUXILIARY_NAME = re.compile(
    r"(doc|documentation|figure|fig|plot|report|result|output|out|notebook|asset|static|log|run"
    r"|checkpoint|model|src|script|screenshot|sample|example|preview|thumbnail|prediction"
    r"|venv|env|node_module|wandb|mlrun|lightning_log|build|tmp)s?",
    re.IGNORECASE,
)
_STORAGE_WORDS = GENERIC_WORDS | {
    *("part", "batch", "shard", "chunk", "fold", "folder", "input", "raw", "processed"),
    *("masks", "labels", "annotations"),
}


@dataclass(frozen=True)
class Directory:
    path: str
    depth: int
    images: list[SourceFile]  # at any depth below

    @cached_property
    def direct_images(self) -> list[SourceFile]:
        return [file for file in self.images if len(file.parts) == self.depth + 1]

    @cached_property
    def children(self) -> dict[str, "Directory"]:
        """The subdirectories that contain images, sorted by normalized name."""
        by_stored_name = defaultdict(list)
        for file in self.images:
            if len(file.parts) > self.depth + 1:
                by_stored_name[file.parts[self.depth]].append(file)
        by_name: dict[str, list[SourceFile]] = defaultdict(list)
        for name, files in by_stored_name.items():
            by_name[normalize_text(name)] += files
        return {
            name: Directory(f"{self.path}/{name}", self.depth + 1, by_name[name])
            for name in sorted(by_name)
        }

    def skip_wrappers(self) -> "Directory":
        """Descend through the single directories that archives put around their content."""
        children = list(self.children.values())
        return children[0].skip_wrappers() if len(children) == 1 and children[0].children else self


def is_auxiliary_name(name: str) -> bool:
    """Test for a usual name of a project directory that holds no training data, such as `docs`."""
    return bool(_AUXILIARY_NAME.fullmatch(name))


def is_auxiliary_image(file: SourceFile, depth: int = 0) -> bool:
    """Test for an image directly in the directory at `depth`, or under an auxiliary directory."""
    directories = file.parts[depth:-1]
    return not directories or any(map(is_auxiliary_name, directories))


def is_storage_name(name: str) -> bool:
    """Test for a name that describes storage and not a class, such as `images_part_1`."""
    name_words = split_words(name)
    return bool(name_words) and _STORAGE_WORDS.issuperset(name_words)


def format_names(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:5]) + (f" and {len(quoted) - 5:,} more" if len(quoted) > 5 else "")
