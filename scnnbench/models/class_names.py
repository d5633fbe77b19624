"""Reading the class names of `--classes`."""

import codecs
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError
from scnnbench.system.files import StrPath

_INDEXED_LINE = re.compile(r"(\d+)(?:\s*[:,]\s*|\s+)(\S.*)")


def read_class_names(source: StrPath | Iterable[str]) -> list[str]:
    """Read class names in the order of the logits.

    Args:
        source: The names, or a file. A text file has one name per line, optionally after its
            index. A JSON file has a list, a mapping between indices and names, or `id2label`.

    Returns:
        The names. They need not be unique: ImageNet has two classes named "crane".

    Raises:
        InputError: The file is unreadable, a name is empty, or an index is missing.

    Example:
        >>> read_class_names(["cat", "dog"])
        ['cat', 'dog']
    """
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, set | frozenset) or not isinstance(source, Iterable):
            raise InputError(f"classes must be a file or a list, not a {type(source).__name__}.")
        return parse_class_names(source, "classes")
    path = Path(source).expanduser()
    text = _read_text(path)
    if path.suffix.lower() != ".json" and not text.lstrip().startswith(("[", "{")):
        return parse_class_names(_parse_lines(text), str(path))
    try:
        return parse_class_names(json.loads(text), str(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Write one name per line.") from None


def parse_class_names(value: Any, location: str) -> list[str]:
    """Convert a sequence or a mapping to a list of names. Errors name `location`."""
    if isinstance(value, dict):
        value = _sort_by_index(value.get("id2label", value), location)
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{location} must contain a list of class names.")
    # An entry of imagenet_class_index.json is [synset, name].
    names = [name[-1] if isinstance(name, list) and name else name for name in value]
    if not names:
        raise InputError(f"{location} contains no class names.")
    for index, name in enumerate(names):
        if name is None or isinstance(name, dict | list) or not str(name).strip():
            raise InputError(f"{location} has no name for the class at index {index}.")
    return [str(name).strip() for name in names]


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. --classes takes a file with one name per line."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse_lines(text: str) -> list[str] | dict[int, str]:
    lines = [line.strip() for line in text.strip().splitlines()]
    matches = filter(None, map(_INDEXED_LINE.fullmatch, lines))
    names_by_index = {int(match[1]): match[2] for match in matches}
    return names_by_index if sorted(names_by_index) == list(range(len(lines))) else lines


def _sort_by_index(mapping: dict[Any, Any], location: str) -> list[Any]:
    if all(type(value) is int for value in mapping.values()):  # torchvision's class_to_idx
        names_by_index = {str(index): name for name, index in mapping.items()}
    else:
        names_by_index = {str(index): name for index, name in mapping.items()}
    indices = list(map(str, range(len(mapping))))
    if names_by_index.keys() != set(indices):
        raise InputError(f"{location} must have each class index from 0 to {len(mapping) - 1}.")
    return [names_by_index[index] for index in indices]
